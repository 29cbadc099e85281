//! Which items go when memory is short: S3-FIFO without its queues, tuned to the load.
//!
//! A new item is *probationary*, and such items come due in the order of their writes. One that was
//! hit enough is then promoted to *main*. Any other is evicted, and leaves a ghost by which it skips
//! probation next time. Main items cool until they are hit again or evicted.
//!
//! The [`Policy`] says how much memory probation gets, whether one hit is enough, and which sizes
//! stay longer. The [`Tuner`] adjusts it by the misses of keys in the [`EvictionSample`].
//!
//! An item's rank is three bits of its slot, and two hands circle the index, one for each kind.
//! They take no notice of size classes: compaction moves pages to wherever the survivors need them.

mod accounting;
mod clock;
mod ghosts;
mod intake;
mod policy;
mod probation;
mod returns;
mod sample;
mod tuner;
mod yields;

use crate::base::time::UnixTime;
use crate::store::format::item::Kind;
use crate::store::format::layout::{ClassField, PrivateField};
use crate::store::index::Rank;
use crate::store::key::KeyHash;
use crate::store::shard::{IndexedItem, Shard};
use intake::Intake;
use policy::{BANDS, Band, MIN_PROBATION_SHARE, Policy};
use probation::Batch;
pub(in crate::store) use sample::EvictionSample;
use sample::{Source, TICKS_PER_TURNOVER};
use tuner::{Observed, Tuner};

/// After the main hand has passed this many items and buckets in vain, it is probation's turn.
const MAIN_TURN_STEPS: usize = 40;
/// After this many promotions in a row, the next item goes however often it was hit. Otherwise one
/// write might wait while a whole hot set is promoted.
const MAX_PROMOTIONS: usize = 256;
/// An item is spared for this many writes to the shard, since its client may be about to read it.
const JUST_WRITTEN: u64 = 4;
/// Keeps a tiny shard from tuning its policy after every few evictions.
const MIN_TICK_BYTES: u64 = 16 << 10;

/// What eviction remembers between steps, and can afford to forget.
#[derive(Default)]
pub(in crate::store) struct Evictor {
    /// A copy of the stored policy, from the first eviction on.
    policy: Policy,
    ageing_rates: [f32; BANDS],
    probation_target: f32,
    tuner: Box<Tuner>,
    intake: Intake,
    has_started: bool,
    bytes_until_tick: u64,
    batch: Batch,
    /// Since the last eviction: the main items that the hand has spared, and the promotions.
    skipped: usize,
    promotions: usize,
    /// The items and buckets that the main hand has passed in its turn.
    turn_steps: usize,
    just_written_spared: u64,
    /// These add up chances, so that each comes true as often as it should.
    promotion_lottery: f32,
    size_lottery: f32,
}

impl Evictor {
    fn end_search(&mut self) {
        (self.skipped, self.turn_steps, self.promotions, self.just_written_spared) = (0, 0, 0, 0);
    }
}

/// Adds a chance to a lottery, and returns whether it came true.
fn draw(lottery: &mut f32, chance: f32) -> bool {
    *lottery += chance;
    let is_drawn = *lottery >= 1.0;
    *lottery -= f32::from(is_drawn);
    is_drawn
}

impl<'m> Shard<'m> {
    /// Counts a new key, and returns its first rank.
    #[inline]
    pub(in crate::store) fn admit(&mut self, hash: KeyHash, bytes: usize) -> Rank {
        let shard_bytes = self.private.get(PrivateField::SlotBytes);
        self.evictor.intake.count(bytes, self.sample().includes(hash), shard_bytes);
        if self.uses_ghosts() && self.take_ghost(hash) { Rank::Cool } else { Rank::New }
    }

    /// Evicts an item, or does a little of the search for one. Returns false if nothing can be
    /// evicted.
    pub(in crate::store) fn eviction_step(&mut self, now: UnixTime) -> bool {
        if self.private.get(PrivateField::UsedSlots) == 0 || !self.store.config.evicts {
            return false;
        }
        if self.evictor.bytes_until_tick == 0 {
            self.tick();
        }
        // If the main items are all in use, the probationary ones make do with less.
        let target = match self.evictor.turn_steps < MAIN_TURN_STEPS {
            true => self.evictor.probation_target,
            false => MIN_PROBATION_SHARE / 2.0,
        };
        if self.probation_share() > target {
            self.probation_step(now);
        } else {
            self.clock_step(now);
        }
        true
    }

