//! What the threads of the pipeline share, for as long as one run lasts.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::{Condvar, Mutex, MutexGuard};

use super::checkpoint::{Checkpoint, set_statement_keys};
use super::cursor::{LaneCursor, RepeatCursor, SendProgress, Watermark};
use super::segments::{Journal, Segment};
use super::sink::Sink;
use super::verdict::{InspectionState, Verdict};
use crate::base::time::{since_1970, uptime};
use crate::invalidation::config::PipelinePlan;
use crate::invalidation::keys::Coverage;
use crate::invalidation::source::Position;
use crate::invalidation::status::PipelineStatus;
use crate::protocol::Invalidation;
use crate::topology::{Address, Lane};

/// A full journal waits for a lane that has moved within this time. A lane that has not loses the
/// oldest deletes.
const STALL_TIMEOUT: Duration = Duration::from_secs(1);
/// Stands for the end of the journal at the time when the follower next catches up.
const ONCE_CURRENT: u64 = u64::MAX;

/// The journal and its readers' cursors, behind one lock. The follower and the inspector write to
/// it as a [`Sink`], and each sender calls [`Self::next`] and [`Self::acknowledge`] in turn.
pub struct PipelineState {
    plan: Arc<PipelinePlan>,
    cache: u64,
    inner: Mutex<Inner>,
    /// Wakes the lanes' senders, and a writer that waits for room in the journal.
    changed: Condvar,
    /// Wakes the threads that sleep until a time, which most commits need not disturb.
    rescheduled: Condvar,
    /// The last checkpoint written. It has its own lock, so that no other thread waits for the
    /// disk.
    written: Mutex<Option<Checkpoint>>,
    directory: PathBuf,
    status: Arc<PipelineStatus>,
}

struct Inner {
    is_stopped: bool,
    journal: Journal,
    /// When the journal last grew, as a time since 1970.
    appended_at: Duration,
    position: Position,
    durable_position: Position,
    lanes: Vec<LaneCursor>,
    /// In the order of `PipelinePlan::repeats`.
    repeats: Vec<RepeatCursor>,
    has_statement_keys: bool,
    is_inspected: bool,
    inspection_state: InspectionState,
    /// Key ranges that miss until this process's own lanes have reached an offset.
    awaited: BTreeMap<Invalidation, u64>,
}

/// One of the journal's readers, by its index among those of its kind.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum JournalReader {
    Lane(usize),
    Repeat(usize),
}

/// One lane's backlog and lag, for `stats` and `/metrics`.
pub struct LaneReport {
    pub name: String,
    pub backlog_bytes: u64,
    pub lag: Duration,
    /// A prefix delete or a flush has yet to take effect on all its servers.
    pub has_unfinished: bool,
}

/// What a sender is to do next.
pub enum Next {
    Read(Segment, u64),
    /// The journal has dropped deletes that the reader had not sent. Once the reader has made up
    /// for them, it resumes at this offset.
    Overrun(u64),
    Nothing,
    Stopped,
}

