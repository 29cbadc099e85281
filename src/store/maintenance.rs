//! A shard's background work, in bounded steps.
//!
//! A cursor patrols the index all the time. It frees dead items and keeps the
//! times of last access from wrapping. After a flush or a prefix delete it
//! hurries, which is called a sweep.

use super::class::Class;
use super::item::Kind;
use super::layout::{ClassField, PrivateField};
use super::shard::Shard;
use crate::base::time::UnixTime;

/// About 300 items, or some tens of microseconds.
const STEP_BUCKETS: usize = 64;
const STEP_EXPIRY_EFFORT: usize = 512;
const STEP_DELETED: usize = 256;
/// The longest that a patrol of the whole index may take.
const PATROL_SECONDS: usize = 1200;
const MIN_PATROL_BUCKETS_PER_SECOND: usize = 1024;

/// What [`Shard::maintain`] has been asked to do, or has had to leave.
#[derive(Default)]
pub(super) struct Chores {
    patrolled_at: Option<UnixTime>,
    patrol_buckets: usize,
    has_expired: bool,
    /// Whether the last step of the patrol freed anything.
    is_finding_dead: bool,
    /// When a write last found that it has to wait for pages.
    wanted_at: Option<UnixTime>,
    want_is_new: bool,
}

impl Shard<'_> {
    /// Has [`Self::maintain`] look at every item soon, and free the dead ones.
    /// Returns how many passes will have ended by then.
    pub fn start_sweep(&mut self) -> u64 {
        if !self.is_sweeping() {
            self.private.set(PrivateField::PatrolCursor, 0);
        }
        self.chores.is_finding_dead = true;
        let under_way = self.private.get(PrivateField::PatrolCursor) != 0;
        let pass = self.private.get(PrivateField::PatrolPasses) + 1 + u64::from(under_way);
        self.private.set(PrivateField::SweepUntilPass, pass);
        pass
    }

    #[inline]
    pub(super) fn is_sweeping(&self) -> bool {
        self.private.get(PrivateField::PatrolPasses)
            < self.private.get(PrivateField::SweepUntilPass)
    }

    /// Whether [`Self::maintain`] should be called soon. Otherwise, once a second will do.
    #[inline]
    pub fn needs_maintenance(&self) -> bool {
        self.has_buckets_to_visit() || self.chores.has_expired || self.slabs.share.is_exceeded()
    }

    pub fn maintain(&mut self, now: UnixTime) {
        self.apply_due_flush(now);
        if self.chores.patrolled_at.replace(now) != Some(now) {
            let buckets = self.index.table.len();
            self.chores.patrol_buckets =
                (buckets / PATROL_SECONDS).max(MIN_PATROL_BUCKETS_PER_SECOND).min(buckets);
            self.outgoing.trim();
            self.incoming.trim();
        }
        // The client that was waiting has gone.
        if self.chores.wanted_at.take_if(|at| at.0 + 1 < now.0).is_some() {
            self.slabs.share.set_want(0);
        }
        let start = self.effort;
        while self.effort - start < STEP_EXPIRY_EFFORT && self.expiry_step(now) {
            self.effort += 1;
        }
        self.chores.has_expired = (0..STEP_DELETED).all(|_| self.free_oldest_deleted(Some(now)))
            || self.slabs.wheel.is_behind(now);
        if self.has_buckets_to_visit() {
            self.patrol(now);
        }
        self.shed(now);
    }

    /// Whether a write has had to wait for pages since the last call. If so,
    /// the other shards must be told to tidy, and the write tried again soon.
    #[inline]
    pub fn take_new_want(&mut self) -> bool {
        std::mem::take(&mut self.chores.want_is_new)
    }

    /// Returns whether waiting for them will help.
    pub(super) fn want_pages(&mut self, pages: usize, now: UnixTime) -> bool {
        let helps =
            self.slabs.share.could_get(pages) && (self.store.config.evicts || self.is_sweeping());
        if helps {
            self.slabs.share.set_want(pages.max(self.slabs.share.want()));
            (self.chores.wanted_at, self.chores.want_is_new) = (Some(now), true);
        }
        helps
    }

    /// A smaller write that is also waiting goes on being tried, and asks again.
    #[inline]
    pub(super) fn got_pages(&mut self, pages: usize) {
        if (1..=pages).contains(&self.slabs.share.want()) {
            self.slabs.share.set_want(0);
        }
    }

    #[inline]
    fn has_buckets_to_visit(&self) -> bool {
        self.chores.patrol_buckets > 0 || self.is_sweeping()
    }

    /// For a write that lacks room. The dead are spread evenly over the index,
    /// so after a step that finds none, eviction is the quicker way.
    pub(super) fn sweep_step(&mut self, now: UnixTime) -> bool {
        let is_worth_it =
            self.is_sweeping() && (self.chores.is_finding_dead || !self.store.config.evicts);
        if is_worth_it {
            self.patrol(now);
        }
        is_worth_it
    }

    fn patrol(&mut self, now: UnixTime) {
        self.chores.is_finding_dead = false;
        // A split only moves items to a later bucket, so none escapes the cursor.
        let start = self.private.get(PrivateField::PatrolCursor) as usize;
        let end = self.index.table.len().min(start + STEP_BUCKETS);
        (start..end).for_each(|number| self.visit_bucket(number, now));
        self.effort += end - start;
        self.chores.patrol_buckets = self.chores.patrol_buckets.saturating_sub(end - start);
        if end < self.index.table.len() {
            return self.private.set(PrivateField::PatrolCursor, end as u64);
        }
        self.private.set(PrivateField::PatrolCursor, 0);
        self.private.add(PrivateField::PatrolPasses, 1);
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
                self.reclaim(entry);
                self.chores.is_finding_dead = true;
                continue;
            }
            kept += 1;
            let mark = entry.place.slot.mark();
            entry.place.change_mark(mark.aged(now));
            if entry.header.state().kind != Kind::Deleted {
                let class = self.slabs.class(entry.header.class());
                let longest = class.get(ClassField::LongestIdleSoFar);
                class.set(ClassField::LongestIdleSoFar, longest.max(mark.idle_seconds(now).into()));
            }
        }
    }
}
