//! How a connection to a database begins: the choice of a server, and TLS.

use std::io::{self, ErrorKind};
use std::net::{TcpStream, ToSocketAddrs};
use std::path::PathBuf;
use std::sync::Arc;

use rustls::ClientConnection;

use super::config::{Database, Family, SslMode};
use super::server::{Endpoint, Host, Server};
use crate::invalidation::error::FollowError;
use crate::net::blocking::BlockingConnection;
use crate::net::tls;

impl Database {
    /// Logs in to the current server, or else to the first host where that succeeds.
    /// `FollowError::Unfit` ends the search, so that a wrong password or certificate is not hidden.
    pub fn connect_and_log_in<C>(
        &self,
        log_in: impl Fn(BlockingConnection, Arc<Server>) -> Result<C, FollowError>,
    ) -> Result<C, FollowError> {
        let mut current = self.current_server.0.lock();
        if let Some(server) = current.upgrade() {
            drop(current);
            return log_in(self.connect(&server.address)?, server);
        }
        let mut causes = Vec::new();
        for host in &self.hosts {
            let outcome = self.connect_to_host(host).map_err(FollowError::from);
            let outcome = outcome.and_then(|(connection, address)| {
                let server = Arc::new(Server { host: host.clone(), address });
                *current = Arc::downgrade(&server);
                log_in(connection, server)
            });
            match outcome {
                outcome if self.hosts.len() == 1 => return outcome,
                Ok(session) => return Ok(session),
                Err(unfit @ FollowError::Unfit(_)) => {
                    return Err(FollowError::unfit(format!("{host}: {unfit}")));
                }
                Err(error) => causes.push(format!("{host}: {error}")),
            }
        }
        Err(io::Error::other(causes.join("; ")).into())
    }

    fn connect_to_host(&self, host: &Host) -> io::Result<(BlockingConnection, Endpoint)> {
        let path =
            self.socket.clone().or_else(|| host.is_path().then(|| PathBuf::from(&host.name)));
        let addresses = match path {
            Some(path) if self.family == Family::Postgres && path.is_dir() => {
                vec![Endpoint::Unix(path.join(format!(".s.PGSQL.{}", host.port)))]
            }
            Some(path) => vec![Endpoint::Unix(path)],
            None => (&host.name[..], host.port).to_socket_addrs()?.map(Endpoint::Tcp).collect(),
        };
        let mut outcome = Err(ErrorKind::NotFound.into());
        for address in addresses {
            outcome = outcome.or_else(|_| Ok((self.connect(&address)?, address)));
        }
        outcome
    }

    fn connect(&self, address: &Endpoint) -> io::Result<BlockingConnection> {
        match address {
            Endpoint::Tcp(address) => {
                let stream = TcpStream::connect_timeout(address, self.connect_timeout)?;
                stream.set_nodelay(true)?;
                BlockingConnection::new(stream.into())
            }
            Endpoint::Unix(path) => BlockingConnection::to_path(path)
                .map_err(|error| io::Error::new(error.kind(), format!("{path:?}: {error}"))),
        }
    }

    /// Whether TLS is to be used with a server that does or does not offer it.
    pub fn wants_tls(&self, server: &Server, is_offered: bool) -> Result<bool, FollowError> {
        match self.ssl_mode {
            SslMode::Disable => Ok(false),
            SslMode::Prefer => Ok(is_offered && !server.is_unix()),
            _ if is_offered => Ok(true),
            _ => Err(FollowError::unfit("the URL asks for TLS, which the server does not offer")),
        }
    }

    /// The TLS files are read for each connection, so that renewed ones are noticed.
    pub fn start_tls(
        &self,
        server: &Server,
        connection: &mut BlockingConnection,
    ) -> Result<(), FollowError> {
        let unfit = |cause: &dyn ToString| {
            FollowError::unfit(format!("TLS failed (see sslmode): {}", cause.to_string()))
        };
        let name = if server.host.is_path() { "localhost" } else { &server.host.name };
        let name = tls::server_name(name).map_err(|error| unfit(&error))?;
        let config = self.tls_config().map_err(|error| unfit(&error))?;
        match connection
            .start_tls(ClientConnection::new(config, name).map_err(|error| unfit(&error))?)
        {
            Err(error) if error.kind() == ErrorKind::InvalidData => Err(unfit(&error)),
            outcome => Ok(outcome?),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::net::TcpListener;

    use super::*;

    #[test]
    fn an_earlier_host_that_comes_back_is_used_only_once_all_connections_are_closed() {
        let listeners = [(); 2].map(|()| TcpListener::bind("127.0.0.1:0").unwrap());
        let [first, second] = listeners.each_ref().map(|listener| listener.local_addr().unwrap());
        let database: Database = format!("postgres://me@{first},{second}").parse().unwrap();
        let open = |is_first_up: bool| {
            let log_in = |_, server: Arc<Server>| {
                let is_up = is_first_up || server.host.port != first.port();
                is_up.then_some(server).ok_or(io::Error::other("it is starting").into())
            };
            database.clone().connect_and_log_in(log_in).unwrap()
        };
        let connections = [open(false), open(true)];
        assert!(connections.iter().all(|server| server.host.port == second.port()));
        drop(connections);
        assert_eq!(open(true).host.port, first.port());
    }
}
