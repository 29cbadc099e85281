//! The misses of guarded keys that one connection has yet to fill, each with its lease.

use std::collections::HashMap;
use std::mem;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::store::{KeyHash, Moment};

/// A client need not fill what it misses, so the oldest are forgotten.
const GENERATION: usize = 7000;
/// The room that a table keeps once all its misses are filled.
const IDLE_CAPACITY: usize = 28;

#[derive(Serialize, Deserialize)]
pub struct Guards<L> {
    newer: HashMap<KeyHash, L>,
    older: HashMap<KeyHash, L>,
    older_until: Moment,
    in_doubt_until: Moment,
}

impl<L> Default for Guards<L> {
    fn default() -> Self {
        let (newer, older, older_until, in_doubt_until) = Default::default();
        Self { newer, older, older_until, in_doubt_until }
    }
}

impl<L> Guards<L> {
    pub fn lease_of(&self, hash: KeyHash) -> Option<&L> {
        self.newer.get(&hash).or_else(|| self.older.get(&hash))
    }

    /// Whether any set may be the fill of a miss that was forgotten.
    pub fn is_in_doubt(&self, now: Moment) -> bool {
        now < self.in_doubt_until
    }

    pub fn insert(&mut self, hash: KeyHash, lease: L, lifetime: Duration, now: Moment) {
        forget(&mut self.older, hash);
        if self.newer.len() == GENERATION {
            if !self.older.is_empty() {
                self.in_doubt_until = self.older_until;
            }
            self.older = mem::take(&mut self.newer);
            self.older_until = now + lifetime;
        }
        self.newer.insert(hash, lease);
    }

    pub fn remove(&mut self, hash: KeyHash) -> Option<L> {
        forget(&mut self.newer, hash).or(forget(&mut self.older, hash))
    }
}

fn forget<L>(misses: &mut HashMap<KeyHash, L>, hash: KeyHash) -> Option<L> {
    let lease = misses.remove(&hash)?;
    if misses.is_empty() {
        misses.shrink_to(IDLE_CAPACITY);
    }
    Some(lease)
}
