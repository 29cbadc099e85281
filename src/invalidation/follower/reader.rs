//! Reads whole transactions, and passes their deletes on once readers can see them.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;
use std::{io, mem};

use super::barrier::VisibilityBarrier;
use super::catch_up::CatchUpTracker;
use super::confirmation::Confirmations;
use super::lookups::Lookups;
use super::retries::Retries;
use crate::base::time::uptime;
use crate::invalidation::config::SourceConfig;
use crate::invalidation::error::FollowError;
use crate::invalidation::journal::{Milestones, Sink, await_inspection};
use crate::invalidation::keys::{describe, longest_chain};
use crate::invalidation::monitor::Monitor;
use crate::invalidation::source::{
    CatalogOf, Commit, PendingLookups, Position, Source, Start, TransactionKeys,
};
use crate::invalidation::status::{PipelineCounter, PipelineStatus};
use crate::protocol::Invalidation;

/// Once this many bytes of keys wait at the visibility barrier, the log is left unread.
const MAX_WAITING_BYTES: usize = 16 << 20;
const BATCH_BYTES: usize = 256 << 10;
/// A commit that has waited this long is being held, as for a synchronous replica.
const HELD_TIME: Duration = Duration::from_millis(50);

/// The reader of the log, which turns commits into deletes for a [`Sink`].
pub struct Follower<'a> {
    pub config: &'a SourceConfig,
    pub sink: &'a dyn Sink,
    pub status: &'a PipelineStatus,
    pub monitor: Option<Monitor>,
    pub position: Position,
}

impl Follower<'_> {
    /// Follows the log until the sink stops, and reconnects after any error.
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
            } else {
                let warning = format!("cannot follow {database}, and will keep trying: {error}");
                retries.warnings.warn(warning);
            }
            self.sink.sleep(retries.backoff);
        }
    }

    /// Follows one stream, until it fails or the sink stops.
    pub fn follow<S: Source>(&mut self, mut source: S) -> Result<(), FollowError> {
        let (mut commits, mut milestones) = (VecDeque::new(), Milestones::default());
        let (mut barrier, mut next_tick) = (VisibilityBarrier::<S>::new(), Duration::ZERO);
        let (mut must_cover_gap, mut has_passed_any) = (self.position == Position::Lost, false);
        let rounds = longest_chain(&self.config.templates);
        let (mut lookups, mut confirmations) = (Lookups::new(), Confirmations::new(rounds));
        let mut catch_ups = CatchUpTracker::new(&mut source, self.status, rounds);
        while !self.sink.is_stopped() {
            if commits.iter().map(|commit: &Commit<_>| commit.keys.weight()).sum::<usize>()
                < MAX_WAITING_BYTES
            {
                let timeout = if commits.is_empty() { self.config.tick } else { Duration::ZERO };
                source.read(catch_ups.timeout(timeout), &mut commits)?;
            }
            // The first commit comes after all that was missed, so once it is visible, the missed
            // ones are too.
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
                self.release(commits.drain(..visible), &mut source, &mut lookups)?;
                if !mem::replace(&mut has_passed_any, true) {
                    self.status.set_connected(true);
                    tracing::info!("following {} from {}", self.config.database, self.position);
                }
            }
            let reached =
                milestones.reach(|snapshot| has_passed_any && source.has_reached(snapshot));
            let reached = (reached, lookups.statements);
            if let Some(time) =
                confirmations.confirm(reached, &mut source, S::take_snapshot, S::has_reached)?
            {
                self.sink.note_current(time);
                source.note_current(time);
            }
            catch_ups.advance(&mut source, self.sink, has_passed_any, lookups.statements)?;
        }
        Ok(())
    }

    /// Appends the deletes of commits that have passed the barrier, and moves the position past
    /// them.
    fn release<S: Source>(
        &mut self,
        commits: impl Iterator<Item = Commit<S::CommitPoint>>,
        source: &mut S,
        lookups: &mut Lookups<S>,
    ) -> io::Result<()> {
        let (mut batch, mut pending) = (Vec::new(), PendingLookups::default());
        for Commit { mut keys, point, is_transaction } in commits {
            self.resolve(&mut keys)?;
            self.status.add(PipelineCounter::Transactions, is_transaction.into());
            pending.append(mem::take(&mut keys.lookups));
            self.add_to_batch(keys, &mut batch)?;
            source.advance_past(point);
        }
        // The keys that are known do not wait for a lookup.
        self.append(&mem::take(&mut batch))?;
        for lookup in pending.0 {
            self.add_to_batch(lookups.run(lookup, self.config, self.status), &mut batch)?;
            self.append(&mem::take(&mut batch))?;
        }
        self.position = source.position();
        self.sink.advance(self.position.clone());
        Ok(())
    }

    fn add_to_batch(&mut self, keys: TransactionKeys, batch: &mut Vec<u8>) -> io::Result<()> {
        self.status.add(PipelineCounter::Keys, keys.count);
        self.status.add(PipelineCounter::InvalidKeys, keys.invalid);
        self.status.add(PipelineCounter::KeyRanges, keys.key_range_count());
        self.status.add(PipelineCounter::Gaps, keys.covers_gap.into());
        keys.drain(|records| {
            batch.extend_from_slice(records);
            if batch.len() >= BATCH_BYTES { self.append(&mem::take(batch)) } else { Ok(()) }
        })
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
        if records.is_empty() {
            return Ok(());
        }
        self.monitor.iter_mut().for_each(|monitor| monitor.sample(records));
        self.sink.append(records)
    }
}

/// The position of a first start. No commit before it gets deletes, so all of those must be
/// visible.
pub fn first_position<S: Source>(config: &SourceConfig) -> Result<Position, FollowError> {
    let mut source = S::open(config, Start::First, Arc::default())?;
    let mut commits = VecDeque::new();
    if source.may_begin_ahead() {
        while commits.is_empty() {
            source.read(config.tick, &mut commits)?;
        }
        // The first commit comes after any that are not yet visible, and the barrier holds a commit
        // only if it has keys.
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