impl PipelineState {
    /// A reader that the checkpoint does not know starts at the earliest offset of any, since it
    /// may be the slowest one under a new name.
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
            is_for_markers: lane.is_for_markers,
            progress: SendProgress::at(
                checkpoint.cursors.get(&lane.name).copied().unwrap_or(earliest),
            ),
            moved_at: uptime(),
            sent: Watermark::since(sent_at),
            finished: Watermark::since(finished_at),
            confirmed: Watermark::since(0),
            hurries_until: None,
        };
        let earliest = checkpoint.repeats.values().copied().fold(earliest, u64::min);
        let appended_at = Duration::from_millis(checkpoint.appended_at_ms);
        let age = since_1970().saturating_sub(appended_at);
        let of_repeat = |(lane, delay): (&Lane, Duration)| {
            let name = format!("{} {}", lane.name, humantime::format_duration(delay));
            let offset = checkpoint.repeats.get(&name).copied().unwrap_or(earliest);
            let mut cursor = RepeatCursor::new(name, delay, offset);
            cursor.note_growth(journal.end, uptime().saturating_sub(age));
            cursor
        };
        let inner = Inner {
            is_stopped: false,
            appended_at,
            lanes: plan.lanes.iter().map(of_lane).collect(),
            repeats: plan.repeats().map(of_repeat).collect(),
            journal,
            durable_position: checkpoint.position.clone(),
            position: checkpoint.position,
            has_statement_keys,
            is_inspected: false,
            inspection_state: checkpoint.inspection_state,
            awaited: BTreeMap::new(),
        };
        Self {
            plan,
            cache: checkpoint.cache,
            inner: Mutex::new(inner),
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
        key_ranges: BTreeSet<Invalidation>,
        awaited: Vec<Invalidation>,
    ) -> io::Result<()> {
        if !key_ranges.is_empty() {
            self.append(&Invalidation::records(&key_ranges))?;
        }
        self.suspend_until_current(key_ranges.into_iter().chain(awaited).collect());
        Ok(())
    }

    pub fn awaited(&self) -> Vec<Invalidation> {
        self.inner.lock().undeleted().cloned().collect()
    }

    pub fn position(&self) -> Position {
        self.inner.lock().position.clone()
    }

    pub fn inspection_state(&self) -> InspectionState {
        self.inner.lock().inspection_state.clone()
    }

    pub fn report(&self) -> Vec<LaneReport> {
        let inner = self.inner.lock();
        let report = |lane: &LaneCursor| LaneReport {
            name: lane.name.clone(),
            backlog_bytes: inner.journal.end - lane.progress.finished_until(),
            lag: uptime().saturating_sub(match lane.finished.current_at {
                Duration::ZERO => self.status.started_at,
                current_at => current_at,
            }),
            has_unfinished: lane.progress.unfinished_from.is_some(),
        };
        inner.lanes.iter().map(report).collect()
    }

    /// Waits up to `timeout` for work.
    pub fn next(&self, reader: JournalReader, timeout: Duration) -> Next {
        let mut inner = self.inner.lock();
        let (from, until) = match reader {
            JournalReader::Lane(index) => {
                let from = inner.lanes[index].progress.sent_until;
                let is_idle = |inner: &mut Inner| {
                    let is_hurried = inner.lanes[index].hurries_until.is_some();
                    !inner.is_stopped && !is_hurried && from == inner.journal.end
                };
                if is_idle(&mut inner) {
                    self.changed.wait_while_for(&mut inner, is_idle, timeout);
                    inner.lanes[index].moved_at = uptime();
                }
                (from, inner.journal.end)
            }
            JournalReader::Repeat(index) => {
                let (cursor, now) = (&mut inner.repeats[index], uptime());
                let from = cursor.progress.sent_until;
                if from == cursor.due_until(now) {
                    let delay = cursor.next_due_at().map_or(timeout, |due_at| due_at - now);
                    self.rescheduled.wait_for(&mut inner, delay.min(timeout));
                }
                (from, inner.repeats[index].due_until(uptime()))
            }
        };
        match inner.journal.segments_from(from).next() {
            _ if inner.is_stopped => Next::Stopped,
            _ if from >= until => Next::Nothing,
            Some(segment) if segment.start <= from => Next::Read(segment.up_to(until), from),
            _ => Next::Overrun(until),
        }
    }

    /// Whether a `catch_up` waits for the sender's batch, which ends at this offset.
    pub fn take_hurry(&self, reader: JournalReader, end: u64) -> bool {
        let JournalReader::Lane(index) = reader else { return false };
        let hurries_until = &mut self.inner.lock().lanes[index].hurries_until;
        let is_hurried = hurries_until.is_some();
        hurries_until.take_if(|offset| *offset <= end);
        is_hurried
    }

    pub fn acknowledge(&self, reader: JournalReader, progress: SendProgress) {
        let mut inner = self.inner.lock();
        let lane = match reader {
            JournalReader::Lane(index) => &mut inner.lanes[index],
            JournalReader::Repeat(index) => return inner.repeats[index].progress = progress,
        };
        let has_withheld_changed = lane.progress.withheld != progress.withheld;
        (lane.progress, lane.moved_at) = (progress, uptime());
        if inner.forget_delivered() || has_withheld_changed {
            self.publish(&inner);
        }
        self.update_lag(&mut inner);
        self.confirm_catch_ups(&mut inner);
        if inner.journal.excess().is_some() {
            self.changed.notify_all();
        }
    }

    /// Writes a checkpoint if anything has changed.
    pub fn save(&self, is_last: bool) -> io::Result<()> {
        let mut written = self.written.lock();
        let mut inner = self.inner.lock();
        if inner.is_stopped {
            return Ok(());
        }
        inner.is_stopped = is_last;
        let rules = self.plan.source.rules(inner.has_statement_keys);
        let offset =
            |name: &String, progress: &SendProgress| (name.clone(), progress.finished_until());
        let checkpoint = Checkpoint {
            journal_end: inner.journal.end,
            cursors: inner.lanes.iter().map(|it| offset(&it.name, &it.progress)).collect(),
            repeats: inner.repeats.iter().map(|it| offset(&it.name, &it.progress)).collect(),
            appended_at_ms: inner.appended_at.as_millis() as u64,
            cache: self.cache,
            rules: rules.into_iter().map(|rule| rule.name).collect(),
            inspection_state: inner.inspection_state.clone(),
            ..Checkpoint::at(inner.position.clone())
        };
        let synced_until = written.as_ref().map_or(0, |written| written.journal_end);
        let unsynced: Vec<_> = inner.journal.segments_from(synced_until).cloned().collect();
        drop(inner);
        if is_last {
            self.changed.notify_all();
            self.rescheduled.notify_all();
        }
        if written.as_ref() != Some(&checkpoint) {
            unsynced.iter().try_for_each(Segment::sync)?;
            checkpoint.write(&self.directory)?;
            self.inner.lock().durable_position = written.insert(checkpoint).position.clone();
        }
        Ok(())
    }

    fn append_to(&self, inner: &mut MutexGuard<Inner>, records: &[u8]) -> io::Result<()> {
        // Once the run has stopped, the files may be another process's.
        while let Some(end) = inner.journal.excess().filter(|_| !inner.is_stopped) {
            let is_coming = |it: &LaneCursor| {
                it.progress.sent_until < end && uptime() < it.moved_at + STALL_TIMEOUT
            };
            if inner.lanes.iter().any(is_coming) {
                self.changed.wait_for(inner, STALL_TIMEOUT / 10);
            } else {
                inner.journal.drop_oldest()?;
            }
        }
        if inner.is_stopped {
            return Err(io::Error::other("the pipeline has stopped"));
        }
        let Inner { journal, appended_at, repeats, .. } = &mut **inner;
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
    fn publish(&self, inner: &Inner) {
        if inner.is_stopped {
            return;
        }
        let (config, InspectionState { suspended, syntaxes, .. }) =
            (&self.plan.source, &inner.inspection_state);
        let rules = config.rules(inner.has_statement_keys).into_iter();
        let missing = rules
            .filter_map(|rule| suspended.contains(&rule.name).then_some(rule.key_range))
            .chain(inner.undeleted().cloned())
            .collect();
        let coverage = Coverage::new(
            &config.templates,
            self.plan.is_in_router,
            syntaxes,
            inner.has_statement_keys,
            &missing,
        );
        self.status.coverage.publish(coverage);
        self.status.set_suspended_rules(suspended.len());
    }

    fn confirm_catch_ups(&self, inner: &mut Inner) {
        for lane in &mut inner.lanes {
            lane.confirmed.reach(lane.progress.finished_until());
        }
        let least = |is_chosen: fn(&&LaneCursor) -> bool| {
            inner
                .lanes
                .iter()
                .filter(is_chosen)
                .map(|it| it.confirmed.current_at)
                .min()
                .unwrap_or(0)
        };
        self.status.catch_ups.confirm([least(|it| it.is_own), least(|it| !it.is_for_markers)]);
    }

    fn update_lag(&self, inner: &mut Inner) {
        for lane in &mut inner.lanes {
            lane.sent.reach(lane.progress.sent_until);
            lane.finished.reach(lane.progress.finished_until());
        }
        if !inner.is_stopped {
            let own_lanes = inner.lanes.iter().filter(|lane| lane.is_own);
            let sent_at = own_lanes.map(|lane| lane.sent.current_at).min();
            let finished_at = inner.lanes.iter().map(|lane| lane.finished.current_at).min();
            self.status.set_current_at([sent_at, finished_at].map(Option::unwrap_or_default));
            let lanes = inner.lanes.iter().filter(|lane| !lane.is_for_markers);
            self.status.set_lanes_current_at(lanes.map(|it| (&it.name, it.sent.current_at)));
        }
    }
}

