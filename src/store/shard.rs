//! One shard as its owner sees it: finding, removing, flushing and tidying.
//! `write.rs` stores items and `eviction.rs` makes room for them.

use std::iter::Sum;

use super::Store;
use super::class::PAGE_BYTES;
use super::horizon::{Horizon, MAX_LIVE_SPAN};
use super::index::{Index, Place};
use super::item::{self, Header, Item, Scratch, UnixTime};
use super::key::{Key, KeyHash, ShardId};
use super::layout::PrivateField;
use super::mapping::{Memory, Offset, Record};
use super::slabs::Slabs;

/// About 300 items, or some tens of microseconds.
const SWEEP_STEP_BUCKETS: usize = 64;

/// The one writer of a shard. Every key passed in must belong to it, and
/// `now` must never go back.
pub struct Shard<'m> {
    pub(super) store: &'m Store,
    pub(super) memory: Memory<'m>,
    pub(super) private: Record<'m, PrivateField>,
    pub(super) horizon: Horizon<'m>,
    pub(super) index: Index<'m>,
    pub(super) slabs: Slabs<'m>,
    /// Holds what was last read from the mapping.
    pub(super) outgoing: Scratch,
    /// Holds the item being written.
    pub(super) incoming: Scratch,
}

/// An item in the index.
#[derive(Clone, Copy)]
pub(super) struct Entry<'m> {
    pub place: Place<'m>,
    pub header: Header,
}

impl<'m> Shard<'m> {
    pub(super) fn new(store: &'m Store, id: ShardId) -> Self {
        let memory = store.mapping.memory();
        Self {
            store,
            memory,
            private: store.layout.private(memory, id),
            horizon: Horizon::new(store, id),
            index: Index::new(store, id),
            slabs: Slabs::new(store, id),
            outgoing: Scratch::default(),
            incoming: Scratch::default(),
        }
    }

    /// Sets up a shard in a new mapping.
    pub(super) fn format(store: &'m Store, id: ShardId) {
        let mut shard = Self::new(store, id);
        // From 1, so that no CAS value is 0.
        shard.private.set(PrivateField::NextSequence, 1);
        shard.slabs.draw_reserved_page();
        let page = shard.slabs.take_spare_page();
        shard.index.format(page.expect("a new pool has pages for every shard"));
    }

