//! The crawler: a cursor that goes round the index all the time.
//!
//! It frees dead items and keeps the times of last access from wrapping. A *sweep* is a pass that
//! must see every item, after a flush or a prefix delete.

use crate::base::time::UnixTime;
use crate::store::alloc::class::Class;
use crate::store::format::item::Kind;
use crate::store::format::layout::{ClassField, PrivateField};
use crate::store::shard::{IndexedItem, Shard};

/// About 300 items, or some tens of microseconds.
const STEP_BUCKETS: usize = 64;
/// How many buckets ahead of the cursor the items are prefetched.
const LOOKAHEAD: usize = 4;

impl Shard<'_> {
    /// Has [`Self::maintain`] look at every item at full speed, and free the dead ones.
    pub fn start_sweep(&mut self) {
        self.maintenance.hurries_until_pass = self.start_paced_sweep();
    }

    /// Has the crawler look at every item, at the pace of [`Self::owe_crawl`]. Returns how many
    /// passes will have ended by then.
    pub(in crate::store) fn start_paced_sweep(&mut self) -> u64 {
        if !self.is_sweeping() {
            self.restart_pass();
        }
        self.maintenance.is_finding_dead = true;
        let under_way = self.private.get(PrivateField::CrawlerCursor) != 0;
        let pass = self.private.get(PrivateField::CrawlerPasses) + 1 + u64::from(under_way);
        self.private.set(PrivateField::SweepUntilPass, pass);
        pass
    }

    /// A whole sweep in one step, for a shard that nobody is served from.
    pub(in crate::store) fn sweep_whole(&mut self, now: UnixTime) {
        let pass = self.restart_pass();
        self.watermarks.prefixes.expect_sweep(pass);
        self.private.set(PrivateField::SweepUntilPass, pass);
        while self.is_sweeping() {
            self.crawl(now);
        }
    }

    /// Begins the current pass anew. Returns how many passes will have ended with it.
    pub(in crate::store) fn restart_pass(&mut self) -> u64 {
        self.private.set(PrivateField::CrawlerCursor, 0);
        self.private.get(PrivateField::CrawlerPasses) + 1
    }

    /// Has the crawler visit so many more buckets soon, up to a whole pass.
    pub(in crate::store) fn owe_crawl(&mut self, buckets: usize) {
        let owed = &mut self.maintenance.buckets_to_crawl;
        *owed = (*owed + buckets).min(self.index.table.len());
    }

    #[inline]
    pub(in crate::store) fn is_sweeping(&self) -> bool {
        self.private.get(PrivateField::CrawlerPasses)
            < self.private.get(PrivateField::SweepUntilPass)
    }

    #[inline]
    pub(super) fn has_buckets_to_visit(&self) -> bool {
        self.maintenance.buckets_to_crawl > 0
            || self.private.get(PrivateField::CrawlerPasses) < self.maintenance.hurries_until_pass
    }

    /// One step of a sweep, for a write that lacks memory. Dead items are spread evenly over the
    /// index, so after a step that finds none, eviction is the quicker way.
    pub(in crate::store) fn sweep_step(&mut self, now: UnixTime) -> bool {
        let is_worth_it =
            self.is_sweeping() && (self.maintenance.is_finding_dead || !self.store.config.evicts);
        if is_worth_it {
            self.crawl(now);
        }
        is_worth_it
    }

    pub(super) fn crawl(&mut self, now: UnixTime) {
        self.maintenance.is_finding_dead = false;
        // A split only moves items to a later bucket, so none escapes the cursor.
        let table = self.index.table;
        let start = table.len().min(self.private.get(PrivateField::CrawlerCursor) as usize);
        let end = table.len().min(start + STEP_BUCKETS);
        for number in start..end {
            if number + LOOKAHEAD < table.len() {
                let ahead = table.numbered(number + LOOKAHEAD);
                ahead.slots().for_each(|slot| self.memory.prefetch(slot.item()));
                ahead.overflow().inspect(|line| self.memory.prefetch(line.offset()));
            }
            self.visit_bucket(number, now);
        }
        self.effort += end - start;
        self.maintenance.buckets_to_crawl =
            self.maintenance.buckets_to_crawl.saturating_sub(end - start);
        if end < self.index.table.len() {
            return self.private.set(PrivateField::CrawlerCursor, end as u64);
        }
        self.private.set(PrivateField::CrawlerCursor, 0);
        self.private.add(PrivateField::CrawlerPasses, 1);
        self.note_swept_prefixes();
        for class in Class::all().map(|class| self.slabs.class(class)) {
            class.set(ClassField::LongestIdle, class.get(ClassField::LongestIdleSoFar));
            class.set(ClassField::LongestIdleSoFar, 0);
        }
    }

    pub(super) fn visit_bucket(&mut self, number: usize, now: UnixTime) {
        let bucket = self.index.table.numbered(number);
        let overflow = bucket.lines().skip(1).flat_map(|line| line.slots());
        overflow.for_each(|slot| self.memory.prefetch(slot.item()));
        // A removal fills its gap with the last slot, which is then looked at in its turn.
        let (mut kept, mut places) = (0, bucket.places());
        while let Some(entry) = places.next().map(|place| self.entry(place)) {
            if self.is_dead(&entry, now) {
                self.free_dead(entry, now);
                self.maintenance.is_finding_dead = true;
                // Where there is one, there are likely to be more.
                self.owe_crawl(usize::from(self.is_sweeping()) * STEP_BUCKETS);
                places = bucket.places();
                places.by_ref().take(kept).for_each(drop);
            } else {
                kept += 1;
                self.age(entry, now);
            }
        }
    }

    #[inline]
    fn age(&self, IndexedItem { place, header }: IndexedItem, now: UnixTime) {
        let recency = place.slot.recency();
        place.change_recency(recency.aged(now));
        if header.state().kind != Kind::Deleted {
            let class = self.slabs.class(header.class());
            let longest = class.get(ClassField::LongestIdleSoFar);
            class.set(ClassField::LongestIdleSoFar, longest.max(recency.idle_seconds(now).into()));
        }
    }
}
