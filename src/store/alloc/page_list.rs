//! A circular list of pages, linked through the page table.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use crate::store::format::bits::Bits;
use crate::store::format::layout::{MemoryLayout, Page, PageField};
use crate::store::format::mapping::Memory;

const PREVIOUS: Bits = Bits::lowest(32);
const NEXT: Bits = PREVIOUS.then(32);

/// A view of one list: the word that names its first page, and the field of the page table that
/// links it.
pub struct PageList<'m> {
    pub memory: Memory<'m>,
    pub layout: &'m MemoryLayout,
    pub head: &'m AtomicU64,
    pub links: PageField,
}

impl PageList<'_> {
    #[inline]
    pub fn first(&self) -> Option<Page> {
        Page::from_stored(self.head.load(Relaxed))
    }

    pub fn push_back(&self, page: Page) {
        match self.first() {
            Some(first) => {
                self.join(self.neighbour(first, PREVIOUS), page);
                self.join(page, first);
            }
            None => {
                self.join(page, page);
                self.head.store(page.0 as u64, Relaxed);
            }
        }
    }

    pub fn remove(&self, page: Page) {
        let next = self.neighbour(page, NEXT);
        self.join(self.neighbour(page, PREVIOUS), next);
        if self.first() == Some(page) {
            self.head.store(if next == page { 0 } else { next.0 as u64 }, Relaxed);
        }
    }

    /// Makes the first page the last.
    pub fn rotate(&self) {
        if let Some(first) = self.first() {
            self.head.store(self.neighbour(first, NEXT).0 as u64, Relaxed);
        }
    }

    fn neighbour(&self, page: Page, side: Bits) -> Page {
        Page(side.get(self.layout.page(self.memory, page).get(self.links)) as usize)
    }

    fn join(&self, before: Page, after: Page) {
        for (page, side, neighbour) in [(before, NEXT, after), (after, PREVIOUS, before)] {
            let entry = self.layout.page(self.memory, page);
            entry.set(self.links, side.replace(entry.get(self.links), neighbour.0 as u64));
        }
    }
}
