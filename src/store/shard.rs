//! One shard as its owner sees it: finding, removing and flushing. Its other jobs are in
//! `write.rs`, `reclaim/`, `consistency/` and `flash/`.

use super::Store;
use super::alloc::slabs::Slabs;
use super::consistency::lease::{self, Grant, Holders, Leases, Token};
use super::consistency::prefix_filter::PrefixFilter;
use super::consistency::watermarks::{MAX_LIVE_SPAN, Watermarks};
use super::flash::FlashTier;
use super::format::item::{Item, ItemHeader, Kind, Scratch, State, Summary};
use super::format::layout::{ClassField, PrivateField, PublishedField};
use super::format::mapping::{Memory, Offset, Record};
use super::history::{Removals, Source, Timeline};
use super::index::{Index, Place, Slot};
use super::key::{Key, KeyHash, ShardId};
use super::reclaim::ITEM_EFFORT;
use super::reclaim::eviction::Evictor;
use super::reclaim::index_pages::Retirement;
use super::reclaim::maintenance::Maintenance;
use crate::base::time::{Moment, UnixTime};

/// A callback that gets the key and summary of each live item that is evicted.
pub type EvictionWatcher = Box<dyn FnMut(&[u8], Summary, UnixTime)>;

/// The one writer of a shard. Every key passed in must belong to it, and
/// `now` must never go back.
pub struct Shard<'m> {
    pub(super) store: &'m Store,
    pub(super) id: ShardId,
    pub(super) memory: Memory<'m>,
    pub(super) private: Record<'m, PrivateField>,
    pub(super) watermarks: Watermarks<'m>,
    /// Made when it is first needed.
    pub(super) prefix_filter: Option<PrefixFilter>,
    pub(super) index: Index<'m>,
    pub(super) slabs: Slabs<'m>,
    pub(super) maintenance: Maintenance,
    pub(super) evictor: Evictor,
    pub(super) flash: Box<FlashTier<'m>>,
    pub(super) retirement: Retirement,
    pub(super) removals: Removals,
    pub(super) timeline: Timeline,
    /// Rises with the work of reclaiming memory, so that callers can bound it.
    pub(super) effort: usize,
    pub(super) chosen_chunks: Vec<(Offset, KeyHash)>,
    /// Holds what was last read from the mapping.
    pub(super) outgoing: Scratch,
    /// Holds the item being written.
    pub(super) incoming: Scratch,
    pub eviction_watcher: Option<EvictionWatcher>,
}

/// An item in the index.
#[derive(Clone, Copy)]
pub(super) struct IndexedItem<'m> {
    pub place: Place<'m>,
    pub header: ItemHeader,
}

impl<'m> Shard<'m> {
    pub(super) fn new(store: &'m Store, id: ShardId) -> Self {
        let memory = store.mapping.memory();
        Self {
            store,
            id,
            memory,
            private: store.layout.private(memory, id),
            watermarks: Watermarks::new(store, id),
            prefix_filter: None,
            index: Index::new(store, id),
            slabs: Slabs::new(store, id),
            maintenance: Maintenance::default(),
            evictor: Evictor::default(),
            flash: Box::new(FlashTier::new(store, id)),
            retirement: Retirement::default(),
            removals: Removals::new(&store.config),
            timeline: Timeline::default(),
            effort: 0,
            chosen_chunks: Vec::new(),
            outgoing: Scratch::default(),
            incoming: Scratch::default(),
            eviction_watcher: None,
        }
    }

    /// Sets up a shard whose part of the mapping is zero.
    pub(super) fn format(store: &'m Store, id: ShardId, first_sequence: u64) {
        Self::new(store, id).changing(|shard| {
            shard.private.set(PrivateField::NextSequence, first_sequence);
            shard.watermarks.raise_flush_watermark(first_sequence);
            let _ = shard.slabs.draw_reserved_page() || shard.slabs.draw_stub_page();
            let page = shard.slabs.take_page_for_index();
            shard.index.format(page.expect("the pool has a page for every empty shard"));
        });
    }

    /// The item's summary. Does not count as a hit. Like every operation, it frees a dead item.
    #[inline]
    pub fn peek(&mut self, key: Key, now: UnixTime) -> Option<Summary> {
        self.find_visible(key, now).map(|(_, summary)| summary)
    }

