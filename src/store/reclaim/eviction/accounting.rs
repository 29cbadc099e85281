//! The totals that eviction steers by, and those that `stats` shows.

use super::policy::{BANDS, Band};
use crate::store::alloc::class::Class;
use crate::store::format::item::{ItemHeader, Kind};
use crate::store::format::layout::{ClassField, Page, PrivateField};
use crate::store::format::mapping::{Field, Record};
use crate::store::format::recovery::is_changing;
use crate::store::index::{Rank, Slot};
use crate::store::shard::{IndexedItem, Shard};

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

    /// Must come before the item's chunks are freed or overwritten.
    #[inline]
    pub(in crate::store) fn count_out(&self, header: ItemHeader, slot: Slot) {
        self.count(header, slot, -1);
    }

    pub(in crate::store) fn promote(&mut self, IndexedItem { place, header }: IndexedItem) {
        self.changing(|shard| {
            place.set(place.slot.with_recency(place.slot.recency().with_rank(Rank::Cool)));
            shard.private.subtract(PrivateField::ProbationItems, 1);
            shard.private.subtract(PrivateField::ProbationBytes, header.bytes());
        });
    }

    /// The part of the items' bytes that is in each band, as near as the classes tell.
    pub(super) fn band_shares(&self) -> [f32; BANDS] {
        let (mut shares, total) = ([0.0; BANDS], self.private.get(PrivateField::SlotBytes).max(1));
        for class in Class::all().map(|class| self.slabs.class(class)) {
            let bytes = class.get(ClassField::ItemBytes);
            let mean_bytes = bytes / class.get(ClassField::Items).max(1);
            shares[Band::of(mean_bytes as usize).0] += bytes as f32 / total as f32;
        }
        shares
    }

    /// The part of the items' bytes that is on probation.
    pub(super) fn probation_share(&self) -> f32 {
        self.private.get(PrivateField::ProbationBytes) as f32
            / self.private.get(PrivateField::SlotBytes).max(1) as f32
    }

    #[inline]
    fn count(&self, header: ItemHeader, slot: Slot, sign: i64) {
        let (private, bytes) = (self.private, header.bytes());
        debug_assert!(is_changing(private));
        change(private, PrivateField::SlotBytes, sign, bytes);
        change(private, PrivateField::WeightedBytes, sign, bytes * bytes.min(MAX_WEIGHT_BYTES));
        if slot.recency().is_probationary() {
            change(private, PrivateField::ProbationItems, sign, 1);
            change(private, PrivateField::ProbationBytes, sign, bytes);
        }
        if header.state().kind == Kind::Deleted {
            return change(private, PrivateField::DeletedValues, sign, 1);
        }
        let class = self.slabs.class(header.class());
        change(class, ClassField::Items, sign, 1);
        change(class, ClassField::ItemBytes, sign, bytes);
        if self.store.has_flash() {
            self.count_for_flash(header, slot, sign);
        }
    }
}

#[inline]
fn change<F: Field>(record: Record<F>, field: F, sign: i64, amount: usize) {
    if sign > 0 { record.add(field, amount) } else { record.subtract(field, amount) }
}
