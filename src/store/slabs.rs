//! One shard's arena: pages from the pool, cut into chunks of one class each.
//!
//! Allocation has two steps. The shard first makes room, evicting if it must,
//! until [`Slabs::shortfall`] is `None`. Then [`Slabs::write`] cannot fail, so
//! eviction never meets a half-written item.

use super::Store;
use super::bits::Bits;
use super::chunk::{self, Plan, Word};
use super::class::Class;
use super::key::ShardId;
use super::layout::{ClassField, Layout, Page, PageField, PrivateField};
use super::mapping::{Memory, Offset, Record};
use super::pages::{Pool, Ring};

const CLASS: Bits = Bits::lowest(8);
const USED: Bits = CLASS.then(16);
/// Chunks from this one on have never been used, and hold anything.
const CARVED: Bits = USED.then(16);
/// One more than the first free chunk's distance into the page, or 0.
const FREE_LIST: Bits = CARVED.then(16);

/// Free pages that let a shard below its share grow while the others shrink.
const RESERVE_PAGES: usize = 4;

pub struct Slabs<'m> {
    memory: Memory<'m>,
    layout: &'m Layout,
    id: ShardId,
    private: Record<'m, PrivateField>,
    pool: Pool<'m>,
    evicts: bool,
    /// Empty pages, held only for the length of one operation.
    spare: Vec<Page>,
}

impl<'m> Slabs<'m> {
    pub fn new(store: &'m Store, id: ShardId) -> Self {
        let memory = store.mapping.memory();
        Self {
            memory,
            layout: &store.layout,
            id,
            private: store.layout.private(memory, id),
            pool: store.pool(),
            evicts: store.config.evicts,
            spare: Vec::new(),
        }
    }

    /// A class of the plan that lacks chunks, if the spare pages cannot cover it.
    #[inline]
    pub fn shortfall(&self, plan: &Plan) -> Option<Class> {
        let mut spare = self.spare.len();
        for &(class, count) in plan.runs() {
            let free = self.class(class).get(ClassField::FreeChunks) as usize;
            if count > free {
                let pages = (count - free).div_ceil(class.chunks_per_page());
                let Some(left) = spare.checked_sub(pages) else {
                    return Some(class);
                };
                spare = left;
            }
        }
        None
    }

    /// Whether evicting everything would make room for the plan.
    pub fn could_hold(&self, plan: &Plan) -> bool {
        plan.chunks() <= self.item_pages() + self.pool.available()
    }

    /// `now` is the shard's sequence number, by which pages age.
    pub fn write(&mut self, plan: &Plan, item: &[Word], now: u64) -> Offset {
        plan.write(self.memory, item, |class| self.allocate(class, now))
    }

    /// Frees every chunk of an item that is no longer in the index.
    pub fn free(&mut self, first: Offset) {
        let mut next = Some(first);
        while let Some(at) = next {
            next = chunk::next_piece(self.memory, at);
            self.free_chunk(at);
        }
    }

    #[inline]
    pub fn class_of(&self, chunk: Offset) -> Class {
        Class::from_index(CLASS.get(self.page(Page::containing(chunk)).get(PageField::State)))
    }

    fn allocate(&mut self, class: Class, now: u64) -> Offset {
        let roomy = self.roomy(class);
        let page = roomy.first().unwrap_or_else(|| self.add_page(class, now));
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
            roomy.remove(page);
        }
        at
    }

    fn free_chunk(&mut self, at: Offset) {
        let (page, class) = (Page::containing(at), self.class_of(at));
        let state = self.page(page).get(PageField::State);
        chunk::mark_free(self.memory, at, FREE_LIST.get(state));
        let distance = (at.0 - page.start().0) as u64;
        let freed = FREE_LIST.replace(state, distance + 1) - USED.of(1);
        self.page(page).set(PageField::State, freed);
        self.class(class).add(ClassField::FreeChunks, 1);
        if USED.get(state) as usize == class.chunks_per_page() {
            self.roomy(class).push_back(page);
        }
        if USED.get(freed) == 0 {
            self.remove_page(class, page);
        }
    }

    fn add_page(&mut self, class: Class, now: u64) -> Page {
        let page = self.spare.pop().expect("room was made for the plan");
        self.page(page).set(PageField::State, CLASS.of(class.index() as u64));
        self.page(page).set(PageField::Visited, now);
        self.ring(class).push_back(page);
        self.roomy(class).push_back(page);
        self.class(class).add(ClassField::Pages, 1);
        self.class(class).add(ClassField::FreeChunks, class.chunks_per_page());
        page
    }

    fn remove_page(&mut self, class: Class, page: Page) {
        if self.page_under_hand(class) == Some(page) {
            self.class(class).set(ClassField::Hand, 0);
        }
        self.ring(class).remove(page);
        self.roomy(class).remove(page);
        self.class(class).subtract(ClassField::Pages, 1);
        self.class(class).subtract(ClassField::FreeChunks, class.chunks_per_page());
        self.spare.push(page);
    }

    #[inline]
    pub fn class(&self, class: Class) -> Record<'m, ClassField> {
        self.layout.class(self.memory, self.id, class)
    }

    #[inline]
    fn page(&self, page: Page) -> Record<'m, PageField> {
        self.layout.page(self.memory, page)
    }

    fn ring(&self, class: Class) -> Ring<'m> {
        self.pages_of(class, ClassField::Ring, PageField::RingLinks)
    }

    fn roomy(&self, class: Class) -> Ring<'m> {
        self.pages_of(class, ClassField::Roomy, PageField::RoomyLinks)
    }

    fn pages_of(&self, class: Class, head: ClassField, links: PageField) -> Ring<'m> {
        Ring { memory: self.memory, layout: self.layout, class: self.class(class), head, links }
    }
}

