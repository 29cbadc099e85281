//! Which values go to flash, and when.
//!
//! A hand circles the pages of the larger size classes, since the index is mostly stubs. It lowers
//! the rank of an item that has been read, and demotes one that has no rank to lose. It works ahead
//! of the writes, so that a few batches' worth of pages are always free.
//!
//! Demoting costs no miss, so nothing is evicted while values have much of the memory. Stubs and
//! small items may take the rest, and past that, eviction treats them all alike.

use std::cell::Cell;
use std::time::Duration;

use arrayvec::ArrayVec;

use super::log::MAX_BATCHES;
use super::record;
use super::tuning::{MEMCACHED_OVERHEAD_BYTES, MIN_VALUE_BYTES};
use crate::base::time::{Moment, UnixTime};
use crate::store::alloc::class::{Class, PAGE_BYTES};
use crate::store::format::item::{ItemHeader, Kind, MAX_KEY_BYTES};
use crate::store::format::layout::{ClassField, Page, PrivateField};
use crate::store::format::mapping::WORD_BYTES;
use crate::store::index::Rank;
use crate::store::key::{Key, KeyHash};
use crate::store::reclaim::ITEM_EFFORT;
use crate::store::shard::{IndexedItem, Shard};

/// Values that could be demoted keep this part of the items' memory, for those that are hot or new.
const KEPT_DIVISOR: usize = 10;
/// While they have more than this part, a write waits for the disk and evicts nothing.
const WAITING_DIVISOR: usize = 5;
/// The newest values, up to this part of them, are spared. Many are soon read or replaced.
const NEW_DIVISOR: usize = 4;
/// After so many laps that have found only hot items, the hand takes any.
const MAX_FUTILE_LAPS: usize = 4;
const STEP_EFFORT: usize = 1024;
const COPIED_BYTES_PER_EFFORT: usize = 256;
const PAGES_PER_EFFORT: usize = 16;
/// How many laps look for idle items in each `item_age`.
const LAPS_PER_AGE: u32 = 4;

/// Why the hand moves.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Demand {
    Memory,
    IdleSeconds(u32),
}

/// Where the hand is, and what its lap has found.
#[derive(Default)]
pub struct Hand {
    page: usize,
    /// Or one has been stored since the lap began.
    pub has_seen_movable: Cell<bool>,
    has_demoted: bool,
    futile_laps: usize,
    /// Set for one lap at a time.
    item_age: Option<u32>,
    last_age_lap: Moment,
}

impl Hand {
    pub fn tick(&mut self, item_age: Option<u32>, now: Moment) {
        let interval = |age: u32| Duration::from_secs(age.into()) / LAPS_PER_AGE;
        if item_age.is_none_or(|age| now.since(self.last_age_lap) >= interval(age)) {
            (self.item_age, self.last_age_lap) = (item_age, now);
        }
    }
}

impl<'m> Shard<'m> {
    /// Whether memory is being freed by demotion, so that nothing should be evicted.
    #[inline]
    pub(in crate::store) fn awaits_flash(&self) -> bool {
        self.flash.is_usable
            && !self.flash.log.is_stuck()
            && self.flash.movable_bytes.get() > self.item_bytes() / WAITING_DIVISOR
    }

    pub(super) fn is_movable(&self, header: ItemHeader) -> bool {
        self.flash.tuning.admits(header)
            && record::bytes_of(header) <= self.flash.device.geometry.room_bytes()
    }

    /// What the size classes tell, with no look at the items.
    pub(super) fn most_movable_bytes(&self) -> usize {
        let classes = Class::all().skip(self.least_movable_class().index());
        classes.map(|class| self.slabs.class(class).get(ClassField::ItemBytes) as usize).sum()
    }

    pub(super) fn has_demotion_work(&self) -> bool {
        self.demand().is_some() || self.must_seal()
    }

    pub(super) fn demotion_step(&mut self, now: UnixTime) {
        let (start, least_class) = (self.effort, self.least_movable_class());
        let pages = self.private.get(PrivateField::Pages);
        while self.effort - start < STEP_EFFORT {
            self.effort += 1;
            let Some(demand) = self.demand() else {
                if self.must_seal() {
                    self.flash.log.seal(&mut self.flash.device);
                }
                break;
            };
            if demand == Demand::Memory && self.changing(|shard| shard.free_without_evicting(now)) {
                continue;
            }
            if let Some(page) = self.move_hand(least_class, demand) {
                self.visit_page(page, demand, now);
            }
        }
        if self.private.get(PrivateField::Pages) < pages {
            self.note_pages_released();
        }
    }

    fn demand(&self) -> Option<Demand> {
        let tier = &self.flash;
        if !tier.is_usable || tier.log.is_full() || self.must_leave_room_to_rescue() {
            return None;
        }
        let headroom_pages = MAX_BATCHES * tier.device.write_bytes / PAGE_BYTES;
        let unstaged_bytes = tier.movable_bytes.get().saturating_sub(tier.log.staged_bytes);
        let is_short = self.slabs.quota.lacks_headroom(headroom_pages, tier.log.staged_bytes)
            && unstaged_bytes > self.item_bytes() / KEPT_DIVISOR;
        if is_short { Some(Demand::Memory) } else { tier.hand.item_age.map(Demand::IdleSeconds) }
    }

