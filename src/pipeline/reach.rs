//! How a connection to a database begins.

use std::io::{self, ErrorKind};

use rustls::ClientConnection;

use super::database::Database;
use super::trouble::Trouble;
use crate::tls::{self, Mode};
use crate::wire::Wire;

impl Database {
    pub(super) fn connect(&self) -> io::Result<Wire> {
        self.socket.as_deref().map_or_else(|| Wire::to_host(&self.host, self.port), Wire::to_path)
    }

    /// Whether TLS is to be used with a server that does or does not offer it.
    pub(super) fn wants_tls(&self, is_offered: bool) -> Result<bool, Trouble> {
        match self.tls.mode {
            Mode::Disable => Ok(false),
            Mode::Prefer => Ok(is_offered && self.socket.is_none()),
            _ if is_offered => Ok(true),
            _ => Err(Trouble::unfit("sslmode asks for TLS, which the server does not offer")),
        }
    }

    /// The files are read for each connection, so that new ones are noticed.
    pub(super) fn start_tls(&self, wire: &mut Wire) -> Result<(), Trouble> {
        let unfit = |cause: &dyn ToString| {
            Trouble::unfit(format!("TLS failed (see sslmode): {}", cause.to_string()))
        };
        let name = tls::server_name(&self.host).map_err(|error| unfit(&error))?;
        let config = self.tls.config().map_err(|error| unfit(&error))?;
        match wire.start_tls(ClientConnection::new(config, name).map_err(|error| unfit(&error))?) {
            Err(error) if error.kind() == ErrorKind::InvalidData => Err(unfit(&error)),
            outcome => Ok(outcome?),
        }
    }
}
