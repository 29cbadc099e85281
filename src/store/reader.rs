//! Optimistic reads of any shard, from any core.

use std::hint;

use arrayvec::ArrayVec;

use super::Store;
use super::horizon::Horizon;
use super::index::{Search, Table};
use super::item::{Header, Item, Scratch, UnixTime};
use super::key::{Key, KeyHash};
use super::mapping::Memory;

pub const PREFETCH_KEYS: usize = 64;
const ATTEMPTS: usize = 4;
/// Pauses between attempts: about as long as a small write takes.
const BACKOFF_SPINS: usize = 8;
/// Larger items are left to the owner. A torn length thus costs little too.
const MAX_COPY_BYTES: usize = 1 << 20;
/// Recycled overflow lines could lead a slow reader in a circle.
const MAX_LINES: usize = 32;

#[derive(Debug, PartialEq, Eq)]
pub enum Lookup<'a> {
    Hit(Item<'a>),
    Miss,
    /// A miss on an item that expired or was flushed, which its owner can free.
    Dead,
    /// The bucket kept changing, or the item is very large.
    AskOwner,
}

pub struct Reader<'m> {
    store: &'m Store,
    memory: Memory<'m>,
    shards: Box<[(Table<'m>, Horizon<'m>)]>,
    scratch: Scratch,
}

impl<'m> Reader<'m> {
    pub(super) fn new(store: &'m Store) -> Self {
        let view = |id| (Table::new(store, id), Horizon::new(store, id));
        Self {
            store,
            memory: store.mapping.memory(),
            shards: store.shard_ids().map(view).collect(),
            scratch: Scratch::default(),
        }
    }

    /// Starts loading the buckets and items of up to [`PREFETCH_KEYS`] keys.
    ///
    /// A prefetch that misses the TLB holds its place in the CPU's reorder
    /// buffer, so they overlap best with no other work between them.
    #[inline]
    pub fn prefetch(&self, hashes: impl Iterator<Item = KeyHash>) {
        let first_line = |hash| (self.shard(hash).0.bucket(hash), hash);
        let mut lines: ArrayVec<_, PREFETCH_KEYS> =
            hashes.take(PREFETCH_KEYS).map(first_line).collect();
        lines.iter().for_each(|(line, _)| self.memory.prefetch(line.offset()));
        // About one item in ten is in its bucket's second line.
        for _ in 0..2 {
            lines.retain(|(line, hash)| {
                let Some(next) = line.prefetch_match(*hash) else { return false };
                *line = next;
                true
            });
        }
    }

    #[inline]
    pub fn get(&mut self, key: Key, now: UnixTime) -> Lookup<'_> {
        let (table, horizon) = *self.shard(key.hash);
        for _ in 0..ATTEMPTS {
            let bucket = table.bucket(key.hash);
            let Some(stamp) = bucket.version().begin_read() else {
                (0..BACKOFF_SPINS).for_each(|_| hint::spin_loop());
                continue;
            };
            let search = bucket.find(key.hash, MAX_LINES, |slot| {
                let header = Header::read(self.memory, slot.item())?;
                let copied_key = if header.bytes() <= MAX_COPY_BYTES {
                    self.scratch.load(self.memory, slot.item(), header)?
                } else {
                    self.scratch.load_key(self.memory, slot.item(), header)?
                };
                (copied_key == key.bytes).then_some(header)
            });
            if !bucket.version().confirm(stamp) {
                continue;
            }
            match search {
                Search::Found(place, header) => {
                    let Some(cas) = horizon.cas_if_alive(header, now) else {
                        return Lookup::Dead;
                    };
                    if header.bytes() > MAX_COPY_BYTES {
                        break;
                    }
                    place.record_hit();
                    return Lookup::Hit(self.scratch.item(header, cas));
                }
                // A split may have moved the key just before the read began.
                Search::Absent if table.bucket(key.hash).offset() != bucket.offset() => {}
                Search::Absent => return Lookup::Miss,
                Search::GaveUp => break,
            }
        }
        Lookup::AskOwner
    }

    #[inline]
    fn shard(&self, hash: KeyHash) -> &(Table<'m>, Horizon<'m>) {
        &self.shards[self.store.shard_of(hash).0]
    }
}
