//! Grace periods, which say when no reader can still be in memory that has left the index.
//!
//! A reader that races with a write only fails to validate. But it also stores a slot's recency,
//! and follows links between lines, so a page of the index may take items only after every reader
//! has been seen outside the index.

use std::sync::atomic::Ordering::{Acquire, Release, SeqCst};
use std::sync::atomic::{AtomicU64, fence};
use std::sync::{Arc, Weak};

use crossbeam::utils::CachePadded;
use parking_lot::RwLock;

const ASLEEP: u64 = u64::MAX;

/// The last period that one reader has seen begin.
type Seen = CachePadded<AtomicU64>;

/// The grace periods of one process's readers.
#[derive(Default)]
pub struct GracePeriods {
    current: AtomicU64,
    /// Locked for writing only while a reader is made.
    readers: RwLock<Vec<Weak<Seen>>>,
}

/// One reader's part in the grace periods. It starts awake.
pub struct Presence<'a> {
    periods: &'a GracePeriods,
    seen: Arc<Seen>,
}

impl GracePeriods {
    pub fn join(&self) -> Presence<'_> {
        let presence = Presence { periods: self, seen: Arc::default() };
        let mut readers = self.readers.write();
        readers.retain(|reader| reader.strong_count() > 0);
        readers.push(Arc::downgrade(&presence.seen));
        presence.renew();
        presence
    }

    /// Call it after unlinking. Returns the period to wait for.
    pub fn begin(&self) -> u64 {
        let period = self.current.fetch_add(1, Release) + 1;
        fence(SeqCst);
        period
    }

    pub fn is_over(&self, period: u64) -> bool {
        self.readers.try_read().is_some_and(|readers| {
            readers.iter().filter_map(Weak::upgrade).all(|seen| seen.load(Acquire) >= period)
        })
    }
}

impl Presence<'_> {
    /// The reader holds nothing from before, and is about to read.
    #[inline]
    pub fn renew(&self) {
        self.seen.store(self.periods.current.load(Acquire), Release);
        fence(SeqCst);
    }

    /// The reader holds nothing, and reads nothing until [`Self::renew`].
    #[inline]
    pub fn sleep(&self) {
        self.seen.store(ASLEEP, Release);
    }
}
