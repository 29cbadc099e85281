//! Which items go when memory is short: S3-FIFO without its queues, tuned to the load.
//!
//! A new item is *probationary*, and such items come due in the order of their writes. One that was
//! hit enough is then promoted to *main*. Any other is evicted, and leaves a ghost by which it skips
//! probation next time. Main items cool until they are hit again or evicted.
//!
//! The [`Policy`] says how much memory probation gets, whether one hit is enough, and which sizes
//! stay longer. The [`Tuner`](tuner::Tuner) adjusts it by the misses of keys in the [`EvictionSample`].
//!
//! An item's rank is three bits of its slot, and two hands circle the index, one for each kind.
//! They take no notice of size classes: compaction moves pages to wherever the survivors need them.

mod accounting;
mod clock;
mod evictor;
mod ghosts;
mod intake;
mod miniature;
mod policy;
mod probation;
mod returns;
mod sample;
mod tuner;
mod yields;

use crate::base::time::UnixTime;
use crate::store::format::item::Kind;
use crate::store::format::layout::{ClassField, PrivateField};
use crate::store::history::{Cause, Removal, Source};
use crate::store::index::Rank;
use crate::store::key::KeyHash;
use crate::store::shard::{IndexedItem, Shard};
pub(in crate::store) use evictor::Evictor;
use evictor::Held;
pub(in crate::store) use miniature::{Miniature, SampledItem};
use policy::Policy;
pub(in crate::store) use sample::EvictionSample;

/// An item is spared for this many writes to the shard, since its client may be about to read it.
const JUST_WRITTEN: u64 = 4;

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
        if self.evictor.is_probations_turn(self.probation_share()) {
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
        if self.evictor.promotes(entry.place.slot.recency().rank()) {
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
            self.free_dead(entry, now);
            self.evictor.end_search();
        }
        is_dead
    }

    pub(in crate::store) fn evict(&mut self, entry: IndexedItem<'m>, now: UnixTime) {
        let IndexedItem { place, header } = entry;
        let (recency, class) = (place.slot.recency(), self.slabs.class(header.class()));
        class.add(ClassField::Evictions, 1);
        class.add(ClassField::EvictedUnfetched, usize::from(!recency.was_fetched()));
        class.set(ClassField::EvictedIdle, recency.idle_seconds(now).into());
        let hash = self.note_eviction(entry, now);
        if recency.is_probationary() && self.uses_ghosts() {
            self.leave_ghost(hash);
        }
        self.evictor.count_eviction(self.sample(), hash, recency.rank(), header.bytes());
        self.remove(entry);
    }

    /// Tells `why` and any watcher of an eviction from memory or from flash. Returns the key's hash.
    #[inline]
    pub(in crate::store) fn note_eviction(
        &mut self,
        IndexedItem { place, header }: IndexedItem,
        now: UnixTime,
    ) -> KeyHash {
        let (hash, recency) = (self.hash_at(place.slot.item()), place.slot.recency());
        let cause = Cause::Evicted { was_fetched: recency.was_fetched() };
        self.removals.add(hash, Removal { cause, at: now, source: Source::UNKNOWN }, now);
        if let Some(watcher) = &mut self.eviction_watcher {
            watcher(self.outgoing.key(header), self.outgoing.summary(header, 0, recency), now);
        }
        hash
    }

    #[cold]
    fn tick(&mut self) {
        let record = self.store.layout.policy(self.memory, self.id);
        let held = Held {
            items: self.private.get(PrivateField::UsedSlots),
            bytes: self.private.get(PrivateField::SlotBytes),
            probation_share: self.probation_share(),
            band_shares: self.band_shares(),
        };
        // Not loaded any sooner, since until a takeover ends it is the old process's.
        self.evictor.tick(Policy::load(record), self.sample(), &held);
        self.evictor.policy.save(record);
    }

    #[inline]
    fn sample(&self) -> &'m EvictionSample {
        &self.store.samples[self.id.0]
    }
}
