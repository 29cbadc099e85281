//! The misses of a key whose fill is already on its way.
//!
//! A simulated cache is filled at once, and has no such misses. So that all sizes compare, the real
//! cache's are not counted either. A key that is never filled misses every time.

use std::collections::HashMap;

use rapidhash::fast::RandomState;

use crate::store::key::KeyHash;

const MAX_KEYS: usize = 896;

/// The sampled keys that have lately missed and have not been filled, each with its further misses.
#[derive(Default)]
pub struct Repeats(HashMap<KeyHash, u32, RandomState>);

impl Repeats {
    /// Returns whether the miss is a further one, which is held back.
    pub fn hold(&mut self, hash: KeyHash) -> bool {
        *self.0.entry(hash).and_modify(|count| *count = count.saturating_add(1)).or_insert(0) > 0
    }

    /// Returns how many misses the fill has made up for.
    pub fn fill(&mut self, hash: KeyHash) -> u32 {
        self.0.remove(&hash).unwrap_or(0)
    }

    pub fn is_full(&self) -> bool {
        self.0.len() >= MAX_KEYS
    }

    /// Stops waiting for fills, and returns the misses that were held back.
    pub fn release(&mut self) -> Vec<(KeyHash, u32)> {
        self.0.drain().filter(|&(_, count)| count > 0).collect()
    }
}
