//! How the pool's pages are divided among the shards.
//!
//! Any shard may draw pages until only a reserve is left. The reserve is for shards below their
//! quota, and those above refill it. Quotas follow the rates at which shards take in new items, so
//! that items live equally long on all. As in the paper, a difference of up to a fifth moves
//! nothing.
//!
//! A write may need more than its shard has. The shard then posts a want, which lowers every quota
//! until the pool holds that many pages.

use super::chunk::ChunkPlan;
use super::class::PAGE_BYTES;
use super::pool::PagePool;
use crate::store::Store;
use crate::store::format::layout::{Page, PrivateField};
use crate::store::format::mapping::{Record, WORD_BYTES};
use crate::store::format::recovery::is_changing;
use crate::store::key::ShardId;

const RESERVE_PAGES: usize = 4;
/// With flash, for each shard. Only stubs may take them, since memory is full when those need a page.
const STUB_RESERVE_PAGES: usize = 4;
/// The most that an index keeps once it has no items: its first buckets, and overflow lines.
const EMPTY_INDEX_PAGES: usize = 2;
const TOLERATED_DIFFERENCE: f64 = 0.2;
/// The smallest quota, as a fraction of an equal share.
const MIN_QUOTA: f64 = 0.25;

/// One shard's account with the page pool.
pub struct Quota<'m> {
    pool: PagePool<'m>,
    id: ShardId,
    private: Record<'m, PrivateField>,
    shards: usize,
    evicts: bool,
    /// Waiting writes can go one at a time, so no more is freed for them than the largest needs.
    most_wanted: usize,
    /// The bytes of new items that do not yet add up to a page of intake.
    intake_bytes: usize,
}

impl<'m> Quota<'m> {
    pub fn new(store: &'m Store, id: ShardId) -> Self {
        let for_stubs = if store.has_flash() { STUB_RESERVE_PAGES } else { 0 };
        Self {
            pool: store.pool().withholding(for_stubs * store.layout.shards),
            id,
            private: store.layout.private(store.mapping.memory(), id),
            shards: store.layout.shards,
            evicts: store.config.evicts,
            most_wanted: ChunkPlan::new(store.config.max_item_bytes / WORD_BYTES).chunks()
                + 2 * RESERVE_PAGES,
            intake_bytes: 0,
        }
    }

    /// A page, if this shard is entitled to one. A shard that has nothing left to evict may use the
    /// reserve.
    pub fn draw(&self, may_use_reserve: bool) -> Option<Page> {
        let keep_free = if self.pool.available() == 0 {
            return None;
        } else if may_use_reserve || self.want() > 0 {
            0
        } else if self.item_pages() < self.pages_due() {
            self.wanted()
        } else {
            self.kept_free()
        };
        self.count_drawn(self.pool.take(self.id, keep_free))
    }

    /// A stub frees more than it takes, so it may even exceed a lowered limit.
    pub fn draw_for_stubs(&self) -> Option<Page> {
        self.count_drawn(self.pool.take_any(self.id))
    }

    fn count_drawn(&self, page: Option<Page>) -> Option<Page> {
        debug_assert!(is_changing(self.private));
        page.inspect(|_| self.private.add(PrivateField::Pages, 1))
    }

    pub fn give_back(&self, page: Page) {
        self.private.subtract(PrivateField::Pages, 1);
        self.pool.give_back(page);
    }

    pub fn count_index_page(&self) {
        self.pool.count_index_pages(1);
    }

    pub fn give_back_index_page(&self, page: Page) {
        self.pool.count_index_pages(-1);
        self.give_back(page);
    }

    #[inline]
    pub fn is_exceeded(&self) -> bool {
        self.pool.in_use() + self.kept_free() > self.pool.limit()
            && self.evicts
            && self.item_pages() > self.pages_due()
    }

    /// Whether this shard has to free more than is leaving already, for the pool to have so many pages
    /// to spare for each shard.
    pub fn lacks_headroom(&self, pages: usize, leaving_bytes: usize) -> bool {
        let staying = self.item_pages().saturating_sub(leaving_bytes / PAGE_BYTES);
        self.pool.available() < self.kept_free() + pages * self.shards
            && (self.want() > 0 || staying + pages > self.pages_due())
    }

    /// What evicting everything would give.
    pub fn pages_within_reach(&self) -> usize {
        self.item_pages() + self.pool.available()
    }

    /// Whether the shards can be made to give up that many pages.
    pub fn could_get(&self, pages: usize) -> bool {
        pages + RESERVE_PAGES + self.shards * EMPTY_INDEX_PAGES <= self.pool.limit()
    }

    /// Whether the pool lacks that many pages, and the shards are freeing them for this one.
    #[inline]
    pub fn awaits(&self, pages: usize) -> bool {
        self.want() > 0
            && self.evicts
            && (self.pool.available() + 1..=self.want().min(self.wanted())).contains(&pages)
    }

    /// Whether any shard has a want.
    pub fn is_any_waiting(&self) -> bool {
        self.pool.wanted() > 0
    }

    #[inline]
    pub fn want(&self) -> usize {
        self.private.get(PrivateField::PagesWanted) as usize
    }

    pub fn set_want(&self, pages: usize) {
        self.pool.change_want(self.want() as u64, pages as u64);
        self.private.set(PrivateField::PagesWanted, pages as u64);
    }

    #[inline]
    pub fn count_intake(&mut self, bytes: usize) {
        self.intake_bytes += bytes;
        if self.intake_bytes >= PAGE_BYTES {
            let pages = (self.intake_bytes / PAGE_BYTES) as u64;
            self.intake_bytes %= PAGE_BYTES;
            let (round, _) = self.pool.count_intake(pages);
            self.private.set(PrivateField::Intake, self.intake_as_of(round) + pages);
            self.private.set(PrivateField::IntakeRound, round);
        }
    }

    /// This shard's intake, which halves each time that the whole cache has been filled once more.
    fn intake_as_of(&self, round: u64) -> u64 {
        let halvings = round.saturating_sub(self.private.get(PrivateField::IntakeRound));
        self.private.get(PrivateField::Intake) >> halvings.min(63)
    }

    fn pages_due(&self) -> usize {
        let equal = self.pool.for_items().saturating_sub(self.kept_free()) / self.shards;
        // Only equal shares are sure to add up.
        if self.shards == 1 || self.pool.wanted() > 0 || self.pool.in_use() > self.pool.limit() {
            return equal;
        }
        let (round, total) = self.pool.intake();
        let excess =
            (self.intake_as_of(round) * self.shards as u64) as f64 / total.max(1) as f64 - 1.0;
        let weight = 1.0 + excess - excess.clamp(-TOLERATED_DIFFERENCE, TOLERATED_DIFFERENCE);
        (equal as f64 * weight.max(MIN_QUOTA)) as usize
    }

    fn item_pages(&self) -> usize {
        (self.private.get(PrivateField::Pages) - self.private.get(PrivateField::IndexPages))
            as usize
    }

    #[inline]
    fn wanted(&self) -> usize {
        self.pool.wanted().min(self.most_wanted)
    }

    #[inline]
    fn kept_free(&self) -> usize {
        self.wanted() + if self.shards > 1 { RESERVE_PAGES } else { 0 }
    }
}
