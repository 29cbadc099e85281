//! From a hash to its bucket.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Acquire;

use super::bucket::Bucket;
use crate::store::Store;
use crate::store::alloc::class::PAGE_WORDS;
use crate::store::format::layout::PublishedField;
use crate::store::format::mapping::{LINE_WORDS, Memory, Offset};
use crate::store::key::{KeyHash, ShardId};

pub const BUCKETS_PER_PAGE: usize = PAGE_WORDS / LINE_WORDS;

/// Buckets that have been split in this round use one more bit of the hash.
#[inline]
pub fn bucket_number(hash: KeyHash, buckets: usize) -> usize {
    let round = 1 << buckets.ilog2();
    let number = hash.bucket_bits() & (2 * round - 1);
    if number < buckets { number } else { number - round }
}

/// A read-only view of a shard's hash table, for any core.
#[derive(Clone, Copy)]
pub struct Table<'m> {
    memory: Memory<'m>,
    pub(super) buckets: &'m AtomicU64,
    pub(super) directory: &'m [AtomicU64],
}

impl<'m> Table<'m> {
    pub fn new(store: &'m Store, id: ShardId) -> Self {
        let memory = store.mapping.memory();
        Self {
            memory,
            buckets: store.layout.published(memory, id).atomic(PublishedField::Buckets),
            directory: store.layout.directory(memory, id),
        }
    }

    /// The number of buckets. All of them are ready to be read.
    #[inline]
    pub fn len(&self) -> usize {
        self.buckets.load(Acquire) as usize
    }

    /// How many of the first buckets lie in the mapping, for a table that may be damaged.
    pub fn len_in_bounds(&self) -> usize {
        let pages = self.directory.iter().map(|page| Offset(page.load(Acquire) as usize));
        let sound = pages.take_while(|&page| self.memory.try_words(page, PAGE_WORDS).is_some());
        self.len().min(sound.count() * BUCKETS_PER_PAGE)
    }

    #[inline]
    pub fn bucket(&self, hash: KeyHash) -> Bucket<'m> {
        self.numbered(bucket_number(hash, self.len()))
    }

    /// How many bits of this hash choose its bucket.
    pub fn bits_used(&self, hash: KeyHash) -> u32 {
        let buckets = self.len();
        let round = 1 << buckets.ilog2();
        buckets.ilog2() + u32::from(hash.bucket_bits() % round < buckets - round)
    }

    /// The buckets that may hold a hash whose lowest `bits` are `number`. For the owner.
    pub fn covering(self, number: usize, bits: u32) -> impl Iterator<Item = Bucket<'m>> {
        let first = bucket_number(KeyHash::from_index_bits(number as u64), self.len());
        (first..self.len()).step_by(1 << bits).map(move |number| self.numbered(number))
    }

    #[inline]
    pub fn numbered(&self, number: usize) -> Bucket<'m> {
        let page = self.directory[number / BUCKETS_PER_PAGE].load(Acquire) as usize;
        Bucket::at(self.memory, Offset(page + number % BUCKETS_PER_PAGE * LINE_WORDS))
    }
}
