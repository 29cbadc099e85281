//! The misses that one connection has yet to fill, under `--guard-fills`.

use std::collections::HashMap;
use std::mem;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::executor::Guard;
use crate::store::{KeyHash, Moment, Token};

/// A client need not fill what it misses, so the oldest are forgotten.
const GENERATION: usize = 7000;
/// The room that a table keeps once all its misses are filled.
const IDLE_CAPACITY: usize = 28;
const NEVER_VALID: Token = Token(0);

#[derive(Default, Serialize, Deserialize)]
pub struct Guards {
    newer: HashMap<KeyHash, Token>,
    older: HashMap<KeyHash, Token>,
    older_until: Moment,
    /// Until then, any set may be the fill of a miss that was forgotten.
    in_doubt_until: Moment,
}

impl Guards {
    pub fn of(&self, hash: KeyHash, now: Moment) -> Guard {
        match self.newer.get(&hash).or_else(|| self.older.get(&hash)) {
            Some(&token) => Guard::Holding(token),
            None if now < self.in_doubt_until => Guard::Holding(NEVER_VALID),
            None => Guard::Ready,
        }
    }

    pub fn update(&mut self, hash: KeyHash, guard: Guard, lifetime: Duration, now: Moment) {
        forget(&mut self.older, hash);
        let Guard::Holding(token) = guard else {
            return forget(&mut self.newer, hash);
        };
        if self.newer.len() == GENERATION {
            if !self.older.is_empty() {
                self.in_doubt_until = self.older_until;
            }
            self.older = mem::take(&mut self.newer);
            self.older_until = now + lifetime;
        }
        self.newer.insert(hash, token);
    }
}

fn forget(misses: &mut HashMap<KeyHash, Token>, hash: KeyHash) {
    if misses.remove(&hash).is_some() && misses.is_empty() {
        misses.shrink_to(IDLE_CAPACITY);
    }
}
