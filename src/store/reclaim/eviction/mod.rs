//! Which items go when memory is short: S3-FIFO without its queues.
//!
//! A new item is *probationary*. If it is hit, it is promoted to *main*; if not, it is evicted, and
//! leaves a ghost by which it skips probation next time. Main items cool until they are hit again
//! or evicted. Probationary items keep a tenth of the memory, so a stream of cold keys displaces
//! only its own kind.
//!
//! An item's rank is three bits of its slot, and two hands circle the index, one for each kind.
//! They take no notice of size classes: compaction moves pages to wherever the survivors need them.

mod accounting;
mod ghosts;

use crate::base::time::UnixTime;
use crate::store::format::item::Kind;
use crate::store::format::layout::{ClassField, PrivateField};
use crate::store::index::{Place, Rank};
use crate::store::key::KeyHash;
use crate::store::shard::{IndexedItem, Shard};

const PROBATION_PERCENT: u64 = 10;
/// The main hand moves once for this many evictions of probationary items.
const EVICTIONS_PER_AGEING_STEP: u64 = 16;
/// After skipping this many items in a row, a hand takes the next rank too, and after twice as
/// many, any. Otherwise one write might wait for a whole lap.
const SKIP_LIMIT: usize = 256;
/// An item is spared for this many writes to the shard, since its client may be about to read it.
const JUST_WRITTEN: u64 = 4;
/// A small item's chance to go is at least one in this many.
const MAX_ODDS: u64 = 8;
/// A small item is evicted for sure after more writes on probation than this many times the shard's
/// items.
const MAX_PROBATION_AGE: u64 = 3;
/// The highest pivot, in mean item sizes. A higher one would mean looking at many items for each
/// eviction.
const MAX_PIVOT: u64 = 3;
/// How many buckets ahead of a hand the victims are prefetched.
const LOOKAHEAD: usize = 2;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Hand {
    Probation,
    Main,
}

/// What eviction remembers between steps, and can afford to forget.
#[derive(Default)]
pub(in crate::store) struct Evictor {
    skipped: usize,
    just_written_spared: u64,
    probation_evictions: u64,
    /// Adds up the chances of the items that could have gone.
    lottery: u64,
}

impl<'m> Shard<'m> {
    #[inline]
    pub(in crate::store) fn rank_for_new(&self, hash: KeyHash) -> Rank {
        if self.take_ghost(hash) { Rank::Cool } else { Rank::New }
    }

    /// Moves a hand over one bucket. Returns false if nothing can be evicted.
    pub(in crate::store) fn eviction_step(&mut self, now: UnixTime) -> bool {
        let (items, bytes) =
            (self.private.get(PrivateField::UsedSlots), self.private.get(PrivateField::SlotBytes));
        if items == 0 || !self.store.config.evicts {
            return false;
        }
        let probation_bytes = self.private.get(PrivateField::ProbationBytes);
        // If the main items are all in use, the probationary ones make do with less.
        let is_past_skip_limit = self.evictor.skipped >= SKIP_LIMIT;
        let least_percent =
            if is_past_skip_limit { PROBATION_PERCENT / 2 } else { PROBATION_PERCENT };
        let evicted = if probation_bytes * 100 > bytes * least_percent {
            let evicted = self.advance_hand(Hand::Probation, now);
            // What nobody has read for a very long time goes even while probationary items are
            // being evicted.
            self.evictor.probation_evictions += u64::from(evicted);
            if evicted && self.evictor.probation_evictions.is_multiple_of(EVICTIONS_PER_AGEING_STEP)
            {
                self.advance_hand(Hand::Main, now);
            }
            evicted
        } else {
            self.advance_hand(Hand::Main, now)
        };
        if evicted {
            self.evictor.just_written_spared = 0;
        }
        true
    }