    /// A copy of the item, even a deleted one. Does not count as a hit. A value on flash is absent
    /// unless it has been [fetched](Self::fetch_value).
    pub fn copy(&mut self, key: Key, now: UnixTime) -> Option<Item<'_>> {
        let (entry, cas) = self.find_alive(key, now)?;
        let summary = self.outgoing.summary(entry.header, cas, entry.place.slot.recency());
        let value = value_of((key, entry), self.memory, &mut self.outgoing, &self.flash)?;
        Some(Item { value, summary })
    }

    pub fn record_hit(&mut self, key: Key, now: UnixTime) {
        if let Some((entry, _)) = self.find_visible(key, now) {
            entry.place.record_hit(now);
        }
    }

    /// Raises the eviction rank of an item that a client has shown interest in without reading it.
    pub fn keep_warm(&mut self, key: Key, now: UnixTime) {
        if let Some((entry, _)) = self.find_visible(key, now) {
            entry.place.change_recency(entry.place.slot.recency().warmed());
        }
    }

    /// Changes what is not part of an item's value, and so keeps its CAS value.
    pub fn amend(&mut self, key: Key, state: State, expires: UnixTime, now: UnixTime) {
        if let Some((entry, _)) = self.find_visible(key, now) {
            self.update_state(entry, state, expires);
        }
    }

    /// At time `at`, kills all that was stored or leased before. Replaces a pending flush.
    pub fn flush(&mut self, at: UnixTime, source: Source, now: UnixTime) {
        self.apply_due_flush(now);
        if at <= now {
            self.removals.add_range(&[], self.sequence(), source, now);
            self.flush_now();
        } else {
            self.removals.expect_flush(source);
            self.watermarks.post_flush(Some(at));
        }
    }

    #[inline]
    pub(super) fn apply_due_flush(&mut self, now: UnixTime) {
        if self.watermarks.flush_is_due(now) {
            let at = self.watermarks.pending_flush().unwrap_or(now);
            self.removals.add_delayed_flush(self.sequence(), at);
            self.flush_now();
        }
    }

    fn flush_now(&mut self) {
        lease::void_up_to(self.published(), lease::tick(self.published(), Moment::default()));
        self.watermarks.raise_flush_watermark(self.sequence());
        self.watermarks.post_flush(None);
        self.start_sweep();
    }

    pub(super) fn published(&self) -> Record<'m, PublishedField> {
        self.store.layout.published(self.memory, self.id)
    }

    /// The number that the next write will get.
    #[inline]
    pub(super) fn sequence(&self) -> u64 {
        self.private.get(PrivateField::NextSequence)
    }

    #[inline]
    pub(super) fn take_sequence(&mut self, now: UnixTime) -> u64 {
        let sequence = self.sequence();
        self.timeline.note_write(sequence, now);
        self.private.add(PrivateField::NextSequence, 1);
        if sequence - self.watermarks.flush_watermark() > MAX_LIVE_SPAN {
            self.watermarks.raise_flush_watermark(sequence - MAX_LIVE_SPAN / 2);
            self.start_sweep();
        }
        sequence
    }

    /// The key's item, unless it is dead or deleted.
    #[inline]
    pub(super) fn find_visible(
        &mut self,
        key: Key,
        now: UnixTime,
    ) -> Option<(IndexedItem<'m>, Summary)> {
        let (entry, cas) = self.find_alive(key, now)?;
        let summary = self.outgoing.summary(entry.header, cas, entry.place.slot.recency());
        (summary.state.kind != Kind::Deleted).then_some((entry, summary))
    }

    /// The key's item and its CAS value. Every operation on a key starts here.
    #[inline]
    pub(super) fn find_alive(&mut self, key: Key, now: UnixTime) -> Option<(IndexedItem<'m>, u64)> {
        self.apply_due_flush(now);
        let entry = self.find(key)?;
        let cas = self.watermarks.cas_if_alive(entry.header, || key.bytes, now);
        let cas = cas.filter(|_| !self.has_lost_value(&entry));
        if cas.is_none() {
            self.free_dead(entry, now);
        }
        Some((entry, cas?))
    }

    #[inline]
    pub fn trim_scratch(&mut self, max_bytes: usize) {
        self.outgoing.trim_to(max_bytes);
        self.incoming.trim_to(max_bytes);
    }

    /// Leaves the item in `outgoing`, as far as the end of its key.
    #[inline]
    pub(super) fn find(&mut self, key: Key) -> Option<IndexedItem<'m>> {
        let search = self.index.table.bucket(key.hash).find(key.hash, usize::MAX, |slot| {
            let header = ItemHeader::read(self.memory, slot.item())?;
            let stored_key = self.outgoing.load_key(self.memory, slot.item(), header)?;
            (stored_key == key.bytes).then_some(header)
        });
        search.found().map(|(place, header)| IndexedItem { place, header })
    }

    /// The entry of the item that starts in this chunk.
    pub(super) fn locate(&self, first_chunk: Offset, hash: KeyHash) -> IndexedItem<'m> {
        self.try_locate(first_chunk, hash).expect("every stored item is in the index")
    }

    pub(super) fn try_locate(&self, first_chunk: Offset, hash: KeyHash) -> Option<IndexedItem<'m>> {
        let bucket = self.index.table.bucket(hash);
        let search =
            bucket.find(hash, usize::MAX, |slot| (slot.item() == first_chunk).then_some(()));
        search.found().map(|(place, ())| self.entry(place))
    }

    /// Leaves the item in `outgoing`, as far as the end of its key.
    pub(super) fn hash_at(&mut self, first_chunk: Offset) -> KeyHash {
        stored_hash(self.store, &mut self.outgoing, first_chunk)
    }

    #[inline]
    pub(super) fn entry(&self, place: Place<'m>) -> IndexedItem<'m> {
        let header =
            ItemHeader::read(self.memory, place.slot.item()).expect("slots point into the mapping");
        IndexedItem { place, header }
    }

    #[inline]
    pub(super) fn has_lost_value(&self, IndexedItem { place, header }: &IndexedItem) -> bool {
        self.store.extents().has_lost(*header, place.slot.item())
    }

    #[inline]
    pub(super) fn is_dead(
        &mut self,
        entry @ IndexedItem { place, header }: &IndexedItem,
        now: UnixTime,
    ) -> bool {
        if self.has_lost_value(entry) {
            return true;
        }
        let Some(sequence) = self.watermarks.sequence_if_current(*header, now) else { return true };
        let prefixes = &self.watermarks.prefixes;
        prefixes.may_kill(sequence) && {
            let filter = self.prefix_filter.get_or_insert_with(|| PrefixFilter::of(*prefixes));
            let key = self.outgoing.load_key(self.memory, place.slot.item(), *header);
            key.is_some_and(|key| filter.may_match(prefixes, key) && prefixes.kill(key, sequence))
        }
    }

    pub(super) fn update_state(&mut self, entry: IndexedItem<'m>, state: State, expires: UnixTime) {
        let header = entry.header.with(state, expires);
        let Place { bucket, slot, .. } = entry.place;
        self.changing(|shard| {
            bucket.seqlock().write(|| header.write(shard.memory, slot.item()));
            shard.count_out(entry.header, slot);
            shard.count_in(header, slot);
        });
    }

    pub(super) fn free_dead(&mut self, dead: IndexedItem<'m>, now: UnixTime) {
        if dead.header.state().kind != Kind::Deleted {
            if self.has_lost_value(&dead) && dead.header.expires() > now {
                self.note_eviction(dead, now);
                return self.remove(dead);
            }
            self.note_death(&dead, now);
            let (class, recency) =
                (self.slabs.class(dead.header.class()), dead.place.slot.recency());
            class.add(ClassField::Reclaimed, 1);
            class.add(ClassField::ReclaimedUnfetched, usize::from(!recency.was_fetched()));
        }
        self.remove(dead);
    }

    pub(super) fn remove(&mut self, entry: IndexedItem<'m>) {
        self.changing(|shard| {
            shard.index.remove(entry.place);
            shard.count_out(entry.header, entry.place.slot);
            shard.slabs.free(entry.place.slot.item());
        });
        self.effort += ITEM_EFFORT;
    }

    /// Frees an item once its slot leads to another, which has yet to be counted in.
    #[inline]
    pub(super) fn replace_slot(&mut self, IndexedItem { place, header }: IndexedItem, slot: Slot) {
        place.bucket.seqlock().write(|| place.set(slot));
        self.count_out(header, place.slot);
        self.slabs.free(place.slot.item());
    }
}

