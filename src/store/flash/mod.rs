//! The flash tier: values that memory has no room for lie in files, and their keys stay in memory.
//!
//! When a shard is short of memory, it *demotes* cold values. It appends them to its log, and once
//! they are written, it replaces each item by a stub with the same sequence number. So a stub has
//! the item's CAS value, and dies of whatever would have killed the item.
//!
//! Memory alone says what is stored. A transfer changes nothing until it has finished, and the shard
//! then looks at the key again, so a write or a delete that came in between always wins.
//!
//! In each turn, call [`Shard::tick_flash`], give [`Shard::finish_transfer`] what the driver has
//! finished, run the commands, call [`Shard::release_values`], and start all that
//! [`Shard::next_transfer`] returns. [`Shard::maintain`] does the rest.

mod buffers;
mod compaction;
mod demotion;
mod device;
mod geometry;
mod log;
mod moves;
mod reads;
mod recache;
mod record;
mod salvage;
mod space;
mod stats;
mod tuning;

use std::cell::Cell;
use std::mem;
use std::time::Duration;

use super::format::item::ItemHeader;
use super::index::Slot;
use super::key::ShardId;
use super::shard::Shard;
use super::{Config, Store};
use crate::base::latest::{Latest, LatestCopy};
use crate::base::time::{Moment, UnixTime};
use crate::base::transfer::Transfer;
use compaction::Compaction;
use demotion::Hand;
use device::{Device, Purpose};
pub use geometry::Geometry;
use log::Log;
use reads::Reads;
use recache::RecentReads;
pub(super) use salvage::{MAX_SALVAGED_BYTES, Salvage};
use space::Space;
pub use stats::FlashCount;
use stats::FlashCounts;
pub use tuning::FlashTuning;

/// How often a shard looks at its deadlines and its tuning.
const TICK: Duration = Duration::from_millis(100);
/// How often it looks for extents that deletes have emptied.
const TIDY_INTERVAL: Duration = Duration::from_secs(1);
/// A write to flash is this fraction of a shard's memory, within bounds.
const WRITE_DIVISOR: usize = 64;
const MIN_WRITE_BYTES: usize = 256 << 10;
const MAX_WRITE_BYTES: usize = 2 << 20;
/// For each item that goes with its extent. Their stubs then stay under a tenth of all items.
const CRAWLED_BUCKETS: usize = 2;

/// What the shards share. It has no extents unless [`Store::use_flash`] has given it some.
pub(super) struct Flash {
    geometry: Geometry,
    tuning: Latest<FlashTuning>,
    counts: Box<[FlashCounts]>,
}

/// One shard's part, all of which may be forgotten. It does nothing before its first tick.
pub(super) struct FlashTier<'m> {
    device: Device<'m>,
    log: Log<'m>,
    reads: Reads,
    recent_reads: RecentReads,
    hand: Hand,
    compaction: Option<Compaction<'m>>,
    tuning: LatestCopy<FlashTuning>,
    has_started: bool,
    /// The memory of the items that could be demoted. After a warm start, it is at first too high.
    movable_bytes: Cell<usize>,
    /// Whether values can be written now.
    is_usable: bool,
    next_tick: Moment,
    next_tidying: Moment,
}

impl Flash {
    pub fn new(config: &Config) -> Self {
        let counts = (0..config.shards).map(|_| FlashCounts::default()).collect();
        Self { geometry: Geometry::default(), tuning: Latest::default(), counts }
    }
}

impl Store {
    /// The geometry must be the one whose shape the store was made with.
    pub fn use_flash(&mut self, geometry: Geometry, tuning: FlashTuning) {
        assert_eq!(geometry.extents(), self.config.flash.extents);
        self.flash.geometry = geometry;
        self.tune_flash(tuning);
    }

    #[inline]
    pub fn has_flash(&self) -> bool {
        self.config.flash.extents > 0
    }

    pub fn flash_tuning(&self) -> FlashTuning {
        *self.flash.tuning.snapshot()
    }

    pub fn tune_flash(&self, tuning: FlashTuning) {
        self.flash.tuning.publish(tuning);
    }
}

