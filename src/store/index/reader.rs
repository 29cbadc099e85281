//! Optimistic reads of any shard, from any core, under each bucket's seqlock.

use std::hint;

use arrayvec::ArrayVec;

use super::bucket::{MAX_LINES_READ, Search, SlotWord};
use super::grace::Presence;
use super::probe::Probe;
use super::table::Table;
use crate::base::time::{Moment, UnixTime};
use crate::store::Store;
use crate::store::alloc::class::PAGE_BYTES;
use crate::store::consistency::lease::{Grant, Holders, Leases};
use crate::store::consistency::watermarks::Watermarks;
use crate::store::format::item::{Item, ItemHeader, Kind, Scratch};
use crate::store::format::mapping::Memory;
use crate::store::format::pinned::PinnedRun;
use crate::store::key::{Key, KeyHash};

pub const PREFETCH_KEYS: usize = 64;
const ATTEMPTS: usize = 4;
/// Pauses between attempts: about as long as a small write takes.
const BACKOFF_SPINS: usize = 8;
/// Larger items are pinned, or left to the owner. A torn length thus costs little too.
const MAX_COPY_BYTES: usize = 1 << 20;

/// The result of a read.
pub enum Lookup<'a> {
    /// The item may be a deleted one, which is only a stale value.
    Found(Item<'a>, PendingHit<'a>),
    Miss,
    /// A miss on an item that its owner can free.
    Dead(Death),
    /// Only its owner reads a value from flash. This is the value's size.
    OnFlash(usize),
    /// The bucket kept changing, or the item is very large.
    AskOwner,
}

/// Why an item that is still stored no longer counts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Death {
    Expired,
    /// By a flush or a prefix delete.
    Flushed,
    Deleted,
}

impl Death {
    fn of(header: ItemHeader, now: UnixTime) -> Self {
        match header.state().kind {
            Kind::Deleted => Self::Deleted,
            _ if header.expires() <= now => Self::Expired,
            _ => Self::Flushed,
        }
    }
}

/// A read that may yet count as a hit.
pub type PendingHit<'m> = SlotWord<'m>;

/// The lookups of one window of keys.
pub type Probes<'m> = ArrayVec<Probe<'m>, PREFETCH_KEYS>;

/// A large item, most of whose value has not been copied.
pub struct PinnedItem<'a, 'm> {
    /// The start of the value.
    pub runs: Vec<PinnedRun<'m>>,
    /// Its `value` is only what follows the runs.
    pub item: Item<'a>,
    pub visit: PendingHit<'m>,
}

/// One core's handle for reading all shards. It never waits for a writer.
///
/// While it exists, no page that leaves the index is reused, unless it is [asleep](Self::sleep) or
/// has been [woken](Self::wake) since.
pub struct Reader<'m> {
    store: &'m Store,
    memory: Memory<'m>,
    shards: Box<[(Table<'m>, Watermarks<'m>)]>,
    presence: Presence<'m>,
    scratch: Scratch,
    /// A larger item is not copied, and its get is left to the owner.
    max_copy_bytes: usize,
    skipped_bytes: Option<usize>,
}

impl<'m> Reader<'m> {
    pub(in crate::store) fn new(store: &'m Store) -> Self {
        let view = |id| (Table::new(store, id), Watermarks::new(store, id));
        Self {
            store,
            memory: store.mapping.memory(),
            shards: store.shard_ids().map(view).collect(),
            presence: store.grace_periods.join(),
            scratch: Scratch::default(),
            max_copy_bytes: MAX_COPY_BYTES,
            skipped_bytes: None,
        }
    }

    /// Until [`Self::wake`], this thread must not get, prefetch or scan.
    #[inline]
    pub fn sleep(&mut self) {
        self.presence.sleep();
    }

    #[inline]
    pub fn wake(&mut self) {
        self.presence.renew();
    }

    /// Has later gets copy no item that is larger than this.
    #[inline]
    pub fn limit_copies(&mut self, max_bytes: usize) {
        (self.max_copy_bytes, self.skipped_bytes) = (max_bytes.min(MAX_COPY_BYTES), None);
    }

    /// The size of the item that was too large to copy, if one was since the limit was set.
    pub fn skipped_bytes(&self) -> Option<usize> {
        self.skipped_bytes
    }

    #[inline]
    pub fn trim_scratch(&mut self, max_bytes: usize) {
        self.scratch.trim_to(max_bytes);
    }

    /// Starts loading the buckets and items of up to [`PREFETCH_KEYS`] keys.
    #[inline]
    pub fn prefetch(&self, hashes: impl Iterator<Item = KeyHash>) {
        self.probe(hashes, &mut Probes::new());
    }

    /// The same, and keeps what it finds in `probes`, which must be empty.
    ///
    /// A prefetch that misses the TLB holds its place in the CPU's reorder
    /// buffer, so they overlap best with little other work between them.
    #[inline(always)]
    pub fn probe(&self, hashes: impl Iterator<Item = KeyHash>, probes: &mut Probes<'m>) {
        for hash in hashes.take(PREFETCH_KEYS) {
            probes.push(Probe::new(hash, self.shard(hash).0.bucket(hash)));
        }
        // About one item in ten is in its bucket's second line.
        let mut unfinished = 0_u64;
        for (index, probe) in probes.iter_mut().enumerate() {
            unfinished |= u64::from(probe.begin()) << index;
        }
        while unfinished != 0 {
            probes[unfinished.trailing_zeros() as usize].search();
            unfinished &= unfinished - 1;
        }
    }

