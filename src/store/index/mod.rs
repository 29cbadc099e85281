//! A shard's hash table: linear hashing over buckets of one cache line.
//!
//! It grows by splitting one bucket at a time, so it never pauses and never
//! needs room for two tables. [`Table`] reads it from any core; [`Index`]
//! changes it.

mod bucket;
pub(super) mod reader;
mod recency;
pub(super) mod scan;
pub(super) mod seqlock;
mod table;

use std::sync::atomic::Ordering::{Relaxed, Release};

use super::Store;
use super::alloc::class::PAGE_WORDS;
use super::format::layout::{Page, PrivateField};
use super::format::mapping::{LINE_WORDS, Memory, Offset, Record};
use super::key::{KeyHash, ShardId};
pub use bucket::{Bucket, Place, Slot};
pub use recency::{Rank, Recency};
pub use table::Table;
use table::{BUCKETS_PER_PAGE, bucket_number};

/// The mean number of items in a bucket of seven slots. Fuller buckets save
/// little, because more of them need an overflow line.
const LOAD: usize = 6;

/// The owner's handle on a shard's hash table, which inserts, removes and splits.
pub struct Index<'m> {
    pub table: Table<'m>,
    memory: Memory<'m>,
    private: Record<'m, PrivateField>,
    /// The slots of the bucket being split, with the number of their new bucket.
    moving: Vec<(Slot, usize)>,
}

impl<'m> Index<'m> {
    pub fn new(store: &'m Store, id: ShardId) -> Self {
        let memory = store.mapping.memory();
        Self {
            table: Table::new(store, id),
            memory,
            private: store.layout.private(memory, id),
            moving: Vec::new(),
        }
    }

    /// Makes an empty table in its first page.
    pub fn format(&mut self, page: Page) {
        self.add_to_directory(page);
        self.private.add(PrivateField::IndexPages, 1);
        self.table.buckets.store(BUCKETS_PER_PAGE as u64, Release);
    }

    /// Whether [`Self::add_page`] must come before the next insert or split.
    #[inline]
    pub fn needs_page(&self) -> bool {
        self.lacks_overflow_line() || (self.is_crowded() && self.directory_is_used_up())
    }

    /// The index keeps its pages for good. A reader may be about to store a slot's recency in one,
    /// which must never land in an item.
    pub fn add_page(&mut self, page: Page) {
        self.private.add(PrivateField::IndexPages, 1);
        if self.lacks_overflow_line() {
            self.zero(page);
            for line in 0..BUCKETS_PER_PAGE {
                self.free_line(Bucket::at(self.memory, page.start() + line * LINE_WORDS));
            }
        } else {
            self.add_to_directory(page);
        }
    }

    pub fn insert(&mut self, hash: KeyHash, slot: Slot) {
        let bucket = self.table.bucket(hash);
        bucket.seqlock().write(|| self.append(bucket, slot));
        self.private.add(PrivateField::UsedSlots, 1);
    }

    /// Fills the gap with the bucket's last slot, so that slots stay dense.
    pub fn remove(&mut self, place: Place<'m>) {
        let (before_last, last) = place.bucket.last_lines();
        place.bucket.seqlock().write(|| {
            let used = last.slots().count();
            place.set(last.slot(used - 1));
            last.set_slot(used - 1, Slot::EMPTY);
            if let (1, Some(before_last)) = (used, before_last) {
                before_last.set_overflow(None);
                self.free_line(last);
            }
        });
        self.private.subtract(PrivateField::UsedSlots, 1);
    }

    #[inline]
    pub fn is_crowded(&self) -> bool {
        let buckets = self.table.len();
        let room_in_directory = buckets < self.table.directory.len() * BUCKETS_PER_PAGE;
        self.private.get(PrivateField::UsedSlots) as usize > buckets * LOAD && room_in_directory
    }

    /// Adds one bucket, and moves to it its half of the bucket next in turn.
    pub fn split(&mut self, mut hash_of: impl FnMut(Offset) -> KeyHash) {
        let count = self.table.len();
        let old = self.table.numbered(count - (1 << count.ilog2()));
        let mut moving = std::mem::take(&mut self.moving);
        old.all_slots().for_each(|slot| self.memory.prefetch(slot.item()));
        moving.extend(
            old.all_slots().map(|slot| (slot, bucket_number(hash_of(slot.item()), count + 1))),
        );

        old.seqlock().write(|| {
            let mut overflow = old.overflow();
            old.clear();
            while let Some(line) = overflow {
                overflow = line.overflow();
                self.free_line(line);
            }
            // The halves need no more overflow lines than were just freed.
            for (slot, number) in moving.drain(..) {
                self.append(self.table.numbered(number), slot);
            }
            self.table.buckets.store(count as u64 + 1, Release);
        });
        self.moving = moving;
    }

    fn append(&self, bucket: Bucket<'m>, slot: Slot) {
        let (_, last) = bucket.last_lines();
        let used = last.slots().count();
        if used < bucket::SLOTS {
            return last.set_slot(used, slot);
        }
        let line = self.first_free_line().expect("a page was added for overflow");
        let next = line.overflow().map(Bucket::offset);
        self.private.set(PrivateField::FreeOverflowBuckets, Offset::stored(next));
        line.set_overflow(None);
        line.set_slot(0, slot);
        last.set_overflow(Some(line));
    }

    fn free_line(&self, line: Bucket<'m>) {
        line.clear();
        line.set_overflow(self.first_free_line());
        self.private.set(PrivateField::FreeOverflowBuckets, line.offset().0 as u64);
    }

    fn first_free_line(&self) -> Option<Bucket<'m>> {
        let offset = Offset::from_stored(self.private.get(PrivateField::FreeOverflowBuckets))?;
        Some(Bucket::at(self.memory, offset))
    }

    #[inline]
    fn lacks_overflow_line(&self) -> bool {
        self.private.get(PrivateField::FreeOverflowBuckets) == 0
    }

    fn directory_is_used_up(&self) -> bool {
        self.table.len()
            == self.private.get(PrivateField::DirectoryPages) as usize * BUCKETS_PER_PAGE
    }

    fn add_to_directory(&mut self, page: Page) {
        self.zero(page);
        let entry = self.private.get(PrivateField::DirectoryPages) as usize;
        self.table.directory[entry].store(page.start().0 as u64, Relaxed);
        self.private.add(PrivateField::DirectoryPages, 1);
    }

    fn zero(&self, page: Page) {
        for word in self.memory.words(page.start(), PAGE_WORDS) {
            word.store(0, Relaxed);
        }
    }
}
