//! Deletes keys as a database commits.
//!
//! One thread, `follower.rs`, reads the log through `mysql/` or `postgres/`, fences each
//! transaction and appends its deletes to `journal.rs`. Another, `inspector.rs`, looks for changes
//! that the log does not show, and appends deletes for those. A thread for each lane and each of
//! its repeats, `courier.rs`, takes them from the journal to a cache. Another writes checkpoints.
//! Whatever happened after the last of those is done again, so a delete may come twice.
//! `monitor.rs` checks a sample on the servers.

mod access;
mod books;
mod checkpoint;
mod courier;
mod coverage;
mod cursor;
mod database;
mod dry_run;
mod error;
mod follower;
mod inspection;
mod inspector;
mod journal;
mod keys;
mod lag;
mod listing;
mod markers;
mod milestones;
mod mismatch;
mod monitor;
mod mysql;
#[cfg(any(test, feature = "testing"))]
#[cfg_attr(not(feature = "testing"), allow(dead_code))]
pub mod offline;
mod pattern;
mod plan;
mod postgres;
mod purge;
mod reach;
mod retries;
mod source;
mod status;
mod storage;
mod template;
mod threads;
mod trust;
mod wide;

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;
use std::{io, mem};

use parking_lot::Mutex;

use crate::base::warnings::Warnings;
use crate::protocol::Invalidation;
pub use access::Access;
pub use books::LaneReport;
use books::{JournalReader, PipelineState};
use checkpoint::Checkpoint;
use courier::{RunContext, Sender};
pub use coverage::Coverage;
pub use database::Database;
use database::Family;
pub use error::FollowError;
use follower::{Follower, Sink};
use inspection::{Inspector, Scope};
use inspector::InspectionLoop;
pub use monitor::DEADLINES;
use monitor::Monitor;
pub use plan::PipelinePlan;
use purge::Purger;
use source::{CatalogOf, Position, Source, Start};
pub use source::{SourceConfig, StatementKeys};
pub use status::{PipelineCounter, PipelineStatus, TemplateCounts};
pub use storage::{StartConditions, Storage};
pub use template::Template;
use trust::{InspectionState, TrustTracker};

const CHECKPOINT_INTERVAL: Duration = Duration::from_millis(200);

pub struct Pipeline {
    pub status: Arc<PipelineStatus>,
    storage: Storage,
    lifecycle: Mutex<Lifecycle>,
}

struct Lifecycle {
    plan: Arc<PipelinePlan>,
    conditions: Option<StartConditions>,
    /// Those that the check before the start has logged.
    warnings: Warnings,
    state: Option<Arc<PipelineState>>,
    /// Keys that had yet to be deleted when the last run stopped.
    awaited: Vec<Invalidation>,
}

/// Calls a function that is generic over the source, for the subject's kind of database.
macro_rules! with_source {
    ($config:expr, $source:ident => $call:expr) => {
        match $config.database.family {
            Family::Mysql => {
                type $source = mysql::Binlog;
                $call
            }
            Family::Postgres => {
                type $source = postgres::ReplicationSlot;
                $call
            }
        }
    };
}

impl Pipeline {
    /// The first time, it checks the database and fixes the place from which that is followed.
    /// Later, only a fault of a new template keeps the cache from starting.
    pub fn prepare(
        plan: PipelinePlan,
        storage: Storage,
        conditions: StartConditions,
    ) -> Result<Self, FollowError> {
        let (config, directory) = (&plan.subject, &storage.directory);
        let unusable = |error| FollowError::unfit(format!("cannot use {directory:?}: {error}"));
        let checkpoint = storage.checkpoint().map_err(unusable)?;
        storage.check_replay_from(conditions.replay_from).map_err(FollowError::unfit)?;
        let mut warnings = Warnings::default();
        match checkpoint {
            // One that is damaged does not say which templates are new.
            Some(checkpoint) if checkpoint == Checkpoint::at(Position::Lost) => {}
            Some(Checkpoint { rules, .. }) => {
                check_templates(config, |template| !rules.contains(&template.to_string()))?;
            }
            None => {
                let inspection_state =
                    with_source!(config, S => check::<S>(config, &mut warnings)?);
                let position = with_source!(config, S => follower::first_position::<S>(config)?);
                tracing::info!(
                    "{directory:?} has no checkpoint, so the log is read from {position}"
                );
                let checkpoint = Checkpoint { inspection_state, ..Checkpoint::at(position) };
                checkpoint.write(directory).map_err(unusable)?;
            }
        }
        let (plan, conditions) = (Arc::new(plan), Some(conditions));
        let lifecycle =
            Mutex::new(Lifecycle { plan, conditions, warnings, state: None, awaited: Vec::new() });
        Ok(Self { status: Arc::default(), storage, lifecycle })
    }