impl Inner {
    /// The keys that miss until their deletes have been made.
    fn undeleted(&self) -> impl Iterator<Item = &Invalidation> {
        let own_lanes = self.lanes.iter().filter(|lane| lane.is_own);
        own_lanes.flat_map(|lane| &lane.progress.withheld).chain(self.awaited.keys())
    }

    /// Drops the awaited ranges whose deletes have been sent, and returns whether there were any.
    fn forget_delivered(&mut self) -> bool {
        let own_lanes = self.lanes.iter().filter(|lane| lane.is_own);
        let reached =
            own_lanes.map(|lane| lane.progress.sent_until).min().unwrap_or(self.journal.end);
        self.awaited.extract_if(.., |_, offset| *offset <= reached).count() > 0
    }
}

impl Sink for PipelineState {
    fn append(&self, records: &[u8]) -> io::Result<()> {
        let outcome = self.append_to(&mut self.inner.lock(), records);
        self.changed.notify_all();
        outcome
    }

    fn apply_verdict(&self, verdict: &Verdict) -> io::Result<()> {
        let mut inner = self.inner.lock();
        if !verdict.deletes.is_empty() {
            self.append_to(&mut inner, &Invalidation::records(&verdict.deletes))?;
            self.changed.notify_all();
        }
        let end = inner.journal.end;
        for key_range in &verdict.deletes {
            let offset = inner.awaited.entry(key_range.clone()).or_default();
            *offset = end.max(*offset);
        }
        (inner.inspection_state, inner.is_inspected) = (verdict.inspection_state.clone(), true);
        self.publish(&inner);
        Ok(())
    }

