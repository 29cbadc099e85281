//! What this process shows to the servers that it connects to, and whom it trusts.

use std::io;
use std::sync::Arc;

use rustls::{ClientConfig, ClientConnection};

use super::accounts::read_logins;
use crate::net::tls::{self, Tls};
use crate::protocol::login::Login;
use crate::server::config::CredentialOptions;

/// The login and the TLS configuration for connections to servers.
#[derive(Clone)]
pub struct BackendCredentials {
    pub login: Option<Login>,
    pub tls: Arc<ClientConfig>,
}

impl BackendCredentials {
    pub fn read(options: &CredentialOptions) -> Result<Self, String> {
        let logins = options.login_file.as_deref().map(read_logins).transpose()?;
        let tls = Tls {
            roots: options.pem_ca_path.clone(),
            certificate: options.pem_cert_path.clone(),
            key: options.pem_key_path.clone().or(options.pem_cert_path.clone()),
        };
        Ok(Self { login: logins.into_iter().flatten().next(), tls: tls.config()? })
    }

    /// To a server whose certificate must have this name, if there is one.
    pub fn begin_tls(&self, name: Option<&str>) -> io::Result<Option<ClientConnection>> {
        let begin = |name| {
            ClientConnection::new(Arc::clone(&self.tls), tls::server_name(name)?)
                .map_err(io::Error::other)
        };
        name.map(begin).transpose()
    }
}
