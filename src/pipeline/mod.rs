//! Deletes keys as a database commits.
//!
//! One thread, `follower.rs`, reads the log through `mysql/` or `postgres/`, fences each
//! transaction and appends its deletes to `journal.rs`. A thread for each lane,
//! `courier.rs`, takes them from there to a cache. A third kind writes checkpoints.
//! Whatever happened after the last of those is done again, so a delete may come twice.
//! `monitor.rs` checks a sample on the servers.

mod access;
mod books;
mod checkpoint;
mod courier;
mod database;
mod dry_run;
mod follower;
mod journal;
mod keys;
mod markers;
mod milestones;
mod monitor;
mod mysql;
pub mod offline;
mod postgres;
mod reach;
mod retries;
mod source;
mod status;
mod template;
mod trouble;

use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, UNIX_EPOCH};
use std::{io, thread};

use parking_lot::Mutex;

use crate::topology::Lane;
pub use access::Access;
use books::Books;
pub use books::LaneReport;
use checkpoint::Checkpoint;
use courier::Courier;
pub use database::Database;
use database::Family;
use follower::{Follower, Sink};
use journal::Journal;
use keys::Keys;
pub use monitor::DEADLINES;
use monitor::Monitor;
pub use source::Subject;
use source::{Position, Source, Start};
pub use status::{Count, Status};
pub use template::Template;
pub use trouble::Trouble;
use trouble::Warnings;

const CHECKPOINT_INTERVAL: Duration = Duration::from_millis(200);

type Work = Box<dyn FnOnce(&Plan, &Books, &Status) + Send>;

#[derive(Clone, PartialEq)]
pub struct Plan {
    pub subject: Subject,
    pub lanes: Vec<Lane>,
    pub monitor_interval: Duration,
}

pub struct Storage {
    /// The caller keeps other processes out of it.
    pub directory: PathBuf,
    pub journal_bytes: u64,
}

/// What holds for the first start only.
#[derive(Clone, Copy, Default)]
pub struct Beginning {
    /// The cache has been serving, and following, until now.
    pub is_successor: bool,
    /// It was left by an earlier process, with any items and leases.
    pub is_warm: bool,
    /// Tells it from other caches. A router has 0.
    pub cache: u64,
    pub replay_from: Option<u32>,
}

pub struct Pipeline {
    pub status: Arc<Status>,
    storage: Storage,
    run: Mutex<Run>,
}

struct Run {
    plan: Arc<Plan>,
    beginning: Option<Beginning>,
    books: Option<Arc<Books>>,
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
    /// Checks the database. The first time, it also fixes the place from which that is followed.
    /// Later, a database that is down does not keep the cache down too.
    pub fn prepare(plan: Plan, storage: Storage, beginning: Beginning) -> Result<Self, Trouble> {
        let (subject, directory) = (&plan.subject, &storage.directory);
        let unusable = |error| Trouble::unfit(format!("cannot use {directory:?}: {error}"));
        // A journal with no checkpoint has lost it, which is a gap.
        let is_new = Checkpoint::read(directory).map_err(unusable)?.is_none()
            && !Journal::exists(directory).map_err(unusable)?;
        if let Some((wanted, oldest)) =
            beginning.replay_from.zip(Journal::reach(directory).ok().flatten())
            && wanted < oldest
        {
            let oldest = humantime::format_rfc3339(UNIX_EPOCH + Duration::from_secs(oldest.into()));
            return Err(Trouble::unfit(format!(
                "--replay-from: the journal goes back only to {oldest}"
            )));
        }
        match check(subject) {
            Err(Trouble::Broken(_) | Trouble::Refused { .. }) if !is_new => {}
            outcome => outcome?,
        }
        if is_new {
            let position = by_family!(subject, S => follower::first_position::<S>(subject)?);
            tracing::info!("{directory:?} has no checkpoint, so the log is read from {position}");
            Checkpoint::at(position).write(directory).map_err(unusable)?;
        }
        let run = Mutex::new(Run { plan: Arc::new(plan), beginning: Some(beginning), books: None });
        Ok(Self { status: Arc::default(), storage, run })
    }

