//! `--dry-run`: prints the commands that the pipeline would send.

use std::io::{self, Write};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::thread;
use std::time::Duration;

use super::config::{SourceConfig, StatementKeys};
use super::dispatch::with_source;
use super::error::FollowError;
use super::follower::Follower;
use super::inspection::{InspectionLoop, TrustTracker};
use super::journal::{Sink, Verdict, await_inspection};
use super::keys::ARRIVAL;
use super::preflight::check_once;
use super::source::{CatalogOf, Source, Start};
use super::status::PipelineStatus;
use crate::base::warnings::Warnings;
use crate::protocol::{Invalidation, Record};

/// Prints the deletes of all that commits from now on.
pub fn dry_run(config: &SourceConfig) -> Result<(), FollowError> {
    with_source!(config, S => dry_run_of::<S>(config))
}

fn dry_run_of<S: Source>(config: &SourceConfig) -> Result<(), FollowError> {
    let mut warnings = Warnings::default();
    let trust = TrustTracker::new(check_once::<S>(config, &mut warnings)?, warnings);
    let (sink, status) = (&Printer::default(), &PipelineStatus::default());
    sink.has_statement_keys.store(config.statement_keys == StatementKeys::Expected, SeqCst);
    let catalog = Arc::<CatalogOf<S>>::default();
    thread::scope(|scope| {
        scope.spawn(|| {
            InspectionLoop::<S::Inspector> { config, sink, status, catalog: &catalog, trust }.run()
        });
        await_inspection(sink);
        let outcome = S::open(config, Start::Trial, Arc::clone(&catalog)).and_then(|source| {
            let position = source.position();
            Follower { config, sink, status, monitor: None, position }.follow(source)
        });
        sink.is_stopped.store(true, SeqCst);
        outcome
    })
}

/// A sink that writes each delete to standard output.
#[derive(Default)]
struct Printer {
    has_statement_keys: AtomicBool,
    is_inspected: AtomicBool,
    /// The log has failed, or nobody reads the output any more, as after `| head`.
    is_stopped: AtomicBool,
}

impl Sink for Printer {
    fn append(&self, mut records: &[u8]) -> io::Result<()> {
        let mut lines = Vec::new();
        while let Some(record) = Record::read(&mut records)? {
            let command: &[u8] =
                match (record.kind != ARRIVAL).then(|| record.invalidation()).transpose()? {
                    Some(Invalidation::Flush) => b"flush_all",
                    Some(Invalidation::Prefix { .. }) => b"delete-prefix ",
                    Some(Invalidation::Key { .. }) => b"delete ",
                    None => b"unmark ",
                };
            lines.extend([command, record.bytes, b"\n"].concat());
        }
        self.is_stopped.fetch_or(io::stdout().write_all(&lines).is_err(), SeqCst);
        Ok(())
    }

    fn apply_verdict(&self, verdict: &Verdict) -> io::Result<()> {
        self.is_inspected.store(true, SeqCst);
        self.append(&Invalidation::records(&verdict.deletes))
    }

    fn is_inspected(&self) -> bool {
        self.is_inspected.load(SeqCst)
    }

    fn has_statement_keys(&self) -> bool {
        self.has_statement_keys.load(SeqCst)
    }

    fn note_statement_keys(&self) -> io::Result<()> {
        self.has_statement_keys.store(true, SeqCst);
        Ok(())
    }

    fn sleep(&self, time: Duration) -> bool {
        thread::sleep(time);
        !self.is_stopped.load(SeqCst)
    }
}
