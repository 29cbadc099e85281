//! One shard's arena: pages from the pool, cut into chunks of one class each.
//!
//! Allocation has two steps. The shard first reclaims memory, evicting if it must, until
//! [`Slabs::needs_pages`] is false. Then [`Slabs::write`] cannot fail, so eviction never meets a
//! half-written item.

use super::chunk::{self, ChunkPlan};
use super::class::Class;
use super::page_list::PageList;
use super::quota::Quota;
use crate::store::Store;
use crate::store::format::bits::Bits;
use crate::store::format::layout::{
    ClassField, MemoryLayout, Page, PageField, PrivateField, PublishedField,
};
use crate::store::format::mapping::{Memory, Offset, Record, Word};
use crate::store::format::pinned::Pins;
use crate::store::format::recovery::is_changing;
use crate::store::key::ShardId;
use crate::store::reclaim::expiry::ExpiryWheel;

const CLASS: Bits = Bits::lowest(8);
const USED: Bits = CLASS.then(16);
/// Chunks from this one on have never been used, and hold anything.
const CARVED: Bits = USED.then(16);
/// One more than the first free chunk's distance into the page, or 0.
const FREE_LIST: Bits = CARVED.then(16);

/// In a pinned page, the first chunk of the item that it had.
const PINNED_ITEM: Bits = USED.then(Offset::BITS);

const MAX_PINNED_PAGES_PASSED: usize = 64;

/// One shard's allocator of chunks.
pub struct Slabs<'m> {
    memory: Memory<'m>,
    layout: &'m MemoryLayout,
    id: ShardId,
    private: Record<'m, PrivateField>,
    pins: &'m Pins,
    /// The pages of items that were pinned when they were freed.
    pinned_pages: PageList<'m>,
    pub quota: Quota<'m>,
    pub wheel: ExpiryWheel<'m>,
    /// Empty pages, held only for the length of one operation.
    spare: Vec<Page>,
}

impl<'m> Slabs<'m> {
    pub fn new(store: &'m Store, id: ShardId) -> Self {
        let (memory, layout) = (store.mapping.memory(), &store.layout);
        Self {
            memory,
            layout,
            id,
            private: layout.private(memory, id),
            pins: &store.pins,
            pinned_pages: PageList {
                memory,
                layout,
                head: layout.published(memory, id).atomic(PublishedField::PinnedPages),
                links: PageField::PartialLinks,
            },
            quota: Quota::new(store, id),
            wheel: ExpiryWheel::new(memory, layout, id),
            spare: Vec::new(),
        }
    }

    #[inline]
    pub fn needs_pages(&self, plan: &ChunkPlan) -> bool {
        let pages_lacking = plan.runs().iter().map(|&(class, count)| {
            match count.saturating_sub(self.class(class).get(ClassField::FreeChunks) as usize) {
                0 => 0,
                chunks => chunks.div_ceil(class.chunks_per_page()),
            }
        });
        pages_lacking.sum::<usize>() > self.spare.len()
    }

    /// Whether evicting everything would make room for the plan.
    pub fn could_hold(&self, plan: &ChunkPlan) -> bool {
        plan.chunks() <= self.quota.pages_within_reach()
    }

    pub fn write(&mut self, plan: &ChunkPlan, item: [&[Word]; 3]) -> Offset {
        plan.write(self.memory, item, |class| self.allocate(class))
    }

    /// Frees every chunk of an item that is no longer in the index. That writes only their first
    /// words, so a reader that has pinned the item can go on.
    pub fn free(&mut self, first: Offset) {
        let is_pinned = chunk::is_piece(self.memory, first)
            && self.class_of(first) == Class::LARGEST
            && self.pins.of(first).is_pinned();
        let (mut next, earlier_pages) = (Some(first), self.spare.len());
        while let Some(at) = next {
            next = chunk::next_piece(self.memory, at);
            self.free_chunk(at);
        }
        if is_pinned {
            for page in self.spare.drain(earlier_pages..) {
                let state = PINNED_ITEM.of(first.0 as u64);
                self.layout.page(self.memory, page).set(PageField::State, state);
                self.pinned_pages.push_back(page);
            }
        }
    }

    #[inline]
    pub fn has_pinned_pages(&self) -> bool {
        self.pinned_pages.first().is_some()
    }

    /// The first of the pinned pages, if its pin has gone.
    #[inline]
    pub fn unpinned_page(&self) -> Option<Page> {
        let item = |page| Offset(PINNED_ITEM.get(self.page(page).get(PageField::State)) as usize);
        self.pinned_pages.first().filter(|&page| !self.pins.of(item(page)).is_pinned())
    }

    /// Returns whether there were any.
    pub fn free_unpinned_pages(&mut self) -> bool {
        let earlier_pages = self.spare.len();
        // An item that shares its count with a busy one must not keep the others' pages back.
        for _ in 0..if self.has_pinned_pages() { MAX_PINNED_PAGES_PASSED } else { 0 } {
            while let Some(page) = self.unpinned_page() {
                self.pinned_pages.remove(page);
                self.spare.push(page);
            }
            self.pinned_pages.rotate();
        }
        self.spare.len() > earlier_pages
    }

    #[inline]
    pub fn class_of(&self, chunk: Offset) -> Class {
        Class::from_index(CLASS.get(self.page(Page::containing(chunk)).get(PageField::State)))
    }

