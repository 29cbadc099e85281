//! Where everything lies in the mapping.
//!
//! ```text
//! header | shard 0 | shard 1 | ... | side tables | page table | extents | page | page | ...
//!
//! shard:       published, private, classes, wheel, index directory, prefix deletes
//! side tables: leases, hold-offs, deleted values, ghosts
//! ```
//!
//! Side tables lie together by kind, so that a kind never used is never resident.
//! A page holds either chunks of one size or buckets of one shard's index.

use std::sync::atomic::AtomicU64;

use super::mapping::{Field, LINE_WORDS, Memory, Offset, Record, WORD_BYTES};
use super::pointer::ExtentId;
use crate::store::alloc::class::{CLASS_COUNT, Class, PAGE_BYTES, PAGE_WORDS};
use crate::store::key::ShardId;

pub const MAX_MEMORY_BYTES: usize = WORD_BYTES << Offset::BITS;
pub const MIN_SHARD_BYTES: usize = 8 * PAGE_BYTES;

macro_rules! fields {
    ($(#[$doc:meta])* $name:ident in $words:literal words { $($(#[$field_doc:meta])* $field:ident $(= $index:literal)?,)+ }) => {
        $(#[$doc])*
        #[derive(Clone, Copy)]
        pub enum $name { $($(#[$field_doc])* $field $(= $index)?,)+ }

        impl Field for $name {
            const WORDS: usize = $words;

            #[inline]
            fn index(self) -> usize {
                self as usize
            }
        }

        const _: () = { $(assert!(($name::$field as usize) < $words);)+ };
    };
}

fields! {
    /// The header, at the start of the mapping.
    HeaderField in 32 words {
        /// These three keep their places in every version of the format.
        Magic,
        FormatVersion,
        /// No CAS value given so far reaches this.
        CasCeiling,
        MemoryBytes,
        Shards,
        HashSeed,
        /// Covers the three fields before it and those of flash, and is written last.
        Checksum,
        /// The process that serves, or an offer to another, or 0 after a clean stop.
        Owner = 8,
        /// When a core last showed that it was serving.
        AliveAt,
        /// The owner's [`BootIdentity`](super::header::BootIdentity).
        Boot,
        BootedAt,
        Inode,
        /// The file by which the owner has named its locks on directories.
        LockDevice,
        LockInode,
        /// How many pages may be in use.
        PageLimit = 16,
        PagesInUse,
        /// How many pages have ever been handed out.
        PagesTouched,
        /// The stack of pages that were given back.
        FreePages,
        /// How many pages the indexes of all shards have.
        IndexPages,
        /// How many pages shards are waiting for.
        PagesWanted,
        /// How many pages' worth of items all shards have ever taken in.
        Intake,
        /// The [`FlashShape`](super::extents::FlashShape).
        FlashIdentity,
        FlashExtents,
    }
}

fields! {
    /// What every reader of a shard loads. It rarely changes, and has its own
    /// cache lines so that writes do not pull it away from the other cores.
    PublishedField in 32 words {
        Buckets,
        /// Writes with a lower sequence number have been flushed.
        FlushWatermark,
        /// The time of a delayed flush, or 0.
        FlushAt,
        HasLeases,
        /// Leases up to this stamp have been flushed.
        LeaseWatermark,
        /// Items with a lower sequence number came from another store, and it is their CAS value.
        FirstOwnSequence,
        /// The list of pages that have left the index, and that a slow reader may still be in.
        RetiredPages,
        /// Leases up to this stamp came from another store.
        ImportedLeases,
        /// The list of pages whose item has gone, and that a reader may still be sending from.
        PinnedPages,
        /// The last stamp given. Any core advances it, so it has its own lines.
        LeaseClock = 16,
    }
}

fields! {
    /// What eviction has learned of a shard's load, in the last line of its published fields. Only
    /// the owner uses it, and a new shard's is all zero.
    PolicyField in 8 words {
        ProbationShare,
        PromotionChance,
        SizeBoosts,
    }
}

fields! {
    /// The state that only a shard's owner writes. Statistics read it too.
    PrivateField in 32 words {
        /// Not 0 while the shard is inconsistent.
        ChangesUnderWay,
        NextSequence,
        UsedSlots,
        /// The sizes of all items in the index, summed as they are and weighted by themselves.
        SlotBytes,
        WeightedBytes,
        ProbationItems,
        ProbationBytes,
        /// The buckets that the eviction hands come to next.
        ProbationHand,
        MainHand,
        /// How many bytes of the ghost table are in use.
        Ghosts,
        /// A bit for each class that may have a page's worth of free chunks.
        CompactableClasses,
        PagesMoved,
        /// This shard's recent part of the header's intake, and the round in which that was last
        /// halved.
        Intake,
        IntakeRound,
        /// The last second whose pages were taken off the wheel, and those left of them.
        WheelTime,
        ExpiringPages,
        /// Which of the two tables takes new prefix deletes.
        PrefixTable,
        DeletedValues,
        /// How many entries have ever left, and joined, the list of deleted values.
        DeletedHead,
        DeletedTail,
        /// The second in which the last hold-off ends.
        HeldUntil,
        HoldOffOverflows,
        /// Pages drawn from the pool, for any use.
        Pages,
        PagesWanted,
        IndexPages,
        DirectoryPages,
        /// Free overflow lines that format 1 left, which have no links back.
        SinglyLinkedLines,
        CrawlerCursor,
        /// How many passes the crawler has ended, and after how many it may slow down.
        CrawlerPasses,
        SweepUntilPass,
        /// The list of free overflow lines, and its length.
        FreeLines,
        FreeLineCount,
    }
}

fields! {
    /// One size class of one shard.
    ClassField in 16 words {
        /// The list of the class's pages that have a free chunk.
        PartialPages,
        Pages,
        FreeChunks,
        Items,
        ItemBytes,
        Evictions,
        EvictedIdle,
        Reclaimed,
        OutOfMemory,
        /// The longest idle time that the crawler found in its last pass, and in the one under way.
        LongestIdle,
        LongestIdleSoFar,
        /// The part of `Evictions`, and of `Reclaimed`, that nobody had read.
        EvictedUnfetched,
        ReclaimedUnfetched,
    }
}

fields! {
    /// One page's entry in the page table.
    PageField in 5 words {
        /// Class, chunks in use and free list. A pinned page has no chunk in use, and names its item.
        State,
        WheelLinks,
        /// Links among the partial pages of its class, or in the pool's stack.
        PartialLinks,
        /// The second under which the page is filed in the expiry wheel, or 0.
        Due,
        /// One more than the number of the shard that has drawn it, or 0.
        Holder,
    }
}

fields! {
    /// One extent of the flash files.
    ExtentField in 5 words {
        Generation,
        /// Counts the extents that its shard has opened. 0 if it is free.
        Serial,
        /// How far writes have been started.
        FilledBytes,
        /// The records that items point to.
        LiveBytes,
        LiveItems,
    }
}

fields! {
    /// The start of a table of prefix deletes.
    PrefixField in 4 words {
        /// Only items with a lower sequence number can have been killed by this table.
        UnsweptBelow,
        SweptAfterPass,
        LastStamp,
        Count,
    }
}

/// A page's number in the mapping. Bookkeeping covers page 0, so a stored
/// number of 0 means "none".
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Page(pub usize);

impl Page {
    #[inline]
    pub fn containing(offset: Offset) -> Self {
        Self(offset.0 / PAGE_WORDS)
    }

    #[inline]
    pub fn from_stored(stored: u64) -> Option<Self> {
        (stored != 0).then_some(Self(stored as usize))
    }

    #[inline]
    pub fn start(self) -> Offset {
        Offset(self.0 * PAGE_WORDS)
    }
}

/// The offsets of the mapping's parts, which follow from its size and the numbers of shards and extents.
#[derive(Clone, Copy)]
pub struct MemoryLayout {
    pub memory_bytes: usize,
    pub shards: usize,
    pub extents: usize,
    /// The first page that is not bookkeeping.
    pub first_page: Page,
    directory_words: usize,
    prefix_table_words: usize,
    side_table_words: usize,
    shard_words: usize,
    side_tables: Offset,
    page_table: Offset,
    extent_table: Offset,
}

const CLASSES_AT: usize = PublishedField::WORDS + PrivateField::WORDS;
const WHEEL_AT: usize = CLASSES_AT + CLASS_COUNT * ClassField::WORDS;
const DIRECTORY_AT: usize = WHEEL_AT + WHEEL_SECONDS;
pub const WHEEL_SECONDS: usize = 256;

const SIDE_TABLES: usize = 4;
/// Each side table takes this fraction of the memory.
pub const SIDE_TABLE_DIVISOR: usize = 256;
const MIN_SIDE_TABLE_WORDS: usize = 256;
/// A table of prefix deletes is cleared in one step, so it must be small.
const MAX_PREFIX_TABLE_WORDS: usize = 16 << 10;

/// A side table, as cache lines.
pub type Lines<'m> = &'m [[AtomicU64; LINE_WORDS]];

impl MemoryLayout {
    pub fn new(memory_bytes: usize, shards: usize, extents: usize) -> Self {
        let pages = memory_bytes / PAGE_BYTES;
        // Even the smallest items leave under half of a shard to its index, so
        // this serves a shard of twice the mean size.
        let directory_words = pages.div_ceil(shards).next_multiple_of(LINE_WORDS);
        let side_table_words = (memory_bytes / shards / SIDE_TABLE_DIVISOR / WORD_BYTES)
            .max(MIN_SIDE_TABLE_WORDS)
            .next_multiple_of(LINE_WORDS);
        let prefix_table_words = (side_table_words / 8)
            .clamp(MIN_SIDE_TABLE_WORDS, MAX_PREFIX_TABLE_WORDS)
            .next_multiple_of(LINE_WORDS);
        let shard_words = DIRECTORY_AT + directory_words + 2 * prefix_table_words;
        let side_tables = Offset(HeaderField::WORDS + shards * shard_words);
        let page_table = side_tables + SIDE_TABLES * shards * side_table_words;
        let extent_table = page_table + pages * PageField::WORDS;
        let end = extent_table + extents * ExtentField::WORDS;
        Self {
            memory_bytes,
            shards,
            extents,
            extent_table,
            first_page: Page(end.0.div_ceil(PAGE_WORDS)),
            directory_words,
            prefix_table_words,
            side_table_words,
            shard_words,
            side_tables,
            page_table,
        }
    }

    /// How many usable pages `bytes` leave after the bookkeeping.
    pub fn pages_within(&self, bytes: usize) -> usize {
        bytes / PAGE_BYTES - self.first_page.0
    }

    pub fn bytes_for_pages(&self, pages: usize) -> usize {
        (self.first_page.0 + pages) * PAGE_BYTES
    }

    pub fn header<'m>(&self, memory: Memory<'m>) -> Record<'m, HeaderField> {
        memory.record(Offset(0))
    }

    #[inline]
    pub fn published<'m>(&self, memory: Memory<'m>, id: ShardId) -> Record<'m, PublishedField> {
        memory.record(self.shard(id))
    }

    pub fn policy<'m>(&self, memory: Memory<'m>, id: ShardId) -> Record<'m, PolicyField> {
        memory.record(self.shard(id) + (PublishedField::WORDS - PolicyField::WORDS))
    }

    pub fn private<'m>(&self, memory: Memory<'m>, id: ShardId) -> Record<'m, PrivateField> {
        memory.record(self.shard(id) + PublishedField::WORDS)
    }

    #[inline]
    pub fn class<'m>(
        &self,
        memory: Memory<'m>,
        id: ShardId,
        class: Class,
    ) -> Record<'m, ClassField> {
        memory.record(self.shard(id) + CLASSES_AT + class.index() * ClassField::WORDS)
    }

    /// The offsets of the pages that hold a shard's buckets, in order.
    pub fn directory<'m>(&self, memory: Memory<'m>, id: ShardId) -> &'m [AtomicU64] {
        memory.words(self.shard(id) + DIRECTORY_AT, self.directory_words)
    }

    #[inline]
    pub fn lease_lines<'m>(&self, memory: Memory<'m>, id: ShardId) -> Lines<'m> {
        self.side_table(memory, id, 0).as_chunks().0
    }

    pub fn hold_off_lines<'m>(&self, memory: Memory<'m>, id: ShardId) -> Lines<'m> {
        self.side_table(memory, id, 1).as_chunks().0
    }

    pub fn deleted_ring<'m>(&self, memory: Memory<'m>, id: ShardId) -> &'m [AtomicU64] {
        self.side_table(memory, id, 2)
    }

    pub fn ghosts<'m>(&self, memory: Memory<'m>, id: ShardId) -> &'m [AtomicU64] {
        self.side_table(memory, id, 3)
    }

    pub fn wheel<'m>(&self, memory: Memory<'m>, id: ShardId) -> &'m [AtomicU64] {
        memory.words(self.shard(id) + WHEEL_AT, WHEEL_SECONDS)
    }

    /// Where each table of prefix deletes starts, and how many words it has.
    pub fn prefix_tables(&self, id: ShardId) -> [(Offset, usize); 2] {
        let (first, words) =
            (self.shard(id) + DIRECTORY_AT + self.directory_words, self.prefix_table_words);
        [(first, words), (first + words, words)]
    }

    /// All of a shard's own part but its published and private fields.
    pub fn shard_tables<'m>(&self, memory: Memory<'m>, id: ShardId) -> &'m [AtomicU64] {
        memory.words(self.shard(id) + CLASSES_AT, self.shard_words - CLASSES_AT)
    }

    #[inline]
    fn side_table<'m>(&self, memory: Memory<'m>, id: ShardId, number: usize) -> &'m [AtomicU64] {
        let words = self.side_table_words;
        memory.words(self.side_tables + (number * self.shards + id.0) * words, words)
    }

    #[inline]
    pub fn page<'m>(&self, memory: Memory<'m>, page: Page) -> Record<'m, PageField> {
        memory.record(self.page_table + page.0 * PageField::WORDS)
    }

    pub fn extent<'m>(&self, memory: Memory<'m>, id: ExtentId) -> Record<'m, ExtentField> {
        memory.record(self.extent_table + id.0 * ExtentField::WORDS)
    }

    #[inline]
    fn shard(&self, id: ShardId) -> Offset {
        Offset(HeaderField::WORDS + id.0 * self.shard_words)
    }
}
