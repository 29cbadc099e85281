//! Estimates the *yield* of a group of items: the hits that more memory would bring it.

use super::sample::{HORIZONS, TICKS_PER_TURNOVER};

/// How much of its past a tally keeps at each tick. It remembers about a fifth of a turnover.
const MEMORY: f32 = 0.85;
/// Every tally counts as if this many more items had been evicted with no regret, so that a
/// handful decides nothing.
const PRIOR_ITEMS: f32 = 32.0;

type ByHorizon = [f32; HORIZONS.len()];

/// The recent evictions and regrets of one group's sampled keys, up to each horizon.
#[derive(Clone, Copy, Default)]
pub struct Tally {
    regrets: ByHorizon,
    /// The bytes that were evicted within the horizon, and so could be regretted now.
    exposed_bytes: ByHorizon,
    /// The sum of those over the ticks that the regrets come from.
    exposure: ByHorizon,
}

impl Tally {
    pub fn add_tick(&mut self, evicted_bytes: f32, regrets: [u32; HORIZONS.len()]) {
        let mut regrets_within = 0.0;
        for (at, ticks) in HORIZONS.into_iter().enumerate() {
            regrets_within += regrets[at] as f32;
            self.regrets[at] = fade(self.regrets[at], MEMORY) + regrets_within;
            self.exposed_bytes[at] =
                fade(self.exposed_bytes[at], 1.0 - 1.0 / ticks as f32) + evicted_bytes;
            self.exposure[at] = fade(self.exposure[at], MEMORY) + self.exposed_bytes[at];
        }
    }

    pub fn sum<'t>(tallies: impl IntoIterator<Item = &'t Self>) -> Self {
        let mut sum = Self::default();
        for tally in tallies {
            for at in 0..HORIZONS.len() {
                sum.regrets[at] += tally.regrets[at];
                sum.exposure[at] += tally.exposure[at];
            }
        }
        sum
    }

    /// In proportion to the bytes that the group has lost in the last few turnovers.
    pub fn weight(&self) -> f32 {
        self.exposure[HORIZONS.len() - 1]
    }

    /// In hits for each `item_bytes` kept one more turnover, at the best horizon up to `reach`
    /// turnovers. Keys that are all read after the same delay thus count in full, however long it is.
    pub fn best_yield(&self, item_bytes: f32, reach: f32) -> f32 {
        let turnover = TICKS_PER_TURNOVER as f32;
        let is_in_reach = |&at: &usize| at == 0 || HORIZONS[at - 1] as f32 <= reach * turnover;
        let yield_at = |at: usize| {
            // The best of several noisy counts would be too high.
            let regrets = self.regrets[at] - self.regrets[at].sqrt() / 2.0;
            regrets * turnover / (self.exposure[at] / item_bytes + PRIOR_ITEMS)
        };
        (0..HORIZONS.len()).take_while(is_in_reach).map(yield_at).fold(0.0, f32::max)
    }
}

/// Stops short of subnormal numbers, which are slow.
pub fn fade(amount: f32, kept: f32) -> f32 {
    if amount.abs() < 1e-3 { 0.0 } else { amount * kept }
}
