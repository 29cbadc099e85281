//! Reading one's own write without knowing its keys.

use std::io;
use std::time::Duration;

use tokio::net::TcpStream;

use super::encryption::TlsFiles;
use super::error::Error;
use super::handle::Client;
use crate::net::catch_up::{StartTls, Stream};
use crate::protocol::Failure;

impl Client {
    /// Waits until the keys of every transaction that has committed so far have been deleted. Call
    /// it after a commit, and later reads see that commit. Calls that overlap share their requests.
    ///
    /// The servers or a router must follow the database that takes the commit. After an error, a
    /// cached value may still be older than the commit, so read the database in its place.
    ///
    /// ```no_run
    /// # async fn save(cache: lookaside::Client) -> Result<(), lookaside::Error> {
    /// // The transaction has committed.
    /// cache.catch_up(std::time::Duration::from_secs(1)).await?;
    /// # Ok(())
    /// # }
    /// ```
    pub async fn catch_up(&self, timeout: Duration) -> Result<(), Error> {
        let ask = async {
            loop {
                match self.0.remote_catch_up.ask().await {
                    Err(Failure::CatchUpTimeout) => {}
                    Err(failure) => return Err(Error::Refused(failure.line().into())),
                    Ok(()) => return Ok(()),
                }
            }
        };
        tokio::time::timeout(timeout, ask).await.unwrap_or(Err(Error::Behind))
    }
}

impl StartTls for TlsFiles {
    async fn start_tls(self, name: &str, stream: TcpStream) -> io::Result<Box<dyn Stream>> {
        Ok(Box::new(self.connect(name, stream).await?))
    }
}
