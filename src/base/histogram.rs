//! Counts of durations, in buckets that double, which any thread may add to or read.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

const FIRST_BOUND_MICROSECONDS: u64 = 4;
/// The last bound is about 8 seconds. One more bucket has all that is longer.
const BOUNDS: usize = 22;

/// A lock-free histogram of durations.
#[derive(Default)]
pub struct Histogram {
    buckets: [AtomicU64; BOUNDS + 1],
    total_microseconds: AtomicU64,
}

/// The sum of several histograms, with cumulative buckets.
pub struct Summary {
    /// Each bound, with the count of durations up to it.
    pub buckets: Vec<(Duration, u64)>,
    pub count: u64,
    pub total: Duration,
}

impl Histogram {
    #[inline]
    pub fn record(&self, duration: Duration, times: u64) {
        let microseconds = (duration.as_nanos() as u64).div_ceil(1000);
        let bucket = microseconds.div_ceil(FIRST_BOUND_MICROSECONDS).next_power_of_two().ilog2();
        self.buckets[BOUNDS.min(bucket as usize)].fetch_add(times, Relaxed);
        self.total_microseconds.fetch_add(microseconds.wrapping_mul(times), Relaxed);
    }

    pub fn sum<'a>(parts: impl Iterator<Item = &'a Self> + Clone) -> Summary {
        let (mut buckets, mut count) = (Vec::new(), 0);
        for index in 0..=BOUNDS {
            count += parts.clone().map(|part| part.buckets[index].load(Relaxed)).sum::<u64>();
            buckets.push((Duration::from_micros(FIRST_BOUND_MICROSECONDS << index), count));
        }
        buckets.pop();
        let totals = parts.map(|part| Duration::from_micros(part.total_microseconds.load(Relaxed)));
        Summary { buckets, count, total: totals.sum() }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_duration_counts_under_each_bound_that_it_does_not_exceed() {
        let parts = [Histogram::default(), Histogram::default()];
        for (part, microseconds, times) in [(0, 0, 1), (0, 4, 2), (1, 5, 4), (1, 60_000_000, 1)] {
            parts[part].record(Duration::from_micros(microseconds), times);
        }
        let Summary { buckets, count, total } = Histogram::sum(parts.iter());
        assert_eq!(buckets[..2], [(Duration::from_micros(4), 3), (Duration::from_micros(8), 7)]);
        assert_eq!((buckets[BOUNDS - 1].1, count, total.as_micros()), (7, 8, 60_000_028));
    }
}
