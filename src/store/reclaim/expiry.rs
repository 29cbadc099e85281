//! Expiry: the paper's transient item cache, made of pages so that it costs an item nothing.
//!
//! A wheel has a list of pages for each second. A page is in the list of the earliest expiry among
//! its items, or of an earlier one that has since been put off. When that second comes, the page is
//! searched and filed anew.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use crate::base::time::UnixTime;
use crate::store::alloc::page_list::PageList;
use crate::store::format::item::ItemHeader;
use crate::store::format::layout::{MemoryLayout, Page, PageField, PrivateField, WHEEL_SECONDS};
use crate::store::format::mapping::{Memory, Record};
use crate::store::key::ShardId;
use crate::store::shard::Shard;

/// The effort of searching one page, in buckets visited.
const PAGE_EFFORT: usize = 64;

/// One shard's timing wheel of pages with items that will expire.
#[derive(Clone, Copy)]
pub struct ExpiryWheel<'m> {
    memory: Memory<'m>,
    layout: &'m MemoryLayout,
    private: Record<'m, PrivateField>,
    seconds: &'m [AtomicU64],
}

impl<'m> ExpiryWheel<'m> {
    pub fn new(memory: Memory<'m>, layout: &'m MemoryLayout, id: ShardId) -> Self {
        Self {
            memory,
            layout,
            private: layout.private(memory, id),
            seconds: layout.wheel(memory, id),
        }
    }

    /// Notes that an item which starts in this page expires at `expires`.
    #[inline]
    pub fn schedule(self, page: Page, expires: UnixTime) {
        if expires == UnixTime::NEVER {
            return;
        }
        let due = u64::from(expires.0).max(self.private.get(PrivateField::WheelTime) + 1);
        if !(1..=due).contains(&self.due(page)) {
            self.cancel(page);
            self.layout.page(self.memory, page).set(PageField::Due, due);
            self.second(due).push_back(page);
        }
    }

    pub fn cancel(self, page: Page) {
        if let due @ 1.. = self.due(page) {
            // Only a list that starts with the page needs to know that it leaves.
            let is_next = self.taken().first() == Some(page);
            if is_next { self.taken() } else { self.second(due) }.remove(page);
            self.layout.page(self.memory, page).set(PageField::Due, 0);
        }
    }

    #[inline]
    pub fn is_behind(self, now: UnixTime) -> bool {
        self.private.get(PrivateField::WheelTime) < now.0.into() || self.taken().first().is_some()
    }

    /// One step towards `now`. It may come to a page that is due, which it unfiles.
    fn advance(self, now: UnixTime) -> Option<Page> {
        let Some(page) = self.taken().first() else {
            let earliest = u64::from(now.0).saturating_sub(WHEEL_SECONDS as u64);
            let time = self.private.get(PrivateField::WheelTime).max(earliest) + 1;
            self.private.set(PrivateField::WheelTime, time);
            self.taken().head.store(self.second(time).head.swap(0, Relaxed), Relaxed);
            return None;
        };
        let due = UnixTime(self.due(page) as u32);
        self.cancel(page);
        if due > now {
            self.schedule(page, due);
        }
        (due <= now).then_some(page)
    }

    #[inline]
    fn due(self, page: Page) -> u64 {
        self.layout.page(self.memory, page).get(PageField::Due)
    }

    fn second(self, time: u64) -> PageList<'m> {
        self.list(&self.seconds[time as usize % WHEEL_SECONDS])
    }

    /// The pages of the current second that have yet to be looked at.
    #[inline]
    fn taken(self) -> PageList<'m> {
        self.list(self.private.atomic(PrivateField::ExpiringPages))
    }

    #[inline]
    fn list(self, head: &'m AtomicU64) -> PageList<'m> {
        PageList { memory: self.memory, layout: self.layout, head, links: PageField::WheelLinks }
    }
}

impl Shard<'_> {
    /// Returns false if no expired item is left.
    #[inline]
    pub(in crate::store) fn expiry_step(&mut self, now: UnixTime) -> bool {
        let is_behind = self.slabs.wheel.is_behind(now);
        if is_behind {
            self.changing(|shard| {
                if let Some(page) = shard.slabs.wheel.advance(now) {
                    shard.free_expired(page, now);
                }
            });
        }
        is_behind
    }

    fn free_expired(&mut self, page: Page, now: UnixTime) {
        self.effort += PAGE_EFFORT;
        let mut earliest = UnixTime::NEVER;
        let has_expired = |shard: &Self, at, first| {
            let header = ItemHeader::read(shard.memory, first).filter(|_| at == first);
            let expires = header.map_or(UnixTime::NEVER, ItemHeader::expires);
            if expires > now {
                earliest = earliest.min(expires);
            }
            expires <= now
        };
        self.for_chunks_of(page, has_expired, |shard, _, first, hash| {
            let entry = shard.locate(first, hash);
            shard.free_dead(entry, now);
        });
        // If the page is empty and gone, that is never.
        self.slabs.wheel.schedule(page, earliest);
    }
}