    /// Moves the hand over its next bucket. Returns whether an item was evicted.
    fn advance_hand(&mut self, hand: Hand, now: UnixTime) -> bool {
        let (field, ranks) = match hand {
            Hand::Probation => {
                (PrivateField::ProbationHand, [Rank::Due, Rank::New, Rank::HitTwice])
            }
            Hand::Main => (PrivateField::MainHand, [Rank::Cold, Rank::Cool, Rank::Hot]),
        };
        let (table, number) = (self.index.table, self.private.get(field) as usize);
        self.private.set(field, ((number + 1) % table.len()) as u64);
        let needs_item = |rank: Rank| {
            rank == ranks[0]
                || (hand == Hand::Probation && matches!(rank, Rank::HitOnce | Rank::HitTwice))
        };
        let ahead = table.numbered((number + LOOKAHEAD) % table.len()).slots();
        ahead
            .filter(|slot| needs_item(slot.recency().rank()))
            .for_each(|slot| self.memory.prefetch(slot.item()));

        self.effort += 1;
        let (bucket, mut kept, mut evicted) = (table.numbered(number), 0, false);
        // A removal fills its gap with the last slot, which is then looked at in its turn.
        while let Some(place) = bucket.places().nth(kept) {
            let rank = place.slot.recency().rank();
            if rank.is_probationary() != (hand == Hand::Probation) {
                kept += 1;
            } else if rank <= ranks[(self.evictor.skipped / SKIP_LIMIT).min(2)]
                && self.try_evict(place, now)
            {
                (evicted, self.evictor.skipped) = (true, 0);
            } else {
                self.skip(place);
                self.evictor.skipped += 1;
                kept += 1;
            }
        }
        evicted
    }

    fn skip(&mut self, place: Place<'m>) {
        let recency = place.slot.recency();
        let slot = place.slot.with_recency(recency.with_rank(recency.rank().after_skip()));
        if recency.rank().is_probationary() && !slot.recency().rank().is_probationary() {
            self.count_promotion(self.entry(place).header);
        }
        place.set(slot);
    }

    fn try_evict(&mut self, place: Place<'m>, now: UnixTime) -> bool {
        let entry @ IndexedItem { header, .. } = self.entry(place);
        if header.state().kind == Kind::Deleted || self.is_dead(&entry, now) {
            self.free_dead(entry);
            return true;
        }
        self.effort += 1;
        let (age, is_probationary) =
            (header.writes_before(self.sequence()), place.slot.recency().rank().is_probationary());
        // Half of the probationary items are older than this, so one of them will be found.
        if is_probationary && age < self.private.get(PrivateField::ProbationItems) / 2 {
            return false;
        }
        if age <= JUST_WRITTEN && self.evictor.just_written_spared < 4 * JUST_WRITTEN {
            self.evictor.just_written_spared += 1;
            return false;
        }
        let is_overdue =
            is_probationary && age > MAX_PROBATION_AGE * self.private.get(PrivateField::UsedSlots);
        let goes = is_overdue || self.loses_lottery(header.bytes() as u64);
        if goes {
            self.evict(entry, now);
        }
        goes
    }

    /// A small item saves as many misses as a large one for less memory. So one
    /// below the pivot, the size that the typical byte belongs to, goes only
    /// with a chance in proportion. Where all are alike, all go.
    fn loses_lottery(&mut self, bytes: u64) -> bool {
        let (mean_bytes, weighted_mean_bytes) = self.mean_sizes();
        let pivot = weighted_mean_bytes.clamp(mean_bytes, MAX_PIVOT * mean_bytes);
        self.evictor.lottery += bytes.clamp(pivot / MAX_ODDS, pivot);
        let loses = self.evictor.lottery >= pivot;
        self.evictor.lottery %= pivot;
        loses
    }

    fn evict(&mut self, entry @ IndexedItem { place, header }: IndexedItem<'m>, now: UnixTime) {
        let (recency, class) = (place.slot.recency(), self.slabs.class(header.class()));
        class.add(ClassField::Evictions, 1);
        class.add(ClassField::EvictedUnfetched, usize::from(!recency.was_fetched()));
        class.set(ClassField::EvictedIdle, recency.idle_seconds(now).into());
        let hash = self.hash_at(place.slot.item());
        if recency.rank().is_probationary() {
            self.leave_ghost(hash);
        }
        if let Some(watcher) = &mut self.eviction_watcher {
            watcher(self.outgoing.key(header), self.outgoing.summary(header, 0, recency), now);
        }
        self.remove(entry);
    }
}