impl<'m> FlashTier<'m> {
    pub fn new(store: &'m Store, id: ShardId) -> Self {
        let shard_bytes = store.config.memory_bytes / store.config.shards;
        let write_bytes =
            (1 << (shard_bytes / WRITE_DIVISOR).ilog2()).clamp(MIN_WRITE_BYTES, MAX_WRITE_BYTES);
        Self {
            device: Device::new(&store.flash.geometry, &store.flash.counts[id.0], write_bytes),
            log: Log::new(Space::new(store.extents(), id, store.config.evicts), write_bytes),
            reads: Reads::default(),
            recent_reads: RecentReads::new(shard_bytes),
            hand: Hand::default(),
            compaction: None,
            tuning: store.flash.tuning.snapshot(),
            has_started: false,
            movable_bytes: Cell::new(0),
            is_usable: false,
            next_tick: Moment::default(),
            next_tidying: Moment::default(),
        }
    }
}

impl Shard<'_> {
    /// Only a store that has flash needs this, and only once this process serves it.
    pub fn tick_flash(&mut self, now: Moment) {
        self.flash.device.advance_to(now);
        if now < self.flash.next_tick {
            return;
        }
        self.flash.next_tick = now + TICK;
        self.refresh_tuning();
        let tier = &mut self.flash;
        tier.log.unblock();
        tier.device.check_deadlines();
        tier.reads.fail_overdue(&mut tier.device);
        tier.is_usable = tier.log.can_write(&tier.device);
        tier.hand.tick(tier.tuning.item_age, now);
        tier.device.counts.set_movable_bytes(tier.movable_bytes.get());
        if now >= tier.next_tidying {
            tier.next_tidying = now + TIDY_INTERVAL;
            tier.device.buffers.shed();
            if tier.compaction.is_none() {
                tier.log.free_empty_extents(&tier.device);
            }
            self.begin_compaction();
        }
    }

    pub fn next_transfer(&mut self) -> Option<Transfer> {
        self.flash.device.next_transfer()
    }

    /// A transfer that was cut short has not succeeded.
    pub fn finish_transfer(&mut self, transfer: Transfer, has_succeeded: bool) {
        let (tier, id) = (&mut self.flash, transfer.id);
        let (purpose, buffer) = tier.device.finish(transfer, has_succeeded);
        match purpose {
            Purpose::Value(hash) => tier.reads.finish((hash, id), buffer, &mut tier.device),
            Purpose::Compaction => self.take_piece(id, buffer),
            Purpose::Batch => {
                // Its extent must not be freed without the values that this batch was to rescue.
                tier.compaction.take_if(|_| !has_succeeded);
                tier.log.finish(id, buffer);
                tier.is_usable = tier.log.can_write(&tier.device);
            }
        }
    }

    #[inline]
    pub(super) fn has_flash_work(&self) -> bool {
        self.store.has_flash()
            && (self.flash.log.has_written() || self.can_compact() || self.has_demotion_work())
    }

    /// One bounded step. What frees memory soonest comes first.
    pub(super) fn flash_step(&mut self, now: UnixTime) {
        if self.flash.log.has_written() {
            self.settle_written(now);
        } else if self.can_compact() {
            self.rescue_step(now);
        } else {
            self.demotion_step(now);
        }
        if let Some(dropped_items) = self.flash.log.space.take_opening() {
            self.crawl_for_lost(dropped_items);
            self.begin_compaction();
        }
    }

    /// Counts an item that is not deleted in or out. Its chunks must still be its own.
    pub(super) fn count_for_flash(&self, header: ItemHeader, slot: Slot, sign: i64) {
        let (extents, movable) = (self.store.extents(), &self.flash.movable_bytes);
        if let Some(pointer) = extents.pointer_of(header, slot.item()) {
            extents.get(pointer.extent).count(record::bytes_of(header), sign);
        }
        if self.is_movable(header) {
            self.flash.hand.has_seen_movable.set(true);
            movable
                .set(movable.get().saturating_add_signed(sign as isize * header.bytes() as isize));
        }
    }

    /// Has the crawler free the stubs of so many items that have gone with their extent.
    fn crawl_for_lost(&mut self, items: usize) {
        self.owe_crawl(items * CRAWLED_BUCKETS);
    }

    fn refresh_tuning(&mut self) {
        let (item_size, tier) = (self.flash.tuning.item_size, &mut self.flash);
        tier.tuning.refresh(&self.store.flash.tuning);
        let is_first = !mem::replace(&mut tier.has_started, true);
        if is_first {
            tier.log.space.resume();
        }
        if is_first || tier.tuning.item_size != item_size {
            self.flash.movable_bytes.set(self.most_movable_bytes());
        }
    }
}
