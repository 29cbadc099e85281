//! Making room.
//!
//! Each class evicts by CLOCK: its hand circles its chunks, cools the items
//! that were hit, and takes the first that is cold or dead. Hands that go
//! round slowly lose pages to hands that go round fast, so memory follows the
//! sizes that are being written.

use super::chunk::{self, Plan};
use super::class::Class;
use super::item::Kind;
use super::layout::{ClassField, Page};
use super::shard::{Entry, Shard, stored_hash};
use super::time::UnixTime;

/// After this many warm items in a row, the next goes whatever its heat.
const PATIENCE: usize = 256;
/// A class loses a page to one whose lap is shorter than this share of its own.
const TAKE_PAGE_BELOW_PERCENT: u64 = 80;
/// How many mostly warm pages are passed over before one is emptied anyway.
const PAGE_PATIENCE: usize = 16;
/// In writes to the shard.
const JUST_WRITTEN: u64 = 4;

impl<'m> Shard<'m> {
    /// Readies the index for one more item.
    #[inline]
    pub(super) fn grow_index(&mut self, now: UnixTime) -> bool {
        while self.index.needs_page() {
            if let Some(page) = self.slabs.take_page_for_index() {
                self.index.add_page(page);
            } else if !(self.slabs.draw_page()
                || self.free_oldest_deleted(None)
                || self.empty_oldest_page(now)
                || self.slabs.draw_reserved_page())
            {
                return false;
            }
        }
        if self.index.is_crowded() {
            self.index.split(|item| stored_hash(self.store, &mut self.outgoing, item));
        }
        true
    }

    #[inline]
    pub(super) fn make_room(&mut self, plan: &Plan, now: UnixTime) -> bool {
        while let Some(class) = self.slabs.shortfall(plan) {
            // A hopeless item must not empty the shard before it fails.
            let progressed = self.slabs.could_hold(plan)
                && (self.slabs.draw_page()
                    || self.free_oldest_deleted(None)
                    || self.evict_for(class, now)
                    || self.slabs.draw_reserved_page());
            if !progressed {
                return false;
            }
        }
        true
    }

    /// Returns false if the shard has no items.
    pub(super) fn empty_oldest_page(&mut self, now: UnixTime) -> bool {
        if !self.store.config.evicts {
            return false;
        }
        for passed_over in 0.. {
            let Some((class, _)) = self.slowest_class() else {
                return false;
            };
            if self.try_empty_page(class, passed_over == PAGE_PATIENCE, now) {
                break;
            }
        }
        true
    }

    /// Removes at least one item. Returns false if the shard has none.
    fn evict_for(&mut self, class: Class, now: UnixTime) -> bool {
        let age = self.slabs.lap_age(class, self.sequence());
        let Some(own_age) = age.filter(|_| self.store.config.evicts) else {
            return self.empty_oldest_page(now);
        };
        // Comparing all classes is worth it once per page of evictions.
        let evictions = self.slabs.class(class).get(ClassField::HandTurns) as usize;
        if evictions.is_multiple_of(class.chunks_per_page())
            && let Some((slowest, age)) = self.slowest_class()
            && own_age * 100 < age * TAKE_PAGE_BELOW_PERCENT
            && self.try_empty_page(slowest, false, now)
        {
            return true;
        }
        self.slabs.class(class).add(ClassField::HandTurns, 1);
        self.turn_hand(class, now);
        true
    }

    fn turn_hand(&mut self, class: Class, now: UnixTime) {
        let mut spared = 0;
        while let Some(at) = self.slabs.advance_hand(class, self.sequence()) {
            let Some(first) = chunk::first_of(self.memory, at) else {
                continue;
            };
            // An item is judged once a lap, however many pieces it has here.
            if first != at && self.slabs.class_of(first) == class {
                continue;
            }
            let entry = self.locate(first);
            if spared == PATIENCE || !self.is_wanted(&entry, now) {
                return self.evict(entry, now);
            }
            if first == at {
                entry.place.change_mark(entry.place.slot.mark().cooler());
            }
            spared += 1;
        }
    }

    /// Empties the page under a class's hand, unless most of it is wanted.
    /// Then its items are cooled, and the hand moves on.
    fn try_empty_page(&mut self, class: Class, force: bool, now: UnixTime) -> bool {
        let Some(page) = self.slabs.page_under_hand(class) else {
            return false;
        };
        if !force && self.cool_page(page, now) * 2 > class.chunks_per_page() {
            self.slabs.skip_page(class, self.sequence());
            return false;
        }
        for at in self.slabs.chunks(page) {
            if let Some(first) = chunk::first_of(self.memory, at) {
                let entry = self.locate(first);
                self.evict(entry, now);
            }
        }
        true
    }

    /// Returns how many of the page's chunks were wanted. One that was just
    /// written counts for all, since its client may be about to read it.
    fn cool_page(&mut self, page: Page, now: UnixTime) -> usize {
        let mut wanted = 0;
        for at in self.slabs.chunks(page) {
            if let Some(first) = chunk::first_of(self.memory, at) {
                let entry = self.locate(first);
                wanted += usize::from(self.is_wanted(&entry, now));
                if entry.header.writes_before(self.sequence()) <= JUST_WRITTEN {
                    wanted += self.slabs.class_of(at).chunks_per_page();
                }
                if first == at {
                    entry.place.change_mark(entry.place.slot.mark().cooler());
                }
            }
        }
        wanted
    }

    fn slowest_class(&self) -> Option<(Class, u64)> {
        let ages = Class::all()
            .filter_map(|class| Some((class, self.slabs.lap_age(class, self.sequence())?)));
        ages.max_by_key(|&(_, age)| age)
    }

    fn is_wanted(&self, entry: &Entry, now: UnixTime) -> bool {
        !entry.place.slot.mark().is_cold() && !self.is_dead(entry, now)
    }

    fn evict(&mut self, entry: Entry<'m>, now: UnixTime) {
        let Entry { place, header } = entry;
        let cas = self.horizon.cas_if_alive(header, now);
        let Some(cas) = cas.filter(|_| header.state().kind != Kind::Deleted) else {
            return self.reclaim(entry);
        };
        let class = self.slabs.class(header.class());
        class.add(ClassField::Evictions, 1);
        class.set(ClassField::EvictedIdle, place.slot.mark().idle_seconds(now).into());
        if let Some(watcher) = &mut self.eviction_watcher {
            self.outgoing.load_key(self.memory, place.slot.item(), header);
            let summary = self.outgoing.summary(header, cas, place.slot.mark());
            watcher(self.outgoing.key(header), summary, now);
        }
        self.remove(entry);
    }
}