    /// Unlike a reader's, this always has an answer, and frees a dead item.
    pub fn get(&mut self, key: Key, now: UnixTime) -> Option<Item<'_>> {
        let (entry, cas) = self.find_alive(key, now)?;
        entry.place.record_hit();
        self.outgoing.load(self.memory, entry.place.slot.item(), entry.header)?;
        Some(self.outgoing.item(entry.header, cas))
    }

    /// Gives the item a new expiry time, and returns whether there was one.
    pub fn touch(&mut self, key: Key, expires: UnixTime, now: UnixTime) -> bool {
        let Some((Entry { place, .. }, _)) = self.find_alive(key, now) else {
            return false;
        };
        place.bucket.version().write(|| item::set_expires(self.memory, place.slot.item(), expires));
        place.record_hit();
        true
    }

    /// Returns whether there was a live item.
    pub fn delete(&mut self, key: Key, now: UnixTime) -> bool {
        let found = self.find_alive(key, now);
        if let Some((entry, _)) = found {
            self.remove(entry);
            self.slabs.return_spare_pages();
        }
        found.is_some()
    }

    /// Frees the key's item if it is dead.
    pub fn reap(&mut self, key: Key, now: UnixTime) {
        self.find_alive(key, now);
    }

    /// At time `at`, kills all that was stored before. Replaces a pending flush.
    pub fn flush(&mut self, at: UnixTime, now: UnixTime) {
        self.apply_due_flush(now);
        if at <= now {
            self.flush_now();
        } else {
            self.horizon.post_flush(Some(at));
        }
    }

    /// Has [`Self::tidy`] look at every item and free the dead ones.
    pub fn start_sweep(&mut self) {
        let under_way = self.private.get(PrivateField::SweepCursor) != 0;
        self.private.set(PrivateField::SweepPasses, 1 + u64::from(under_way));
    }

    /// Whether [`Self::tidy`] should be called soon. Otherwise, once a second will do.
    #[inline]
    pub fn is_untidy(&self) -> bool {
        self.private.get(PrivateField::SweepPasses) != 0 || self.slabs.owes_pages()
    }

    /// Does one bounded step of background work.
    pub fn tidy(&mut self, now: UnixTime) {
        self.apply_due_flush(now);
        self.outgoing.trim();
        self.incoming.trim();
        self.sweep_step(now);
        if self.slabs.owes_pages() {
            self.empty_oldest_page(now);
        }
        self.slabs.return_spare_pages();
    }

    fn sweep_step(&mut self, now: UnixTime) {
        if self.private.get(PrivateField::SweepPasses) == 0 {
            return;
        }
        // A split only moves items to a later bucket, so none escapes the cursor.
        let start = self.private.get(PrivateField::SweepCursor) as usize;
        let end = self.index.table.len().min(start + SWEEP_STEP_BUCKETS);
        for number in start..end {
            let bucket = self.index.table.numbered(number);
            bucket.all_slots().for_each(|slot| self.memory.prefetch(slot.item()));
            loop {
                let mut entries = bucket.places().map(|place| self.entry(place));
                match entries.find(|entry| self.is_dead(entry, now)) {
                    Some(dead) => self.reclaim(dead),
                    None => break,
                }
            }
        }
        let finished = end == self.index.table.len();
        self.private.set(PrivateField::SweepCursor, if finished { 0 } else { end as u64 });
        self.private.subtract(PrivateField::SweepPasses, usize::from(finished));
    }

    #[inline]
    fn apply_due_flush(&mut self, now: UnixTime) {
        if self.horizon.flush_is_due(now) {
            self.flush_now();
        }
    }

    fn flush_now(&mut self) {
        self.horizon.raise_floor(self.sequence());
        self.horizon.post_flush(None);
        self.start_sweep();
    }

    /// The number that the next write will get.
    #[inline]
    pub(super) fn sequence(&self) -> u64 {
        self.private.get(PrivateField::NextSequence)
    }

    #[inline]
    pub(super) fn take_sequence(&mut self) -> u64 {
        let sequence = self.sequence();
        self.private.add(PrivateField::NextSequence, 1);
        if sequence - self.horizon.floor() > MAX_LIVE_SPAN {
            self.horizon.raise_floor(sequence - MAX_LIVE_SPAN / 2);
            self.start_sweep();
        }
        sequence
    }

    /// The key's item and its CAS value. Every operation on a key starts here.
    #[inline]
    pub(super) fn find_alive(&mut self, key: Key, now: UnixTime) -> Option<(Entry<'m>, u64)> {
        self.apply_due_flush(now);
        let entry = self.find(key)?;
        let cas = self.horizon.cas_if_alive(entry.header, now);
        if cas.is_none() {
            self.reclaim(entry);
            self.slabs.return_spare_pages();
        }
        Some((entry, cas?))
    }

    #[inline]
    pub(super) fn find(&mut self, key: Key) -> Option<Entry<'m>> {
        let search = self.index.table.bucket(key.hash).find(key.hash, usize::MAX, |slot| {
            let header = Header::read(self.memory, slot.item())?;
            let stored_key = self.outgoing.load_key(self.memory, slot.item(), header)?;
            (stored_key == key.bytes).then_some(header)
        });
        search.found().map(|(place, header)| Entry { place, header })
    }

    /// The entry of the item that starts in this chunk.
    pub(super) fn locate(&mut self, first_chunk: Offset) -> Entry<'m> {
        let hash = stored_hash(self.store, &mut self.outgoing, first_chunk);
        let bucket = self.index.table.bucket(hash);
        let search =
            bucket.find(hash, usize::MAX, |slot| (slot.item() == first_chunk).then_some(()));
        self.entry(search.found().expect("every stored item is in the index").0)
    }

    fn entry(&self, place: Place<'m>) -> Entry<'m> {
        let header =
            Header::read(self.memory, place.slot.item()).expect("slots point into the mapping");
        Entry { place, header }
    }

    pub(super) fn is_dead(&self, entry: &Entry, now: UnixTime) -> bool {
        self.horizon.cas_if_alive(entry.header, now).is_none()
    }

    pub(super) fn reclaim(&mut self, dead: Entry<'m>) {
        self.private.add(PrivateField::Reclaimed, 1);
        self.remove(dead);
    }

    pub(super) fn remove(&mut self, entry: Entry<'m>) {
        self.index.remove(entry.place);
        self.slabs.free(entry.place.slot.item());
        self.private.subtract(PrivateField::ItemBytes, entry.header.bytes());
    }
}

/// The hash of the key of an item that its owner knows to be there.
pub(super) fn stored_hash(store: &Store, scratch: &mut Scratch, first_chunk: Offset) -> KeyHash {
    let memory = store.mapping.memory();
    let key = Header::read(memory, first_chunk)
        .and_then(|header| scratch.load_key(memory, first_chunk, header));
    store.key(key.expect("items lie in the mapping")).hash
}

/// What the shards hold. Dead items count until they are freed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Usage {
    pub items: u64,
    pub item_bytes: u64,
    pub index_bytes: u64,
    /// All pages in use, those of the index included.
    pub page_bytes: u64,
    /// Live items removed to make room.
    pub evictions: u64,
    /// Dead items freed.
    pub reclaimed: u64,
}

impl Usage {
    pub(super) fn of(store: &Store, id: ShardId) -> Self {
        let private = store.layout.private(store.mapping.memory(), id);
        Self {
            items: private.get(PrivateField::Items),
            item_bytes: private.get(PrivateField::ItemBytes),
            index_bytes: private.get(PrivateField::IndexPages) * PAGE_BYTES as u64,
            page_bytes: private.get(PrivateField::Pages) * PAGE_BYTES as u64,
            evictions: private.get(PrivateField::Evictions),
            reclaimed: private.get(PrivateField::Reclaimed),
        }
    }
}

impl Sum for Usage {
    fn sum<I: Iterator<Item = Self>>(shards: I) -> Self {
        shards.fold(Self::default(), |total, shard| Self {
            items: total.items + shard.items,
            item_bytes: total.item_bytes + shard.item_bytes,
            index_bytes: total.index_bytes + shard.index_bytes,
            page_bytes: total.page_bytes + shard.page_bytes,
            evictions: total.evictions + shard.evictions,
            reclaimed: total.reclaimed + shard.reclaimed,
        })
    }
}
