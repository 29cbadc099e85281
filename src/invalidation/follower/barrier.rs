//! The visibility barrier, which holds a commit's deletes until readers can see the commit.
//!
//! A database logs a commit before it shows it. A delete in between would let a reader put the old
//! row back for good.

use std::collections::VecDeque;
use std::thread;
use std::time::Duration;

use crate::base::sabotage::Safeguard;
use crate::base::time::uptime;
use crate::invalidation::error::FollowError;
use crate::invalidation::source::{Commit, Source};
use crate::invalidation::status::{PipelineCounter, PipelineStatus};

/// The least time between two snapshots. Under load this gathers commits into batches, and spares
/// the database a query for each.
const SNAPSHOT_INTERVAL: Duration = Duration::from_millis(2);

const FIRST_BARRIER_BACKOFF: Duration = Duration::from_micros(50);

const MAX_BARRIER_BACKOFF: Duration = Duration::from_millis(5);

const BARRIER_WARNING_TIME: Duration = Duration::from_secs(2);

/// Compares the waiting commits with snapshots of what the database's readers can see.
pub struct VisibilityBarrier<S: Source> {
    /// The latest snapshot. When the follower is catching up, one covers many batches.
    snapshot: Option<S::Snapshot>,
    asked_at: Duration,
    /// How long the first commit has waited.
    pub waited: Duration,
    is_off: bool,
}

impl<S: Source> VisibilityBarrier<S> {
    pub fn new() -> Self {
        Self {
            snapshot: None,
            asked_at: Duration::ZERO,
            waited: Duration::ZERO,
            is_off: Safeguard::Barrier.is_off(),
        }
    }

    /// How many commits, from the front, may pass. If some wait and none may pass, it sleeps
    /// briefly.
    pub fn count_visible(
        &mut self,
        commits: &VecDeque<Commit<S::CommitPoint>>,
        source: &mut S,
        status: &PipelineStatus,
    ) -> Result<usize, FollowError> {
        let count = |snapshot: Option<&S::Snapshot>| {
            let may_pass = |commit: &&Commit<_>| {
                commit.keys.is_empty()
                    || snapshot.is_some_and(|snapshot| S::is_visible(&commit.point, snapshot))
            };
            commits.iter().take_while(may_pass).count()
        };
        let mut visible = if self.is_off { commits.len() } else { count(self.snapshot.as_ref()) };
        if visible == 0 && !commits.is_empty() {
            let delay = (self.asked_at + SNAPSHOT_INTERVAL).saturating_sub(uptime());
            if self.waited.is_zero() && !delay.is_zero() {
                thread::sleep(delay);
                return Ok(0);
            }
            self.asked_at = uptime();
            visible = count(Some(self.snapshot.insert(source.take_snapshot()?)));
        }
        if visible > 0 || commits.is_empty() {
            self.waited = Duration::ZERO;
            return Ok(visible);
        }
        status.add(PipelineCounter::BarrierWaits, self.waited.is_zero().into());
        let backoff = (self.waited / 2).clamp(FIRST_BARRIER_BACKOFF, MAX_BARRIER_BACKOFF);
        if (self.waited..self.waited + backoff).contains(&BARRIER_WARNING_TIME) {
            tracing::warn!(
                "deletes wait for a commit that is logged but not visible; is a synchronous replica down?"
            );
        }
        thread::sleep(backoff);
        self.waited += backoff;
        Ok(0)
    }
}
