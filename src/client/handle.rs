//! The handle that an application holds. Other files add its methods.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use super::encryption::TlsFiles;
use super::queue::Queue;
use super::single_flight::SingleFlight;
use super::stats::Stats;
use crate::net::catch_up::RemoteCatchUp;

/// A connection to a cache of any number of servers. Clones share it.
///
/// Gets that are ready together, in any tasks, leave as one multiget for each server. A read
/// never fails for the cache's sake: it misses, within the timeout.
///
/// A key has 1 to 250 bytes, with no space or control character. It may not start with
/// `__mcrouter__.`, `__lookaside__:` or `__marker__:`.
#[derive(Clone)]
pub struct Client(pub(super) Arc<Inner>);

/// What the clones of a client share.
pub(super) struct Inner {
    pub queue: Arc<Queue>,
    pub single_flight: SingleFlight,
    pub remote_catch_up: RemoteCatchUp<TlsFiles>,
    pub reads_replica: bool,
    pub hot_miss_timeout: Duration,
}

impl Client {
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
