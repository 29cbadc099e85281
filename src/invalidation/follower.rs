//! Reads whole transactions, and passes their deletes on once readers can see them.
//!
//! A database logs a commit before it shows it. A delete in between would let a
//! reader put the old row back for good. The wait for it is the fence.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;
use std::{io, mem, thread};

use super::error::FollowError;
use super::keys::{TransactionKeys, describe};
use super::milestones::Milestones;
use super::monitor::Monitor;
use super::retries::Retries;
use super::source::{CatalogOf, Commit, Position, Source, SourceConfig, Start};
use super::status::{PipelineCounter, PipelineStatus};
use super::trust::Verdict;
use crate::base::sabotage::Safeguard;
use crate::base::time::uptime;
use crate::protocol::Invalidation;

/// Past this much waiting at the fence, the log is left unread.
const MAX_WAITING_BYTES: usize = 16 << 20;
const BATCH_BYTES: usize = 256 << 10;
/// Under load this gathers commits into batches, and spares the database a query for each.
const SNAPSHOT_INTERVAL: Duration = Duration::from_millis(2);
const FIRST_BARRIER_BACKOFF: Duration = Duration::from_micros(50);
const MAX_BARRIER_BACKOFF: Duration = Duration::from_millis(5);
const INSPECTION_POLL_INTERVAL: Duration = Duration::from_millis(1);
/// A commit that has waited this long is being held, as for a synchronous replica.
const HELD_TIME: Duration = Duration::from_millis(50);
const BARRIER_WARNING_TIME: Duration = Duration::from_secs(2);

/// Where fenced deletes go.
pub trait Sink: Sync {
    fn append(&self, records: &[u8]) -> io::Result<()>;

    /// Appends what an inspection has found to delete.
    fn apply_verdict(&self, verdict: &Verdict) -> io::Result<()>;

    /// Whether there has been a verdict. Until then the log cannot be decoded.
    fn is_inspected(&self) -> bool;

    /// Whether statements are known to name keys, so that any key may be one of the log's.
    fn has_statement_keys(&self) -> bool;

    fn note_statement_keys(&self) -> io::Result<()>;

    /// Wakes early if the run ends, and returns whether it goes on.
    fn sleep(&self, time: Duration) -> bool;

    /// These keys miss until the next `note_current`, and the deletes before it are made. With no
    /// limit on lag, they wait only for the deletes so far.
    fn suspend_until_current(&self, _extents: Vec<Invalidation>) {}

    /// All deletes up to there have been appended.
    fn advance(&self, _position: Position) {}

    /// So have those of all that readers could see at that time.
    fn note_current(&self, _uptime: Duration) {}

    fn durable_position(&self) -> Position {
        Position::Lost
    }

    fn is_stopped(&self) -> bool {
        !self.sleep(Duration::ZERO)
    }
}

pub struct Follower<'a> {
    pub config: &'a SourceConfig,
    pub sink: &'a dyn Sink,
    pub status: &'a PipelineStatus,
    pub monitor: Option<Monitor>,
    pub position: Position,
}

