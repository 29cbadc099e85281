//! Appends records to a shard's open extent, a *batch* to each write.
//!
//! An item is *staged* from when its record joins a batch until that batch is written. It stays as
//! it is meanwhile, so a failed write or a crash loses nothing.

use std::collections::VecDeque;
use std::mem;

use arrayvec::ArrayVec;
use rapidhash::RapidHashSet;

use super::device::Device;
use super::record::{self, Lengths};
use super::space::{self, Space};
use crate::base::transfer::{BLOCK_BYTES, BlockBuffer};
use crate::store::format::extents::Extent;
use crate::store::format::item::{ItemHeader, MAX_KEY_BYTES};
use crate::store::format::pointer::{ExtentId, Pointer};
use crate::store::key::{Key, KeyHash};

/// How many batches may be full and not yet settled.
pub const MAX_BATCHES: usize = 3;

/// One shard's batches.
pub struct Log<'m> {
    pub space: Space<'m>,
    filling: Option<Batch<'m>>,
    /// With the ids of their transfers.
    writing: Vec<(usize, Batch<'m>)>,
    written: VecDeque<Batch<'m>>,
    staged: RapidHashSet<KeyHash>,
    /// The memory that the staged items will give up.
    pub staged_bytes: usize,
    /// How many of the staged items are stubs already, which compaction is moving.
    pub staged_stubs: usize,
    /// The usual size of [`MAX_BATCHES`]. A larger value has a larger batch.
    max_bytes: usize,
    /// It has found no extent to open, and tries again after the next batch or tick.
    is_blocked: bool,
}

struct Batch<'m> {
    extent: Extent<'m>,
    offset: usize,
    buffer: BlockBuffer,
    bytes: usize,
    items: Vec<Staged>,
}

/// An item as it was when its record was made.
#[derive(Clone, Copy)]
pub struct Staged {
    pub hash: KeyHash,
    pub header: ItemHeader,
    pub pointer: Pointer,
}

impl<'m> Log<'m> {
    pub fn new(space: Space<'m>, write_bytes: usize) -> Self {
        let (filling, writing, written, staged, staged_bytes, staged_stubs) = Default::default();
        Self {
            space,
            filling,
            writing,
            written,
            staged,
            staged_bytes,
            staged_stubs,
            max_bytes: MAX_BATCHES * write_bytes,
            is_blocked: false,
        }
    }

    pub fn can_write(&self, device: &Device) -> bool {
        self.space.writable(device).next().is_some()
    }

    /// Whether it takes no record for now.
    pub fn is_full(&self) -> bool {
        let sealed = || self.writing.iter().map(|(_, batch)| batch).chain(&self.written);
        self.is_blocked
            || (self.filling.is_none()
                && (sealed().count() >= MAX_BATCHES
                    || sealed().map(|batch| batch.bytes).sum::<usize>() >= self.max_bytes))
    }

    /// Whether it is full, and has nothing under way that would change that.
    #[inline]
    pub fn is_stuck(&self) -> bool {
        self.is_blocked && self.staged.is_empty()
    }

    pub fn block(&mut self) {
        self.is_blocked = true;
    }

    pub fn unblock(&mut self) {
        self.is_blocked = false;
    }

    /// Whether it has staged items, and no write under way that will free any memory.
    pub fn is_holding_back(&self) -> bool {
        self.filling.is_some() && self.writing.is_empty()
    }

    pub fn is_staged(&self, hash: KeyHash) -> bool {
        self.staged.contains(&hash)
    }

    /// What is left of the open extent.
    pub fn room_bytes(&self, device: &Device) -> usize {
        let unwritten = self.filling.as_ref().map_or(0, |batch| batch.bytes);
        let used = |extent: Extent| extent.filled_bytes() + unwritten;
        self.space
            .open(device)
            .map_or(0, |it| device.geometry.room_bytes().saturating_sub(used(it)))
    }

