//! The work of one thread of a copy: one shard of the target, from the shards that overlap it.

use std::time::Duration;

use super::cutoff::{Score, cutoff, kept_flash};
use super::listing::{Listed, Listing, Mark};
use crate::base::time::{Moment, UnixTime};
use crate::store::consistency::prefixes::PrefixDelete;
use crate::store::consistency::watermarks::{MAX_LIVE_SPAN, Watermarks};
use crate::store::format::item::{Attributes, Kept, Scratch};
use crate::store::format::layout::{PrivateField, PublishedField};
use crate::store::history::Source;
use crate::store::index::Table;
use crate::store::key::{Key, ShardId, overlapping};
use crate::store::shard::Shard;
use crate::store::write::Refusal;
use crate::store::{FlashTuning, Store};

/// How often a write is tried before it is left to the next pass.
const ATTEMPTS: usize = 64;
/// This part of the target's pages is kept for stubs and small items. Eviction would take them first.
const COMPACT_RESERVE_DIVISOR: usize = 32;
/// And so many more for each shard, which evicts before the pool is empty.
const SHARD_RESERVE_PAGES: usize = 20;

/// What has been copied into one shard of the target.
pub struct Part<'m> {
    source: &'m Store,
    target: &'m Store,
    id: ShardId,
    origins: Vec<Origin>,
    clock_error: Duration,
}

/// One shard of the source, and how far it has been copied.
struct Origin {
    id: ShardId,
    /// Of each bucket, when it was last copied whole.
    marks: Vec<Mark>,
    flush_watermark: u64,
    /// Its sequence number when the copy began.
    first_sequence: u64,
    /// The target has no item that a prefix delete up to this stamp has killed.
    prefix_stamp: u64,
    /// Older items with a lower score are left out.
    cutoff: Score,
}

/// A [`Part`] at work, on its thread.
struct Copier<'m> {
    source: &'m Store,
    shard: Shard<'m>,
    scratch: Scratch,
    kept_flash: Option<FlashTuning>,
    clock_error: Duration,
    now: UnixTime,
    source_now: UnixTime,
}