impl Follower<'_> {
    /// Until the sink is over. No trouble ends it.
    pub fn run<S: Source>(mut self, catalog: &Arc<CatalogOf<S>>) {
        let mut retries = Retries::default();
        await_inspection(self.sink);
        while !self.sink.is_stopped() {
            let (before, began) = (self.position.clone(), uptime());
            let start = if before == Position::Lost {
                // The gap's deletes may be long in coming: a new slot waits for open transactions.
                self.sink
                    .suspend_until_current(self.config.key_ranges(self.sink.has_statement_keys()));
                Start::AfterGap
            } else {
                Start::From(&before)
            };
            let source = S::open(self.config, start, Arc::clone(catalog));
            let outcome = source.and_then(|source| self.follow(source));
            let (Err(error), false) = (outcome, self.sink.is_stopped()) else { return };
            self.status.set_connected(false);
            let is_gap = retries.note(&error, self.position != before, uptime() - began);
            let database = &self.config.database;
            if is_gap && before != Position::Lost {
                tracing::error!("a gap in the log of {database} after {}: {error}", self.position);
                self.position = Position::Lost;
                self.sink.advance(Position::Lost);
            } else if retries.is_news(&error) {
                tracing::warn!("cannot follow {database}, and will keep trying: {error}");
            }
            self.sink.sleep(retries.backoff);
        }
    }

    pub fn follow<S: Source>(&mut self, mut source: S) -> Result<(), FollowError> {
        let (mut commits, mut milestones) = (VecDeque::new(), Milestones::default());
        let (mut barrier, mut next_tick) = (VisibilityBarrier::<S>::new(), Duration::ZERO);
        let (mut must_cover_gap, mut has_passed_any) = (self.position == Position::Lost, false);
        while !self.sink.is_stopped() {
            if commits.iter().map(|commit: &Commit<_>| commit.keys.weight()).sum::<usize>()
                < MAX_WAITING_BYTES
            {
                source.read(
                    if commits.is_empty() { self.config.tick } else { Duration::ZERO },
                    &mut commits,
                )?;
            }
            // The first commit lies after all that was missed, so its fence covers that too.
            if let Some(first) = commits.front_mut().filter(|_| must_cover_gap) {
                first.keys.add_gap();
                must_cover_gap = false;
            }
            let now = uptime();
            if now >= next_tick {
                next_tick = now + self.config.tick / 2;
                source.tick(&self.sink.durable_position(), barrier.waited >= HELD_TIME)?;
                milestones.push(source.take_snapshot()?, now);
            }
            let visible = barrier.count_visible(&commits, &mut source, self.status)?;
            if visible > 0 {
                self.release(commits.drain(..visible), &mut source)?;
                if !mem::replace(&mut has_passed_any, true) {
                    self.status.set_connected(true);
                    tracing::info!("following {} from {}", self.config.database, self.position);
                }
            }
            if let Some(time) =
                milestones.reach(|snapshot| has_passed_any && source.has_reached(snapshot))
            {
                self.sink.note_current(time);
                source.note_current(time);
            }
        }
        Ok(())
    }

    fn release<S: Source>(
        &mut self,
        commits: impl Iterator<Item = Commit<S::CommitPoint>>,
        source: &mut S,
    ) -> io::Result<()> {
        let mut batch = Vec::new();
        for Commit { mut keys, point, is_transaction } in commits {
            self.resolve(&mut keys)?;
            self.status.add(PipelineCounter::Transactions, is_transaction.into());
            self.status.add(PipelineCounter::Keys, keys.count);
            self.status.add(PipelineCounter::InvalidKeys, keys.invalid);
            self.status.add(PipelineCounter::KeyRanges, keys.key_range_count());
            self.status.add(PipelineCounter::Gaps, keys.covers_gap.into());
            keys.drain(|records| {
                batch.extend_from_slice(records);
                if batch.len() >= BATCH_BYTES {
                    self.append(&mem::take(&mut batch))
                } else {
                    Ok(())
                }
            })?;
            source.advance_past(point);
        }
        if !batch.is_empty() {
            self.append(&batch)?;
        }
        self.position = source.position();
        self.sink.advance(self.position.clone());
        Ok(())
    }

    /// Turns what the log has failed to say into the deletes that make up for it.
    fn resolve(&self, keys: &mut TransactionKeys) -> io::Result<()> {
        if keys.has_statement_keys {
            self.sink.note_statement_keys()?;
        }
        if keys.covers_everything {
            let key_ranges = self.config.key_ranges(self.sink.has_statement_keys());
            tracing::warn!(
                "deleting {}, for changes that the log does not show",
                describe(&key_ranges)
            );
            key_ranges.into_iter().for_each(|key_range| keys.add_key_range(key_range));
        } else if keys.lacks_statement && self.sink.has_statement_keys() {
            keys.add_key_range(Invalidation::Flush);
        }
        Ok(())
    }

    fn append(&mut self, records: &[u8]) -> io::Result<()> {
        self.monitor.iter_mut().for_each(|monitor| monitor.sample(records));
        self.sink.append(records)
    }
}

pub fn await_inspection(sink: &dyn Sink) {
    while !sink.is_inspected() && sink.sleep(INSPECTION_POLL_INTERVAL) {}
}

/// The position of a first start. No commit before it gets deletes, so all must be visible.
pub fn first_position<S: Source>(config: &SourceConfig) -> Result<Position, FollowError> {
    let mut source = S::open(config, Start::First, Arc::default())?;
    let mut commits = VecDeque::new();
    if source.may_begin_ahead() {
        while commits.is_empty() {
            source.read(config.tick, &mut commits)?;
        }
        // The first commit lies after them, and the fence holds it only if it has keys.
        commits[0].keys.covers_everything = true;
        let (mut barrier, status) = (VisibilityBarrier::<S>::new(), PipelineStatus::default());
        while barrier.count_visible(&commits, &mut source, &status)? == 0 {}
        // A heartbeat tells where in the log the position is.
        if let Some(heartbeat) = commits.pop_front().filter(|first| !first.is_transaction) {
            source.advance_past(heartbeat.point);
        }
    }
    Ok(source.position())
}

struct VisibilityBarrier<S: Source> {
    /// The last one asked for. When catching up, it covers many batches.
    snapshot: Option<S::Snapshot>,
    asked_at: Duration,
    /// For the first commit.
    waited: Duration,
    is_off: bool,
}

impl<S: Source> VisibilityBarrier<S> {
    fn new() -> Self {
        Self {
            snapshot: None,
            asked_at: Duration::ZERO,
            waited: Duration::ZERO,
            is_off: Safeguard::Barrier.is_off(),
        }
    }

    /// How many from the front may pass. If some wait and none may, it pauses.
    fn count_visible(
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
