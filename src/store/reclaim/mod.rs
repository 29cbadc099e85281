//! Frees memory for a write, by the cheapest means first: compaction, then stale values, expired
//! items and flushed items, and only then eviction. With flash, it waits for demotion instead.

mod compaction;
mod crawler;
pub(super) mod eviction;
pub(super) mod expiry;
pub(super) mod index_pages;
pub(super) mod maintenance;

use super::alloc::chunk::ChunkPlan;
use super::shard::{Shard, stored_hash};
use crate::base::time::UnixTime;

/// The most effort for one write, about a tenth of a millisecond. A write that needs more waits for
/// [`Shard::maintain`].
const MAX_EFFORT: usize = 4096;
/// The effort of moving or freeing one item. Effort is counted in buckets visited.
pub(in crate::store) const ITEM_EFFORT: usize = 4;

impl Shard<'_> {
    /// Readies the index for one more item, and the slabs for the plan. Returns whether it could.
    #[inline]
    pub(in crate::store) fn reclaim_for(&mut self, plan: &ChunkPlan, now: UnixTime) -> bool {
        let start = self.effort;
        while self.index.needs_page() {
            match self.slabs.take_page_for_index() {
                Some(page) => self.index.add_page(page),
                None if self.find_memory(start, now) => {}
                None => return false,
            }
        }
        if self.index.is_crowded() {
            self.index.split(|item| stored_hash(self.store, &mut self.outgoing, item));
        }
        while self.slabs.needs_pages(plan) {
            // A hopeless item must not empty the shard before it fails.
            if !(self.slabs.could_hold(plan) && self.find_memory(start, now)) {
                return false;
            }
        }
        true
    }

    /// Frees pages above this shard's quota, for a bounded time.
    pub(in crate::store) fn release_excess_pages(&mut self, now: UnixTime) {
        let start = self.effort;
        while self.slabs.quota.is_exceeded()
            && self.effort - start < MAX_EFFORT / 4
            && self.changing(|shard| shard.reclaim_step(now))
        {}
    }

    fn find_memory(&mut self, start_effort: usize, now: UnixTime) -> bool {
        if self.effort - start_effort > MAX_EFFORT
            && (self.store.config.evicts || self.is_sweeping())
        {
            return false;
        }
        self.slabs.draw_page() || self.reclaim_step(now) || self.slabs.draw_reserved_page()
    }

    /// Returns false if nothing is left that could be freed.
    fn reclaim_step(&mut self, now: UnixTime) -> bool {
        self.effort += 1;
        self.free_without_evicting(now) || (!self.awaits_flash() && self.eviction_step(now))
    }

    #[inline]
    pub(in crate::store) fn free_without_evicting(&mut self, now: UnixTime) -> bool {
        self.slabs.free_unpinned_pages()
            || self.compaction_step()
            || self.free_oldest_deleted(None)
            || self.expiry_step(now)
            || self.sweep_step(now)
    }
}
