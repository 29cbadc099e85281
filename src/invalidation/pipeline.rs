//! Starts and stops the pipeline's threads. A run lasts from one start to the next stop.

use std::sync::Arc;
use std::time::Duration;
use std::{io, mem};

use parking_lot::Mutex;

use super::access::Access;
use super::config::PipelinePlan;
use super::dispatch::with_source;
use super::error::FollowError;
use super::follower::{Follower, first_position};
use super::inspection::{InspectionLoop, TrustTracker};
use super::journal::{
    Checkpoint, JournalReader, LaneReport, PipelineState, Sink, StartConditions, Storage,
};
use super::monitor::{Monitor, log_misses, warn_of_mismatches};
use super::name::DatabaseName;
use super::preflight::{check_once, check_templates};
use super::senders::{Purger, RunContext, Sender};
use super::source::{CatalogOf, Position, Source};
use super::status::PipelineStatus;
use super::threads;
use crate::base::warnings::Warnings;
use crate::protocol::Invalidation;

const CHECKPOINT_INTERVAL: Duration = Duration::from_millis(200);

/// One database's pipeline. It lasts through any number of runs.
pub struct Pipeline {
    /// The plan has it too, but a core must not wait for the plan's lock.
    pub name: DatabaseName,
    pub status: Arc<PipelineStatus>,
    storage: Storage,
    lifecycle: Mutex<Lifecycle>,
}

/// The present run, and what one run leaves for the next.
struct Lifecycle {
    plan: Arc<PipelinePlan>,
    /// Taken by the process's first run.
    conditions: Option<StartConditions>,
    /// The warnings that the check before the start has already logged.
    warnings: Warnings,
    state: Option<Arc<PipelineState>>,
    /// Keys that had yet to be deleted when the last run stopped.
    awaited: Vec<Invalidation>,
}

impl Pipeline {
    pub(super) fn new(
        plan: PipelinePlan,
        storage: Storage,
        conditions: Option<StartConditions>,
        status: PipelineStatus,
    ) -> Self {
        let name = plan.source.name.clone();
        let (plan, (warnings, state, awaited)) = (Arc::new(plan), Default::default());
        let lifecycle = Mutex::new(Lifecycle { plan, conditions, warnings, state, awaited });
        Self { name, status: Arc::new(status), storage, lifecycle }
    }

    /// At a first start, checks the database and fixes the position from which it is followed. At a
    /// later start, only a fault in a new template keeps the cache from starting.
    pub fn prepare(&self) -> Result<(), FollowError> {
        let (plan, storage) = (self.plan(), &self.storage);
        let conditions = self.lifecycle.lock().conditions.unwrap_or_default();
        let (config, directory) = (&plan.source, &storage.directory);
        let unusable = |error| FollowError::unfit(format!("cannot use {directory:?}: {error}"));
        let checkpoint = storage.checkpoint().map_err(unusable)?;
        storage.check_replay_from(conditions.replay_from).map_err(FollowError::unfit)?;
        let mut warnings = Warnings::default();
        match checkpoint {
            // A damaged checkpoint does not say which templates are new.
            Some(checkpoint) if checkpoint == Checkpoint::at(Position::Lost) => {}
            Some(Checkpoint { rules, .. }) => {
                check_templates(config, |template| !rules.contains(&template.to_string()))?;
            }
            None => {
                let inspection_state =
                    with_source!(config, S => check_once::<S>(config, &mut warnings)?);
                let position = with_source!(config, S => first_position::<S>(config)?);
                tracing::info!(
                    "{directory:?} has no checkpoint, so the log is read from {position}"
                );
                let checkpoint = Checkpoint { inspection_state, ..Checkpoint::at(position) };
                checkpoint.write(directory).map_err(unusable)?;
            }
        }
        self.lifecycle.lock().warnings = warnings;
        Ok(())
    }

