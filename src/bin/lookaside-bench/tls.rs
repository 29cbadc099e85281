//! TLS to the server under load.

use std::net::TcpStream;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Error, Result};
use rustls::pki_types::ServerName;
use rustls::{ClientConfig, ClientConnection};

pub struct Connector {
    config: Arc<ClientConfig>,
    name: ServerName<'static>,
}

impl Connector {
    /// The certificate must name the host in `server`. Without `roots`, the system's are trusted.
    pub fn new(server: &str, roots: Option<&Path>) -> Result<Self> {
        let files = lookaside::Tls { roots: roots.map(Into::into), ..Default::default() };
        let host = server.rsplit_once(':').map_or(server, |(host, _)| host);
        let name = ServerName::try_from(host.trim_matches(['[', ']']).to_owned())
            .with_context(|| format!("no certificate can name {host:?}"))?;
        Ok(Self { config: files.config().map_err(Error::msg)?, name })
    }

    /// Blocks until the handshake is over, so that no measurement includes it.
    pub fn handshake(&self, stream: &mut TcpStream) -> Result<ClientConnection> {
        let mut tls = ClientConnection::new(self.config.clone(), self.name.clone())?;
        while tls.is_handshaking() || tls.wants_write() {
            tls.complete_io(stream).context("the TLS handshake failed")?;
        }
        Ok(tls)
    }
}