    /// Any predecessor must have stopped.
    pub fn start(&self, access: Access) -> io::Result<()> {
        let mut lifecycle = self.lifecycle.lock();
        let (plan, status) = (Arc::clone(&lifecycle.plan), Arc::clone(&self.status));
        let (conditions, awaited) =
            (lifecycle.conditions.take(), mem::take(&mut lifecycle.awaited));
        let state =
            self.storage.open_state(Arc::clone(&plan), conditions, awaited, Arc::clone(&status))?;
        // Or a crash now would repeat the start-up deletes. The next checkpoint reports a failure.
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
            spawn("courier", &run, move |run| {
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
        spawn("lag", &run, |run| lag::log_misses(&run.plan, &*run.state, &run.status));
        spawn("mismatches", &run, |run| {
            mismatch::watch(&run.plan.subject.templates, &*run.state, &run.status, &run.access)
        });
        let trust = TrustTracker::new(run.state.inspection_state(), lifecycle.warnings.clone());
        with_source!(run.plan.subject, S => spawn_readers_of_database::<S>(&run, trust));
        Ok(())
    }

    /// Writes a last checkpoint. Its threads end in their own time, and touch no file.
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

    pub fn plan(&self) -> Arc<PipelinePlan> {
        Arc::clone(&self.lifecycle.lock().plan)
    }

    /// For the next start.
    pub fn set_plan(&self, plan: PipelinePlan) {
        self.lifecycle.lock().plan = Arc::new(plan);
    }

    /// The position as text, and each lane's progress.
    pub fn report(&self) -> Option<(String, Vec<LaneReport>)> {
        let state = self.lifecycle.lock().state.clone()?;
        Some((state.position().to_string(), state.report()))
    }
}

/// Fails with all the problems that a first start would.
pub fn check_database(config: &SourceConfig) -> Result<(), FollowError> {
    with_source!(config, S => check::<S>(config, &mut Warnings::default()).map(drop))
}

/// Prints the deletes of all that commits from now on.
pub fn dry_run(config: &SourceConfig) -> Result<(), FollowError> {
    with_source!(config, S => dry_run_of::<S>(config))
}

fn dry_run_of<S: Source>(config: &SourceConfig) -> Result<(), FollowError> {
    let mut warnings = Warnings::default();
    let trust = TrustTracker::new(check::<S>(config, &mut warnings)?, warnings);
    let (sink, status) = (&dry_run::Printer::default(), &PipelineStatus::default());
    sink.has_statement_keys.store(config.statement_keys == StatementKeys::Expected, SeqCst);
    let catalog = Arc::<CatalogOf<S>>::default();
    std::thread::scope(|scope| {
        scope.spawn(|| {
            InspectionLoop::<S::Inspector> { config, sink, status, catalog: &catalog, trust }.run()
        });
        follower::await_inspection(sink);
        let outcome = S::open(config, Start::Trial, Arc::clone(&catalog)).and_then(|source| {
            let position = source.position();
            Follower { config, sink, status, monitor: None, position }.follow(source)
        });
        sink.is_stopped.store(true, SeqCst);
        outcome
    })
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
        let (config, sink) = (&plan.subject, &**state);
        InspectionLoop::<S::Inspector> { config, sink, status, catalog: &inspected, trust }.run()
    });
    spawn("follower", run, move |RunContext { plan, state, status, access, .. }| {
        let monitor = Some(Monitor::new(plan.monitor_interval, access.clone(), Arc::clone(status)));
        let (config, sink, position) = (&plan.subject, &**state, state.position());
        Follower { config, sink, status, monitor, position }.run::<S>(&catalog)
    });
}

/// One inspection, which logs its warnings and fails with all its problems.
fn check<S: Source>(
    config: &SourceConfig,
    warnings: &mut Warnings,
) -> Result<InspectionState, FollowError> {
    let mut baseline = Default::default();
    let inspection = S::Inspector::open(config)?.inspect(&Default::default(), &mut baseline)?;
    inspection.warnings.iter().for_each(|warning| warnings.warn(warning.clone()));
    inspection.refuse_for(|_| true)?;
    let baseline = serde_json::to_value(baseline).map_err(io::Error::from)?;
    Ok(InspectionState::default().after(config, inspection.syntaxes, baseline))
}

/// Fails with the faults of the chosen templates. A database that is down refuses none.
pub fn check_templates(
    config: &SourceConfig,
    is_chosen: impl Fn(&Template) -> bool,
) -> Result<(), FollowError> {
    if !config.templates.iter().any(&is_chosen) {
        return Ok(());
    }
    let inspection = with_source!(config, S => <S as Source>::Inspector::open(config)
        .and_then(|mut it| it.inspect(&Default::default(), &mut Default::default())));
    inspection.map_or(Ok(()), |inspection| {
        inspection.refuse_for(
            |scope| matches!(scope, Scope::Template(index) if is_chosen(&config.templates[index])),
        )
    })
}

fn write_checkpoints(state: &PipelineState) {
    let mut warnings = Warnings::default();
    while state.sleep(CHECKPOINT_INTERVAL) {
        if let Err(error) = state.save(false) {
            warnings.warn(format!("cannot write a checkpoint: {error}"));
        }
    }
}
