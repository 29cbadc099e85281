//! What this process shows to the servers that it connects to, and whom it trusts.

use std::io;
use std::path::PathBuf;
use std::sync::Arc;

use clap::Args;
use rustls::{ClientConfig, ClientConnection};

use crate::net::tls::{self, Tls};
use crate::protocol::login::Login;
use crate::server::options::absolute;
use crate::server::security::accounts::read_logins;

/// The `pem` names are mcrouter's.
#[derive(Clone, Args)]
pub struct PassOptions {
    /// Log in to the servers that ask, as the first USER:PASSWORD of this file
    #[arg(long, value_name = "FILE", value_parser = absolute)]
    login_file: Option<PathBuf>,

    /// The authorities to trust for servers' certificates [default: the system's]
    #[arg(long, value_name = "FILE", value_parser = absolute)]
    pem_ca_path: Option<PathBuf>,

    /// The certificate to show to servers
    #[arg(long, value_name = "FILE", value_parser = absolute)]
    pem_cert_path: Option<PathBuf>,

    /// Its key [default: the one in that file]
    #[arg(long, value_name = "FILE", value_parser = absolute, requires = "pem_cert_path")]
    pem_key_path: Option<PathBuf>,
}

#[derive(Clone)]
pub struct Pass {
    pub login: Option<Login>,
    tls: Arc<ClientConfig>,
}

impl PassOptions {
    pub fn is_given(&self) -> bool {
        self.login_file.is_some() || self.pem_ca_path.is_some() || self.pem_cert_path.is_some()
    }

    pub fn read(&self) -> Result<Pass, String> {
        let logins = self.login_file.as_deref().map(read_logins).transpose()?;
        let tls = Tls {
            roots: self.pem_ca_path.clone(),
            certificate: self.pem_cert_path.clone(),
            key: self.pem_key_path.clone().or(self.pem_cert_path.clone()),
        };
        Ok(Pass { login: logins.into_iter().flatten().next(), tls: tls.config()? })
    }
}

impl Pass {
    /// To a server whose certificate must have this name, if there is one.
    pub fn begin_tls(&self, name: Option<&str>) -> io::Result<Option<ClientConnection>> {
        let begin = |name| {
            ClientConnection::new(Arc::clone(&self.tls), tls::server_name(name)?)
                .map_err(io::Error::other)
        };
        name.map(begin).transpose()
    }
}