    /// A batch usually waits until it is full, but not while a write waits for its memory.
    fn must_seal(&self) -> bool {
        let quota = &self.slabs.quota;
        self.flash.log.is_holding_back()
            && self.awaits_flash()
            && (quota.is_any_waiting() || quota.is_exceeded())
    }

    /// Returns the next page that may have values, if one is near.
    fn move_hand(&mut self, least_class: Class, demand: Demand) -> Option<Page> {
        for _ in 0..PAGES_PER_EFFORT {
            let number = self.flash.hand.page;
            if number >= self.store.pool().touched() {
                self.end_lap(demand);
                return None;
            }
            self.flash.hand.page += 1;
            let page = Page(self.store.layout.first_page.0 + number);
            if self.slabs.own_class(page).is_some_and(|it| it.index() >= least_class.index()) {
                return Some(page);
            }
        }
        None
    }

    fn end_lap(&mut self, demand: Demand) {
        let tier = &mut self.flash;
        if !tier.hand.has_seen_movable.get() {
            tier.movable_bytes.set(tier.log.staged_bytes);
        }
        if demand != Demand::Memory {
            tier.log.seal(&mut tier.device);
        }
        let is_futile = demand == Demand::Memory && !tier.hand.has_demoted;
        let futile_laps = if is_futile { tier.hand.futile_laps + 1 } else { 0 };
        tier.hand = Hand { futile_laps, last_age_lap: tier.hand.last_age_lap, ..Hand::default() };
    }

    fn visit_page(&mut self, page: Page, demand: Demand, now: UnixTime) {
        let is_candidate = |shard: &Self, at, first| {
            at == first
                && ItemHeader::read(shard.memory, first).is_some_and(|header| {
                    shard.is_movable(header) && header.state().kind != Kind::Deleted
                })
        };
        let chosen = self.choose_chunks(page, is_candidate);
        for &(first, hash) in &chosen {
            // Making one stub may have moved the others.
            if let Some(entry) = self.try_locate(first, hash) {
                self.visit(entry, demand, now);
            }
        }
        self.effort += ITEM_EFFORT * (1 + chosen.len());
        self.chosen_chunks = chosen;
    }

    fn visit(&mut self, entry: IndexedItem<'m>, demand: Demand, now: UnixTime) {
        let IndexedItem { place, header } = entry;
        let hash = self.hash_at(place.slot.item());
        if !self.is_movable(header) || self.flash.log.is_staged(hash) {
            return;
        }
        if self.is_dead(&entry, now) {
            return self.free_dead(entry, now);
        }
        self.flash.hand.has_seen_movable.set(true);
        let (recency, futile_laps) = (place.slot.recency(), self.flash.hand.futile_laps);
        let is_spared = match demand {
            Demand::IdleSeconds(seconds) => recency.idle_seconds(now) < seconds,
            Demand::Memory => {
                let new_items = self.flash.movable_bytes.get() / NEW_DIVISOR / header.bytes();
                futile_laps == 0 && header.writes_before(self.sequence()) < new_items as u64
            }
        };
        match recency.rank() {
            _ if is_spared => {}
            _ if futile_laps >= MAX_FUTILE_LAPS => self.demote(entry, hash, now),
            Rank::Due | Rank::New | Rank::Cold => self.demote(entry, hash, now),
            Rank::HitOnce | Rank::HitTwice => self.promote(entry),
            rank => place.change_recency(recency.with_rank(rank.cooled())),
        }
    }

    /// The item must be in `outgoing`, as far as the end of its key.
    fn demote(&mut self, entry: IndexedItem<'m>, hash: KeyHash, now: UnixTime) {
        let IndexedItem { place, header } = entry;
        if let Some(pointer) = self.store.extents().pointer_of(header, place.slot.item()) {
            let key = ArrayVec::<_, MAX_KEY_BYTES>::try_from(self.outgoing.key(header));
            self.make_stub(Key { bytes: &key.unwrap_or_default(), hash }, entry, pointer, now);
        } else if self.flash.log.make_room(record::bytes_of(header), &mut self.flash.device) {
            self.outgoing.load(self.memory, place.slot.item(), header);
            let key = Key { bytes: self.outgoing.key(header), hash };
            self.flash.log.append(key, self.outgoing.value(header), header);
            self.effort += header.bytes() / COPIED_BYTES_PER_EFFORT;
        } else {
            return;
        }
        self.flash.hand.has_demoted = true;
    }

    /// An item of several chunks may start in the class below the one that would hold it.
    fn least_movable_class(&self) -> Class {
        let item_size = self.flash.tuning.item_size as usize;
        let bytes =
            item_size.saturating_sub(MEMCACHED_OVERHEAD_BYTES).clamp(MIN_VALUE_BYTES, PAGE_BYTES);
        let class = Class::holding(bytes / WORD_BYTES);
        class.next_smaller().unwrap_or(class)
    }

    #[inline]
    fn item_bytes(&self) -> usize {
        self.private.get(PrivateField::SlotBytes) as usize
    }
}