    /// The class of any page of the mapping, if it has chunks of this shard's.
    pub fn own_class(&self, page: Page) -> Option<Class> {
        let is_own = self.page(page).get(PageField::Holder) == self.id.0 as u64 + 1;
        let state = is_own.then(|| self.page(page).get(PageField::State))?;
        (USED.get(state) > 0).then(|| Class::from_index(CLASS.get(state)))
    }

    pub fn allocate(&mut self, class: Class) -> Offset {
        debug_assert!(is_changing(self.private));
        let partial_pages = self.partial_pages(class);
        let page = partial_pages.first().unwrap_or_else(|| self.add_page(class));
        let mut state = self.page(page).get(PageField::State);
        let at = match FREE_LIST.get(state).checked_sub(1) {
            Some(distance) => {
                let at = page.start() + distance as usize;
                state = FREE_LIST.replace(state, chunk::next_free(self.memory, at));
                at
            }
            None => {
                let at = page.start() + CARVED.get(state) as usize * class.chunk_words();
                state += CARVED.of(1);
                at
            }
        };
        state += USED.of(1);
        self.page(page).set(PageField::State, state);
        self.class(class).subtract(ClassField::FreeChunks, 1);
        if USED.get(state) as usize == class.chunks_per_page() {
            partial_pages.remove(page);
        }
        at
    }

    pub fn free_chunk(&mut self, at: Offset) {
        let (page, class) = (Page::containing(at), self.class_of(at));
        let state = self.page(page).get(PageField::State);
        chunk::mark_free(self.memory, at, FREE_LIST.get(state));
        let distance = (at.0 - page.start().0) as u64;
        let freed = FREE_LIST.replace(state, distance + 1) - USED.of(1);
        self.page(page).set(PageField::State, freed);
        self.class(class).add(ClassField::FreeChunks, 1);
        if USED.get(state) as usize == class.chunks_per_page() {
            self.partial_pages(class).push_back(page);
        }
        if USED.get(freed) == 0 {
            self.remove_page(class, page);
        }
        if self.is_compactable(class) {
            self.private.set(
                PrivateField::CompactableClasses,
                self.private.get(PrivateField::CompactableClasses) | 1 << class.index(),
            );
        }
    }

    /// A page whose items fit in the free chunks of other pages. Those are
    /// the ones that [`Self::allocate`] will now give out.
    #[inline]
    pub fn page_to_empty(&mut self) -> Option<Page> {
        while let compactable @ 1.. = self.private.get(PrivateField::CompactableClasses) {
            let class = Class::from_index(compactable.trailing_zeros().into());
            if self.is_compactable(class) {
                let page = self.partial_pages(class).first();
                self.partial_pages(class).rotate();
                self.private.add(PrivateField::PagesMoved, 1);
                return page;
            }
            self.private.set(PrivateField::CompactableClasses, compactable & (compactable - 1));
        }
        None
    }

    /// The chunks of a page that have ever been used.
    pub fn chunks(&self, page: Page) -> impl Iterator<Item = Offset> + use<> {
        let words = self.class_of(page.start()).chunk_words();
        let carved = CARVED.get(self.page(page).get(PageField::State)) as usize;
        (0..carved).map(move |index| page.start() + index * words)
    }

    pub fn draw_page(&mut self) -> bool {
        self.quota.draw(false).map(|page| self.spare.push(page)).is_some()
    }

    /// Draws even from the reserve, for a shard that has nothing left to evict.
    pub fn draw_reserved_page(&mut self) -> bool {
        self.quota.draw(true).map(|page| self.spare.push(page)).is_some()
    }

    pub fn draw_stub_page(&mut self) -> bool {
        self.quota.draw_for_stubs().map(|page| self.spare.push(page)).is_some()
    }

    pub fn take_page_for_index(&mut self) -> Option<Page> {
        self.spare.pop().inspect(|_| self.quota.count_index_page())
    }

    #[inline]
    pub fn return_spare_pages(&mut self) {
        while let Some(page) = self.spare.pop() {
            self.quota.give_back(page);
        }
    }

    #[inline]
    pub fn class(&self, class: Class) -> Record<'m, ClassField> {
        self.layout.class(self.memory, self.id, class)
    }

    #[inline]
    fn is_compactable(&self, class: Class) -> bool {
        self.class(class).get(ClassField::FreeChunks) as usize >= class.chunks_per_page()
    }

    fn add_page(&mut self, class: Class) -> Page {
        let page = self.spare.pop().expect("room was made for the plan");
        self.page(page).set(PageField::State, CLASS.of(class.index() as u64));
        self.partial_pages(class).push_back(page);
        self.class(class).add(ClassField::Pages, 1);
        self.class(class).add(ClassField::FreeChunks, class.chunks_per_page());
        page
    }

    fn remove_page(&mut self, class: Class, page: Page) {
        self.wheel.cancel(page);
        self.partial_pages(class).remove(page);
        self.class(class).subtract(ClassField::Pages, 1);
        self.class(class).subtract(ClassField::FreeChunks, class.chunks_per_page());
        self.spare.push(page);
    }

    #[inline]
    fn page(&self, page: Page) -> Record<'m, PageField> {
        self.layout.page(self.memory, page)
    }

    fn partial_pages(&self, class: Class) -> PageList<'m> {
        let head = self.class(class).atomic(ClassField::PartialPages);
        PageList { memory: self.memory, layout: self.layout, head, links: PageField::PartialLinks }
    }
}