    /// Starts a run. The previous run, of this process or of its predecessor, must have stopped.
    pub(super) fn start(&self, access: Access) -> io::Result<()> {
        let mut lifecycle = self.lifecycle.lock();
        let (plan, status) = (Arc::clone(&lifecycle.plan), Arc::clone(&self.status));
        let (conditions, awaited) =
            (lifecycle.conditions.take(), mem::take(&mut lifecycle.awaited));
        let state =
            self.storage.open_state(Arc::clone(&plan), conditions, awaited, Arc::clone(&status))?;
        // Without a checkpoint here, a crash would repeat the start-up deletes. If this one fails,
        // the next reports it.
        let _ = state.save(false);
        let state = Arc::clone(lifecycle.state.insert(Arc::new(state)));
        let run = Arc::new(RunContext {
            plan,
            state,
            status,
            purger: Purger::new(access.clone()),
            access,
        });

        for index in 0..run.plan.lanes.len() {
            spawn("sender", &run, move |run| {
                Sender::new(run, &run.plan.lanes[index], JournalReader::Lane(index)).run()
            });
        }
        for (index, (lane, _)) in run.plan.repeats().enumerate() {
            let lane = lane.clone();
            spawn("repeats", &run, move |run| {
                Sender::new(run, &lane, JournalReader::Repeat(index)).run()
            });
        }
        spawn("checkpoints", &run, |run| write_checkpoints(&run.state));
        spawn("lag", &run, |run| log_misses(&run.plan, &*run.state, &run.status));
        spawn("mismatches", &run, |run| {
            warn_of_mismatches(&run.plan.source.templates, &*run.state, &run.status, &run.access)
        });
        let trust = TrustTracker::new(run.state.inspection_state(), lifecycle.warnings.clone());
        with_source!(run.plan.source, S => spawn_readers_of_database::<S>(&run, trust));
        Ok(())
    }

    /// Writes a last checkpoint. The run's threads end in their own time, and touch no file
    /// meanwhile.
    pub fn stop(&self) {
        let state = self.lifecycle.lock().state.take();
        if let Some(Err(error)) = state.as_ref().map(|state| state.save(true)) {
            tracing::warn!(
                "cannot write the last checkpoint, so some deletes will come twice: {error}"
            );
        }
        self.lifecycle.lock().awaited.extend(state.iter().flat_map(|state| state.awaited()));
        self.status.set_connected(false);
    }

    pub(super) fn is_running(&self) -> bool {
        self.lifecycle.lock().state.is_some()
    }

    pub fn plan(&self) -> Arc<PipelinePlan> {
        Arc::clone(&self.lifecycle.lock().plan)
    }

    /// The plan takes effect at the next [`Self::start`].
    pub fn set_plan(&self, plan: PipelinePlan) {
        self.lifecycle.lock().plan = Arc::new(plan);
    }

    /// As text. `None` between runs.
    pub fn position(&self) -> Option<String> {
        let state = self.lifecycle.lock().state.clone()?;
        Some(state.position().to_string())
    }

    pub fn lanes(&self) -> Vec<LaneReport> {
        let state = self.lifecycle.lock().state.clone();
        state.map(|state| state.report()).unwrap_or_default()
    }
}

fn spawn(
    name: &'static str,
    run: &Arc<RunContext>,
    work: impl FnOnce(&RunContext) + Send + 'static,
) {
    let run = Arc::clone(run);
    threads::spawn(name, move || work(&run));
}

fn spawn_readers_of_database<S: Source + 'static>(run: &Arc<RunContext>, trust: TrustTracker) {
    let catalog = Arc::<CatalogOf<S>>::default();
    let inspected = Arc::clone(&catalog);
    spawn("inspector", run, move |RunContext { plan, state, status, .. }| {
        let (config, sink) = (&plan.source, &**state);
        InspectionLoop::<S::Inspector> { config, sink, status, catalog: &inspected, trust }.run()
    });
    spawn("follower", run, move |RunContext { plan, state, status, access, .. }| {
        let monitor = Some(Monitor::new(plan.monitor_interval, access.clone(), Arc::clone(status)));
        let (config, sink, position) = (&plan.source, &**state, state.position());
        Follower { config, sink, status, monitor, position }.run::<S>(&catalog)
    });
}

fn write_checkpoints(state: &PipelineState) {
    let mut warnings = Warnings::default();
    while state.sleep(CHECKPOINT_INTERVAL) {
        if let Err(error) = state.save(false) {
            warnings.warn(format!("cannot write a checkpoint: {error}"));
        }
    }
}
