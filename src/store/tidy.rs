//! A shard's background work, in bounded steps.
//!
//! A cursor patrols the index all the time. It frees dead items and keeps the
//! times of last access from wrapping. After a flush it hurries.

use super::class::Class;
use super::item::Kind;
use super::layout::{ClassField, PrivateField};
use super::shard::Shard;
use super::time::UnixTime;

/// About 300 items, or some tens of microseconds.
const STEP_BUCKETS: usize = 64;
const STEP_DELETED: usize = 256;
/// The longest that a patrol of the whole index may take.
const PATROL_SECONDS: usize = 1200;
const MIN_PATROL_BUCKETS_PER_SECOND: usize = 1024;

/// What [`Shard::tidy`] has been asked to do, or has had to leave.
#[derive(Default)]
pub(super) struct Chores {
    patrolled_at: Option<UnixTime>,
    patrol_buckets: usize,
    has_expired_deleted: bool,
    /// When a write last found that it has to wait for pages.
    wanted_at: Option<UnixTime>,
    want_is_new: bool,
}

impl Shard<'_> {
    /// Has [`Self::tidy`] look at every item soon, and free the dead ones.
    pub fn start_sweep(&mut self) {
        let under_way = self.private.get(PrivateField::SweepCursor) != 0;
        self.private.set(PrivateField::SweepPasses, 1 + u64::from(under_way));
    }

    /// Whether [`Self::tidy`] should be called soon. Otherwise, once a second will do.
    #[inline]
    pub fn is_untidy(&self) -> bool {
        self.has_buckets_to_visit() || self.chores.has_expired_deleted || self.slabs.owes_pages()
    }

    pub fn tidy(&mut self, now: UnixTime) {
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
            self.slabs.set_want(0);
        }
        self.chores.has_expired_deleted =
            (0..STEP_DELETED).all(|_| self.free_oldest_deleted(Some(now)));
        if self.has_buckets_to_visit() {
            self.patrol(now);
        }
        if self.slabs.owes_pages() && !self.free_oldest_deleted(None) {
            self.empty_oldest_page(now);
        }
        self.slabs.return_spare_pages();
    }

    /// Whether a write got [`Refusal::NotYet`](super::Refusal::NotYet), and should be tried again soon.
    pub fn wants_pages(&self) -> bool {
        self.chores.wanted_at.is_some()
    }

    /// Whether the other shards have to be told to tidy.
    #[inline]
    pub fn take_new_want(&mut self) -> bool {
        std::mem::take(&mut self.chores.want_is_new)
    }

    /// Returns whether waiting for them will help.
    pub(super) fn want_pages(&mut self, pages: usize, now: UnixTime) -> bool {
        let helps = self.slabs.could_get(pages);
        if helps {
            self.slabs.set_want(pages.max(self.slabs.want()));
            (self.chores.wanted_at, self.chores.want_is_new) = (Some(now), true);
        }
        helps
    }

    /// A smaller write that is also waiting goes on being tried, and asks again.
    #[inline]
    pub(super) fn got_pages(&mut self, pages: usize) {
        if (1..=pages).contains(&self.slabs.want()) {
            self.slabs.set_want(0);
        }
    }

    #[inline]
    fn has_buckets_to_visit(&self) -> bool {
        self.chores.patrol_buckets > 0 || self.private.get(PrivateField::SweepPasses) != 0
    }

    fn patrol(&mut self, now: UnixTime) {
        // A split only moves items to a later bucket, so none escapes the cursor.
        let start = self.private.get(PrivateField::SweepCursor) as usize;
        let end = self.index.table.len().min(start + STEP_BUCKETS);
        (start..end).for_each(|number| self.visit_bucket(number, now));
        self.chores.patrol_buckets = self.chores.patrol_buckets.saturating_sub(end - start);
        if end < self.index.table.len() {
            return self.private.set(PrivateField::SweepCursor, end as u64);
        }
        self.private.set(PrivateField::SweepCursor, 0);
        let passes = self.private.get(PrivateField::SweepPasses);
        self.private.set(PrivateField::SweepPasses, passes.saturating_sub(1));
        for class in Class::all().map(|class| self.slabs.class(class)) {
            class.set(ClassField::LongestIdle, class.get(ClassField::LongestIdleSoFar));
            class.set(ClassField::LongestIdleSoFar, 0);
        }
    }

    fn visit_bucket(&mut self, number: usize, now: UnixTime) {
        let bucket = self.index.table.numbered(number);
        bucket.all_slots().for_each(|slot| self.memory.prefetch(slot.item()));
        loop {
            let mut entries = bucket.places().map(|place| self.entry(place));
            match entries.find(|entry| self.is_dead(entry, now)) {
                Some(dead) => self.reclaim(dead),
                None => break,
            }
        }
        for entry in bucket.places().map(|place| self.entry(place)) {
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
