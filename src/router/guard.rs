//! What a router keeps between a client's miss and its fill.
//!
//! A router's connections to servers are shared, so a server cannot tell whose miss a `set` fills.
//! The router therefore takes a lease for its client on each server that the fill would reach, and
//! sends that with the fill. memcached has no leases, and for it the router counts the changes that
//! it passes on itself.

use std::num::NonZeroU64;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::SeqCst};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::protocol::Explanation;
use crate::topology::stable_hash;

/// A change of another key with the same counter drops a fill too.
const COUNTERS: usize = 1 << 16;

/// Which keys are guarded, and which must miss. Keys come without a routing prefix.
pub trait KeyRules: Send {
    fn guards(&self, key: &[u8]) -> bool;

    fn must_miss(&self, key: &[u8]) -> bool;

    /// The part of `why` that needs no server.
    fn explain(&self, key: &[u8]) -> Explanation;
}

/// The leases that one miss has taken. With none, the fill is dropped everywhere.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Leases {
    /// The get's serial number, so that a route which chooses at random chooses alike for the fill.
    pub(super) serial: u64,
    /// Each server's id and token. `None` if that server does not guard the key.
    pub(super) tokens: Vec<(u64, Option<NonZeroU64>)>,
}

/// Counts of changes by key, which stand in for the leases of the servers that give none. All cores
/// share it.
#[derive(Default)]
pub struct ChangeCounts(OnceLock<Counts>);

struct Counts {
    /// The count of prefix deletes and flushes. It starts from the time, so that a successor's
    /// differs.
    bulk: AtomicU64,
    by_key: Box<[AtomicU32]>,
}

impl ChangeCounts {
    /// A token that differs once the key has changed.
    pub fn token(&self, key: &[u8], now: Duration) -> u64 {
        let counts = self.0.get_or_init(|| Counts {
            bulk: (now.as_micros() as u64).into(),
            by_key: (0..COUNTERS).map(|_| 0.into()).collect(),
        });
        counts.bulk.load(SeqCst) + u64::from(counts.of(key).load(SeqCst))
    }

    /// Call this before the change is sent. An empty key stands for all keys.
    pub fn note_change(&self, key: &[u8]) {
        match (self.0.get(), key) {
            (None, _) => {}
            (Some(counts), []) => drop(counts.bulk.fetch_add(1, SeqCst)),
            (Some(counts), key) => drop(counts.of(key).fetch_add(1, SeqCst)),
        }
    }
}

impl Counts {
    fn of(&self, key: &[u8]) -> &AtomicU32 {
        &self.by_key[stable_hash(key) as usize % COUNTERS]
    }
}
