//! A shard's extents: which one is filled next, and which one goes when none is free.

use super::device::Device;
use super::stats::FlashCount;
use crate::store::format::extents::{Extent, Extents};
use crate::store::format::pointer::ExtentId;
use crate::store::key::ShardId;

/// One shard's share of the flash.
pub struct Space<'m> {
    extents: Extents<'m>,
    shard: ShardId,
    evicts: bool,
    /// The extent that is being filled.
    open: Option<Extent<'m>>,
    last_serial: u64,
    /// If an extent has been opened: how many items were evicted for that.
    opening: Option<usize>,
}

impl<'m> Space<'m> {
    pub fn new(extents: Extents<'m>, shard: ShardId, evicts: bool) -> Self {
        Self { extents, shard, evicts, open: None, last_serial: 0, opening: None }
    }

    /// Goes on after the last write that any earlier process has started.
    pub fn resume(&mut self) {
        let used = self.extents.of_shard(self.shard).filter(|extent| !extent.is_free());
        self.open = used.max_by_key(|extent| extent.serial());
        self.last_serial = self.open.map_or(0, Extent::serial);
    }

    /// The extent that is being filled, unless its file has failed.
    pub fn open(&self, device: &Device) -> Option<Extent<'m>> {
        self.open.filter(|extent| device.takes_writes(extent.id))
    }

    /// Takes a free extent, or else an empty one, or else the oldest. It leaves alone those that
    /// are busy.
    pub fn open_next(
        &mut self,
        is_busy: impl Fn(ExtentId) -> bool,
        device: &Device,
    ) -> Option<Extent<'m>> {
        let idle = self.writable(device).filter(|extent| !is_busy(extent.id));
        let extent = idle.min_by_key(|extent| (extent.live_items() > 0, extent.serial()));
        let extent = extent.filter(|extent| self.evicts || extent.live_items() == 0)?;
        *self.opening.get_or_insert(0) += extent.live_items();
        if extent.live_items() > 0 {
            device.counts.count(FlashCount::ExtentsEvicted);
            device.counts.add(FlashCount::ItemsEvicted, extent.live_items());
            device.counts.add(FlashCount::BytesEvicted, extent.live_bytes());
            extent.free();
        } else if !extent.is_free() {
            reclaim(extent, device);
        }
        device.counts.count(FlashCount::ExtentsOpened);
        self.last_serial += 1;
        extent.open_as(self.last_serial);
        Some(*self.open.insert(extent))
    }

    pub fn take_opening(&mut self) -> Option<usize> {
        self.opening.take()
    }

    /// The extents whose files take writes now.
    pub fn writable(&self, device: &Device) -> impl Iterator<Item = Extent<'m>> {
        self.extents.of_shard(self.shard).filter(|extent| device.takes_writes(extent.id))
    }

    /// The extents that have been filled, in any file.
    pub fn closed(&self) -> impl Iterator<Item = Extent<'m>> {
        let is_open = |id| self.open.is_some_and(|open| open.id == id);
        self.extents.of_shard(self.shard).filter(move |it| !it.is_free() && !is_open(it.id))
    }
}

/// Frees an extent that has nothing left to keep.
pub fn reclaim(extent: Extent, device: &Device) {
    device.counts.count(FlashCount::ExtentsReclaimed);
    extent.free();
}
