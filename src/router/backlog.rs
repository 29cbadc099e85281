//! The deletes that one server has missed. When they cannot all be kept, one flush stands for them.

use std::collections::BTreeSet;
use std::mem;

use crate::protocol::Invalidation;

/// Roughly what a debt takes besides its key, in memory.
const OVERHEAD_BYTES: usize = 64;

fn bytes_of(invalidation: &Invalidation) -> usize {
    OVERHEAD_BYTES + invalidation.record().bytes.len()
}

pub struct Backlog {
    /// Without those that the keeper has in hand. The spool has those too, until all are paid.
    untaken: BTreeSet<Invalidation>,
    taken: usize,
    /// They were taken while an old write could still follow them, so they are to be paid again.
    provisional: BTreeSet<Invalidation>,
    /// Of all that were recorded since it was last clear.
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

    /// Any that were taken before have been paid.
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

    /// All have been paid.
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
