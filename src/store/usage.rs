//! What the shards hold, as of a recent moment. Dead items count until they
//! are freed; deleted values do not count.

use super::Store;
use super::alloc::class::{Class, PAGE_BYTES};
use super::format::layout::{ClassField, PrivateField};

/// The totals of all shards, for `stats`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Usage {
    pub items: u64,
    pub item_bytes: u64,
    pub deleted_values: u64,
    pub index_bytes: u64,
    /// All pages in use, those of the index included.
    pub page_bytes: u64,
    /// Live items removed to make room.
    pub evictions: u64,
    /// Expired and flushed items freed.
    pub reclaimed: u64,
    /// The part of each of those two that nobody had read.
    pub evicted_unfetched: u64,
    pub reclaimed_unfetched: u64,
    pub hold_off_overflows: u64,
    /// Pages emptied by moving their items.
    pub pages_moved: u64,
}

/// The totals of one size class. An item belongs to the class of its first chunk.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ClassUsage {
    pub items: u64,
    pub item_bytes: u64,
    pub pages: u64,
    pub free_chunks: u64,
    pub evictions: u64,
    /// How long the item that was last evicted had been idle.
    pub evicted_idle_seconds: u64,
    /// The longest that any item had been idle, as of the crawler's last pass.
    pub longest_idle_seconds: u64,
    pub reclaimed: u64,
    pub evicted_unfetched: u64,
    pub reclaimed_unfetched: u64,
    pub out_of_memory: u64,
}

impl Store {
    pub fn usage(&self) -> Usage {
        let memory = self.mapping.memory();
        let total = |field| -> u64 {
            self.shard_ids().map(|id| self.layout.private(memory, id).get(field)).sum()
        };
        let of_classes = |field| Class::all().flat_map(|class| self.by_shard(class, field)).sum();
        Usage {
            items: of_classes(ClassField::Items),
            item_bytes: of_classes(ClassField::ItemBytes),
            deleted_values: total(PrivateField::DeletedValues),
            index_bytes: total(PrivateField::IndexPages) * PAGE_BYTES as u64,
            page_bytes: total(PrivateField::Pages) * PAGE_BYTES as u64,
            evictions: of_classes(ClassField::Evictions),
            reclaimed: of_classes(ClassField::Reclaimed),
            evicted_unfetched: of_classes(ClassField::EvictedUnfetched),
            reclaimed_unfetched: of_classes(ClassField::ReclaimedUnfetched),
            pages_moved: total(PrivateField::PagesMoved),
            hold_off_overflows: total(PrivateField::HoldOffOverflows),
        }
    }

    pub fn class_usage(&self, class: Class) -> ClassUsage {
        let total = |field| self.by_shard(class, field).sum();
        let most = |field| self.by_shard(class, field).max().unwrap_or(0);
        ClassUsage {
            items: total(ClassField::Items),
            item_bytes: total(ClassField::ItemBytes),
            pages: total(ClassField::Pages),
            free_chunks: total(ClassField::FreeChunks),
            evictions: total(ClassField::Evictions),
            evicted_idle_seconds: most(ClassField::EvictedIdle),
            longest_idle_seconds: most(ClassField::LongestIdle),
            reclaimed: total(ClassField::Reclaimed),
            evicted_unfetched: total(ClassField::EvictedUnfetched),
            reclaimed_unfetched: total(ClassField::ReclaimedUnfetched),
            out_of_memory: total(ClassField::OutOfMemory),
        }
    }

    fn by_shard(&self, class: Class, field: ClassField) -> impl Iterator<Item = u64> {
        let memory = self.mapping.memory();
        self.shard_ids().map(move |id| self.layout.class(memory, id, class).get(field))
    }
}
