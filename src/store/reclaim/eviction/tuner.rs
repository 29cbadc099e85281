//! Moves the policy toward the evictions that are regretted least.
//!
//! Each setting divides memory between groups of items. Once a tick, it takes a step in favour of
//! the group with the higher [yield](super::yields). While nothing is regretted, the settings drift
//! back toward memcached's ways.

use std::{array, mem};

use super::policy::{BANDS, Band, MEMCACHED_PROBATION_SHARE, Policy};
use super::returns::Returns;
use super::sample::{EvictionSample, SOURCES, Source};
use super::yields::{Tally, fade};

/// Yields far below this are all alike.
const SLIGHT_YIELD: f32 = 0.05;
/// A main set that is still growing evicts nothing, and so is assumed to yield this.
const GROWING_MAIN_YIELD: f32 = 0.3;
/// How much of the peak yield is kept at each tick. It halves in about two turnovers.
const PEAK_MEMORY: f32 = 0.99;

/// The steps of probation's share in a tick. The largest is about as fast as new items can come.
const SHARE_STEP: f32 = 0.01;
const SHARE_STEP_PER_YIELD: f32 = 0.02;
const MAX_SHARE_STEP: f32 = 0.04;
const SHARE_DRIFT: f32 = 0.002;
/// How far probation's share may run ahead of the part of the memory that it really has.
const MAX_SHARE_LEAD: f32 = 0.1;

const CHANCE_STEP: f32 = 0.05;
const CHANCE_DRIFT: f32 = 0.005;

const BOOST_STEP: f32 = 0.1;
const BOOST_MEMORY: f32 = 0.996;

/// What the tuner must know of its shard at the end of a tick.
pub struct Observed {
    pub mean_item_bytes: f32,
    pub probation_share: f32,
    pub sampled_misses: u32,
}

/// One shard's measurements, by source and band.
#[derive(Default)]
pub struct Tuner {
    evicted_bytes: [[u64; BANDS]; SOURCES.len()],
    tallies: [[Tally; BANDS]; SOURCES.len()],
    /// The highest yield of all evictions together, lately. Keys that are all read after the same
    /// delay show no yield until their memory is cut too far, so this keeps it from being cut again.
    peak_yield: f32,
    returns: Returns,
}

impl Tuner {
    #[inline]
    pub fn count_eviction(&mut self, source: Source, band: Band, bytes: usize) {
        self.evicted_bytes[source as usize][band.0] += bytes as u64;
    }

    /// Ends a tick, and returns the policy for the next.
    pub fn tick(&mut self, policy: Policy, sample: &EvictionSample, shard: &Observed) -> Policy {
        let mut returns = 0;
        for source in SOURCES {
            for band in Band::all() {
                let bytes = mem::take(&mut self.evicted_bytes[source as usize][band.0]);
                let regrets = sample.take_regrets(source, band);
                returns += if source == Source::Unread { regrets.iter().sum() } else { 0 };
                self.tallies[source as usize][band.0]
                    .add_tick(bytes as f32 * sample.rate(), regrets);
            }
        }
        let [unread, read_once, main] = self.tallies.each_ref().map(Tally::sum);
        let probation = Tally::sum([&unread, &read_once]);
        let all = Tally::sum([&probation, &main]);
        let yield_of = |tally: &Tally, reach| tally.best_yield(shard.mean_item_bytes, reach);
        let (main_yield, mean_yield) = (yield_of(&main, 1.0), yield_of(&all, 1.0));
        self.peak_yield = fade(self.peak_yield, PEAK_MEMORY).max(mean_yield);

        // A loop that would not fit even in all of the memory must not be given any.
        let flow = probation.weight() / all.weight().max(1.0);
        let reach = (1.0 - shard.probation_share) / flow.max(0.25);
        // A new load starts from memcached's share, since its first regrets would come too late.
        let share = match self.returns.tick(returns, shard.sampled_misses) {
            true => policy.probation_share.max(MEMCACHED_PROBATION_SHARE),
            false => policy.probation_share,
        };
        let share_step = self.share_step(share, shard, yield_of(&probation, reach), main_yield);
        let rival_yield = main_yield.max(yield_of(&unread, reach));
        let chance_step = CHANCE_STEP * advantage(yield_of(&read_once, 1.0), rival_yield);
        let next = Policy {
            probation_share: share + share_step,
            promotion_chance: policy.promotion_chance + chance_step - CHANCE_DRIFT,
            size_boosts: self.next_boosts(policy.size_boosts, shard, mean_yield),
        };
        next.clamped()
    }

    fn share_step(&self, share: f32, shard: &Observed, own_yield: f32, main_yield: f32) -> f32 {
        let main_is_growing = shard.probation_share > share + MAX_SHARE_LEAD / 2.0;
        let main_yield = main_yield.max(if main_is_growing { GROWING_MAIN_YIELD } else { 0.0 });
        let size = SHARE_STEP + SHARE_STEP_PER_YIELD * (own_yield - main_yield).abs();
        let step = advantage(own_yield, main_yield) * size.min(MAX_SHARE_STEP);
        let runs_ahead = match step > 0.0 {
            true => share > shard.probation_share + MAX_SHARE_LEAD,
            false => main_is_growing,
        };
        if share > MEMCACHED_PROBATION_SHARE && self.peak_yield < SLIGHT_YIELD {
            -SHARE_DRIFT
        } else if runs_ahead {
            0.0
        } else {
            step
        }
    }

    fn next_boosts(
        &self,
        mut boosts: [f32; BANDS],
        shard: &Observed,
        mean_yield: f32,
    ) -> [f32; BANDS] {
        let tallies: [Tally; BANDS] =
            array::from_fn(|band| Tally::sum(self.tallies.iter().map(|bands| &bands[band])));
        let bands_in_use = || (0..BANDS).filter(|&band| tallies[band].weight() > 0.0);
        for band in bands_in_use() {
            let own_yield = tallies[band].best_yield(shard.mean_item_bytes, f32::INFINITY);
            if own_yield < mean_yield || 2.0 * own_yield > self.peak_yield {
                boosts[band] += BOOST_STEP * advantage(own_yield, mean_yield);
            }
        }
        // Only the differences matter, so the typical evicted byte is kept at 0.
        let weighted: f32 = bands_in_use().map(|band| boosts[band] * tallies[band].weight()).sum();
        let mean = weighted / Tally::sum(&tallies).weight().max(1.0);
        bands_in_use().for_each(|band| boosts[band] -= mean);
        boosts.map(|boost| fade(boost, BOOST_MEMORY))
    }
}

/// How much better one yield is than another, from -1 to 1.
fn advantage(own: f32, rival: f32) -> f32 {
    (own - rival) / (own + rival + SLIGHT_YIELD)
}
