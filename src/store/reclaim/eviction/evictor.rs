//! The decisions of eviction that need no look at the items. A shard and a miniature share them.

use super::intake::Intake;
use super::policy::{BANDS, Band, MIN_PROBATION_SHARE, Policy};
use super::probation::Batch;
use super::sample::{EvictionSample, Source, TICKS_PER_TURNOVER};
use super::tuner::{Observed, Tuner};
use crate::store::index::Rank;
use crate::store::key::KeyHash;

/// After the main hand has passed this many items and buckets in vain, it is probation's turn.
const MAIN_TURN_STEPS: usize = 40;
/// After this many promotions in a row, the next item goes however often it was hit. Otherwise one
/// write might wait while a whole hot set is promoted.
const MAX_PROMOTIONS: usize = 256;
/// After skipping this many items in a row, the hand takes the next rank too, and after twice as
/// many, any. Otherwise one write might wait for a whole lap.
const SKIP_LIMIT: usize = 256;
/// Keeps a tiny shard from tuning its policy after every few evictions.
const MIN_TICK_BYTES: u64 = 16 << 10;

/// What eviction remembers between steps, and can afford to forget.
#[derive(Default)]
pub(in crate::store) struct Evictor {
    /// A copy of the stored policy, from the first eviction on.
    pub(super) policy: Policy,
    pub(super) ageing_rates: [f32; BANDS],
    probation_target: f32,
    tuner: Box<Tuner>,
    pub(super) intake: Intake,
    has_started: bool,
    pub(super) bytes_until_tick: u64,
    pub(super) batch: Batch,
    /// Since the last eviction: the main items that the hand has spared, and the promotions.
    skipped: usize,
    promotions: usize,
    /// The items and buckets that the main hand has passed in its turn.
    pub(super) turn_steps: usize,
    pub(super) just_written_spared: u64,
    /// These add up chances, so that each comes true as often as it should.
    promotion_lottery: f32,
    size_lottery: f32,
}

/// What a cache holds at a tick. The shares are of its bytes.
pub struct Held {
    pub items: u64,
    pub bytes: u64,
    pub probation_share: f32,
    pub band_shares: [f32; BANDS],
}

impl Evictor {
    pub(super) fn end_search(&mut self) {
        (self.skipped, self.turn_steps, self.promotions, self.just_written_spared) = (0, 0, 0, 0);
    }

    /// Whether the next step looks at probation, which holds this part of the bytes.
    pub(super) fn is_probations_turn(&self, probation_share: f32) -> bool {
        // If the main items are all in use, the probationary ones make do with less.
        let target = match self.turn_steps < MAIN_TURN_STEPS {
            true => self.probation_target,
            false => MIN_PROBATION_SHARE / 2.0,
        };
        probation_share > target
    }

    /// Whether a probationary item that is due joins the main set.
    pub(super) fn promotes(&mut self, rank: Rank) -> bool {
        self.turn_steps = 0;
        let is_promoted = match rank {
            _ if self.promotions >= MAX_PROMOTIONS => false,
            Rank::HitTwice => true,
            Rank::HitOnce => draw(&mut self.promotion_lottery, self.policy.promotion_chance),
            _ => false,
        };
        self.promotions += usize::from(is_promoted);
        is_promoted
    }

    /// Whether the main hand passes an item of this rank, and only lowers the rank.
    #[inline]
    pub(super) fn only_cools(&mut self, rank: Rank) -> bool {
        let highest = [Rank::Cold, Rank::Cool, Rank::Hot][(self.skipped / SKIP_LIMIT).min(2)];
        self.skipped += 1;
        self.turn_steps += 1;
        rank > highest
    }

    /// Whether a main item that the hand could take goes now. Some sizes stay longer.
    pub(super) fn evicts_cold(&mut self, bytes: usize) -> bool {
        draw(&mut self.size_lottery, self.ageing_rates[Band::of(bytes).0].min(1.0))
    }

    pub(super) fn count_eviction(
        &mut self,
        sample: &EvictionSample,
        hash: KeyHash,
        rank: Rank,
        bytes: usize,
    ) {
        let source = match rank {
            Rank::Due | Rank::New => Source::Unread,
            Rank::HitOnce | Rank::HitTwice => Source::ReadOnce,
            _ => Source::Main,
        };
        let band = Band::of(bytes);
        sample.record_eviction(hash, source, band);
        self.tuner.count_eviction(source, band, bytes);
        self.bytes_until_tick = self.bytes_until_tick.saturating_sub(bytes as u64);
        self.end_search();
    }

    /// Tunes the policy, except at the first tick, which takes `first_policy`.
    pub(super) fn tick(&mut self, first_policy: Policy, sample: &EvictionSample, held: &Held) {
        let observed = Observed {
            mean_item_bytes: (held.bytes / held.items.max(1)) as f32,
            probation_share: held.probation_share,
            sampled_misses: sample.take_misses(),
        };
        self.intake.find_quiet_bands(held.band_shares);
        self.policy = match std::mem::replace(&mut self.has_started, true) {
            true => self.tuner.tick(self.policy, sample, &observed),
            false => first_policy,
        };
        self.intake.tick(observed.sampled_misses);
        if self.intake.is_of_a_new_load() {
            self.policy.size_boosts = self.policy.size_boosts.map(|boost| boost / 4.0);
        }
        self.ageing_rates = self.policy.ageing_rates(self.intake.size_boosts());
        self.probation_target =
            self.policy.probation_share.max(self.intake.least_probation_share());
        self.bytes_until_tick = (held.bytes / u64::from(TICKS_PER_TURNOVER)).max(MIN_TICK_BYTES);
        sample.start_tick(held.items);
    }
}

/// Adds a chance to a lottery, and returns whether it came true.
fn draw(lottery: &mut f32, chance: f32) -> bool {
    *lottery += chance;
    let is_drawn = *lottery >= 1.0;
    *lottery -= f32::from(is_drawn);
    is_drawn
}
