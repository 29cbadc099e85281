//! A shard's background work, in bounded steps: expiry, the crawler, flash, and giving up pages.

use crate::base::time::UnixTime;
use crate::store::alloc::class::PAGE_BYTES;
use crate::store::shard::Shard;

const STEP_EXPIRY_EFFORT: usize = 512;
const STEP_DELETED: usize = 256;
/// The longest that the crawler's pass over the whole index may take.
const CRAWL_SECONDS: usize = 1200;
const MIN_CRAWL_BUCKETS_PER_SECOND: usize = 1024;
/// Well under a hundredth of a core.
const MIN_SWEEP_BUCKETS_PER_SECOND: usize = 4096;

/// What [`Shard::maintain`] has been asked to do, or has had to leave.
#[derive(Default)]
pub(in crate::store) struct Maintenance {
    crawled_at: Option<UnixTime>,
    pub(super) buckets_to_crawl: usize,
    /// The crawler runs at full speed until it has ended this many passes.
    pub(super) hurries_until_pass: u64,
    has_expired: bool,
    /// Whether the crawler's last step freed anything.
    pub(super) is_finding_dead: bool,
    /// When a write last found that it has to wait for pages.
    wanted_at: Option<UnixTime>,
    must_wake_all: bool,
}

impl Shard<'_> {
    /// Whether [`Self::maintain`] should be called soon. Otherwise, once a second will do.
    #[inline]
    pub fn needs_maintenance(&self) -> bool {
        self.has_buckets_to_visit()
            || self.maintenance.has_expired
            || (self.slabs.quota.is_exceeded() && !self.awaits_flash())
            || self.has_flash_work()
            || self.has_index_pages_to_free()
            || self.slabs.unpinned_page().is_some()
    }

    pub fn maintain(&mut self, now: UnixTime) {
        self.removals.begin(now);
        self.apply_due_flush(now);
        if self.maintenance.crawled_at.replace(now) != Some(now) {
            let least = match self.is_sweeping() {
                true => MIN_SWEEP_BUCKETS_PER_SECOND,
                false => MIN_CRAWL_BUCKETS_PER_SECOND,
            };
            self.owe_crawl((self.index.table.len() / CRAWL_SECONDS).max(least));
            self.outgoing.trim();
            self.incoming.trim();
        }
        // The client that was waiting has gone.
        if self.maintenance.wanted_at.take_if(|at| at.0 + 1 < now.0).is_some() {
            self.slabs.quota.set_want(0);
        }
        let start = self.effort;
        while self.effort - start < STEP_EXPIRY_EFFORT && self.expiry_step(now) {
            self.effort += 1;
        }
        self.maintenance.has_expired = (0..STEP_DELETED)
            .all(|_| self.free_oldest_deleted(Some(now)))
            || self.slabs.wheel.is_behind(now);
        if self.has_buckets_to_visit() {
            self.crawl(now);
        }
        if self.has_index_pages_to_free() {
            self.free_index_pages(now);
        }
        if self.slabs.has_pinned_pages() && self.changing(|shard| shard.slabs.free_unpinned_pages())
        {
            self.note_pages_released();
        }
        if self.has_flash_work() {
            self.flash_step(now);
        }
        self.keep_to_quota(now);
    }

    fn keep_to_quota(&mut self, now: UnixTime) {
        if self.slabs.quota.is_exceeded() {
            self.release_excess_pages(now);
            if !self.slabs.quota.is_exceeded() {
                self.note_pages_released();
            }
        }
    }

    /// Whether all owners, this one included, must be woken: to free pages for a write that waits,
    /// or to try such a write again. It says so once.
    #[inline]
    pub fn take_wake_up(&mut self) -> bool {
        std::mem::take(&mut self.maintenance.must_wake_all)
    }

    /// Whether a write has asked for pages. It should be tried every few milliseconds, since not all
    /// that frees pages ends in a wake-up.
    #[inline]
    pub fn has_waiting_write(&self) -> bool {
        self.slabs.quota.want() > 0
    }

    pub(in crate::store) fn note_pages_released(&mut self) {
        self.maintenance.must_wake_all |= self.slabs.quota.is_any_waiting();
    }

    /// Whether a write of so many bytes has yet to get the pages that were asked for. If so, it only does
    /// a step of this shard's part in freeing them, since trying it would copy its value.
    #[inline]
    pub(in crate::store) fn awaits_pages(&mut self, bytes: usize, now: UnixTime) -> bool {
        let awaits = self.slabs.quota.awaits(bytes / PAGE_BYTES);
        if awaits {
            self.maintenance.wanted_at = Some(now);
            self.keep_to_quota(now);
        }
        awaits
    }

    /// Asks the other shards for pages. Returns whether waiting for them will help.
    pub(in crate::store) fn want_pages(&mut self, pages: usize, now: UnixTime) -> bool {
        let awaits_flash = self.awaits_flash();
        let helps = self.slabs.quota.could_get(pages)
            && (self.store.config.evicts
                || awaits_flash
                || self.is_sweeping()
                || self.slabs.has_pinned_pages());
        if helps {
            // Waking all for each new try would keep them spinning for as long as the disk takes.
            self.maintenance.must_wake_all |= !awaits_flash || pages > self.slabs.quota.want();
            self.slabs.quota.set_want(pages.max(self.slabs.quota.want()));
            self.maintenance.wanted_at = Some(now);
        }
        helps
    }

    /// A smaller write that is also waiting goes on being tried, and asks again.
    #[inline]
    pub(in crate::store) fn got_pages(&mut self, pages: usize) {
        if (1..=pages).contains(&self.slabs.quota.want()) {
            self.slabs.quota.set_want(0);
            self.maintenance.must_wake_all = true;
        }
    }
}
