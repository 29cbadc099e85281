//! Averages over the last few minutes, for the stats that mcrouter shows as rates.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

/// mcrouter's window.
const WINDOW: Duration = Duration::from_secs(240);
const SAMPLE_INTERVAL: Duration = Duration::from_secs(5);

/// Past readings of some counters, oldest first.
pub struct RateWindow(VecDeque<(Instant, Vec<u64>)>);

impl RateWindow {
    /// All counters are 0 at `start`.
    pub fn new(start: Instant) -> Self {
        Self([(start, Vec::new())].into())
    }

    /// Reads the counters if that is due.
    pub fn sample(&mut self, now: Instant, read: impl FnOnce() -> Vec<u64>) {
        if self.0.back().is_none_or(|(at, _)| now - *at >= SAMPLE_INTERVAL) {
            while self.0.len() > 1 && now - self.0[0].0 > WINDOW {
                self.0.pop_front();
            }
            self.0.push_back((now, read()));
        }
    }

    /// How fast each of the counters has grown, per second.
    pub fn rates(&self, now: Instant, counts: &[u64]) -> Vec<f64> {
        let (at, earlier) = &self.0[0];
        let seconds = (now - *at).as_secs_f64().max(1.0);
        let earlier = earlier.iter().chain(std::iter::repeat(&0));
        counts
            .iter()
            .zip(earlier)
            .map(|(new, old)| new.saturating_sub(*old) as f64 / seconds)
            .collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rate_covers_only_the_last_minutes() {
        let start = Instant::now();
        let (mut window, at) = (RateWindow::new(start), |it| start + Duration::from_secs(it));
        let counts = |second: u64| vec![3 * second, 7 * second.min(100)];
        (1..=100).for_each(|second| window.sample(at(second), || counts(second)));
        assert_eq!(window.rates(at(100), &counts(100)), [3.0, 7.0]);
        (101..=400).for_each(|second| window.sample(at(second), || counts(second)));
        assert_eq!(window.rates(at(400), &counts(400)), [3.0, 0.0]);
        assert_eq!(window.0.len(), 49);
    }
}
