//! Shrinks the index of a shard that has fewer items than it had, and frees those pages.
//!
//! A page that leaves the index is first *retired*, until a grace period is over.

use crate::base::time::UnixTime;
use crate::store::alloc::page_list::PageList;
use crate::store::format::layout::{Page, PageField, PrivateField, PublishedField};
use crate::store::shard::{Shard, stored_hash};

/// Each retired page starts the grace period anew, so shrinking waits after this many.
const MAX_RETIRED_PAGES: usize = 32;

/// What a shard knows of its retired pages. Those of an earlier process have no reader.
#[derive(Default)]
pub(in crate::store) struct Retirement {
    pages: usize,
    grace_period: u64,
}

impl<'m> Shard<'m> {
    #[inline]
    pub(super) fn has_index_pages_to_free(&self) -> bool {
        self.may_shrink_index() || self.may_free_retired_pages()
    }

    /// One step, of about a page.
    pub(super) fn free_index_pages(&mut self, now: UnixTime) {
        self.changing(|shard| {
            if shard.may_free_retired_pages() {
                shard.free_retired_pages();
            }
            if shard.may_shrink_index()
                && let Some(page) = shard.shrink_index(now)
            {
                shard.retired_pages().push_back(page);
                shard.retirement.pages += 1;
                shard.retirement.grace_period = shard.store.grace_periods.begin();
            }
        });
    }

    #[inline]
    fn may_shrink_index(&self) -> bool {
        (self.index.is_sparse() || self.index.has_surplus_lines())
            && self.retirement.pages < MAX_RETIRED_PAGES
    }

    #[inline]
    fn may_free_retired_pages(&self) -> bool {
        self.retired_pages().first().is_some()
            && self.store.grace_periods.is_over(self.retirement.grace_period)
    }

    fn shrink_index(&mut self, now: UnixTime) -> Option<Page> {
        if self.index.has_surplus_lines() {
            return self
                .index
                .compact_lines(|item| stored_hash(self.store, &mut self.outgoing, item));
        }
        while self.index.is_sparse() {
            // The bucket's items may move behind the crawler, which would then miss the dead ones.
            self.visit_bucket(self.index.table.len() - 1, now);
            if let Some(page) = self.index.merge() {
                return Some(page);
            }
        }
        None
    }

    fn free_retired_pages(&mut self) {
        let retired = self.retired_pages();
        while let Some(page) = retired.first() {
            retired.remove(page);
            self.private.subtract(PrivateField::IndexPages, 1);
            self.slabs.quota.give_back_index_page(page);
        }
        self.retirement.pages = 0;
        self.note_pages_released();
    }

    #[inline]
    fn retired_pages(&self) -> PageList<'m> {
        PageList {
            memory: self.memory,
            layout: &self.store.layout,
            head: self.published().atomic(PublishedField::RetiredPages),
            links: PageField::PartialLinks,
        }
    }
}