/// The eviction hands. Each class has one, which circles its chunks.
impl Slabs<'_> {
    pub fn page_under_hand(&self, class: Class) -> Option<Page> {
        self.ring(class).first()
    }

    /// How many writes ago the hand last left the page that it is on now.
    pub fn lap_age(&self, class: Class, now: u64) -> Option<u64> {
        Some(now - self.page(self.page_under_hand(class)?).get(PageField::Visited))
    }

    /// Steps over one chunk, which may be free, and returns it.
    pub fn advance_hand(&self, class: Class, now: u64) -> Option<Offset> {
        let page = self.page_under_hand(class)?;
        let index = self.class(class).get(ClassField::Hand);
        if index + 1 < CARVED.get(self.page(page).get(PageField::State)) {
            self.class(class).set(ClassField::Hand, index + 1);
        } else {
            self.skip_page(class, now);
        }
        Some(page.start() + index as usize * class.chunk_words())
    }

    pub fn skip_page(&self, class: Class, now: u64) {
        if let Some(page) = self.page_under_hand(class) {
            self.page(page).set(PageField::Visited, now);
            self.ring(class).rotate();
            self.class(class).set(ClassField::Hand, 0);
        }
    }

    /// The chunks of a page that have ever been used.
    pub fn chunks(&self, page: Page) -> impl Iterator<Item = Offset> + use<> {
        let words = self.class_of(page.start()).chunk_words();
        let carved = CARVED.get(self.page(page).get(PageField::State)) as usize;
        (0..carved).map(move |index| page.start() + index * words)
    }
}

/// Dealings with the pool. Any shard may draw until only a reserve is left.
/// The reserve is for shards below an equal share, and those above refill it.
///
/// An item may need more than its shard has. The shard then posts a want,
/// which lowers every share until the pool holds that many pages.
impl Slabs<'_> {
    pub fn draw_page(&mut self) -> bool {
        self.draw(match self.item_pages() < self.share() {
            _ if self.want() > 0 => 0,
            true => self.pool.wanted(),
            false => self.kept_free(),
        })
    }

    /// For a shard that has nothing left to evict.
    pub fn draw_reserved_page(&mut self) -> bool {
        self.draw(0)
    }

    pub fn take_page_for_index(&mut self) -> Option<Page> {
        self.spare.pop().inspect(|_| self.pool.count_index_page())
    }

    #[inline]
    pub fn return_spare_pages(&mut self) {
        while let Some(page) = self.spare.pop() {
            self.private.subtract(PrivateField::Pages, 1);
            self.pool.give_back(page);
        }
    }

    #[inline]
    pub fn owes_pages(&self) -> bool {
        self.evicts
            && self.pool.in_use() + self.kept_free() > self.pool.limit()
            && self.item_pages() > self.share()
    }

    /// Whether the other shards can be made to give up that many.
    pub fn could_get(&self, pages: usize) -> bool {
        self.evicts && self.layout.shards > 1 && pages + RESERVE_PAGES <= self.pool.for_items()
    }

    #[inline]
    pub fn want(&self) -> usize {
        self.private.get(PrivateField::PagesWanted) as usize
    }

    pub fn set_want(&mut self, pages: usize) {
        self.pool.change_want(self.want() as u64, pages as u64);
        self.private.set(PrivateField::PagesWanted, pages as u64);
    }

    fn draw(&mut self, keep_free: usize) -> bool {
        let page = self.pool.take(keep_free);
        self.private.add(PrivateField::Pages, page.iter().len());
        self.spare.extend(page);
        page.is_some()
    }

    fn item_pages(&self) -> usize {
        (self.private.get(PrivateField::Pages) - self.private.get(PrivateField::IndexPages))
            as usize
    }

    fn share(&self) -> usize {
        self.pool.for_items().saturating_sub(self.kept_free()) / self.layout.shards
    }

    #[inline]
    fn kept_free(&self) -> usize {
        self.pool.wanted() + if self.layout.shards > 1 { RESERVE_PAGES } else { 0 }
    }
}
