//! The table of the flash files' extents. It lies in the mapping, so it lasts as long as the
//! pointers into them.
//!
//! An extent is filled from its start, and freed as a whole. Freeing raises its generation, which
//! voids every pointer into it without visiting one.

use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;

use super::item::ItemHeader;
use super::layout::{ExtentField, MemoryLayout};
use super::mapping::{Memory, Offset, Record};
use super::pointer::{ExtentId, MAX_GENERATION, Pointer};
use crate::store::Store;
use crate::store::key::ShardId;

/// The flash that a store's pointers lead to. The default is none.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct FlashShape {
    /// Differs for other files, and for another division of the same ones.
    pub identity: u64,
    pub extents: usize,
}

/// The whole table, as any core reads it.
#[derive(Clone, Copy)]
pub struct Extents<'m> {
    memory: Memory<'m>,
    layout: &'m MemoryLayout,
}

/// One entry. Only the shard that has the extent fills or frees it.
#[derive(Clone, Copy)]
pub struct Extent<'m> {
    pub id: ExtentId,
    fields: Record<'m, ExtentField>,
}

impl Store {
    #[inline]
    pub(in crate::store) fn extents(&self) -> Extents<'_> {
        Extents { memory: self.mapping.memory(), layout: &self.layout }
    }
}

impl<'m> Extents<'m> {
    pub fn get(self, id: ExtentId) -> Extent<'m> {
        Extent { id, fields: self.layout.extent(self.memory, id) }
    }

    pub fn all(self) -> impl Iterator<Item = Extent<'m>> {
        self.numbered(0..self.layout.extents)
    }

    /// Keys are spread evenly, so each shard has an equal share.
    pub fn of_shard(self, ShardId(id): ShardId) -> impl Iterator<Item = Extent<'m>> {
        let start = |shard| shard * self.layout.extents / self.layout.shards;
        self.numbered(start(id)..start(id + 1))
    }

    /// Whether the record is still there. The pointer may come from a racy read.
    pub fn holds(self, pointer: Pointer) -> bool {
        pointer.extent.0 < self.layout.extents
            && self.get(pointer.extent).generation() == pointer.generation
    }

    /// Whether the item is a stub whose extent has been freed.
    #[inline]
    pub fn has_lost(self, header: ItemHeader, first_chunk: Offset) -> bool {
        header.is_stub() && self.pointer_of(header, first_chunk).is_none()
    }

    /// The item's pointer, unless that is void.
    pub fn pointer_of(self, header: ItemHeader, first_chunk: Offset) -> Option<Pointer> {
        header.read_pointer(self.memory, first_chunk).filter(|&pointer| self.holds(pointer))
    }

    /// Follows the table of the store that is being copied. The items count themselves in.
    pub fn copy_from(self, source: Extents) {
        for (extent, source) in self.all().zip(source.all()) {
            let generation = source.generation();
            if extent.generation() != generation {
                extent.restart_at(generation);
            }
            extent.open_as(source.serial());
            extent.fill_to(source.filled_bytes());
        }
    }

    fn numbered(self, numbers: Range<usize>) -> impl Iterator<Item = Extent<'m>> {
        numbers.map(move |number| self.get(ExtentId(number)))
    }
}

impl Extent<'_> {
    pub fn generation(self) -> u64 {
        self.fields.get(ExtentField::Generation)
    }

    /// Lower for an extent that was opened earlier.
    pub fn serial(self) -> u64 {
        self.fields.get(ExtentField::Serial)
    }

    pub fn is_free(self) -> bool {
        self.serial() == 0
    }

    pub fn filled_bytes(self) -> usize {
        self.fields.get(ExtentField::FilledBytes) as usize
    }

    pub fn live_bytes(self) -> usize {
        self.live(ExtentField::LiveBytes)
    }

    pub fn live_items(self) -> usize {
        self.live(ExtentField::LiveItems)
    }

    pub fn open_as(self, serial: u64) {
        self.fields.set(ExtentField::Serial, serial);
    }

    pub fn fill_to(self, bytes: usize) {
        self.fields.set(ExtentField::FilledBytes, bytes as u64);
    }

    pub fn free(self) {
        self.restart_at((self.generation() + 1) & MAX_GENERATION);
    }

    pub fn forget_items(self) {
        self.fields.set(ExtentField::LiveBytes, 0);
        self.fields.set(ExtentField::LiveItems, 0);
    }

    /// After a change in the number of shards, an extent has the records of several.
    pub fn count(self, record_bytes: usize, sign: i64) {
        let add = |field, amount: i64| self.fields.atomic(field).fetch_add(amount as u64, Relaxed);
        add(ExtentField::LiveBytes, sign * record_bytes as i64);
        add(ExtentField::LiveItems, sign);
    }

    fn restart_at(self, generation: u64) {
        self.fields.set(ExtentField::Generation, generation);
        self.fields.clear_all_but(&[ExtentField::Generation]);
    }

    /// Another shard's count can race with the freeing, and go below zero.
    fn live(self, field: ExtentField) -> usize {
        (self.fields.get(field) as i64).max(0) as usize
    }
}
