//! The deletes that one server has missed. When they cannot all be kept, one flush stands for them.

use std::collections::BTreeSet;
use std::mem;

use crate::protocol::Invalidation;

/// Roughly what an invalidation takes besides its key, in memory.
const OVERHEAD_BYTES: usize = 64;

fn bytes_of(invalidation: &Invalidation) -> usize {
    OVERHEAD_BYTES + invalidation.record().bytes.len()
}

/// The invalidations that wait to be replayed to one server.
pub struct Backlog {
    /// Those that the recovery owner has not taken. The spool has the taken ones too, until all are
    /// replayed.
    untaken: BTreeSet<Invalidation>,
    taken: usize,
    /// These were taken while an old write could still follow them, so they are to be replayed
    /// again.
    provisional: BTreeSet<Invalidation>,
    /// The size of all that were recorded since the backlog was last cleared.
    bytes: usize,
    max_bytes: usize,
}

impl Backlog {
    pub fn new(max_bytes: usize) -> Self {
        Self {
            untaken: BTreeSet::new(),
            taken: 0,
            provisional: BTreeSet::new(),
            bytes: 0,
            max_bytes,
        }
    }

    pub fn depth(&self) -> usize {
        self.untaken.len() + self.taken.max(self.provisional.len())
    }

    pub fn is_all_taken(&self) -> bool {
        self.untaken.is_empty()
    }

    /// Returns what the spool must add, if anything.
    pub fn record(&mut self, mut invalidation: Invalidation) -> Option<Invalidation> {
        if self.untaken.contains(&Invalidation::Flush) || self.untaken.contains(&invalidation) {
            return None;
        }
        self.bytes += bytes_of(&invalidation);
        if self.bytes > self.max_bytes {
            tracing::warn!("a spool is full, so a flush stands for its deletes");
            invalidation = Invalidation::Flush;
        }
        self.insert(invalidation.clone());
        Some(invalidation)
    }

    /// The next batch. Any that were taken before have been replayed.
    pub fn take(&mut self, most: usize, is_provisional: bool) -> Vec<Invalidation> {
        if !is_provisional {
            mem::take(&mut self.provisional)
                .into_iter()
                .for_each(|invalidation| self.insert(invalidation));
        }
        let invalidations: Vec<_> = (0..most).map_while(|_| self.untaken.pop_first()).collect();
        self.taken = invalidations.len();
        self.provisional.extend(invalidations.iter().filter(|_| is_provisional).cloned());
        invalidations
    }

    pub fn put_back(&mut self, invalidations: Vec<Invalidation>) {
        self.taken = 0;
        invalidations.into_iter().for_each(|invalidation| self.insert(invalidation));
    }

    /// Call this once all have been replayed.
    pub fn clear(&mut self) {
        self.bytes = 0;
    }

    fn insert(&mut self, invalidation: Invalidation) {
        if invalidation == Invalidation::Flush {
            self.untaken.clear();
        }
        if !self.untaken.contains(&Invalidation::Flush) {
            self.untaken.insert(invalidation);
        }
    }
}
