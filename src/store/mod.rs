//! The cache itself: one mapping, split into shards. It knows no protocol,
//! does no I/O and reads no clock.
//!
//! A core may claim one [`Shard`], through which it alone changes that shard's
//! keys, and holds a [`Reader`], through which it reads the keys of any shard.

mod alloc;
mod consistency;
mod curve;
mod flash;
mod format;
mod history;
mod index;
mod key;
mod migration;
mod reclaim;
mod shard;
mod usage;
mod write;

#[cfg(test)]
mod tests;

use std::fs::File;
use std::io;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use rapidhash::v3::RapidSecrets;

pub use alloc::class::{CLASS_COUNT, Class, PAGE_BYTES};
use alloc::pool::PagePool;
pub use consistency::lease::{Grant, Holders, LeaseTerms, Token};
pub use curve::{Curve, CurveFeed, MissCurve, ReadTotals};
use flash::Flash;
pub use flash::{FlashCount, FlashTuning, Geometry};
pub use format::extents::FlashShape;
pub use format::header::{
    BootIdentity, FORMAT_VERSION, HEADER_BYTES, Mismatch, Owner, SavedHeader,
};
pub use format::item::{Attributes, Item, Kind, State, Summary, class_of};
use format::layout::{ExtentField, HeaderField, MemoryLayout};
pub use format::layout::{MAX_MEMORY_BYTES, MIN_SHARD_BYTES};
use format::mapping::{Field, Mapping, Offset, WORD_BYTES};
use format::page_sizes::PageSizes;
pub use format::pinned::PinnedRun;
use format::pinned::Pins;
pub use history::{Cause, Fate, Removal, Source};
use index::grace::GracePeriods;
pub use index::probe::Probe;
pub use index::reader::{Death, Lookup, PREFETCH_KEYS, PinnedItem, Probes, Reader};
pub use index::scan::{Scan, ScanPosition};
pub use key::{Key, KeyHash, ShardId};
pub use migration::Migration;
use reclaim::eviction::EvictionSample;
pub use shard::Shard;
pub use usage::{ClassUsage, Usage};
pub use write::{Change, End, Refusal};

/// A shard has a partly filled page of each class, which is about a thirtieth of this.
const EFFICIENT_SHARD_BYTES: usize = 16 << 20;
/// The table of extents may take this fraction of the memory.
const EXTENT_TABLE_DIVISOR: usize = 8;
const EXTENT_ENTRY_BYTES: usize = ExtentField::WORDS * WORD_BYTES;
const PREFAULT_DIVISOR: usize = 64;
const MAX_PREFAULT_BYTES: usize = 16 << 20;
/// A core's page fault may wait for one step of mapping a file.
const MAP_AHEAD_STEP_BYTES: usize = 2 << 20;

/// What is fixed when a store is made.
#[derive(Clone, Copy, Debug)]
pub struct Config {
    /// The size of the mapping: items, index and bookkeeping.
    pub memory_bytes: usize,
    pub shards: usize,
    /// How many shards a larger cache could have, for the miss-ratio curve.
    pub cores: usize,
    /// The largest item expected.
    pub max_item_bytes: usize,
    /// The secret that keys the hash.
    pub seed: u64,
    /// CAS values start above this.
    pub first_cas: u64,
    /// Whether a full cache evicts. If not, a write to it fails.
    pub evicts: bool,
    pub lease_terms: LeaseTerms,
    pub keep_deleted_seconds: u32,
    pub flash: FlashShape,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            memory_bytes: 64 << 20,
            shards: 1,
            cores: 1,
            max_item_bytes: 1 << 20,
            seed: 0,
            first_cas: 0,
            evicts: true,
            lease_terms: LeaseTerms { lifetime: Duration::from_secs(10), interval: Duration::ZERO },
            keep_deleted_seconds: 10,
            flash: FlashShape::default(),
        }
    }
}

impl Config {
    /// One shard for each core, as far as each then has enough memory to use it well.
    pub fn shards_for(memory_bytes: usize, cores: usize) -> usize {
        cores.min(memory_bytes / EFFICIENT_SHARD_BYTES).max(1)
    }

    pub fn check(&self) -> Result<(), CreateError> {
        let (memory_mb, shards, extents) =
            (self.memory_bytes >> 20, self.shards, self.flash.extents);
        if self.memory_bytes > MAX_MEMORY_BYTES {
            Err(CreateError::TooLarge)
        } else if shards == 0 || self.memory_bytes / shards < MIN_SHARD_BYTES {
            Err(CreateError::TooSmall { memory_mb, shards })
        } else if extents > self.memory_bytes / EXTENT_TABLE_DIVISOR / EXTENT_ENTRY_BYTES {
            Err(CreateError::TooMuchFlash { memory_mb })
        } else {
            Ok(())
        }
    }

    fn layout(&self) -> MemoryLayout {
        MemoryLayout::new(self.memory_bytes, self.shards, self.flash.extents)
    }

    fn map(&self, file: Option<&File>) -> Result<Mapping, CreateError> {
        self.check()?;
        let mapping = match file {
            Some(file) => Mapping::of_file(file, self.memory_bytes, PageSizes::of_kernel()),
            None => Mapping::anonymous(self.memory_bytes, PageSizes::of_kernel()),
        };
        mapping.map_err(|source| CreateError::Map { memory_mb: self.memory_bytes >> 20, source })
    }
}