    /// Any predecessor must have stopped.
    pub fn start(&self, access: &Access) -> io::Result<()> {
        let mut run = self.run.lock();
        let (plan, beginning) = (Arc::clone(&run.plan), run.beginning.take());
        let mut books = self.storage.open_books(&plan, beginning, Arc::clone(&self.status))?;
        let rules = plan.subject.rules().map(|(rule, _)| rule).collect();
        let cache = beginning.map_or(books.cache, |beginning| beginning.cache);
        if beginning.is_some_and(|beginning| beginning.is_warm)
            && let keys = self.storage.doubt(&plan.subject, cache, &books)
            && !keys.is_empty()
        {
            keys.drain(|records| books.append(records))?;
        }
        if (books.cache, &books.rules) != (cache, &rules) {
            (books.cache, books.rules) = (cache, rules);
            // Or a crash now would have it doubted again. The next checkpoint reports a failure.
            let _ = books.save(false);
        }
        let books = Arc::new(books);
        run.books = Some(Arc::clone(&books));
        let spawn = |name: &str, work: Work| {
            let (plan, books, status) =
                (Arc::clone(&plan), Arc::clone(&books), Arc::clone(&self.status));
            thread::Builder::new()
                .name(name.into())
                .spawn(move || work(&plan, &books, &status))
                .map(drop)
        };
        for index in 0..plan.lanes.len() {
            let access = access.clone();
            spawn(
                "courier",
                Box::new(move |plan, books, status| {
                    Courier::new(&plan.lanes[index], &access, status).run(books, index)
                }),
            )?;
        }
        spawn("checkpoints", Box::new(|_, books, _| write_checkpoints(books)))?;
        let monitor =
            Some(Monitor::new(plan.monitor_interval, access.clone(), Arc::clone(&self.status)));
        spawn(
            "follower",
            Box::new(|Plan { subject, .. }, books, status| {
                let position = books.position();
                let follower = Follower { subject, sink: books, status, monitor, position };
                by_family!(subject, S => follower.run::<S>());
            }),
        )
    }

    /// Writes a last checkpoint. Its threads end in their own time, and touch no file.
    pub fn stop(&self) {
        let books = self.run.lock().books.take();
        if let Some(Err(error)) = books.map(|books| books.save(true)) {
            tracing::warn!(
                "cannot write the last checkpoint, so some deletes will come twice: {error}"
            );
        }
        self.status.set_connected(false);
    }

    pub fn plan(&self) -> Arc<Plan> {
        Arc::clone(&self.run.lock().plan)
    }

    /// For the next start.
    pub fn set_plan(&self, plan: Plan) {
        self.run.lock().plan = Arc::new(plan);
    }

    /// The position as text, and each lane's progress.
    pub fn report(&self) -> Option<(String, Vec<LaneReport>)> {
        let books = self.run.lock().books.clone()?;
        Some((books.position().to_string(), books.report()))
    }
}

impl Storage {
    /// The keys that a warm cache may have missed changes of, before it had these books.
    fn doubt(&self, subject: &Subject, cache: u64, books: &Books) -> Keys {
        let mut keys = Keys::default();
        if cache != books.cache {
            tracing::warn!(
                "{:?} does not show that this cache has followed, so all that the log could name is deleted",
                self.directory
            );
            subject.add_everything(&mut keys);
            return keys;
        }
        for (rule, extent) in subject.rules().filter(|(rule, _)| !books.rules.contains(rule)) {
            tracing::warn!(
                "this cache has not followed {rule}, so all that may be stale is deleted"
            );
            keys.add_extent(extent);
        }
        keys
    }

    fn open_books(
        &self,
        plan: &Plan,
        beginning: Option<Beginning>,
        status: Arc<Status>,
    ) -> io::Result<Books> {
        let Self { directory, journal_bytes } = self;
        let mut checkpoint = Checkpoint::read(directory)?.unwrap_or(Checkpoint::at(Position::Lost));
        if checkpoint == Checkpoint::at(Position::Lost) {
            tracing::error!(
                "a gap in the log of {}: the checkpoint in {directory:?} is damaged or missing",
                plan.subject.database
            );
        }
        if beginning.is_some_and(|it| !it.is_successor || it.cache != checkpoint.cache) {
            checkpoint.current_at = 0;
        }
        let journal = Journal::open(directory, checkpoint.journal_end, *journal_bytes)?;
        if let Some(time) = beginning.and_then(|beginning| beginning.replay_from) {
            let place = journal.find(time).unwrap_or(journal.start());
            tracing::info!("sending the last {} bytes of the journal again", journal.end - place);
            checkpoint.cursors.values_mut().for_each(|cursor| *cursor = place.min(*cursor));
        }
        Ok(Books::open(directory, checkpoint, journal, &plan.lanes, status))
    }
}

/// Logs the warnings, and fails with all the problems.
pub fn check(subject: &Subject) -> Result<(), Trouble> {
    let findings = by_family!(subject, S => S::check(subject)?);
    findings.warnings.iter().for_each(|warning| tracing::warn!("{warning}"));
    let problems = [findings.settings, findings.templates].concat();
    if problems.is_empty() { Ok(()) } else { Err(Trouble::Unfit(problems)) }
}

/// Prints the deletes of all that commits from now on.
pub fn dry_run(subject: &Subject) -> Result<(), Trouble> {
    check(subject)?;
    let (sink, status) = (&dry_run::Printer::default(), &Status::default());
    by_family!(subject, S => {
        let source = S::open(subject, Start::Trial)?;
        let position = source.position();
        Follower { subject, sink, status, monitor: None, position }.follow(source)
    })
}

fn write_checkpoints(books: &Books) {
    let mut warnings = Warnings::default();
    loop {
        thread::sleep(CHECKPOINT_INTERVAL);
        match books.save(false) {
            Ok(true) => {}
            Ok(false) => return,
            Err(error) => warnings.warn(format!("cannot write a checkpoint: {error}")),
        }
    }
}
