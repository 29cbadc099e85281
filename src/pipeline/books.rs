//! What the follower, the couriers and the checkpoints share, for as long as one run lasts.

use std::collections::BTreeSet;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::{Condvar, Mutex};

use super::checkpoint::Checkpoint;
use super::follower::Sink;
use super::journal::{Journal, Segment};
use super::milestones::Milestones;
use super::source::Position;
use super::status::Status;
use crate::time::{unix_time, uptime};
use crate::topology::Lane;

/// A full journal waits for a lane that has moved within this time. Any other falls off its end.
const LIVELY: Duration = Duration::from_secs(1);

pub struct Books {
    pub cache: u64,
    pub rules: BTreeSet<String>,
    state: Mutex<State>,
    changed: Condvar,
    /// The last one written. Locked for the writing, which the rest does not wait for.
    written: Mutex<Option<Checkpoint>>,
    directory: PathBuf,
    status: Arc<Status>,
}

struct State {
    is_over: bool,
    journal: Journal,
    position: Position,
    durable_position: Position,
    lanes: Vec<Progress>,
}

struct Progress {
    name: String,
    /// All before it has been sent.
    cursor: u64,
    /// Where the oldest delete is that was refused, and is being tried again.
    unpaid_from: Option<u64>,
    moved_at: Duration,
    milestones: Milestones<u64>,
    current_at: Duration,
}

pub struct LaneReport {
    pub name: String,
    pub backlog_bytes: u64,
    pub lag: Duration,
}

pub enum Next {
    Read(Segment, u64),
    /// The journal has lost deletes of the lane's. After a flush it can go on from here.
    Overrun(u64),
    Nothing,
    Over,
}

impl Books {
    /// A lane with no cursor starts where the one furthest behind is, since it may stand for that.
    pub fn open(
        directory: &Path,
        checkpoint: Checkpoint,
        journal: Journal,
        lanes: &[Lane],
        status: Arc<Status>,
    ) -> Self {
        let earliest = checkpoint.cursors.values().copied().min().unwrap_or(0);
        let current_at = Duration::from_micros(checkpoint.current_at);
        let progress = |lane: &Lane| Progress {
            name: lane.name.clone(),
            cursor: checkpoint.cursors.get(&lane.name).copied().unwrap_or(earliest),
            unpaid_from: None,
            moved_at: uptime(),
            milestones: Milestones::default(),
            current_at,
        };
        status.set_current_at(current_at);
        let (lanes, position) = (lanes.iter().map(progress).collect(), checkpoint.position);
        let state =
            State { is_over: false, journal, durable_position: position.clone(), position, lanes };
        Self {
            cache: checkpoint.cache,
            rules: checkpoint.rules,
            state: Mutex::new(state),
            changed: Condvar::new(),
            written: Mutex::new(None),
            directory: directory.into(),
            status,
        }
    }

    pub fn position(&self) -> Position {
        self.state.lock().position.clone()
    }

    pub fn report(&self) -> Vec<LaneReport> {
        let state = self.state.lock();
        let report = |lane: &Progress| LaneReport {
            name: lane.name.clone(),
            backlog_bytes: state.journal.end - lane.paid_until(),
            lag: uptime().saturating_sub(if lane.current_at.is_zero() {
                self.status.started_at
            } else {
                lane.current_at
            }),
        };
        state.lanes.iter().map(report).collect()
    }

    /// Waits up to `patience` for work.
    pub fn next(&self, lane: usize, patience: Duration) -> Next {
        let mut state = self.state.lock();
        let is_idle =
            |state: &mut State| !state.is_over && state.lanes[lane].cursor == state.journal.end;
        if is_idle(&mut state) {
            self.changed.wait_while_for(&mut state, is_idle, patience);
            state.lanes[lane].moved_at = uptime();
        }
        let (journal, lane) = (&state.journal, &state.lanes[lane]);
        match journal.segments_from(lane.cursor).next() {
            _ if state.is_over => Next::Over,
            _ if lane.paid_until() < journal.start() => Next::Overrun(journal.end),
            Some(segment) => Next::Read(segment.clone(), lane.cursor),
            None => Next::Nothing,
        }
    }

