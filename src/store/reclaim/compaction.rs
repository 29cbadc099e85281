//! Frees a page by moving its items.
//!
//! Once a class has a page's worth of free chunks, the items of one page are
//! moved into them, and that page is free for any class. So memory follows the
//! items that eviction keeps, and moving a page never costs an item.

use std::mem;

use super::ITEM_EFFORT;
use crate::store::alloc::chunk;
use crate::store::format::layout::Page;
use crate::store::format::mapping::Offset;
use crate::store::key::KeyHash;
use crate::store::shard::Shard;

impl Shard<'_> {
    pub(in crate::store) fn compaction_step(&mut self) -> bool {
        let Some(page) = self.slabs.page_to_empty() else { return false };
        self.for_chunks_of(page, |_, _, _| true, Self::move_chunk);
        true
    }

    fn move_chunk(&mut self, from: Offset, first: Offset, hash: KeyHash) {
        let (entry, class) = (self.locate(first, hash), self.slabs.class_of(from));
        let (place, to) = (entry.place, self.slabs.allocate(class));
        let pieces_walked = place.bucket.seqlock().write(|| {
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

    /// Calls `act` with each chosen chunk, its item's first chunk and its hash.
    pub(in crate::store) fn for_chunks_of(
        &mut self,
        page: Page,
        is_chosen: impl FnMut(&Self, Offset, Offset) -> bool,
        act: impl Fn(&mut Self, Offset, Offset, KeyHash),
    ) {
        let mut chosen = self.choose_chunks(page, is_chosen);
        for (at, hash) in chosen.drain(..) {
            // Acting on one piece may have moved its item's first.
            if let Some(first) = chunk::first_of(self.memory, at) {
                act(self, at, first, hash);
            }
        }
        self.chosen_chunks = chosen;
    }

    /// The chosen chunks with their items' hashes, whose buckets it starts to load. Put the list
    /// back in `chosen_chunks` afterwards.
    pub(in crate::store) fn choose_chunks(
        &mut self,
        page: Page,
        mut is_chosen: impl FnMut(&Self, Offset, Offset) -> bool,
    ) -> Vec<(Offset, KeyHash)> {
        let mut chosen = mem::take(&mut self.chosen_chunks);
        chosen.clear();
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
        chosen
    }
}
