//! Counts one kind of event by family: every one while they are few, and otherwise a random sample.
//!
//! The sample is not by key, because one hot key would then decide its family's count.

use std::cell::{Cell, RefCell};

use parking_lot::Mutex;
use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};

use super::table::{FamilyTable, Figure};
use crate::base::time::UnixTime;

/// After this many samples in a second, half as many are taken.
const SAMPLES_AT_ONE_RATE: u32 = 1024;

/// One core's sampler. That core never waits for the table's lock.
pub struct FamilySampler {
    table: &'static Mutex<FamilyTable>,
    figure: Figure,
    /// How many events pass before the next sample.
    skip: Cell<usize>,
    second: Cell<UnixTime>,
    pace: RefCell<Pace>,
}

struct Pace {
    /// One event in this many is taken, on average.
    period: usize,
    samples: u32,
    /// The weight of the samples that found the table locked, which goes to the next.
    uncounted: u64,
    random: SmallRng,
}

impl FamilySampler {
    pub fn new(table: &'static Mutex<FamilyTable>, figure: Figure) -> Self {
        let pace = Pace { period: 1, samples: 0, uncounted: 0, random: SmallRng::seed_from_u64(0) };
        Self { table, figure, skip: 0.into(), second: UnixTime(0).into(), pace: pace.into() }
    }

    #[inline]
    pub fn pass_one(&self, key: &[u8], now: UnixTime) {
        self.pass(&[key], |key| key, now);
    }

    /// An event with an empty key is not counted.
    #[inline]
    pub fn pass<E>(&self, events: &[E], key_of: impl Fn(&E) -> &[u8], now: UnixTime) {
        match self.skip.get().checked_sub(events.len()) {
            Some(skip) if now == self.second.get() => self.skip.set(skip),
            _ => self.sample(events, key_of, now),
        }
    }

    #[cold]
    #[inline(never)]
    fn sample<E>(&self, mut events: &[E], key_of: impl Fn(&E) -> &[u8], now: UnixTime) {
        let (pace, mut skip) = (&mut *self.pace.borrow_mut(), self.skip.get());
        if let seconds @ 1.. = now.0.saturating_sub(self.second.replace(now).0) {
            (pace.period, pace.samples) = (pace.period.unbounded_shr(seconds).max(1), 0);
            skip = pace.random.random_range(0..pace.period);
        }
        while let Some([event, rest @ ..]) = events.get(skip..) {
            self.count(key_of(event), pace);
            // A fixed gap could fall in step with a client's pattern.
            (events, skip) = (rest, pace.random.random_range(0..2 * pace.period - 1));
        }
        self.skip.set(skip - events.len());
    }

    fn count(&self, key: &[u8], pace: &mut Pace) {
        if key.is_empty() {
            return;
        }
        pace.uncounted += pace.period as u64;
        if let Some(mut table) = self.table.try_lock() {
            table.figures_of(key)[self.figure as usize] += std::mem::take(&mut pace.uncounted);
        }
        pace.samples += 1;
        if pace.samples.is_multiple_of(SAMPLES_AT_ONE_RATE) {
            pace.period *= 2;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_heavy_load_is_estimated_and_a_light_one_after_it_is_counted_exactly() {
        let table: &Mutex<FamilyTable> = Box::leak(Box::default());
        let sampler = FamilySampler::new(table, Figure::Hits);
        let batch = Vec::from_iter((0..25).map(|n| [&b"rare:1"[..], b"", b"usual:1"][n.min(2)]));
        for second in 1..=10 {
            (0..10_000).for_each(|_| sampler.pass(&batch, |key| key, UnixTime(second)));
            assert!(second < 2 || sampler.pace.borrow().samples < 4 * SAMPLES_AT_ONE_RATE);
        }
        (0..500).for_each(|_| sampler.pass_one(b"late:1", UnixTime(30)));
        let hits = |key: &[u8]| table.lock().figures_of(key)[Figure::Hits as usize];
        assert!(hits(b"usual:1").abs_diff(2_300_000) < 50_000, "{}", hits(b"usual:1"));
        assert!(hits(b"rare:1").abs_diff(100_000) < 10_000, "{}", hits(b"rare:1"));
        assert_eq!(hits(b"late:1"), 500);
    }
}
