//! What the threads of the pipeline share, for as long as one run lasts.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::{Condvar, Mutex, MutexGuard};

use super::checkpoint::{self, Checkpoint};
use super::coverage::Coverage;
use super::cursor::{LaneCursor, Progress, Recency, RepeatCursor};
use super::follower::Sink;
use super::journal::{Journal, Segment};
use super::plan::PipelinePlan;
use super::source::Position;
use super::status::PipelineStatus;
use super::trust::{Knowledge, Verdict};
use crate::base::time::{since_1970, uptime};
use crate::protocol::Invalidation;
use crate::topology::{Address, Lane};

/// A full journal waits for a lane that has moved within this time. Any other falls off its end.
const LIVELY: Duration = Duration::from_secs(1);
/// Stands for the end of the journal at the time when the follower next catches up.
const ONCE_CURRENT: u64 = u64::MAX;

pub struct Books {
    plan: Arc<PipelinePlan>,
    cache: u64,
    state: Mutex<State>,
    /// For the lanes' couriers, and for whoever waits for room in the journal.
    changed: Condvar,
    /// For those that sleep until a time, which most commits need not wake.
    rescheduled: Condvar,
    /// The last one written. Locked for the writing, which the rest does not wait for.
    written: Mutex<Option<Checkpoint>>,
    directory: PathBuf,
    status: Arc<PipelineStatus>,
}

struct State {
    is_over: bool,
    journal: Journal,
    /// Since 1970.
    appended_at: Duration,
    position: Position,
    durable_position: Position,
    lanes: Vec<LaneCursor>,
    /// In the order of `PipelinePlan::repeats`.
    repeats: Vec<RepeatCursor>,
    has_statement_keys: bool,
    is_inspected: bool,
    knowledge: Knowledge,
    /// Keys that miss until this process's own lanes have come to a place.
    awaited: BTreeMap<Invalidation, u64>,
}

/// One of the journal's readers, by its index among those of its kind.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Reader {
    Lane(usize),
    Repeat(usize),
}

pub struct LaneReport {
    pub name: String,
    pub backlog_bytes: u64,
    pub lag: Duration,
    /// A prefix delete or a flush has yet to take effect on all its servers.
    pub has_unfinished: bool,
}

pub enum Next {
    Read(Segment, u64),
    /// The journal has lost deletes of the reader's. Once it has made up for them, it goes on from here.
    Overrun(u64),
    Nothing,
    Over,
}

impl Books {
    /// A reader with no place starts where the one furthest behind is, since it may stand for that.
    pub fn open(
        directory: &Path,
        (plan, checkpoint): (Arc<PipelinePlan>, Checkpoint),
        journal: Journal,
        has_statement_keys: bool,
        status: Arc<PipelineStatus>,
    ) -> Self {
        let earliest = checkpoint.cursors.values().copied().min().unwrap_or(0);
        let [sent_at, finished_at] = status.current_at();
        let of_lane = |lane: &Lane| LaneCursor {
            name: lane.name.clone(),
            is_own: lane.routers.contains(&Address::Local) && !lane.is_for_markers,
            progress: Progress::at(checkpoint.cursors.get(&lane.name).copied().unwrap_or(earliest)),
            moved_at: uptime(),
            sent: Recency::since(sent_at),
            finished: Recency::since(finished_at),
        };
        let earliest = checkpoint.repeats.values().copied().fold(earliest, u64::min);
        let appended_at = Duration::from_millis(checkpoint.appended_at_ms);
        let age = since_1970().saturating_sub(appended_at);
        let of_repeat = |(lane, delay): (&Lane, Duration)| {
            let name = format!("{} {}", lane.name, humantime::format_duration(delay));
            let place = checkpoint.repeats.get(&name).copied().unwrap_or(earliest);
            let mut cursor = RepeatCursor::new(name, delay, place);
            cursor.note_growth(journal.end, uptime().saturating_sub(age));
            cursor
        };
        let state = State {
            is_over: false,
            appended_at,
            lanes: plan.lanes.iter().map(of_lane).collect(),
            repeats: plan.repeats().map(of_repeat).collect(),
            journal,
            durable_position: checkpoint.position.clone(),
            position: checkpoint.position,
            has_statement_keys,
            is_inspected: false,
            knowledge: checkpoint.knowledge,
            awaited: BTreeMap::new(),
        };
        Self {
            plan,
            cache: checkpoint.cache,
            state: Mutex::new(state),
            changed: Condvar::new(),
            rescheduled: Condvar::new(),
            written: Mutex::new(None),
            directory: directory.into(),
            status,
        }
    }

    /// Appends the start-up deletes. Their keys miss until the pipeline has caught up, and so do
    /// those that the run before a reload still `awaited`.
    pub fn begin(
        &self,
        extents: BTreeSet<Invalidation>,
        awaited: Vec<Invalidation>,
    ) -> io::Result<()> {
        if !extents.is_empty() {
            self.append(&Invalidation::records(&extents))?;
        }
        self.suspend_until_current(extents.into_iter().chain(awaited).collect());
        Ok(())
    }

