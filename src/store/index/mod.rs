//! A shard's hash table: linear hashing over buckets of one cache line.
//!
//! It grows by splitting one bucket at a time, and shrinks by merging one, so it never pauses and
//! never needs room for two tables. [`Table`] reads it from any core; [`Index`] changes it.

mod bucket;
mod free_lines;
pub(super) mod grace;
pub(super) mod pin;
pub(super) mod probe;
pub(super) mod reader;
mod recency;
pub(super) mod scan;
pub(super) mod seqlock;
mod shrink;
mod table;

use std::sync::atomic::Ordering::{Relaxed, Release};

use super::Store;
use super::alloc::class::PAGE_WORDS;
use super::format::layout::{Page, PrivateField};
use super::format::mapping::{LINE_WORDS, Memory, Offset, Record};
use super::key::{KeyHash, ShardId};
pub use bucket::{Bucket, MAX_LINES_READ, Place, Slot};
use free_lines::FreeLines;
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
    free_lines: FreeLines<'m>,
    /// The slots of the bucket being split or merged, with the number of their new bucket.
    moving: Vec<(Slot, usize)>,
}

impl<'m> Index<'m> {
    pub fn new(store: &'m Store, id: ShardId) -> Self {
        let memory = store.mapping.memory();
        let private = store.layout.private(memory, id);
        Self {
            table: Table::new(store, id),
            memory,
            private,
            free_lines: FreeLines { memory, private },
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

    pub fn add_page(&mut self, page: Page) {
        self.private.add(PrivateField::IndexPages, 1);
        if self.lacks_overflow_line() {
            self.zero(page);
            self.lines_of(page).for_each(|line| self.free_lines.push(line));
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
                self.free_lines.push(last);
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
        old.all_slots().for_each(|slot| self.memory.prefetch(slot.item()));
        self.moving.extend(
            old.all_slots().map(|slot| (slot, bucket_number(hash_of(slot.item()), count + 1))),
        );
        // The halves need no more overflow lines than the whole has.
        self.redistribute(old, self.table.numbered(count), count + 1);
    }

    /// Empties `from`, puts the slots in `moving` into it or into `other`, and makes the table that
    /// many buckets long. A reader of either bucket sees all of this or none.
    fn redistribute(&mut self, from: Bucket<'m>, other: Bucket<'m>, buckets: usize) {
        let change = || {
            let mut overflow = from.overflow();
            from.clear();
            while let Some(line) = overflow {
                overflow = line.overflow();
                self.free_lines.push(line);
            }
            for &(slot, number) in &self.moving {
                self.append(self.table.numbered(number), slot);
            }
            self.table.buckets.store(buckets as u64, Release);
        };
        from.seqlock().write(|| other.seqlock().write(change));
        self.moving.clear();
    }

    fn append(&self, bucket: Bucket<'m>, slot: Slot) {
        let (_, last) = bucket.last_lines();
        let used = last.slots().count();
        if used < bucket::SLOTS {
            return last.set_slot(used, slot);
        }
        let line = self.free_lines.pop().expect("a page was added for overflow");
        line.set_slot(0, slot);
        last.set_overflow(Some(line));
    }

    fn lines_of(&self, page: Page) -> impl Iterator<Item = Bucket<'m>> + use<'m> {
        let memory = self.memory;
        (0..BUCKETS_PER_PAGE).map(move |line| Bucket::at(memory, page.start() + line * LINE_WORDS))
    }

    #[inline]
    fn lacks_overflow_line(&self) -> bool {
        self.free_lines.len() == 0
    }

    fn directory_is_used_up(&self) -> bool {
        self.table.len()
            == self.private.get(PrivateField::DirectoryPages) as usize * BUCKETS_PER_PAGE
    }

    fn add_to_directory(&mut self, page: Page) {
        self.zero(page);
        let entry = self.private.get(PrivateField::DirectoryPages) as usize;
        self.table.directory[entry].store(page.start().0 as u64, Release);
        self.private.add(PrivateField::DirectoryPages, 1);
    }

    fn zero(&self, page: Page) {
        for word in self.memory.words(page.start(), PAGE_WORDS) {
            word.store(0, Relaxed);
        }
    }
}
