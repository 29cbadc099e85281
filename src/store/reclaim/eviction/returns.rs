//! Notices that evicted keys have stopped coming back, which is the first sign of another load.

use super::sample::TICKS_PER_TURNOVER;
use super::yields::fade;

/// Keys have stopped if this many were expected in a tick, and at most one in as many came.
const EXPECTED_RETURNS: f32 = 8.0;
/// How much of the usual ratio is kept at each tick.
const MEMORY: f32 = 0.875;
/// For this long, the regrets on record are still those of the old load.
const NEW_TICKS: u32 = TICKS_PER_TURNOVER / 2;
/// Stops that follow each other sooner than this are the scans of one load.
const CALM_TICKS: u32 = 8 * TICKS_PER_TURNOVER;

/// One shard's misses of keys that were evicted unread.
#[derive(Default)]
pub struct Returns {
    /// Their usual part of all misses.
    usual_ratio: f32,
    ticks_until_calm: u32,
    new_ticks_left: u32,
}

impl Returns {
    /// Takes a tick's counts of sampled keys. Returns whether the load seems to be a new one.
    pub fn tick(&mut self, returns: u32, misses: u32) -> bool {
        let (returns, misses) = (returns as f32, misses as f32);
        let expected = self.usual_ratio * misses;
        self.usual_ratio =
            fade(self.usual_ratio, MEMORY) + (1.0 - MEMORY) * (returns / misses.max(1.0)).min(1.0);
        self.ticks_until_calm = self.ticks_until_calm.saturating_sub(1);
        self.new_ticks_left = self.new_ticks_left.saturating_sub(1);
        if expected >= EXPECTED_RETURNS && returns <= expected / EXPECTED_RETURNS {
            if self.ticks_until_calm == 0 {
                self.new_ticks_left = NEW_TICKS;
            }
            self.ticks_until_calm = CALM_TICKS;
        }
        self.new_ticks_left > 0
    }
}