    pub fn awaited(&self) -> Vec<Invalidation> {
        self.state.lock().undeleted().cloned().collect()
    }

    pub fn position(&self) -> Position {
        self.state.lock().position.clone()
    }

    pub fn knowledge(&self) -> Knowledge {
        self.state.lock().knowledge.clone()
    }

    pub fn report(&self) -> Vec<LaneReport> {
        let state = self.state.lock();
        let report = |lane: &LaneCursor| LaneReport {
            name: lane.name.clone(),
            backlog_bytes: state.journal.end - lane.progress.finished_until(),
            lag: uptime().saturating_sub(match lane.finished.current_at {
                Duration::ZERO => self.status.started_at,
                current_at => current_at,
            }),
            has_unfinished: lane.progress.unfinished_from.is_some(),
        };
        state.lanes.iter().map(report).collect()
    }

    /// Waits up to `timeout` for work.
    pub fn next(&self, reader: Reader, timeout: Duration) -> Next {
        let mut state = self.state.lock();
        let (from, until) = match reader {
            Reader::Lane(index) => {
                let from = state.lanes[index].progress.sent_until;
                let is_idle = |state: &mut State| !state.is_over && from == state.journal.end;
                if is_idle(&mut state) {
                    self.changed.wait_while_for(&mut state, is_idle, timeout);
                    state.lanes[index].moved_at = uptime();
                }
                (from, state.journal.end)
            }
            Reader::Repeat(index) => {
                let (cursor, now) = (&mut state.repeats[index], uptime());
                let from = cursor.progress.sent_until;
                if from == cursor.due_until(now) {
                    let rest = cursor.next_due_at().map_or(timeout, |due_at| due_at - now);
                    self.rescheduled.wait_for(&mut state, rest.min(timeout));
                }
                (from, state.repeats[index].due_until(uptime()))
            }
        };
        match state.journal.segments_from(from).next() {
            _ if state.is_over => Next::Over,
            _ if from >= until => Next::Nothing,
            Some(segment) if segment.start <= from => Next::Read(segment.up_to(until), from),
            _ => Next::Overrun(until),
        }
    }

    pub fn acknowledge(&self, reader: Reader, progress: Progress) {
        let mut state = self.state.lock();
        let lane = match reader {
            Reader::Lane(index) => &mut state.lanes[index],
            Reader::Repeat(index) => return state.repeats[index].progress = progress,
        };
        let has_withheld_changed = lane.progress.withheld != progress.withheld;
        (lane.progress, lane.moved_at) = (progress, uptime());
        if state.forget_arrivals() || has_withheld_changed {
            self.publish(&state);
        }
        self.update_lag(&mut state);
        if state.journal.excess().is_some() {
            self.changed.notify_all();
        }
    }

    /// Writes a checkpoint if anything has changed.
    pub fn save(&self, is_last: bool) -> io::Result<()> {
        let mut written = self.written.lock();
        let mut state = self.state.lock();
        if state.is_over {
            return Ok(());
        }
        state.is_over = is_last;
        let rules = self.plan.subject.rules(state.has_statement_keys);
        let place = |name: &String, progress: &Progress| (name.clone(), progress.finished_until());
        let checkpoint = Checkpoint {
            journal_end: state.journal.end,
            cursors: state.lanes.iter().map(|it| place(&it.name, &it.progress)).collect(),
            repeats: state.repeats.iter().map(|it| place(&it.name, &it.progress)).collect(),
            appended_at_ms: state.appended_at.as_millis() as u64,
            cache: self.cache,
            rules: rules.into_iter().map(|rule| rule.name).collect(),
            knowledge: state.knowledge.clone(),
            ..Checkpoint::at(state.position.clone())
        };
        let synced_until = written.as_ref().map_or(0, |written| written.journal_end);
        let unsynced: Vec<_> = state.journal.segments_from(synced_until).cloned().collect();
        drop(state);
        if is_last {
            self.changed.notify_all();
            self.rescheduled.notify_all();
        }
        if written.as_ref() != Some(&checkpoint) {
            unsynced.iter().try_for_each(Segment::sync)?;
            checkpoint.write(&self.directory)?;
            self.state.lock().durable_position = written.insert(checkpoint).position.clone();
        }
        Ok(())
    }

    fn append_to(&self, state: &mut MutexGuard<State>, records: &[u8]) -> io::Result<()> {
        // Once it is over, the files may be another process's.
        while let Some(end) = state.journal.excess().filter(|_| !state.is_over) {
            let is_coming =
                |it: &LaneCursor| it.progress.sent_until < end && uptime() < it.moved_at + LIVELY;
            if state.lanes.iter().any(is_coming) {
                self.changed.wait_for(state, LIVELY / 10);
            } else {
                state.journal.drop_oldest()?;
            }
        }
        if state.is_over {
            return Err(io::Error::other("the pipeline has stopped"));
        }
        let State { journal, appended_at, repeats, .. } = &mut **state;
        *appended_at = since_1970();
        journal.append(records, appended_at.as_secs() as u32).map_err(|error| {
            io::Error::other(format!("cannot write to {:?}: {error}", self.directory))
        })?;
        let now = uptime();
        for repeat in repeats {
            if repeat.note_growth(journal.end, now) {
                self.rescheduled.notify_all();
            }
        }
        Ok(())
    }

