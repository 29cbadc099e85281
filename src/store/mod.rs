//! The cache itself: one mapping, split into shards. It knows no protocol,
//! does no I/O and reads no clock.
//!
//! Each core claims one [`Shard`], through which it alone changes that shard's
//! keys, and holds a [`Reader`], through which it reads the keys of any shard.

mod bits;
mod chunk;
mod class;
mod eviction;
mod horizon;
mod index;
mod item;
mod key;
mod layout;
mod mapping;
mod pages;
mod reader;
mod shard;
mod slabs;
mod version;
mod write;

#[cfg(test)]
mod tests;

use std::io;
use std::sync::atomic::{AtomicBool, Ordering};

use rapidhash::v3::RapidSecrets;

pub use item::{Item, MAX_KEY_BYTES, UnixTime};
pub use key::{Key, KeyHash, ShardId};
pub use layout::{MAX_MEMORY_BYTES, MIN_SHARD_BYTES};
pub use reader::{Lookup, PREFETCH_KEYS, Reader};
pub use shard::{Shard, Usage};
pub use write::{Condition, End, Refusal, Value};

use layout::{HeaderField, Layout};
use mapping::Mapping;
use pages::Pool;

/// What is fixed when a store is made.
#[derive(Clone, Copy, Debug)]
pub struct Config {
    /// The size of the mapping: items, index and bookkeeping.
    pub memory_bytes: usize,
    pub shards: usize,
    /// The largest item expected. Enough pages are kept free to store one.
    pub max_item_bytes: usize,
    /// The secret that keys the hash.
    pub seed: u64,
}

#[derive(Debug, thiserror::Error)]
pub enum CreateError {
    #[error("{memory_mb} MB is too little for {shards} threads: each needs {} KB", MIN_SHARD_BYTES >> 10)]
    TooSmall { memory_mb: usize, shards: usize },
    #[error("the cache can be at most {} MB", MAX_MEMORY_BYTES >> 20)]
    TooLarge,
    #[error("cannot map {memory_mb} MB of memory: {source}")]
    Map { memory_mb: usize, source: io::Error },
}

/// The memory that all cores share.
pub struct Store {
    mapping: Mapping,
    layout: Layout,
    secrets: RapidSecrets,
    max_item_bytes: usize,
    claimed: Box<[AtomicBool]>,
}

impl Store {
    pub fn create(config: Config) -> Result<Self, CreateError> {
        let memory_mb = config.memory_bytes >> 20;
        let shards = config.shards;
        if config.memory_bytes > MAX_MEMORY_BYTES {
            return Err(CreateError::TooLarge);
        }
        if shards == 0 || config.memory_bytes / shards < MIN_SHARD_BYTES {
            return Err(CreateError::TooSmall { memory_mb, shards });
        }
        let store = Self {
            mapping: Mapping::anonymous(config.memory_bytes)
                .map_err(|source| CreateError::Map { memory_mb, source })?,
            layout: Layout::new(config.memory_bytes, shards),
            secrets: RapidSecrets::seed(config.seed),
            max_item_bytes: config.max_item_bytes,
            claimed: (0..shards).map(|_| AtomicBool::new(false)).collect(),
        };
        store.layout.format(store.mapping.memory(), config.seed);
        for id in store.shard_ids() {
            Shard::format(&store, id);
        }
        Ok(store)
    }

    pub fn shard_ids(&self) -> impl Iterator<Item = ShardId> + use<> {
        (0..self.layout.shards).map(ShardId)
    }

    /// The right to change a shard. Only the first caller gets it.
    pub fn claim(&self, id: ShardId) -> Option<Shard<'_>> {
        let taken = self.claimed.get(id.0)?.swap(true, Ordering::AcqRel);
        (!taken).then(|| Shard::new(self, id))
    }

    pub fn reader(&self) -> Reader<'_> {
        Reader::new(self)
    }

    #[inline]
    pub fn key<'k>(&self, bytes: &'k [u8]) -> Key<'k> {
        Key::new(bytes, &self.secrets)
    }

    #[inline]
    pub fn shard_of(&self, hash: KeyHash) -> ShardId {
        hash.shard(self.layout.shards)
    }

    /// The totals of all shards, each as of a recent moment.
    pub fn usage(&self) -> Usage {
        self.shard_ids().map(|id| Usage::of(self, id)).sum()
    }

    pub fn limit_bytes(&self) -> usize {
        self.layout.bytes_for_pages(self.pool().limit())
    }

    /// Uses only `bytes` of the mapping from now on, or returns false if the
    /// mapping cannot do that. Shards give up the excess as they tidy.
    pub fn set_limit_bytes(&self, bytes: usize) -> bool {
        let layout = &self.layout;
        let least = layout.bytes_for_pages(0) + layout.shards * MIN_SHARD_BYTES / 2;
        let fits = (least..=layout.memory_bytes).contains(&bytes);
        if fits {
            let header = layout.header(self.mapping.memory());
            header.set(HeaderField::PageLimit, layout.pages_within(bytes) as u64);
        }
        fits
    }

    fn pool(&self) -> Pool<'_> {
        Pool::new(self.mapping.memory(), &self.layout)
    }
}
