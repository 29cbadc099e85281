//! The pool of pages that all shards share.

use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};

use super::class::PAGE_WORDS;
use crate::store::format::bits::Bits;
use crate::store::format::layout::{HeaderField, MemoryLayout, Page, PageField};
use crate::store::format::mapping::{Mapping, Memory, Record};
use crate::store::index::seqlock::adopt_unlinked_memory;
use crate::store::key::ShardId;

const TOP: Bits = Bits::lowest(32);
/// Counts pushes, so that a pop cannot succeed on a top that left and came back.
const PUSHES: Bits = TOP.then(32);

/// The lock-free pool of free pages. Pages that were given back go out before untouched ones, so
/// resident memory grows only with use.
#[derive(Clone, Copy)]
pub struct PagePool<'m> {
    mapping: &'m Mapping,
    memory: Memory<'m>,
    layout: &'m MemoryLayout,
    header: Record<'m, HeaderField>,
    /// So many pages are beyond the limit, as this handle sees it.
    withheld: usize,
}

impl<'m> PagePool<'m> {
    pub fn new(mapping: &'m Mapping, layout: &'m MemoryLayout) -> Self {
        let memory = mapping.memory();
        let header = layout.header(memory);
        Self { mapping, memory, layout, header, withheld: 0 }
    }

    pub fn withholding(self, pages: usize) -> Self {
        Self { withheld: pages, ..self }
    }

    pub fn limit(&self) -> usize {
        (self.header.get(HeaderField::PageLimit) as usize).saturating_sub(self.withheld)
    }

    pub fn lift_limit(&self) {
        let pages = self.layout.pages_within(self.layout.memory_bytes);
        self.header.set(HeaderField::PageLimit, pages as u64);
    }

    pub fn in_use(&self) -> usize {
        self.header.get(HeaderField::PagesInUse) as usize
    }

    pub fn available(&self) -> usize {
        self.limit().saturating_sub(self.in_use())
    }

    pub fn touched(&self) -> usize {
        self.header.get(HeaderField::PagesTouched) as usize
    }

    /// The pages that items can have.
    pub fn for_items(&self) -> usize {
        self.limit().saturating_sub(self.header.get(HeaderField::IndexPages) as usize)
    }

    pub fn count_index_pages(&self, change: i64) {
        self.header.atomic(HeaderField::IndexPages).fetch_add(change as u64, Relaxed);
    }

    pub fn wanted(&self) -> usize {
        self.header.get(HeaderField::PagesWanted) as usize
    }

    pub fn change_want(&self, old: u64, new: u64) {
        self.header.atomic(HeaderField::PagesWanted).fetch_add(new.wrapping_sub(old), Relaxed);
    }

    pub fn forget_wants(&self) {
        self.header.set(HeaderField::PagesWanted, 0);
    }

    /// Adds to the pages' worth of items that all shards have taken in, and returns
    /// [`Self::intake`].
    pub fn count_intake(&self, pages: u64) -> (u64, u64) {
        self.header.atomic(HeaderField::Intake).fetch_add(pages, Relaxed);
        self.intake()
    }

    /// The current round, and the sum of the shards' recent intakes. A round ends each time that
    /// the shards have taken in as much as the mapping holds, and halves every intake.
    pub fn intake(&self) -> (u64, u64) {
        let (pages, per_round) = (
            self.header.get(HeaderField::Intake),
            self.layout.pages_within(self.layout.memory_bytes) as u64,
        );
        let round = pages / per_round;
        (round, per_round - (per_round >> round.min(63)) + pages % per_round)
    }

    /// A page, unless that would leave fewer than `keep_free`.
    pub fn take(&self, holder: ShardId, keep_free: usize) -> Option<Page> {
        self.take_within(holder, self.limit().saturating_sub(keep_free) as u64)
    }

    /// Any page that the mapping has left, whatever the limit.
    pub fn take_any(&self, holder: ShardId) -> Option<Page> {
        self.take_within(holder, self.layout.pages_within(self.layout.memory_bytes) as u64)
    }