/// Why a store cannot be made.
#[derive(Debug, thiserror::Error)]
pub enum CreateError {
    #[error("{memory_mb} MB is too little for {shards} shards: each needs {} KB", MIN_SHARD_BYTES >> 10)]
    TooSmall { memory_mb: usize, shards: usize },
    #[error("the cache can be at most {} MB", MAX_MEMORY_BYTES >> 20)]
    TooLarge,
    #[error("{memory_mb} MB is too little to keep track of so large an ext_path")]
    TooMuchFlash { memory_mb: usize },
    #[error("cannot map {memory_mb} MB of memory: {source}")]
    Map { memory_mb: usize, source: io::Error },
}

/// The cache's memory, which all cores share.
pub struct Store {
    mapping: Mapping,
    layout: MemoryLayout,
    secrets: RapidSecrets,
    config: Config,
    claimed: Box<[AtomicBool]>,
    grace_periods: GracePeriods,
    pins: Pins,
    samples: Box<[EvictionSample]>,
    curve: MissCurve,
    flash: Flash,
}

impl Store {
    pub fn create(config: Config) -> Result<Self, CreateError> {
        Ok(Self::new(config.map(None)?, config).formatted())
    }

    /// The file must be large enough, and all zero.
    pub fn create_in(file: &File, config: Config) -> Result<Self, CreateError> {
        Ok(Self::new(config.map(Some(file))?, config).formatted())
    }

    /// The size, the shards and the flash must be those that [`SavedHeader::check`] gave. This changes nothing
    /// in the file.
    pub fn attach(file: &File, config: Config) -> Result<Self, CreateError> {
        let mapping = config.map(Some(file))?;
        let seed = mapping.memory().record(Offset(0)).get(HeaderField::HashSeed);
        Ok(Self::new(mapping, Config { seed, ..config }))
    }

    fn new(mapping: Mapping, config: Config) -> Self {
        Self {
            mapping,
            layout: config.layout(),
            secrets: RapidSecrets::seed(config.seed),
            config,
            claimed: (0..config.shards).map(|_| AtomicBool::new(false)).collect(),
            grace_periods: GracePeriods::default(),
            pins: Pins::default(),
            samples: (0..config.shards).map(|_| EvictionSample::new(&config)).collect(),
            curve: MissCurve::new(&config),
            flash: Flash::new(&config),
        }
    }

    fn formatted(self) -> Self {
        let first_sequence = self.config.first_cas / self.config.shards as u64 + 1;
        self.format(|| self.shard_ids().for_each(|id| Shard::format(&self, id, first_sequence)));
        self
    }

    pub fn config(&self) -> Config {
        self.config
    }

    pub fn shard_ids(&self) -> impl Iterator<Item = ShardId> + use<> {
        (0..self.layout.shards).map(ShardId)
    }

    /// The right to change a shard. Only the first caller gets it.
    pub fn claim(&self, id: ShardId) -> Option<Shard<'_>> {
        let taken = self.claimed.get(id.0)?.swap(true, Ordering::AcqRel);
        (!taken).then(|| Shard::new(self, id))
    }

    /// A number that identifies this cache for as long as its items are kept. Only copies of its
    /// file share it.
    pub fn identity(&self) -> u64 {
        self.key(b"").hash.rehash(&self.secrets)
    }

    pub fn curve(&self) -> &MissCurve {
        &self.curve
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

    /// Has pages that are not resident yet come from the NUMA nodes of this mask in turn.
    pub fn interleave(&self, mask: &[libc::c_ulong]) -> io::Result<()> {
        self.mapping.interleave(mask)
    }

    /// Makes all of the mapping resident, and keeps it out of swap.
    pub fn lock_in_memory(&self) -> io::Result<()> {
        self.mapping.lock()
    }

    /// Makes the kernel pages that will be used next resident, past `done_bytes`.
    /// Returns how far that now goes, or `None` once all are in use. It looks
    /// ahead by a small part of what is in use, so a small cache stays small.
    pub fn prefault(&self, done_bytes: usize) -> Option<usize> {
        let used_bytes = self.layout.bytes_for_pages(self.pool().touched());
        let lead_bytes =
            (self.pool().touched() * PAGE_BYTES / PREFAULT_DIVISOR).min(MAX_PREFAULT_BYTES);
        let step_bytes = self.mapping.page_sizes.fault_bytes();
        let start = done_bytes.max(used_bytes).next_multiple_of(step_bytes);
        let end = self.limit_bytes().min(used_bytes + lead_bytes);
        (start..end).step_by(step_bytes).for_each(|byte| self.mapping.touch(byte));
        (used_bytes + PAGE_BYTES < self.layout.memory_bytes)
            .then_some(done_bytes.max(used_bytes + lead_bytes))
    }

    /// For a mapping of a file: enters all of it in this process's page tables.
    pub fn map_ahead(&self) {
        let bytes = self.mapping.bytes();
        for start in (0..bytes).step_by(MAP_AHEAD_STEP_BYTES) {
            self.mapping.map_ahead(start..bytes.min(start + MAP_AHEAD_STEP_BYTES));
        }
    }

    pub fn limit_bytes(&self) -> usize {
        self.layout.bytes_for_pages(self.pool().limit())
    }

    /// Uses only `bytes` of the mapping from now on, or returns false if the mapping cannot do
    /// that. Shards give up the excess in [`Shard::maintain`].
    pub fn set_limit_bytes(&self, bytes: usize) -> bool {
        let layout = &self.layout;
        // The index shrinks only after its items have gone.
        let index_pages = self.pool().limit() - self.pool().for_items();
        let least = layout.bytes_for_pages(2 * index_pages) + 2 * self.config.max_item_bytes;
        let fits = (least..=layout.memory_bytes).contains(&bytes);
        if fits {
            self.header().set(HeaderField::PageLimit, layout.pages_within(bytes) as u64);
        }
        fits
    }

    fn pool(&self) -> PagePool<'_> {
        PagePool::new(&self.mapping, &self.layout)
    }
}
