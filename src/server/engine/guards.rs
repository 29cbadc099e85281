//! The misses of guarded keys that one connection has yet to fill, each with its lease.

use std::collections::HashMap;
use std::mem;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::base::time::Moment;
use crate::store::KeyHash;

/// A client need not fill what it misses, so the oldest are forgotten.
const GENERATION: usize = 7000;
/// Once one core's connections have this many together, each forgets them much sooner.
const MAX_ON_CORE: usize = 200_000;
const SHORT_GENERATION: usize = 200;
/// The room that a table keeps once all its misses are filled.
const IDLE_CAPACITY: usize = 28;

/// How many unfilled misses the connections of one core hold together.
pub struct GuardBudget {
    pub lease_lifetime: Duration,
    /// Of all their tables.
    pub misses: usize,
}

impl GuardBudget {
    pub fn is_spent(&self) -> bool {
        self.misses >= MAX_ON_CORE
    }
}

/// One connection's unfilled misses, each with its lease `L`, in two generations.
#[derive(Serialize, Deserialize)]
pub struct Guards<L> {
    newer: HashMap<KeyHash, L>,
    older: HashMap<KeyHash, L>,
    /// When the last lease of each table ends.
    #[serde(default)]
    newer_until: Moment,
    older_until: Moment,
    in_doubt_until: Moment,
}

impl<L> Default for Guards<L> {
    fn default() -> Self {
        let (newer, older, newer_until, older_until, in_doubt_until) = Default::default();
        Self { newer, older, newer_until, older_until, in_doubt_until }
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

    pub fn count(&self) -> usize {
        self.newer.len() + self.older.len()
    }

    pub fn insert(&mut self, hash: KeyHash, lease: L, budget: &mut GuardBudget, now: Moment) {
        let generation = if budget.is_spent() { SHORT_GENERATION } else { GENERATION };
        budget.misses -= self.count();
        forget(&mut self.older, hash);
        if self.newer.len() >= generation {
            if !self.older.is_empty() {
                self.in_doubt_until = self.older_until;
            }
            self.older = mem::take(&mut self.newer);
            self.older_until = now + budget.lease_lifetime;
        }
        self.newer.insert(hash, lease);
        self.newer_until = now + budget.lease_lifetime;
        budget.misses += self.count();
    }

    /// For a process whose clock may have been set back.
    pub fn limit_times(&mut self, budget: &GuardBudget, now: Moment) {
        for time in [&mut self.newer_until, &mut self.older_until, &mut self.in_doubt_until] {
            *time = (now + budget.lease_lifetime).min(*time);
        }
    }

    /// Makes room for other connections, if all its leases have ended.
    pub fn shed(&mut self, budget: &mut GuardBudget, now: Moment) {
        if self.newer_until < now {
            budget.misses -= mem::take(self).count();
        }
    }

    pub fn remove(&mut self, hash: KeyHash, budget: &mut GuardBudget) -> Option<L> {
        budget.misses -= self.count();
        let lease = forget(&mut self.newer, hash).or(forget(&mut self.older, hash));
        budget.misses += self.count();
        lease
    }
}

fn forget<L>(misses: &mut HashMap<KeyHash, L>, hash: KeyHash) -> Option<L> {
    let lease = misses.remove(&hash)?;
    if misses.is_empty() {
        misses.shrink_to(IDLE_CAPACITY);
    }
    Some(lease)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn many_connections_that_never_fill_take_bounded_room_together() {
        let mut budget = GuardBudget { lease_lifetime: Duration::from_secs(1), misses: 0 };
        let mut connections: Vec<Guards<()>> = (0..100).map(|_| Guards::default()).collect();
        for guards in &mut connections {
            for number in 0..5000_u64 {
                let hash = serde_json::from_value(number.into()).unwrap();
                guards.insert(hash, (), &mut budget, Moment(0));
            }
        }
        assert_eq!(budget.misses, connections.iter().map(Guards::count).sum::<usize>());
        assert!(budget.misses < MAX_ON_CORE + 100 * 2 * SHORT_GENERATION);
        assert!(!connections[0].is_in_doubt(Moment(0)) && connections[99].is_in_doubt(Moment(0)));

        for (seconds, is_spent) in [(1, true), (2, false)] {
            let now = Moment(0) + Duration::from_secs(seconds);
            connections.iter_mut().for_each(|guards| guards.shed(&mut budget, now));
            assert_eq!(budget.is_spent(), is_spent);
        }
        assert_eq!(budget.misses, connections.iter().map(Guards::count).sum::<usize>());
    }
}