    pub fn acknowledge(&self, lane: usize, cursor: u64, unpaid_from: Option<u64>) {
        let mut state = self.state.lock();
        let lane = &mut state.lanes[lane];
        (lane.cursor, lane.unpaid_from, lane.moved_at) = (cursor, unpaid_from, uptime());
        self.update_lag(&mut state);
        if state.journal.excess().is_some() {
            self.changed.notify_all();
        }
    }

    /// Writes a checkpoint if anything has changed. Returns whether the run goes on.
    pub fn save(&self, is_last: bool) -> io::Result<bool> {
        let mut written = self.written.lock();
        let mut state = self.state.lock();
        if std::mem::replace(&mut state.is_over, is_last) {
            state.is_over = true;
            return Ok(false);
        }
        let checkpoint = Checkpoint {
            position: state.position.clone(),
            journal_end: state.journal.end,
            cursors: state
                .lanes
                .iter()
                .map(|lane| (lane.name.clone(), lane.paid_until()))
                .collect(),
            current_at: if is_last { state.current_at().as_micros() as u64 } else { 0 },
            cache: self.cache,
            rules: self.rules.clone(),
        };
        let synced_until = written.as_ref().map_or(0, |written| written.journal_end);
        let unsynced: Vec<_> = state.journal.segments_from(synced_until).cloned().collect();
        drop(state);
        self.changed.notify_all();
        if written.as_ref() != Some(&checkpoint) {
            unsynced.iter().try_for_each(Segment::sync)?;
            checkpoint.write(&self.directory)?;
            self.state.lock().durable_position = written.insert(checkpoint).position.clone();
        }
        Ok(!is_last)
    }

    fn update_lag(&self, state: &mut State) {
        for lane in &mut state.lanes {
            let paid_until = lane.paid_until();
            lane.current_at =
                lane.milestones.reach(|&place| place <= paid_until).unwrap_or(lane.current_at);
        }
        if !state.is_over {
            self.status.set_current_at(state.current_at());
        }
    }
}

impl Sink for Books {
    fn append(&self, records: &[u8]) -> io::Result<()> {
        let mut state = self.state.lock();
        // Once it is over, the files may be another process's.
        while let Some(end) = state.journal.excess().filter(|_| !state.is_over) {
            if state.lanes.iter().any(|lane| lane.cursor < end && uptime() < lane.moved_at + LIVELY)
            {
                self.changed.wait_for(&mut state, LIVELY / 10);
            } else {
                state.journal.drop_oldest()?;
            }
        }
        if state.is_over {
            return Err(io::Error::other("the pipeline has stopped"));
        }
        let outcome = state.journal.append(records, unix_time());
        drop(state);
        self.changed.notify_all();
        outcome.map_err(|error| {
            io::Error::other(format!("cannot write to {:?}: {error}", self.directory))
        })
    }

    fn advance(&self, position: Position) {
        self.state.lock().position = position;
    }

    fn note_current(&self, uptime: Duration) {
        let mut state = self.state.lock();
        let end = state.journal.end;
        state.lanes.iter_mut().for_each(|lane| lane.milestones.push(end, uptime));
        self.update_lag(&mut state);
    }

    fn durable_position(&self) -> Position {
        self.state.lock().durable_position.clone()
    }

    fn is_over(&self) -> bool {
        self.state.lock().is_over
    }
}

impl State {
    fn current_at(&self) -> Duration {
        self.lanes.iter().map(|lane| lane.current_at).min().unwrap_or_default()
    }
}

impl Progress {
    fn paid_until(&self) -> u64 {
        self.unpaid_from.unwrap_or(self.cursor)
    }
}
