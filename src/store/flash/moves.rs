//! Replaces an item by its stub, or a stub by its item. Neither is a write: the sequence number,
//! the recency and all that a client has set stay as they are.

use super::log::Staged;
use super::stats::FlashCount;
use crate::base::time::UnixTime;
use crate::store::alloc::chunk::ChunkPlan;
use crate::store::format::item::{Composed, Kept, Kind};
use crate::store::format::pointer::Pointer;
use crate::store::key::Key;
use crate::store::reclaim::ITEM_EFFORT;
use crate::store::shard::{IndexedItem, Shard};

/// Some tens of microseconds.
const SETTLED_PER_STEP: usize = 128;

impl<'m> Shard<'m> {
    /// Makes stubs of the items that have been written, unless they have changed since.
    pub(super) fn settle_written(&mut self, now: UnixTime) {
        for _ in 0..SETTLED_PER_STEP {
            let tier = &mut self.flash;
            let Some((staged, key)) = tier.log.next_written(&mut tier.device) else { break };
            let Staged { hash, header, pointer } = staged;
            tier.device.counts.count(FlashCount::ItemsWritten);
            let key = Key { bytes: &key, hash };
            let unchanged = self.find(key).filter(|entry| {
                entry.header.short_sequence() == header.short_sequence()
                    && entry.header.state().kind != Kind::Deleted
            });
            if let Some(entry) = unchanged {
                self.flash.device.counts.add(FlashCount::Rescued, header.is_stub().into());
                self.make_stub(key, entry, pointer, now);
            }
        }
        self.note_pages_released();
    }

    /// The item must be in `outgoing`, as far as the end of its key.
    pub(super) fn make_stub(
        &mut self,
        key: Key,
        entry: IndexedItem<'m>,
        pointer: Pointer,
        now: UnixTime,
    ) {
        let stub = self.recompose(key, entry, (Kept::Length(entry.header.value_bytes()), pointer));
        let plan = ChunkPlan::new(stub.header.words());
        self.changing(|shard| {
            while shard.slabs.needs_pages(&plan)
                && (shard.slabs.draw_page()
                    || shard.compaction_step()
                    || shard.slabs.draw_stub_page())
            {}
            if !shard.slabs.needs_pages(&plan) {
                shard.relink(key, stub, &plan);
            } else if let Some(entry) = shard.find(key).filter(|_| shard.store.config.evicts) {
                // The free memory is too scattered, and this item makes room for the next stub.
                shard.evict(entry, now);
            } else {
                shard.flash.log.block();
            }
        });
    }

    /// Brings a value back into memory. It keeps its pointer, so demoting it again takes no write.
    pub(super) fn restore_value(
        &mut self,
        key: Key,
        entry: IndexedItem<'m>,
        (value, pointer): (&[u8], Pointer),
        now: UnixTime,
    ) -> bool {
        let item = self.recompose(key, entry, (Kept::Value(value), pointer));
        let plan = ChunkPlan::new(item.header.words());
        self.changing(|shard| shard.reclaim_for(&plan, now) && shard.relink(key, item, &plan))
    }

    fn recompose<'v>(
        &mut self,
        key: Key,
        IndexedItem { header, .. }: IndexedItem,
        contents: (Kept<'v>, Pointer),
    ) -> Composed<'v> {
        let attributes = self.outgoing.attributes(header);
        self.incoming.compose_with_pointer(key.bytes, contents, attributes, header.short_sequence())
    }

    /// Returns false if making room has cost the key its item.
    fn relink(&mut self, key: Key, item: Composed, plan: &ChunkPlan) -> bool {
        let Some(old) = self.find(key) else { return false };
        let first = self.slabs.write(plan, self.incoming.words(item));
        let slot = old.place.slot.with_item(first);
        self.replace_slot(old, slot);
        self.count_in(item.header, slot);
        self.effort += 2 * ITEM_EFFORT;
        true
    }
}
