//! Recovers a mapping that another process has left, perhaps by dying.
//!
//! A shard raises a count around each change that takes more than one word. A
//! dead process's stores all reach the memory, in an order that only the
//! compiler could have changed. So a shard whose count is 0 is whole. Any
//! other is emptied, and the pool is rebuilt from the pages of the rest. That
//! is done after a clean stop too, since no checksum covers the pool's counts.
//! An emptied shard gets back its values on flash, unless it was *condemned*.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::compiler_fence;

use super::extents::Extent;
use super::layout::{HeaderField, Page, PageField, PrivateField, PublishedField};
use super::mapping::Record;
use crate::base::time::Moment;
use crate::store::Store;
use crate::store::consistency::lease;
use crate::store::flash::{MAX_SALVAGED_BYTES, Salvage};
use crate::store::key::ShardId;
use crate::store::shard::Shard;

/// A count that no change reaches. Nothing in such a shard may be read.
const CONDEMNED: u64 = 1 << 32;

impl Shard<'_> {
    #[inline(always)]
    pub(in crate::store) fn changing<T>(&mut self, change: impl FnOnce(&mut Self) -> T) -> T {
        let outer = self.private.get(PrivateField::ChangesUnderWay);
        self.private.set(PrivateField::ChangesUnderWay, outer + 1);
        compiler_fence(SeqCst);
        let result = change(self);
        if outer == 0 {
            self.slabs.return_spare_pages();
        }
        compiler_fence(SeqCst);
        self.private.set(PrivateField::ChangesUnderWay, outer);
        result
    }
}

#[inline]
pub(in crate::store) fn is_changing(private: Record<PrivateField>) -> bool {
    private.get(PrivateField::ChangesUnderWay) != 0
}

/// No shard may be in use during recovery. Each method can be cut short and run again.
impl Store {
    /// Prepares the mapping after a time in which nobody served. Returns how many shards it had to
    /// empty. It looks for their values on flash only while it `has_time`.
    pub fn recover(&self, now: Moment, has_time: impl Fn() -> bool) -> usize {
        self.upgrade_format();
        self.pool().lift_limit();
        for id in self.shard_ids() {
            // A delete may have been sent in the gap.
            let published = self.layout.published(self.mapping.memory(), id);
            lease::void_up_to(published, lease::tick(published, now));
        }
        self.forget_wants();
        let torn: Vec<_> = self.shard_ids().filter(|&id| is_changing(self.private(id))).collect();
        self.count_touched_pages();
        let salvage = |&id| self.salvage(id, MAX_SALVAGED_BYTES / torn.len(), &has_time, now);
        let salvages = Vec::from_iter(torn.iter().flat_map(salvage));
        self.empty(&torn);
        salvages.into_iter().for_each(|salvage| salvage.restore(self, now.seconds()));
        self.forget_wants();
        torn.len()
    }

    /// Has [`Self::recover`] empty every shard.
    pub fn condemn(&self) {
        self.shard_ids().for_each(|id| self.condemn_shard(id));
    }

    fn condemn_shard(&self, id: ShardId) {
        self.private(id).set(PrivateField::ChangesUnderWay, CONDEMNED);
        compiler_fence(SeqCst);
    }

    /// Readies a torn shard's extents for its emptying, and returns what it can keep.
    fn salvage(
        &self,
        id: ShardId,
        max_bytes: usize,
        has_time: impl Fn() -> bool,
        now: Moment,
    ) -> Option<Salvage> {
        let is_readable = self.private(id).get(PrivateField::ChangesUnderWay) < CONDEMNED;
        // If this process dies of what it reads, the next must not try again.
        self.condemn_shard(id);
        let salvage = (is_readable && self.has_flash())
            .then(|| Salvage::read((self, id), max_bytes, has_time, now.seconds()));
        self.extents().of_shard(id).for_each(if is_readable {
            Extent::forget_items
        } else {
            Extent::free
        });
        salvage
    }

    /// Writes that were waiting for pages ask again.
    pub fn forget_wants(&self) {
        self.shard_ids().for_each(|id| self.private(id).set(PrivateField::PagesWanted, 0));
        self.pool().forget_wants();
    }

    /// Were the count too low, a page that a shard holds would be handed out again.
    fn count_touched_pages(&self) {
        let is_held = |index: &usize| {
            let page = Page(self.layout.first_page.0 + index);
            self.layout.page(self.mapping.memory(), page).get(PageField::Holder) != 0
        };
        if let Some(last) = (self.pool().touched()..self.pool().limit()).rfind(is_held) {
            self.header().set(HeaderField::PagesTouched, last as u64 + 1);
        }
    }

    /// Empties the torn shards, but keeps what must outlast the items: both clocks, hold-offs and a
    /// pending flush.
    fn empty(&self, torn: &[ShardId]) {
        let memory = self.mapping.memory();
        for &id in torn {
            self.private(id).clear_all_but(&[
                PrivateField::ChangesUnderWay,
                PrivateField::NextSequence,
                PrivateField::HeldUntil,
            ]);
            self.layout.published(memory, id).clear_all_but(&[
                PublishedField::FlushAt,
                PublishedField::HasLeases,
                PublishedField::LeaseWatermark,
                PublishedField::FirstOwnSequence,
                PublishedField::LeaseClock,
            ]);
            self.layout.shard_tables(memory, id).iter().for_each(|word| word.store(0, Relaxed));
        }
        let index_pages = self.shard_ids().map(|id| self.private(id).get(PrivateField::IndexPages));
        let is_whole: Vec<_> = self.shard_ids().map(|id| !is_changing(self.private(id))).collect();
        self.pool().rebuild(index_pages.sum(), |id| is_whole.get(id.0) == Some(&true));
        for &id in torn {
            Shard::format(self, id, self.private(id).get(PrivateField::NextSequence));
        }
        compiler_fence(SeqCst);
        torn.iter().for_each(|&id| self.private(id).set(PrivateField::ChangesUnderWay, 0));
    }

    fn private(&self, id: ShardId) -> Record<'_, PrivateField> {
        self.layout.private(self.mapping.memory(), id)
    }
}
