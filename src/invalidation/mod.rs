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
use books::{Books, Reader};
use checkpoint::Checkpoint;
use courier::{Courier, Run};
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
use trust::{Knowledge, Trust};

const CHECKPOINT_INTERVAL: Duration = Duration::from_millis(200);

pub struct Pipeline {
    pub status: Arc<PipelineStatus>,
    storage: Storage,
    current: Mutex<Current>,
}

struct Current {
    plan: Arc<PipelinePlan>,
    beginning: Option<StartConditions>,
    /// Those that the check before the start has logged.
    warnings: Warnings,
    books: Option<Arc<Books>>,
    /// Keys that had yet to be deleted when the last run stopped.
    awaited: Vec<Invalidation>,
}

/// Calls a function that is generic over the source, for the subject's kind of database.
macro_rules! by_family {
    ($subject:expr, $source:ident => $call:expr) => {
        match $subject.database.family {
            Family::Mysql => {
                type $source = mysql::Binlog;
                $call
            }
            Family::Postgres => {
                type $source = postgres::Slot;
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
        beginning: StartConditions,
    ) -> Result<Self, FollowError> {
        let (subject, directory) = (&plan.subject, &storage.directory);
        let unusable = |error| FollowError::unfit(format!("cannot use {directory:?}: {error}"));
        let checkpoint = storage.checkpoint().map_err(unusable)?;
        storage.check_reach(beginning.replay_from).map_err(FollowError::unfit)?;
        let mut warnings = Warnings::default();
        match checkpoint {
            // One that is damaged does not say which templates are new.
            Some(checkpoint) if checkpoint == Checkpoint::at(Position::Lost) => {}
            Some(Checkpoint { rules, .. }) => {
                check_templates(subject, |template| !rules.contains(&template.to_string()))?;
            }
            None => {
                let knowledge = by_family!(subject, S => check::<S>(subject, &mut warnings)?);
                let position = by_family!(subject, S => follower::first_position::<S>(subject)?);
                tracing::info!(
                    "{directory:?} has no checkpoint, so the log is read from {position}"
                );
                let checkpoint = Checkpoint { knowledge, ..Checkpoint::at(position) };
                checkpoint.write(directory).map_err(unusable)?;
            }
        }
        let (plan, beginning) = (Arc::new(plan), Some(beginning));
        let current =
            Mutex::new(Current { plan, beginning, warnings, books: None, awaited: Vec::new() });
        Ok(Self { status: Arc::default(), storage, current })
    }

    /// Any predecessor must have stopped.
    pub fn start(&self, access: Access) -> io::Result<()> {
        let mut current = self.current.lock();
        let (plan, status) = (Arc::clone(&current.plan), Arc::clone(&self.status));
        let (beginning, awaited) = (current.beginning.take(), mem::take(&mut current.awaited));
        let books =
            self.storage.open_books(Arc::clone(&plan), beginning, awaited, Arc::clone(&status))?;
        // Or a crash now would repeat the start-up deletes. The next checkpoint reports a failure.
        let _ = books.save(false);
        let books = Arc::clone(current.books.insert(Arc::new(books)));
        let run =
            Arc::new(Run { plan, books, status, purger: Purger::new(access.clone()), access });

        for index in 0..run.plan.lanes.len() {
            spawn("courier", &run, move |run| {
                Courier::new(run, &run.plan.lanes[index], Reader::Lane(index)).run()
            });
        }
        for (index, (lane, _)) in run.plan.repeats().enumerate() {
            let lane = lane.clone();
            spawn("repeats", &run, move |run| {
                Courier::new(run, &lane, Reader::Repeat(index)).run()
            });
        }
        spawn("checkpoints", &run, |run| write_checkpoints(&run.books));
        spawn("lag", &run, |run| lag::log_misses(&run.plan, &*run.books, &run.status));
        spawn("mismatches", &run, |run| {
            mismatch::watch(&run.plan.subject.templates, &*run.books, &run.status, &run.access)
        });
        let trust = Trust::new(run.books.knowledge(), current.warnings.clone());
        by_family!(run.plan.subject, S => spawn_readers_of_database::<S>(&run, trust));
        Ok(())
    }

    /// Writes a last checkpoint. Its threads end in their own time, and touch no file.
    pub fn stop(&self) {
        let books = self.current.lock().books.take();
        if let Some(Err(error)) = books.as_ref().map(|books| books.save(true)) {
            tracing::warn!(
                "cannot write the last checkpoint, so some deletes will come twice: {error}"
            );
        }
        self.current.lock().awaited.extend(books.iter().flat_map(|books| books.awaited()));
        self.status.set_connected(false);
    }

    pub fn plan(&self) -> Arc<PipelinePlan> {
        Arc::clone(&self.current.lock().plan)
    }

    /// For the next start.
    pub fn set_plan(&self, plan: PipelinePlan) {
        self.current.lock().plan = Arc::new(plan);
    }

    /// The position as text, and each lane's progress.
    pub fn report(&self) -> Option<(String, Vec<LaneReport>)> {
        let books = self.current.lock().books.clone()?;
        Some((books.position().to_string(), books.report()))
    }
}

/// Fails with all the problems that a first start would.
pub fn check_database(subject: &SourceConfig) -> Result<(), FollowError> {
    by_family!(subject, S => check::<S>(subject, &mut Warnings::default()).map(drop))
}

/// Prints the deletes of all that commits from now on.
pub fn dry_run(subject: &SourceConfig) -> Result<(), FollowError> {
    by_family!(subject, S => dry_run_of::<S>(subject))
}

fn dry_run_of<S: Source>(subject: &SourceConfig) -> Result<(), FollowError> {
    let mut warnings = Warnings::default();
    let trust = Trust::new(check::<S>(subject, &mut warnings)?, warnings);
    let (sink, status) = (&dry_run::Printer::default(), &PipelineStatus::default());
    sink.has_statement_keys.store(subject.statement_keys == StatementKeys::Expected, SeqCst);
    let catalog = Arc::<CatalogOf<S>>::default();
    std::thread::scope(|scope| {
        scope.spawn(|| {
            InspectionLoop::<S::Inspector> { subject, sink, status, catalog: &catalog, trust }.run()
        });
        follower::await_inspection(sink);
        let outcome = S::open(subject, Start::Trial, Arc::clone(&catalog)).and_then(|source| {
            let position = source.position();
            Follower { subject, sink, status, monitor: None, position }.follow(source)
        });
        sink.is_over.store(true, SeqCst);
        outcome
    })
}

fn spawn(name: &'static str, run: &Arc<Run>, work: impl FnOnce(&Run) + Send + 'static) {
    let run = Arc::clone(run);
    threads::spawn(name, move || work(&run));
}

fn spawn_readers_of_database<S: Source + 'static>(run: &Arc<Run>, trust: Trust) {
    let catalog = Arc::<CatalogOf<S>>::default();
    let inspected = Arc::clone(&catalog);
    spawn("inspector", run, move |Run { plan, books, status, .. }| {
        let (subject, sink) = (&plan.subject, &**books);
        InspectionLoop::<S::Inspector> { subject, sink, status, catalog: &inspected, trust }.run()
    });
    spawn("follower", run, move |Run { plan, books, status, access, .. }| {
        let monitor = Some(Monitor::new(plan.monitor_interval, access.clone(), Arc::clone(status)));
        let (subject, sink, position) = (&plan.subject, &**books, books.position());
        Follower { subject, sink, status, monitor, position }.run::<S>(&catalog)
    });
}

/// One inspection, which logs its warnings and fails with all its problems.
fn check<S: Source>(
    subject: &SourceConfig,
    warnings: &mut Warnings,
) -> Result<Knowledge, FollowError> {
    let mut baseline = Default::default();
    let inspection = S::Inspector::open(subject)?.inspect(&Default::default(), &mut baseline)?;
    inspection.warnings.iter().for_each(|warning| warnings.warn(warning.clone()));
    inspection.refuse_for(|_| true)?;
    let baseline = serde_json::to_value(baseline).map_err(io::Error::from)?;
    Ok(Knowledge::default().after(subject, inspection.syntaxes, baseline))
}

/// Fails with the faults of the chosen templates. A database that is down refuses none.
pub fn check_templates(
    subject: &SourceConfig,
    is_chosen: impl Fn(&Template) -> bool,
) -> Result<(), FollowError> {
    if !subject.templates.iter().any(&is_chosen) {
        return Ok(());
    }
    let inspection = by_family!(subject, S => <S as Source>::Inspector::open(subject)
        .and_then(|mut it| it.inspect(&Default::default(), &mut Default::default())));
    inspection.map_or(Ok(()), |inspection| {
        inspection.refuse_for(
            |scope| matches!(scope, Scope::Template(index) if is_chosen(&subject.templates[index])),
        )
    })
}

fn write_checkpoints(books: &Books) {
    let mut warnings = Warnings::default();
    while books.sleep(CHECKPOINT_INTERVAL) {
        if let Err(error) = books.save(false) {
            warnings.warn(format!("cannot write a checkpoint: {error}"));
        }
    }
}