    fn probation_step(&mut self, now: UnixTime) {
        let Some(entry) = self.next_due() else { return };
        if self.free_if_dead(entry, now) {
            return;
        }
        let (rank, evictor) = (entry.place.slot.recency().rank(), &mut self.evictor);
        evictor.turn_steps = 0;
        let is_promoted = match rank {
            _ if evictor.promotions >= MAX_PROMOTIONS => false,
            Rank::HitTwice => true,
            Rank::HitOnce => draw(&mut evictor.promotion_lottery, evictor.policy.promotion_chance),
            _ => false,
        };
        if is_promoted {
            self.evictor.promotions += 1;
            self.promote(entry);
        } else if self.spares_as_just_written(entry) {
            self.clock_step(now);
        } else {
            self.evict(entry, now);
        }
    }

    fn spares_as_just_written(&mut self, entry: IndexedItem) -> bool {
        let spares = entry.header.writes_before(self.sequence()) <= JUST_WRITTEN
            && self.evictor.just_written_spared < 4 * JUST_WRITTEN;
        self.evictor.just_written_spared += u64::from(spares);
        spares
    }

    fn free_if_dead(&mut self, entry: IndexedItem<'m>, now: UnixTime) -> bool {
        let is_dead = entry.header.state().kind == Kind::Deleted || self.is_dead(&entry, now);
        if is_dead {
            self.free_dead(entry);
            self.evictor.end_search();
        }
        is_dead
    }

    fn evict(&mut self, entry @ IndexedItem { place, header }: IndexedItem<'m>, now: UnixTime) {
        let (recency, class) = (place.slot.recency(), self.slabs.class(header.class()));
        class.add(ClassField::Evictions, 1);
        class.add(ClassField::EvictedUnfetched, usize::from(!recency.was_fetched()));
        class.set(ClassField::EvictedIdle, recency.idle_seconds(now).into());
        let hash = self.hash_at(place.slot.item());
        if recency.is_probationary() && self.uses_ghosts() {
            self.leave_ghost(hash);
        }
        self.count_eviction(hash, recency.rank(), header.bytes());
        if let Some(watcher) = &mut self.eviction_watcher {
            watcher(self.outgoing.key(header), self.outgoing.summary(header, 0, recency), now);
        }
        self.remove(entry);
    }

    fn count_eviction(&mut self, hash: KeyHash, rank: Rank, bytes: usize) {
        let source = match rank {
            Rank::Due | Rank::New => Source::Unread,
            Rank::HitOnce | Rank::HitTwice => Source::ReadOnce,
            _ => Source::Main,
        };
        let (band, sample, evictor) = (Band::of(bytes), self.sample(), &mut self.evictor);
        sample.record_eviction(hash, source, band);
        evictor.tuner.count_eviction(source, band, bytes);
        evictor.bytes_until_tick = evictor.bytes_until_tick.saturating_sub(bytes as u64);
        evictor.end_search();
    }

    #[cold]
    fn tick(&mut self) {
        let (record, sample) = (self.store.layout.policy(self.memory, self.id), self.sample());
        let observed = Observed {
            mean_item_bytes: self.mean_item_bytes() as f32,
            probation_share: self.probation_share(),
            sampled_misses: sample.take_misses(),
        };
        self.evictor.intake.find_quiet_bands(self.band_shares());
        let evictor = &mut self.evictor;
        // Not loaded any sooner, since until a takeover ends it is the old process's.
        evictor.policy = match std::mem::replace(&mut evictor.has_started, true) {
            true => evictor.tuner.tick(evictor.policy, sample, &observed),
            false => Policy::load(record),
        };
        evictor.intake.tick(observed.sampled_misses);
        if evictor.intake.is_of_a_new_load() {
            evictor.policy.size_boosts = evictor.policy.size_boosts.map(|boost| boost / 4.0);
        }
        evictor.policy.save(record);
        evictor.ageing_rates = evictor.policy.ageing_rates(evictor.intake.size_boosts());
        evictor.probation_target =
            evictor.policy.probation_share.max(evictor.intake.least_probation_share());
        let bytes = self.private.get(PrivateField::SlotBytes);
        evictor.bytes_until_tick = (bytes / u64::from(TICKS_PER_TURNOVER)).max(MIN_TICK_BYTES);
        sample.start_tick(self.private.get(PrivateField::UsedSlots));
    }

    #[inline]
    fn sample(&self) -> &'m EvictionSample {
        &self.store.samples[self.id.0]
    }
}