/// The owner's part in leases.
impl Shard<'_> {
    pub fn lease(&mut self, key: Key, holders: Holders, now: Moment) -> Grant {
        self.apply_due_flush(now.seconds());
        Leases::of(self.store, key.hash).claim(
            holders,
            self.watermarks.prefixes.lease_watermark(key.bytes),
            now,
        )
    }

    pub fn accepts(&mut self, key: Key, holders: Holders, token: Token, now: Moment) -> bool {
        self.apply_due_flush(now.seconds());
        Leases::of(self.store, key.hash).accepts(
            holders,
            token,
            self.watermarks.prefixes.lease_watermark(key.bytes),
        )
    }

    /// Must follow a write that leaves an item, and precede one that leaves none.
    #[inline]
    pub fn void_leases(&mut self, key: Key) {
        Leases::of(self.store, key.hash).void_all();
    }

    /// Voids a lease that one client holds, and leaves those that many share.
    pub fn void_sole_lease(&mut self, key: Key) {
        Leases::of(self.store, key.hash).void_sole();
    }

    /// Takes the place of [`Self::void_leases`] after a fill by one of many holders.
    pub fn mark_filled(&mut self, key: Key) {
        Leases::of(self.store, key.hash).mark_filled();
    }
}

/// An item's value: a copy in `scratch`, or what has been fetched from flash.
pub(super) fn value_of<'a>(
    (key, IndexedItem { place, header }): (Key, IndexedItem),
    memory: Memory,
    scratch: &'a mut Scratch,
    flash: &'a FlashTier,
) -> Option<&'a [u8]> {
    if header.is_stub() {
        return flash.fetched_value(key.hash, header.read_pointer(memory, place.slot.item())?);
    }
    scratch.load(memory, place.slot.item(), header)?;
    Some(scratch.value(header))
}

/// The hash of the key of an item that its owner knows to be there.
pub(super) fn stored_hash(store: &Store, scratch: &mut Scratch, first_chunk: Offset) -> KeyHash {
    let memory = store.mapping.memory();
    let key = ItemHeader::read(memory, first_chunk)
        .and_then(|header| scratch.load_key(memory, first_chunk, header));
    store.key(key.expect("items lie in the mapping")).hash
}
