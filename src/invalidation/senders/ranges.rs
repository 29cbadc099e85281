//! One sender's prefix deletes and flushes, which are costly, and can take long or be refused.
//!
//! A cascade can ask for the same prefix with every commit. After a burst, those deletes are
//! coalesced into one a second, unless a `catch_up` is waiting for them.

use std::collections::BTreeMap;
use std::time::Duration;

use super::purge::{Purge, PurgeState};
use crate::invalidation::journal::SendProgress;
use crate::protocol::Invalidation;

const INTERVAL: Duration = Duration::from_secs(1);
const BURST: u32 = 8;
/// Rows can give any number of prefixes, and those can come faster than they take effect.
const MAX_UNFINISHED: usize = 1024;

/// The prefix deletes and flushes that a sender has read, and that have yet to take effect.
#[derive(Default)]
pub struct RangeDeletes {
    /// The ranges that are yet to be sent, each with its first offset in the journal, and the time
    /// of the record there.
    waiting: BTreeMap<Invalidation, (u64, Option<u32>)>,
    /// A rate limit for each range. Each send moves the time on by the interval, and the time may
    /// be a burst ahead of the clock.
    budget_used_until: BTreeMap<Invalidation, Duration>,
    trim_at: Duration,
    purges: Vec<(Invalidation, u64, Purge)>,
}

impl RangeDeletes {
    pub fn add(&mut self, invalidation: Invalidation, offset: u64, read_at: Option<u32>) {
        self.waiting
            .entry(invalidation)
            .and_modify(|first| *first = (offset, read_at).min(*first))
            .or_insert((offset, read_at));
    }

    /// When a waiting range first came into the journal.
    pub fn read_at(&self, invalidation: &Invalidation) -> Option<u32> {
        self.waiting.get(invalidation)?.1
    }

    pub fn is_empty(&self) -> bool {
        self.waiting.is_empty() && self.purges.is_empty()
    }

    /// Whether a row's prefix should give way to its template's.
    pub fn is_full(&self) -> bool {
        self.waiting.len() + self.purges.len() >= MAX_UNFINISHED
    }

    /// Forgets the rate limits that no longer hold anything back.
    fn trim(&mut self, now: Duration) {
        if self.trim_at <= now {
            self.budget_used_until.retain(|_, until| *until > now);
            self.trim_at = now + INTERVAL;
        }
    }

    /// The ranges that may be sent now. They stay waiting until [`Self::note_sent`].
    pub fn due(&self, now: Duration, is_hurried: bool) -> Vec<Invalidation> {
        let has_budget = |invalidation: &&Invalidation| {
            self.budget_used_until
                .get(*invalidation)
                .is_none_or(|&until| until < now + BURST * INTERVAL)
        };
        self.waiting.keys().filter(|it| is_hurried || has_budget(it)).cloned().collect()
    }

    pub fn is_purging_twice(&self, invalidation: &Invalidation) -> bool {
        let is_running = |(own, _, purge): &&(Invalidation, u64, Purge)| {
            own == invalidation && purge.state() == PurgeState::Running
        };
        self.purges.iter().filter(is_running).count() > 1
    }

    /// A `purge` means that the router has refused the range, and the servers are asked instead.
    pub fn note_sent(&mut self, invalidation: &Invalidation, purge: Option<Purge>, now: Duration) {
        self.trim(now);
        let until = self.budget_used_until.entry(invalidation.clone()).or_default();
        *until = (*until).clamp(now, now + BURST * INTERVAL) + INTERVAL;
        let Some(((offset, _), purge)) = self.waiting.remove(invalidation).zip(purge) else {
            return;
        };
        // The oldest purge is never replaced, so that it ends however many follow.
        match self.purges.iter_mut().filter(|(own, ..)| own == invalidation).nth(1) {
            Some((_, _, latest)) => *latest = purge,
            None => self.purges.push((invalidation.clone(), offset, purge)),
        }
    }

    /// Keeps the range waiting for one more interval.
    pub fn note_refused(&mut self, invalidation: &Invalidation, now: Duration) {
        self.budget_used_until.insert(invalidation.clone(), now + (BURST + 1) * INTERVAL);
    }

    pub fn progress(&mut self, sent_until: u64) -> SendProgress {
        let mut withheld: Vec<_> = self.waiting.keys().cloned().collect();
        self.purges.retain(|(invalidation, _, purge)| {
            let state = purge.state();
            withheld.extend((state == PurgeState::Running).then(|| invalidation.clone()));
            state != PurgeState::Finished
        });
        let offsets = self
            .waiting
            .values()
            .map(|(offset, _)| offset)
            .chain(self.purges.iter().map(|(_, offset, _)| offset));
        SendProgress { sent_until, unfinished_from: offsets.copied().min(), withheld }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_prefix_that_every_commit_names_is_sent_once_a_second_and_after_the_last() {
        let (mut ranges, mut sent) = (RangeDeletes::default(), 0);
        for millisecond in 0..12_000 {
            let now = Duration::from_millis(millisecond);
            if millisecond < 10_000 {
                ranges.add(Invalidation::Flush, millisecond, None);
            }
            for invalidation in ranges.due(now, false) {
                ranges.note_sent(&invalidation, None, now);
                sent += 1;
            }
            assert_eq!(ranges.progress(millisecond).withheld.is_empty(), ranges.is_empty());
        }
        assert!(ranges.is_empty() && (10..=11 + BURST).contains(&sent), "{sent}");
    }
}
