//! The crawler: a cursor that goes round the index all the time.
//!
//! It frees dead items and keeps the times of last access from wrapping. After a flush or a prefix
//! delete it runs at full speed, which is called a sweep.

use crate::base::time::UnixTime;
use crate::store::alloc::class::Class;
use crate::store::format::item::Kind;
use crate::store::format::layout::{ClassField, PrivateField};
use crate::store::shard::Shard;

/// About 300 items, or some tens of microseconds.
const STEP_BUCKETS: usize = 64;

impl Shard<'_> {
    /// Has [`Self::maintain`] look at every item soon, and free the dead ones.
    /// Returns how many passes will have ended by then.
    pub fn start_sweep(&mut self) -> u64 {
        if !self.is_sweeping() {
            self.private.set(PrivateField::CrawlerCursor, 0);
        }
        self.maintenance.is_finding_dead = true;
        let under_way = self.private.get(PrivateField::CrawlerCursor) != 0;
        let pass = self.private.get(PrivateField::CrawlerPasses) + 1 + u64::from(under_way);
        self.private.set(PrivateField::SweepUntilPass, pass);
        pass
    }

    #[inline]
    pub(in crate::store) fn is_sweeping(&self) -> bool {
        self.private.get(PrivateField::CrawlerPasses)
            < self.private.get(PrivateField::SweepUntilPass)
    }

    #[inline]
    pub(super) fn has_buckets_to_visit(&self) -> bool {
        self.maintenance.buckets_to_crawl > 0 || self.is_sweeping()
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
        let start = self.private.get(PrivateField::CrawlerCursor) as usize;
        let end = self.index.table.len().min(start + STEP_BUCKETS);
        (start..end).for_each(|number| self.visit_bucket(number, now));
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

    fn visit_bucket(&mut self, number: usize, now: UnixTime) {
        let bucket = self.index.table.numbered(number);
        bucket.all_slots().for_each(|slot| self.memory.prefetch(slot.item()));
        let mut kept = 0;
        while let Some(entry) = bucket.places().nth(kept).map(|place| self.entry(place)) {
            if self.is_dead(&entry, now) {
                self.free_dead(entry);
                self.maintenance.is_finding_dead = true;
                continue;
            }
            kept += 1;
            let recency = entry.place.slot.recency();
            entry.place.change_recency(recency.aged(now));
            if entry.header.state().kind != Kind::Deleted {
                let class = self.slabs.class(entry.header.class());
                let longest = class.get(ClassField::LongestIdleSoFar);
                class.set(
                    ClassField::LongestIdleSoFar,
                    longest.max(recency.idle_seconds(now).into()),
                );
            }
        }
    }
}