impl<'m> Part<'m> {
    pub fn new(
        source: &'m Store,
        (target, id): (&'m Store, ShardId),
        first_own_sequence: u64,
        clock_error: Duration,
        now: Moment,
    ) -> Self {
        // An item keeps its CAS value as its sequence number, so it takes no more room than before.
        let shard = Shard::new(target, id);
        shard.published().set(PublishedField::FirstOwnSequence, first_own_sequence);
        shard.private.set(PrivateField::NextSequence, first_own_sequence);
        let lowest = first_own_sequence.saturating_sub(MAX_LIVE_SPAN / 2);
        shard.watermarks.raise_flush_watermark(lowest);
        let origin = |id| Origin {
            id,
            marks: Vec::new(),
            flush_watermark: Watermarks::new(source, id).flush_watermark(),
            first_sequence: source
                .layout
                .private(source.mapping.memory(), id)
                .get(PrivateField::NextSequence),
            prefix_stamp: Watermarks::new(source, id).prefixes.last_stamp(),
            cutoff: cutoff((source, id), target, (now + clock_error).seconds()),
        };
        let ids = overlapping(id.0, target.layout.shards, source.layout.shards).map(ShardId);
        Self { source, target, id, origins: ids.map(origin).collect(), clock_error }
    }

    /// Returns how many buckets had changed.
    pub fn pass(&mut self, now: Moment) -> usize {
        let mut copier = self.copier(now);
        self.sweep_deleted_prefixes(&mut copier);
        let pass = |origin: &mut Origin| {
            if origin.notice_flush(self.source) {
                origin.marks.clear();
            }
            copier.copy_changes(origin)
        };
        self.origins.iter_mut().map(pass).sum()
    }

    pub fn finish(&mut self, now: Moment) {
        let (source, mut copier) = (self.source, self.copier(now));
        // Clients are waiting, so a late flush also costs the few items that were written after it.
        if self.origins.iter_mut().any(|origin| origin.notice_flush(source)) {
            copier.shard.flush(copier.now, Source::UNKNOWN, copier.now);
        } else {
            for origin in &mut self.origins {
                copier.copy_changes(origin);
            }
        }
        let mut shard = copier.shard;
        for &Origin { id, .. } in &self.origins {
            shard.import_hold_offs((source, id), self.clock_error, now);
            // A token cannot be moved to another time.
            if self.clock_error.is_zero() {
                shard.import_leases(source, id, now);
            }
        }
        let pending =
            self.origins.iter().filter_map(|it| Watermarks::new(source, it.id).pending_flush());
        shard.watermarks.post_flush(pending.min().map(|at| set_back(at, self.clock_error)));
        for delete in self.prefix_deletes(shard.sequence()) {
            add_prefix_delete(&mut shard, delete, now.seconds());
        }
        shard.note_alive(now.max(source.alive_at() - self.clock_error));
    }

    /// Leaves few for the end, when clients wait.
    fn sweep_deleted_prefixes(&mut self, Copier { shard, now, .. }: &mut Copier) {
        let last_stamp =
            |origin: &Origin| Watermarks::new(self.source, origin.id).prefixes.last_stamp();
        let stamps: Vec<_> = self.origins.iter().map(last_stamp).collect();
        let mut late = self.prefix_deletes(shard.sequence());
        late.retain(|delete| delete.watermark > 0);
        for delete in &mut late {
            // Leases are carried over at the end, and their stamps with them.
            delete.stamp = 0;
            add_prefix_delete(shard, *delete, *now);
        }
        if !late.is_empty() {
            shard.settle_prefix_deletes(*now);
        }
        self.origins.iter_mut().zip(stamps).for_each(|(origin, stamp)| origin.prefix_stamp = stamp);
    }

    /// Oldest first. One whose items the target does not have only voids leases. Any other kills every
    /// copied item with its prefix, since those of different shards have no common order.
    fn prefix_deletes(&self, first_own_sequence: u64) -> Vec<PrefixDelete> {
        let mut deletes = Vec::new();
        for origin in &self.origins {
            let prefixes = Watermarks::new(self.source, origin.id).prefixes;
            deletes.extend(prefixes.all().map(|mut delete| {
                let is_late = delete.watermark > 0 && delete.stamp > origin.prefix_stamp;
                delete.watermark = if is_late { first_own_sequence } else { 0 };
                delete.stamp = if self.clock_error.is_zero() { delete.stamp } else { 0 };
                delete
            }));
        }
        deletes.sort_unstable_by_key(|delete| delete.stamp);
        deletes
    }

    fn copier(&self, now: Moment) -> Copier<'m> {
        Copier {
            source: self.source,
            shard: Shard::new(self.target, self.id),
            scratch: Scratch::default(),
            kept_flash: kept_flash(self.source, self.target),
            clock_error: self.clock_error,
            now: now.seconds(),
            source_now: (now + self.clock_error).seconds(),
        }
    }
}

impl Origin {
    /// Whether it has been flushed, or emptied after a crash, since the last call.
    fn notice_flush(&mut self, source: &Store) -> bool {
        let watermark = Watermarks::new(source, self.id).flush_watermark();
        std::mem::replace(&mut self.flush_watermark, watermark) != watermark
    }
}

