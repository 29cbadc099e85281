//! The totals that eviction steers by, and those that `stats` shows.

use crate::store::format::item::{ItemHeader, Kind};
use crate::store::format::layout::{ClassField, Page, PrivateField};
use crate::store::format::mapping::{Field, Record};
use crate::store::format::recovery::is_changing;
use crate::store::index::Slot;
use crate::store::shard::Shard;

/// Keeps a few huge items from overflowing, or deciding, the weighted mean.
const MAX_WEIGHT_BYTES: usize = 32 << 10;

impl Shard<'_> {
    /// Counts an item that has been linked or changed, and schedules its expiry.
    #[inline]
    pub(in crate::store) fn count_in(&self, header: ItemHeader, slot: Slot) {
        self.count(header, slot, 1);
        if header.state().kind != Kind::Deleted {
            self.slabs.wheel.schedule(Page::containing(slot.item()), header.expires());
        }
    }

    #[inline]
    pub(in crate::store) fn count_out(&self, header: ItemHeader, slot: Slot) {
        self.count(header, slot, -1);
    }

    pub(super) fn count_promotion(&self, header: ItemHeader) {
        self.private.subtract(PrivateField::ProbationItems, 1);
        self.private.subtract(PrivateField::ProbationBytes, header.bytes());
    }

    /// The mean item size, by item and weighted by byte. The shard must not be empty.
    pub(super) fn mean_sizes(&self) -> (u64, u64) {
        let bytes = self.private.get(PrivateField::SlotBytes);
        (
            bytes / self.private.get(PrivateField::UsedSlots),
            self.private.get(PrivateField::WeightedBytes) / bytes,
        )
    }

    #[inline]
    fn count(&self, header: ItemHeader, slot: Slot, sign: i64) {
        let (private, bytes) = (self.private, header.bytes());
        debug_assert!(is_changing(private));
        change(private, PrivateField::SlotBytes, sign, bytes);
        change(private, PrivateField::WeightedBytes, sign, bytes * bytes.min(MAX_WEIGHT_BYTES));
        if slot.recency().rank().is_probationary() {
            change(private, PrivateField::ProbationItems, sign, 1);
            change(private, PrivateField::ProbationBytes, sign, bytes);
        }
        if header.state().kind == Kind::Deleted {
            return change(private, PrivateField::DeletedValues, sign, 1);
        }
        let class = self.slabs.class(header.class());
        change(class, ClassField::Items, sign, 1);
        change(class, ClassField::ItemBytes, sign, bytes);
    }
}

#[inline]
fn change<F: Field>(record: Record<F>, field: F, sign: i64, amount: usize) {
    if sign > 0 { record.add(field, amount) } else { record.subtract(field, amount) }
}