    /// Returns whether the next record may have this size. That may cost the oldest extent.
    pub fn make_room(&mut self, bytes: usize, device: &mut Device) -> bool {
        if self.filling.as_ref().is_some_and(|batch| batch.bytes + bytes <= batch.buffer.len()) {
            return true;
        }
        self.seal(device);
        if self.is_full() {
            return false;
        }
        let extent = if self.room_bytes(device) >= bytes {
            self.space.open(device)
        } else {
            let busy = self.busy_extents();
            self.space.open_next(|id| busy.contains(&id), device)
        };
        let Some(extent) = extent else {
            self.block();
            return false;
        };
        let wanted = device.write_bytes.max(bytes.next_multiple_of(BLOCK_BYTES));
        let buffer = device.buffers.take(wanted.min(self.room_bytes(device)));
        let offset = extent.filled_bytes();
        self.filling = Some(Batch { extent, offset, buffer, bytes: 0, items: Vec::new() });
        true
    }

    /// Must follow [`Self::make_room`] for this record.
    pub fn append(&mut self, key: Key, value: &[u8], header: ItemHeader) {
        let Some(batch) = &mut self.filling else { return };
        let (extent, generation) = (batch.extent.id, batch.extent.generation());
        let checksum =
            record::write(key.bytes, value, generation, &mut batch.buffer[batch.bytes..]);
        let pointer = Pointer { extent, generation, offset: batch.offset + batch.bytes, checksum };
        batch.bytes += record::bytes_of(header);
        batch.items.push(Staged { hash: key.hash, header, pointer });
        self.staged.insert(key.hash);
        self.staged_stubs += usize::from(header.is_stub());
        self.staged_bytes += if header.is_stub() { 0 } else { header.bytes() };
    }

    /// Starts the write of the batch that is being filled.
    pub fn seal(&mut self, device: &mut Device) {
        let Some(mut batch) = self.filling.take().filter(|batch| batch.bytes > 0) else { return };
        let mut buffer = mem::take(&mut batch.buffer);
        buffer.resize(batch.bytes.next_multiple_of(BLOCK_BYTES));
        buffer[batch.bytes..].fill(0);
        batch.extent.fill_to(batch.offset + buffer.len());
        self.writing.push((device.write(batch.extent.id, batch.offset, buffer), batch));
    }

    /// There is no buffer if the write has failed.
    pub fn finish(&mut self, id: usize, buffer: Option<BlockBuffer>) {
        let Some(index) = self.writing.iter().position(|&(its_id, _)| its_id == id) else { return };
        let (_, batch) = self.writing.remove(index);
        match buffer {
            Some(buffer) => self.written.push_back(Batch { buffer, ..batch }),
            None => batch.items.iter().for_each(|item| self.unstage(item)),
        }
    }

    pub fn has_written(&self) -> bool {
        !self.written.is_empty()
    }

    /// The next item whose record is on flash, with its key.
    pub fn next_written(
        &mut self,
        device: &mut Device,
    ) -> Option<(Staged, ArrayVec<u8, MAX_KEY_BYTES>)> {
        let batch = self.written.front_mut()?;
        let item = batch.items.pop()?;
        let record = &batch.buffer[item.pointer.offset - batch.offset..];
        let key = ArrayVec::try_from(&record[Lengths::of(item.header).key()]).unwrap_or_default();
        if let Some(batch) = self.written.pop_front_if(|batch| batch.items.is_empty()) {
            device.buffers.give_back(batch.buffer);
            self.unblock();
        }
        self.unstage(&item);
        Some((item, key))
    }

    pub fn free_empty_extents(&self, device: &Device) {
        let empty = self.idle_extents().filter(|extent| extent.live_items() == 0);
        empty.for_each(|extent| space::reclaim(extent, device));
    }

    /// The closed extents whose batches are all settled.
    pub fn idle_extents(&self) -> impl Iterator<Item = Extent<'m>> {
        let busy = self.busy_extents();
        self.space.closed().filter(move |extent| !busy.contains(&extent.id))
    }

    fn busy_extents(&self) -> ArrayVec<ExtentId, MAX_BATCHES> {
        let batches = self.writing.iter().map(|(_, batch)| batch).chain(&self.written);
        batches.map(|batch| batch.extent.id).collect()
    }

    fn unstage(&mut self, &Staged { hash, header, .. }: &Staged) {
        self.staged.remove(&hash);
        self.staged_stubs -= usize::from(header.is_stub());
        self.staged_bytes -= if header.is_stub() { 0 } else { header.bytes() };
    }
}