impl Copier<'_> {
    fn copy_changes(&mut self, origin: &mut Origin) -> usize {
        let (table, mut changed) = (Table::new(self.source, origin.id), 0);
        origin.marks.resize(table.len(), Mark::default());
        for number in 0..origin.marks.len() {
            let mark = Mark::of(table.numbered(number));
            if mark != Some(origin.marks[number]) {
                let is_whole = self.copy_bucket(origin, number).is_some();
                origin.marks[number] = mark.filter(|_| is_whole).unwrap_or_default();
                changed += 1;
                self.release_pages();
            }
        }
        self.release_pages();
        changed
    }

    /// Another part's write may be waiting for them.
    fn release_pages(&mut self) {
        while self.shard.slabs.quota.is_exceeded() {
            self.shard.maintain(self.now);
        }
    }

    /// Leaves the target with no item of the bucket's range that the bucket did not have when it was
    /// read. Returns `None` if it could not be read, or if some of its items are missing.
    fn copy_bucket(&mut self, origin: &Origin, number: usize) -> Option<()> {
        let mut listing =
            Listing::read((self.source, origin.id), number, &mut self.scratch, self.source_now)?;
        listing.items.retain_mut(|item| {
            item.pointer.take_if(|_| self.kept_flash.is_none());
            item.pointer.is_some() || !item.header.is_stub()
        });
        let first_new_serial = Watermarks::new(self.source, origin.id).cas(origin.first_sequence);
        let mut missing: Vec<_> = listing.items.iter().collect();
        self.remove_outdated(&listing, (origin.id, number), &mut missing);
        let (pool, shards) = (self.shard.store.pool(), self.shard.store.layout.shards);
        let reserve = pool.limit() / COMPACT_RESERVE_DIVISOR + shards * SHARD_RESERVE_PAGES;
        let has_room = pool.available() > reserve;
        missing.retain(|item| {
            let score = Score::of(item, self.kept_flash, self.source_now);
            self.shard.store.shard_of(listing.key(item).hash) == self.shard.id
                && (item.serial >= first_new_serial || score >= origin.cutoff)
                && (has_room || score.is_compact)
        });
        missing.into_iter().try_for_each(|item| self.copy_item(&listing, item))
    }

    /// Removes what the target has of the bucket's range, but for exact copies, which leave `missing`.
    fn remove_outdated(
        &mut self,
        listing: &Listing,
        (id, number): (ShardId, usize),
        missing: &mut Vec<&Listed>,
    ) {
        let mut outdated = Vec::new();
        for place in
            self.shard.index.table.covering(number, listing.bits).flat_map(|it| it.places())
        {
            let (header, hash) =
                (self.shard.entry(place).header, self.shard.hash_at(place.slot.item()));
            if self.source.shard_of(hash) != id
                || hash.bucket_bits() % (1 << listing.bits) != number
            {
                continue;
            }
            let copied = missing.iter().position(|item| {
                item.serial > self.shard.watermarks.flush_watermark()
                    && header.writes_before(item.serial) == 0
                    && listing.key(item).bytes == self.shard.outgoing.key(header)
                    && (header.state(), header.expires())
                        == (item.summary.state, self.expiry_for(item))
                    && header.is_stub() == item.header.is_stub()
                    && header.read_pointer(self.shard.memory, place.slot.item()) == item.pointer
            });
            match copied {
                Some(index) => drop(missing.swap_remove(index)),
                None => outdated.push((place.slot.item(), hash)),
            }
        }
        for (first_chunk, hash) in outdated {
            self.shard.remove(self.shard.locate(first_chunk, hash));
        }
    }

    fn copy_item(&mut self, listing: &Listing, item: &Listed) -> Option<()> {
        let (summary, sequence) = (item.summary, self.sequence_for(item));
        let attributes = Attributes {
            flags: summary.flags,
            expires: self.expiry_for(item),
            state: summary.state,
            cas: (summary.cas != sequence).then_some(summary.cas),
        };
        let (key, shard) = (listing.key(item), &mut self.shard);
        let value = listing.value(item, &mut self.scratch)?;
        let kept = match summary.is_on_flash {
            true => Kept::Length(summary.value_bytes),
            false => Kept::Value(value),
        };
        let composed = match item.pointer {
            // Its extent has been freed and filled again since the pass began.
            Some(pointer) if !shard.store.extents().holds(pointer) => return None,
            Some(pointer) => shard.incoming.compose_with_pointer(
                key.bytes,
                (kept, pointer),
                attributes,
                sequence,
            ),
            None => shard.incoming.compose_around(key.bytes, value, attributes, sequence),
        };
        let mut outcomes =
            (0..ATTEMPTS).map(|_| shard.install(key, composed, sequence, None, self.now));
        if outcomes.find(|outcome| *outcome != Err(Refusal::NotYet))?.is_ok() {
            self.restore_recency(key, item);
        }
        Some(())
    }

    fn restore_recency(&mut self, key: Key, item: &Listed) {
        let Some(entry) = self.shard.find(key) else { return };
        let recency = item.summary.recency.moved_in_time(self.source_now, self.now);
        let slot = entry.place.slot.with_recency(recency);
        self.shard.changing(|shard| {
            shard.count_out(entry.header, entry.place.slot);
            entry.place.set(slot);
            shard.count_in(entry.header, slot);
        });
    }

    /// A very old item gets a later number, and keeps its CAS value apart. That number does not
    /// tell it from another write of its key.
    fn sequence_for(&self, item: &Listed) -> u64 {
        item.serial.max(self.shard.watermarks.flush_watermark())
    }

    fn expiry_for(&self, item: &Listed) -> UnixTime {
        set_back(item.summary.expires, self.clock_error)
    }
}

fn add_prefix_delete(shard: &mut Shard, delete: PrefixDelete, now: UnixTime) {
    while shard.add_prefix_delete(delete).is_err() {
        shard.sweep_whole(now);
    }
}

fn set_back(time: UnixTime, by: Duration) -> UnixTime {
    if time == UnixTime::NEVER { time } else { (Moment::from(time) - by).seconds() }
}