    fn is_inspected(&self) -> bool {
        self.inner.lock().is_inspected
    }

    fn has_statement_keys(&self) -> bool {
        self.inner.lock().has_statement_keys
    }

    fn note_statement_keys(&self) -> io::Result<()> {
        let mut inner = self.inner.lock();
        if !inner.is_stopped && !inner.has_statement_keys {
            set_statement_keys(&self.directory, true)?;
            tracing::warn!(
                "a statement has named a key, so lag or a gap now costs every key; \
                 --templates-only would ignore such keys"
            );
            inner.has_statement_keys = true;
            self.publish(&inner);
        }
        Ok(())
    }

    fn sleep(&self, time: Duration) -> bool {
        let mut inner = self.inner.lock();
        if !time.is_zero() {
            self.rescheduled.wait_while_for(&mut inner, |inner| !inner.is_stopped, time);
        }
        !inner.is_stopped
    }

    fn suspend_until_current(&self, key_ranges: Vec<Invalidation>) {
        let mut inner = self.inner.lock();
        let offset = if self.plan.max_lag.is_some() { ONCE_CURRENT } else { inner.journal.end };
        inner.awaited.extend(key_ranges.into_iter().map(|key_range| (key_range, offset)));
        inner.forget_delivered();
        self.publish(&inner);
    }

    fn advance(&self, position: Position) {
        self.inner.lock().position = position;
    }

    fn note_current(&self, uptime: Duration) {
        let mut inner = self.inner.lock();
        let end = inner.journal.end;
        inner.awaited.values_mut().for_each(|offset| *offset = end.min(*offset));
        if inner.forget_delivered() {
            self.publish(&inner);
        }
        for lane in &mut inner.lanes {
            lane.sent.expect(end, uptime);
            lane.finished.expect(end, uptime);
        }
        self.update_lag(&mut inner);
    }

    fn note_caught_up(&self, ticket: u64) {
        let mut inner = self.inner.lock();
        // The journal has refused deletes since the stop.
        if inner.is_stopped {
            return;
        }
        let end = inner.journal.end;
        for lane in &mut inner.lanes {
            lane.confirmed.expect(end, ticket);
            if lane.progress.finished_until() < end {
                lane.hurries_until = Some(end);
                self.changed.notify_all();
            }
        }
        self.confirm_catch_ups(&mut inner);
    }

    fn durable_position(&self) -> Position {
        self.inner.lock().durable_position.clone()
    }
}
