//! The application's library. Each client is a `crate::router` with tokio's sockets.
//!
//! A call puts jobs in `queue.rs`. One task, `driver.rs`, submits all that are ready
//! together, and joins the router to `streams.rs` and `datagrams.rs`.

mod builder;
mod commands;
mod datagrams;
mod driver;
mod encryption;
mod flights;
mod look_aside;
mod queue;
mod reload;
mod streams;
mod write;

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

pub use builder::Builder;
pub use commands::Version;
use flights::SingleFlight;
pub use look_aside::{Fill, Source};
use queue::Queue;
pub use write::Write;

/// A connection to a cache of any number of servers. Clones share it.
///
/// Gets that are ready together, in any tasks, leave as one multiget for each server. A read
/// never fails for the cache's sake: it misses, within the timeout.
///
/// A key has 1 to 250 bytes, with no space or control character. It may not start with
/// `__mcrouter__.`, `__lookaside__:` or `__marker__:`.
#[derive(Clone)]
pub struct Client(Arc<Inner>);

struct Inner {
    queue: Arc<Queue>,
    single_flight: SingleFlight,
    reads_replica: bool,
    hot_miss_timeout: Duration,
}

/// Why a call failed.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The servers or the deployment file cannot be used.
    #[error("{0}")]
    Config(String),
    /// Nothing was sent.
    #[error("{key:?} cannot be a key: {cause}")]
    #[non_exhaustive]
    InvalidKey { key: String, cause: &'static str },
    /// The change may or may not have been made.
    #[error("the cache did not answer: {0}")]
    Unavailable(String),
    /// As for a value that is too large.
    #[error("the cache refused: {0}")]
    Refused(String),
    /// A loader must give one value for each key.
    #[error("the loader gave {values} values for {keys} keys")]
    #[non_exhaustive]
    WrongCount { keys: usize, values: usize },
}

/// What a client and its clones have done.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Stats {
    pub hits: u64,
    /// With those of the next two.
    pub misses: u64,
    /// Keys that missed because a datagram was lost, late, doubled or out of order.
    pub lost: u64,
    /// Keys that missed because their server did not answer.
    pub failed: u64,
    /// Keys that were given to loaders.
    pub loads: u64,
    /// Those of them that a marker sent to the master.
    pub marked_loads: u64,
}

impl Client {
    /// For servers given as `HOST:PORT` or `unix:PATH`. Their order decides where each key goes,
    /// as in a pool of a router. Call it within a tokio runtime.
    pub async fn connect(
        servers: impl IntoIterator<Item = impl Into<String>>,
    ) -> Result<Self, Error> {
        Builder::servers(servers).build().await
    }

    /// The counts so far.
    pub fn stats(&self) -> Stats {
        *self.0.queue.stats.lock()
    }
}

impl fmt::Debug for Client {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.debug_struct("Client").finish_non_exhaustive()
    }
}

impl Drop for Inner {
    fn drop(&mut self) {
        self.queue.close();
    }
}
