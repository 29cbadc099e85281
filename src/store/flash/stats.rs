//! What the flash tier has done and holds. memcached's stats call an extent a page, and an item an object.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use crossbeam::utils::CachePadded;

use crate::base::counts::counts;
use crate::store::Store;

counts! {
    /// A new line here is a new stat of a cache that has flash.
    FlashCount {
        Hits "get_extstore" => "flash_hits_total" "Commands that got their value from flash",
        Recached "recache_from_extstore" => "flash_recached_items_total" "Values that came back into memory",
        Misses "miss_from_extstore" => "flash_misses_total" "Commands that found a key whose value on flash was lost",
        BadChecksums "badcrc_from_extstore" => "flash_bad_checksums_total" "Values on flash that were damaged",
        ReadErrors "extstore_read_errors" => "flash_read_errors_total" "Reads of flash that failed or took too long",
        WriteErrors "extstore_write_errors" => "flash_write_errors_total" "Writes to flash that failed or took too long",
        Rescued "extstore_compact_rescues" => "flash_rescued_items_total" "Values that compaction wrote again",
        NotRescued "extstore_compact_skipped",
        ExtentsOpened "extstore_page_allocs",
        ExtentsEvicted "extstore_page_evictions",
        ExtentsReclaimed "extstore_page_reclaims",
        ItemsEvicted "extstore_objects_evicted" => "flash_evictions_total" "Values that were removed from flash to make room",
        ItemsRead "extstore_objects_read",
        ItemsWritten "extstore_objects_written" => "flash_written_items_total" "Values that were written to flash",
        BytesEvicted "extstore_bytes_evicted",
        BytesRead "extstore_bytes_read" => "flash_read_bytes_total" "All that was read from the flash files",
        BytesWritten "extstore_bytes_written" => "flash_written_bytes_total" "All that was written to the flash files",
    }
}

/// One shard's figures. Only its owner changes them.
#[derive(Default)]
pub struct FlashCounts {
    counts: CachePadded<[AtomicU64; FlashCount::ALL.len()]>,
    queue: AtomicU64,
    movable_bytes: AtomicU64,
}

/// The totals of all shards, as of a recent moment.
#[derive(Debug, Default)]
pub struct FlashUsage {
    pub limit_bytes: u64,
    pub extent_bytes: u64,
    pub free_extents: u64,
    pub used_extents: u64,
    /// The records that items point to.
    pub items: u64,
    pub item_bytes: u64,
    /// What has been written to the extents in use, live or not.
    pub filled_bytes: u64,
    pub transfers: u64,
    /// The memory of the items that could still go to flash.
    pub movable_bytes: u64,
}

impl FlashCounts {
    pub fn add(&self, count: FlashCount, amount: usize) {
        let count = &self.counts[count as usize];
        count.store(count.load(Relaxed) + amount as u64, Relaxed);
    }

    pub fn count(&self, count: FlashCount) {
        self.add(count, 1);
    }

    pub fn set_queue(&self, transfers: usize) {
        self.queue.store(transfers as u64, Relaxed);
    }

    pub fn set_movable_bytes(&self, bytes: usize) {
        self.movable_bytes.store(bytes as u64, Relaxed);
    }
}

impl Store {
    pub fn flash_count(&self, count: FlashCount) -> u64 {
        self.flash.counts.iter().map(|shard| shard.counts[count as usize].load(Relaxed)).sum()
    }

    pub fn flash_usage(&self) -> FlashUsage {
        let (geometry, shards) = (&self.flash.geometry, self.flash.counts.iter());
        let mut usage = FlashUsage {
            limit_bytes: (geometry.extents() * geometry.extent_bytes()) as u64,
            extent_bytes: geometry.extent_bytes() as u64,
            transfers: shards.clone().map(|shard| shard.queue.load(Relaxed)).sum(),
            movable_bytes: shards.map(|shard| shard.movable_bytes.load(Relaxed)).sum(),
            ..FlashUsage::default()
        };
        for extent in self.extents().all() {
            *if extent.is_free() { &mut usage.free_extents } else { &mut usage.used_extents } += 1;
            usage.items += extent.live_items() as u64;
            usage.item_bytes += extent.live_bytes() as u64;
            usage.filled_bytes += extent.filled_bytes() as u64;
        }
        usage
    }

    /// The generation and the live bytes of each extent.
    pub fn flash_extents(&self) -> impl Iterator<Item = (u64, usize)> {
        self.extents().all().map(|extent| (extent.generation(), extent.live_bytes()))
    }
}
