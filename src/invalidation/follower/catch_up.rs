//! The follower's part of `catch_up`: one question to the database for all callers so far.

use std::time::Duration;

use super::confirmation::Confirmations;
use crate::base::time::uptime;
use crate::invalidation::error::FollowError;
use crate::invalidation::journal::{Milestones, Sink};
use crate::invalidation::source::Source;
use crate::invalidation::status::{PipelineCounter, PipelineStatus};

/// The least time between two questions, which bounds the load that callers put on the database.
const MIN_INTERVAL: Duration = Duration::from_millis(1);

/// The ends of the log that callers are waiting for, on one stream.
pub struct CatchUpTracker<'a, S: Source> {
    status: &'a PipelineStatus,
    /// The latest ticket that the database has been asked for, and when.
    asked: u64,
    asked_at: Duration,
    ends: Milestones<S::Snapshot, u64>,
    confirmations: Confirmations<S::Snapshot, u64>,
}

impl<'a, S: Source> CatchUpTracker<'a, S> {
    /// From now on, a new caller ends the source's wait for its log. `rounds` is for the
    /// [`Confirmations`].
    pub fn new(source: &mut S, status: &'a PipelineStatus, rounds: usize) -> Self {
        status.catch_ups.waker().inspect(|&waker| source.interrupt_by(waker.clone()));
        let asked = status.catch_ups.settled();
        Self {
            status,
            asked,
            asked_at: Duration::ZERO,
            ends: Milestones::default(),
            confirmations: Confirmations::new(rounds),
        }
    }

    /// How long the follower may wait for the log, if otherwise it would wait for a `tick`.
    pub fn timeout(&self, tick: Duration) -> Duration {
        if self.status.catch_ups.requested() > self.asked { self.delay().min(tick) } else { tick }
    }

    /// Asks the database if callers have come, and reports the tickets that the position has
    /// reached. Until the stream has passed a commit or a heartbeat, it may yet show a gap.
    pub fn advance(
        &mut self,
        source: &mut S,
        sink: &dyn Sink,
        has_passed_any: bool,
        lookup_statements: u64,
    ) -> Result<(), FollowError> {
        let ticket = self.status.catch_ups.requested();
        if ticket > self.asked && self.delay().is_zero() {
            (self.asked, self.asked_at) = (ticket, uptime());
            self.status.add(PipelineCounter::CatchUpQueries, 1);
            match source.find_end()? {
                Some(end) => self.ends.push(end, ticket),
                None => self.status.catch_ups.refuse(ticket),
            }
        }
        let reached = self.ends.reach(|end| has_passed_any && source.has_reached(end));
        let find_end =
            |source: &mut S| source.find_end()?.map_or_else(|| source.take_snapshot(), Ok);
        let reached = (reached, lookup_statements);
        if let Some(ticket) =
            self.confirmations.confirm(reached, source, find_end, S::has_reached)?
        {
            sink.note_caught_up(ticket);
        }
        Ok(())
    }

    fn delay(&self) -> Duration {
        (self.asked_at + MIN_INTERVAL).saturating_sub(uptime())
    }
}