    fn take_within(&self, holder: ShardId, ceiling: u64) -> Option<Page> {
        let in_use = self.header.atomic(HeaderField::PagesInUse);
        let claim = |count| (count < ceiling).then_some(count + 1);
        in_use.fetch_update(Acquire, Relaxed, claim).ok()?;
        // The claim proves that a page is there, though a rival may take the
        // one that this core goes for first.
        let page = loop {
            if let Some(page) = self.pop().or_else(|| self.untouched()) {
                break page;
            }
        };
        adopt_unlinked_memory();
        self.layout.page(self.memory, page).set(PageField::Holder, holder.0 as u64 + 1);
        self.mapping.await_discard(PAGE_WORDS);
        Some(page)
    }

    pub fn give_back(&self, page: Page) {
        let entry = self.layout.page(self.memory, page);
        entry.set(PageField::Holder, 0);
        if self.in_use() > self.limit() + self.withheld {
            self.mapping.discard(page.start(), PAGE_WORDS, |at| self.is_free(Page::containing(at)));
        }
        let stack = self.header.atomic(HeaderField::FreePages);
        stack.update(Release, Relaxed, |old| {
            entry.set(PageField::PartialLinks, TOP.get(old));
            TOP.of(page.0 as u64) | PUSHES.of(PUSHES.get(old) + 1)
        });
        self.header.atomic(HeaderField::PagesInUse).fetch_sub(1, Release);
    }

    /// Frees every page whose holder is not kept. It trusts nothing that a
    /// dying core could have left half done, and needs the pool to itself.
    pub fn rebuild(&self, index_pages: u64, is_kept: impl Fn(ShardId) -> bool) {
        let (first, mut top, mut in_use) = (self.layout.first_page.0, 0, 0);
        for page in (first..first + self.touched()).rev() {
            let entry = self.layout.page(self.memory, Page(page));
            match entry.get(PageField::Holder).checked_sub(1) {
                Some(holder) if is_kept(ShardId(holder as usize)) => in_use += 1,
                _ => {
                    entry.clear_all_but(&[]);
                    entry.set(PageField::PartialLinks, top);
                    top = page as u64;
                }
            }
        }
        self.header.set(HeaderField::FreePages, TOP.of(top));
        self.header.set(HeaderField::PagesInUse, in_use);
        self.header.set(HeaderField::IndexPages, index_pages);
    }

    fn is_free(&self, page: Page) -> bool {
        page.0 >= self.layout.first_page.0
            && self.layout.page(self.memory, page).get(PageField::Holder) == 0
    }

    fn pop(&self) -> Option<Page> {
        let stack = self.header.atomic(HeaderField::FreePages);
        let popped = stack.fetch_update(AcqRel, Acquire, |old| {
            let top = self.layout.page(self.memory, Page::from_stored(TOP.get(old))?);
            Some(TOP.replace(old, top.get(PageField::PartialLinks)))
        });
        Page::from_stored(TOP.get(popped.ok()?))
    }

    fn untouched(&self) -> Option<Page> {
        let total = self.layout.pages_within(self.layout.memory_bytes) as u64;
        let touched = self.header.atomic(HeaderField::PagesTouched);
        let index =
            touched.fetch_update(Relaxed, Relaxed, |count| (count < total).then_some(count + 1));
        Some(Page(self.layout.first_page.0 + index.ok()? as usize))
    }
}

/// Whether a header's counts of pages could be true. They need agree with each other only
/// `at_rest`.
pub fn is_plausible(
    layout: &MemoryLayout,
    get: impl Fn(HeaderField) -> u64,
    at_rest: bool,
) -> bool {
    let (first, total) =
        (layout.first_page.0 as u64, layout.pages_within(layout.memory_bytes) as u64);
    let [touched, in_use, for_index] =
        [HeaderField::PagesTouched, HeaderField::PagesInUse, HeaderField::IndexPages].map(&get);
    let top = TOP.get(get(HeaderField::FreePages));
    let is_in_bounds = touched.max(in_use).max(for_index) <= total
        && (top == 0 || (first..first + total).contains(&top));
    let agree = || {
        (for_index..=touched).contains(&in_use)
            && top < first + touched
            && (top == 0) == (in_use == touched)
    };
    is_in_bounds && (!at_rest || agree())
}
