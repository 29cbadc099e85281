//! Who may connect: the accounts of `-Y` and `-S`, and the certificates of `-Z`. Also what
//! this process shows to the servers that it connects to.

mod accounts;
mod credentials;
mod refresher;
mod tls;

use std::io;
use std::net::SocketAddr;

use rustls::ServerConnection;

use super::config::{SecuritySettings, Transport};
use super::error::StartError;
use accounts::Accounts;
pub use credentials::BackendCredentials;
use refresher::CertificateRefresher;
pub use refresher::RefreshOutcome;
pub use tls::Certificates;

/// The accounts and certificates in force. The default lets everyone in, with no TLS.
#[derive(Default)]
pub struct Security {
    pub accounts: Option<Accounts>,
    pub certificates: Option<Certificates>,
    pub refresher: CertificateRefresher,
    /// Of each TCP listener, once they are bound.
    pub transports: Vec<(SocketAddr, Transport)>,
}

impl Security {
    /// Call this while the process may still be root.
    pub fn read(settings: &SecuritySettings) -> Result<Self, StartError> {
        let accounts = settings.accounts_file.clone().map(Accounts::read).transpose();
        let certificates = settings.tls.clone().map(Certificates::read).transpose();
        Ok(Self {
            accounts: accounts.map_err(StartError::Usage)?,
            certificates: certificates.map_err(StartError::Usage)?,
            refresher: CertificateRefresher::default(),
            transports: Vec::new(),
        })
    }

    /// A file that has become unfit leaves the old contents in force.
    pub fn reload(&self) {
        for (what, outcome) in [
            ("accounts", self.accounts.as_ref().map(Accounts::reload)),
            ("certificates", self.certificates.as_ref().map(Certificates::reload)),
        ] {
            match outcome {
                Some(Ok(())) => tracing::info!("reloaded the {what}"),
                Some(Err(cause)) => tracing::error!("keeping the {what} as they are: {cause}"),
                None => {}
            }
        }
    }

    /// For a connection to this address, which a unix socket does not have.
    pub fn transport(&self, local: Option<SocketAddr>) -> Transport {
        let Some((local, certificates)) = local.zip(self.certificates.as_ref()) else {
            return Transport::Plain;
        };
        let is_its_listener = |(bound, _): &&(SocketAddr, _)| {
            let is_wildcard = bound.ip().is_unspecified() && bound.is_ipv4() == local.is_ipv4();
            bound.port() == local.port() && (bound.ip() == local.ip() || is_wildcard)
        };
        // A predecessor may have had other listeners.
        let found = self.transports.iter().find(is_its_listener);
        found.map_or(certificates.settings.transport, |&(_, transport)| transport)
    }

    pub fn begin_tls(&self, local: Option<SocketAddr>) -> io::Result<Option<ServerConnection>> {
        match (self.transport(local), &self.certificates) {
            (Transport::Tls(check), Some(certificates)) => certificates.begin(check).map(Some),
            _ => Ok(None),
        }
    }
}