    /// Tells the cores which keys are guarded, and which must miss.
    fn publish(&self, state: &State) {
        if state.is_over {
            return;
        }
        let (subject, Knowledge { suspended, syntaxes, .. }) =
            (&self.plan.subject, &state.knowledge);
        let rules = subject.rules(state.has_statement_keys).into_iter();
        let missing = rules
            .filter_map(|rule| suspended.contains(&rule.name).then_some(rule.extent))
            .chain(state.undeleted().cloned())
            .collect();
        let coverage = Coverage::new(
            &subject.templates,
            self.plan.is_in_router,
            syntaxes,
            state.has_statement_keys,
            &missing,
        );
        self.status.coverage.publish(coverage);
        self.status.set_suspended_rules(suspended.len());
    }

    fn update_lag(&self, state: &mut State) {
        for lane in &mut state.lanes {
            lane.sent.reach(lane.progress.sent_until);
            lane.finished.reach(lane.progress.finished_until());
        }
        if !state.is_over {
            let own_lanes = state.lanes.iter().filter(|lane| lane.is_own);
            let sent_at = own_lanes.map(|lane| lane.sent.current_at).min();
            let finished_at = state.lanes.iter().map(|lane| lane.finished.current_at).min();
            self.status.set_current_at([sent_at, finished_at].map(Option::unwrap_or_default));
        }
    }
}

impl State {
    /// The keys that miss until their deletes have been made.
    fn undeleted(&self) -> impl Iterator<Item = &Invalidation> {
        let own_lanes = self.lanes.iter().filter(|lane| lane.is_own);
        own_lanes.flat_map(|lane| &lane.progress.withheld).chain(self.awaited.keys())
    }

    /// Returns whether any keys need no longer miss.
    fn forget_arrivals(&mut self) -> bool {
        let own_lanes = self.lanes.iter().filter(|lane| lane.is_own);
        let reached =
            own_lanes.map(|lane| lane.progress.sent_until).min().unwrap_or(self.journal.end);
        self.awaited.extract_if(.., |_, place| *place <= reached).count() > 0
    }
}

impl Sink for Books {
    fn append(&self, records: &[u8]) -> io::Result<()> {
        let outcome = self.append_to(&mut self.state.lock(), records);
        self.changed.notify_all();
        outcome
    }

    fn carry_out(&self, verdict: &Verdict) -> io::Result<()> {
        let mut state = self.state.lock();
        if !verdict.deletes.is_empty() {
            self.append_to(&mut state, &Invalidation::records(&verdict.deletes))?;
            self.changed.notify_all();
        }
        let end = state.journal.end;
        for extent in &verdict.deletes {
            let place = state.awaited.entry(extent.clone()).or_default();
            *place = end.max(*place);
        }
        (state.knowledge, state.is_inspected) = (verdict.knowledge.clone(), true);
        self.publish(&state);
        Ok(())
    }

    fn is_inspected(&self) -> bool {
        self.state.lock().is_inspected
    }

    fn has_statement_keys(&self) -> bool {
        self.state.lock().has_statement_keys
    }

    fn note_statement_keys(&self) -> io::Result<()> {
        let mut state = self.state.lock();
        if !state.is_over && !state.has_statement_keys {
            checkpoint::set_statement_keys(&self.directory, true)?;
            tracing::warn!(
                "a statement has named a key, so lag or a gap now costs every key; \
                 --templates-only would ignore such keys"
            );
            state.has_statement_keys = true;
            self.publish(&state);
        }
        Ok(())
    }

    fn sleep(&self, time: Duration) -> bool {
        let mut state = self.state.lock();
        if !time.is_zero() {
            self.rescheduled.wait_while_for(&mut state, |state| !state.is_over, time);
        }
        !state.is_over
    }

    fn suspend_until_current(&self, extents: Vec<Invalidation>) {
        let mut state = self.state.lock();
        let place = if self.plan.max_lag.is_some() { ONCE_CURRENT } else { state.journal.end };
        state.awaited.extend(extents.into_iter().map(|extent| (extent, place)));
        state.forget_arrivals();
        self.publish(&state);
    }

    fn advance(&self, position: Position) {
        self.state.lock().position = position;
    }

    fn note_current(&self, uptime: Duration) {
        let mut state = self.state.lock();
        let end = state.journal.end;
        state.awaited.values_mut().for_each(|place| *place = end.min(*place));
        if state.forget_arrivals() {
            self.publish(&state);
        }
        for lane in &mut state.lanes {
            lane.sent.expect(end, uptime);
            lane.finished.expect(end, uptime);
        }
        self.update_lag(&mut state);
    }

    fn durable_position(&self) -> Position {
        self.state.lock().durable_position.clone()
    }
}
