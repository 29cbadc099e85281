//! One courier's prefix deletes and flushes, which are costly, and can take long or be refused.
//!
//! A cascade can ask for the same prefix with every commit. After a burst, those are coalesced into
//! one a second.

use std::collections::BTreeMap;
use std::time::Duration;

use super::cursor::Progress;
use super::purge::{Purge, PurgeState};
use crate::protocol::Invalidation;

const INTERVAL: Duration = Duration::from_secs(1);
const BURST: u32 = 8;

#[derive(Default)]
pub struct WideDeletes {
    /// Those that are yet to be sent, each with its first place in the journal.
    waiting: BTreeMap<Invalidation, u64>,
    /// Each send moves this on by the interval, and it may be a burst ahead of the clock.
    budget_used_until: BTreeMap<Invalidation, Duration>,
    purges: Vec<(Invalidation, u64, Purge)>,
}

impl WideDeletes {
    pub fn add(&mut self, debt: Invalidation, place: u64) {
        self.waiting.entry(debt).and_modify(|first| *first = place.min(*first)).or_insert(place);
    }

    pub fn is_empty(&self) -> bool {
        self.waiting.is_empty() && self.purges.is_empty()
    }

    /// Those that may be sent now. They wait until [`Self::note_sent`].
    pub fn due(&self, now: Duration) -> Vec<Invalidation> {
        let has_budget = |debt: &&Invalidation| {
            self.budget_used_until.get(*debt).is_none_or(|&until| until < now + BURST * INTERVAL)
        };
        self.waiting.keys().filter(has_budget).cloned().collect()
    }

    pub fn is_purging_twice(&self, debt: &Invalidation) -> bool {
        let is_running = |(own, _, purge): &&(Invalidation, u64, Purge)| {
            own == debt && purge.state() == PurgeState::Running
        };
        self.purges.iter().filter(is_running).count() > 1
    }

    /// With a purge, the router has refused it, and the servers are asked instead.
    pub fn note_sent(&mut self, debt: &Invalidation, purge: Option<Purge>, now: Duration) {
        let until = self.budget_used_until.entry(debt.clone()).or_default();
        *until = now.max(*until) + INTERVAL;
        let Some((place, purge)) = self.waiting.remove(debt).zip(purge) else { return };
        // The oldest stays as it is, so that it ends however many follow.
        match self.purges.iter_mut().filter(|(own, ..)| own == debt).nth(1) {
            Some((_, _, latest)) => *latest = purge,
            None => self.purges.push((debt.clone(), place, purge)),
        }
    }

    /// It goes on waiting, for an interval.
    pub fn note_refused(&mut self, debt: &Invalidation, now: Duration) {
        self.budget_used_until.insert(debt.clone(), now + (BURST + 1) * INTERVAL);
    }

    pub fn progress(&mut self, sent_until: u64) -> Progress {
        let mut withheld: Vec<_> = self.waiting.keys().cloned().collect();
        self.purges.retain(|(debt, _, purge)| {
            let state = purge.state();
            withheld.extend((state == PurgeState::Running).then(|| debt.clone()));
            state != PurgeState::Finished
        });
        let places = self.waiting.values().chain(self.purges.iter().map(|(_, place, _)| place));
        Progress { sent_until, unfinished_from: places.copied().min(), withheld }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_prefix_that_every_commit_names_is_sent_once_a_second_and_after_the_last() {
        let (mut wide, mut sent) = (WideDeletes::default(), 0);
        for millisecond in 0..12_000 {
            let now = Duration::from_millis(millisecond);
            if millisecond < 10_000 {
                wide.add(Invalidation::Flush, millisecond);
            }
            for debt in wide.due(now) {
                wide.note_sent(&debt, None, now);
                sent += 1;
            }
            assert_eq!(wide.progress(millisecond).withheld.is_empty(), wide.is_empty());
        }
        assert!(wide.is_empty() && (10..=11 + BURST).contains(&sent), "{sent}");
    }
}
