//! Making room for a write, by the cheapest means first.
//!
//! Once a class has a page's worth of free chunks, the items of one page are
//! moved into them, and that page is free for any class. So memory follows the
//! items that eviction keeps, and moving a page never costs an item.

use std::mem;

use super::chunk::{self, Plan};
use super::key::KeyHash;
use super::layout::Page;
use super::mapping::Offset;
use super::shard::Shard;
use crate::base::time::UnixTime;

/// About a tenth of a millisecond. A write that needs more waits for [`Shard::maintain`].
const MAX_EFFORT: usize = 4096;
/// In buckets visited.
pub(super) const ITEM_EFFORT: usize = 4;

impl Shard<'_> {
    /// Readies the index for one more item, and the slabs for the plan.
    #[inline]
    pub(super) fn make_room(&mut self, plan: &Plan, now: UnixTime) -> bool {
        let start = self.effort;
        while self.index.needs_page() {
            match self.slabs.take_page_for_index() {
                Some(page) => self.index.add_page(page),
                None if self.find_memory(start, now) => {}
                None => return false,
            }
        }
        if self.index.is_crowded() {
            self.index
                .split(|item| super::shard::stored_hash(self.store, &mut self.outgoing, item));
        }
        while self.slabs.lacks_room(plan) {
            // A hopeless item must not empty the shard before it fails.
            if !(self.slabs.could_hold(plan) && self.find_memory(start, now)) {
                return false;
            }
        }
        true
    }

    /// Frees pages that other shards are owed, for a bounded time.
    pub(super) fn shed(&mut self, now: UnixTime) {
        let start = self.effort;
        while self.slabs.share.is_exceeded()
            && self.effort - start < MAX_EFFORT / 4
            && self.changing(|shard| shard.free_memory(now))
        {}
    }

    fn find_memory(&mut self, start_effort: usize, now: UnixTime) -> bool {
        if self.effort - start_effort > MAX_EFFORT
            && (self.store.config.evicts || self.is_sweeping())
        {
            return false;
        }
        self.slabs.draw_page() || self.free_memory(now) || self.slabs.draw_reserved_page()
    }

    /// One step. Returns false if nothing is left that could be freed.
    fn free_memory(&mut self, now: UnixTime) -> bool {
        self.effort += 1;
        self.free_page()
            || self.free_oldest_deleted(None)
            || self.expiry_step(now)
            || self.sweep_step(now)
            || self.eviction_step(now)
    }

    fn free_page(&mut self) -> bool {
        let Some(page) = self.slabs.page_to_empty() else { return false };
        self.for_chunks_of(page, |_, _, _| true, Self::move_chunk);
        true
    }

    fn move_chunk(&mut self, from: Offset, first: Offset, hash: KeyHash) {
        let (entry, class) = (self.locate(first, hash), self.slabs.class_of(from));
        let (place, to) = (entry.place, self.slabs.allocate(class));
        let pieces_walked = place.bucket.version().write(|| {
            if from == first {
                place.set(place.slot.with_item(to));
            }
            chunk::relocate(self.memory, first, from, to, class.chunk_words())
        });
        if from == first {
            self.slabs.wheel.schedule(Page::containing(to), entry.header.expires());
        }
        self.slabs.free_chunk(from);
        self.effort += ITEM_EFFORT + pieces_walked;
    }

    /// Calls `act` with each chosen chunk, its item's first chunk and its hash,
    /// after starting to load all their buckets.
    pub(super) fn for_chunks_of(
        &mut self,
        page: Page,
        mut is_chosen: impl FnMut(&Self, Offset, Offset) -> bool,
        act: fn(&mut Self, Offset, Offset, KeyHash),
    ) {
        let mut chosen = mem::take(&mut self.chosen_chunks);
        for at in self.slabs.chunks(page) {
            if let Some(first) =
                chunk::first_of(self.memory, at).filter(|&first| is_chosen(self, at, first))
            {
                chosen.push((at, self.hash_at(first)));
            }
        }
        chosen
            .iter()
            .for_each(|&(_, hash)| self.memory.prefetch(self.index.table.bucket(hash).offset()));
        for (at, hash) in chosen.drain(..) {
            // Acting on one piece may have moved its item's first.
            if let Some(first) = chunk::first_of(self.memory, at) {
                act(self, at, first, hash);
            }
        }
        self.chosen_chunks = chosen;
    }
}