    /// Ends a probe that has come to a live item of one chunk, of at most `max_bytes`. In any other
    /// case, [`Self::get`] has to be asked.
    #[inline(always)]
    pub fn get_probed(
        &mut self,
        probe: &Probe<'m>,
        key: &[u8],
        max_bytes: usize,
        now: UnixTime,
    ) -> Option<(Item<'_>, PendingHit<'m>)> {
        let found = probe.found()?.reloaded();
        let max_bytes = max_bytes.min(PAGE_BYTES);
        let header = self.scratch.load_small(self.memory, found.slot.item(), key, max_bytes)?;
        let cas = self.shard(probe.hash).1.cas_if_alive(header, || key, now)?;
        let summary = self.scratch.summary(header, cas, found.slot.recency());
        probe.validate().then_some((Item { value: self.scratch.value(header), summary }, found))
    }

    /// Pins the key's item, if that is live, longer than a page and at most `max_bytes`. In any other
    /// case, or after a race, [`Self::get`] has to be asked.
    pub fn pin(&mut self, key: Key, max_bytes: usize, now: UnixTime) -> Option<PinnedItem<'_, 'm>> {
        let (memory, (table, watermarks)) = (self.memory, *self.shard(key.hash));
        let bucket = table.bucket(key.hash);
        let version = bucket.seqlock().begin_read()?;
        let search = bucket.find(key.hash, MAX_LINES_READ, |slot| {
            let header = ItemHeader::read(memory, slot.item())?;
            (self.scratch.load_key(memory, slot.item(), header)? == key.bytes).then_some(header)
        });
        let (place, header) =
            search.found().filter(|(_, it)| (PAGE_BYTES + 1..=max_bytes).contains(&it.bytes()))?;
        let cas = watermarks.cas_if_alive(header, || key.bytes, now)?;
        let is_unchanged = || bucket.seqlock().validate(version);
        let pages = self.store.pins.pin(memory, (place.slot.item(), header), is_unchanged)?;
        self.scratch.load_rest(memory, header, (pages.rest, pages.rest_bytes))?;
        let summary = self.scratch.summary(header, cas, place.slot.recency());
        let item = Item { value: self.scratch.rest(header, pages.rest_bytes), summary };
        is_unchanged().then_some(PinnedItem { runs: pages.runs, item, visit: place.slot_word() })
    }

    #[inline(always)]
    pub fn get(&mut self, key: Key, now: UnixTime) -> Lookup<'_> {
        let (table, watermarks) = &self.shards[self.store.shard_of(key.hash).0];
        for _ in 0..ATTEMPTS {
            let bucket = table.bucket(key.hash);
            let Some(version) = bucket.seqlock().begin_read() else {
                (0..BACKOFF_SPINS).for_each(|_| hint::spin_loop());
                continue;
            };
            let search = bucket.find(key.hash, MAX_LINES_READ, |slot| {
                let header = ItemHeader::read(self.memory, slot.item())?;
                let copied_key = if header.bytes() <= self.max_copy_bytes {
                    self.scratch.load(self.memory, slot.item(), header)?
                } else {
                    self.scratch.load_key(self.memory, slot.item(), header)?
                };
                (copied_key == key.bytes)
                    .then(|| (header, watermarks.cas_if_alive(header, || key.bytes, now)))
            });
            // A split or a merge may have moved the key just before the read began.
            let has_moved = matches!(search, Search::Absent)
                && table.bucket(key.hash).offset() != bucket.offset();
            if has_moved || !bucket.seqlock().validate(version) {
                continue;
            }
            match search {
                Search::Found(_, (header, None)) => return Lookup::Dead(Death::of(header, now)),
                Search::Found(_, (header, _)) if header.is_stub() => {
                    return Lookup::OnFlash(header.value_bytes());
                }
                Search::Found(place, (header, Some(cas))) => {
                    if header.bytes() > self.max_copy_bytes {
                        self.skipped_bytes = Some(header.bytes());
                        break;
                    }
                    let summary = self.scratch.summary(header, cas, place.slot.recency());
                    let item = Item { value: self.scratch.value(header), summary };
                    return Lookup::Found(item, place.slot_word());
                }
                Search::Absent => return Lookup::Miss,
                Search::GaveUp => break,
            }
        }
        Lookup::AskOwner
    }

    /// Tells eviction that a client has asked for a key that is absent.
    #[inline]
    pub fn record_miss(&self, hash: KeyHash) {
        self.store.samples[self.store.shard_of(hash).0].record_miss(hash);
    }

    /// After a miss: records a lease, and then looks again, because a write may
    /// have come too early to void it. There is no grant if that finds a
    /// current item, or needs the owner.
    pub fn lease(
        &mut self,
        key: Key,
        holders: Holders,
        now: Moment,
    ) -> (Lookup<'_>, Option<Grant>) {
        // The owner is about to void every lease.
        if self.shard(key.hash).1.flush_is_due(now.seconds()) {
            return (Lookup::AskOwner, None);
        }
        let leases = Leases::of(self.store, key.hash);
        let grant =
            leases.claim(holders, self.shard(key.hash).1.prefixes.lease_watermark(key.bytes), now);
        let lookup = self.get(key, now.seconds());
        let still_misses = match lookup {
            Lookup::Found(item, _) => item.summary.state.kind != Kind::Current,
            Lookup::Miss | Lookup::Dead(_) => true,
            Lookup::OnFlash(_) | Lookup::AskOwner => false,
        };
        if let (Grant::New(token), false) = (grant, still_misses) {
            leases.withdraw(token);
        }
        (lookup, still_misses.then_some(grant))
    }

    #[inline]
    fn shard(&self, hash: KeyHash) -> &(Table<'m>, Watermarks<'m>) {
        &self.shards[self.store.shard_of(hash).0]
    }
}
