//! The state directory at the start of a run: what it says, and what the cache may have missed.

use std::collections::BTreeSet;
use std::fs::{self, DirBuilder};
use std::io;
use std::os::unix::fs::DirBuilderExt;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, UNIX_EPOCH};

use super::checkpoint::{Checkpoint, have_seen_statement_keys, set_statement_keys};
use super::segments::Journal;
use super::state::PipelineState;
use crate::invalidation::config::{PipelinePlan, SourceConfig, StatementKeys};
use crate::invalidation::keys::describe;
use crate::invalidation::name::DatabaseName;
use crate::invalidation::source::Position;
use crate::invalidation::status::PipelineStatus;
use crate::protocol::Invalidation;

/// In the state directory, this has a directory for each database that has been given a name.
const NAMED_DATABASES: &str = "databases";

/// The state directory, and the most that its journal may hold.
pub struct Storage {
    /// The caller keeps other processes out of this directory.
    pub directory: PathBuf,
    pub journal_bytes: u64,
}

/// What holds for a process's first run only.
#[derive(Clone, Copy, Default)]
pub struct StartConditions {
    /// The cache has no items and no leases. A router cannot know that of its servers.
    pub is_empty: bool,
    /// Tells this cache from others that have used the directory. A router has 0.
    pub cache: u64,
    /// The Unix time from which the journal is to be sent again.
    pub replay_from: Option<u32>,
}

impl Storage {
    /// Makes that database's directory within this one, which is the default database's.
    pub fn of_database(&self, name: &DatabaseName) -> io::Result<Self> {
        let directory = self.directory_of(name);
        DirBuilder::new().recursive(true).mode(0o700).create(&directory)?;
        Ok(Self { directory, journal_bytes: self.journal_bytes })
    }

    /// The directories with a checkpoint that none of these databases has.
    pub fn unused_directories(&self, names: &[DatabaseName]) -> Vec<PathBuf> {
        let entries = fs::read_dir(self.directory.join(NAMED_DATABASES)).into_iter().flatten();
        let all = entries.flatten().map(|entry| entry.path()).chain([self.directory.clone()]);
        all.filter(|directory| names.iter().all(|name| self.directory_of(name) != *directory))
            .filter(|directory| matches!(Checkpoint::read(directory), Ok(Some(_))))
            .collect()
    }

    /// `None` for a first start. A journal with no checkpoint has lost it, which is a gap.
    pub fn checkpoint(&self) -> io::Result<Option<Checkpoint>> {
        let lost = Journal::exists(&self.directory)?.then(|| Checkpoint::at(Position::Lost));
        Ok(Checkpoint::read(&self.directory)?.or(lost))
    }

    pub fn check_replay_from(&self, replay_from: Option<u32>) -> Result<(), String> {
        match replay_from.zip(Journal::oldest_time(&self.directory).ok().flatten()) {
            Some((wanted, oldest)) if wanted < oldest => {
                let oldest = UNIX_EPOCH + Duration::from_secs(oldest.into());
                let oldest = humantime::format_rfc3339(oldest);
                Err(format!("--replay-from: the journal goes back only to {oldest}"))
            }
            _ => Ok(()),
        }
    }

    /// Opens the checkpoint and the journal for a run, and appends the start-up deletes.
    pub fn open_state(
        &self,
        plan: Arc<PipelinePlan>,
        conditions: Option<StartConditions>,
        awaited: Vec<Invalidation>,
        status: Arc<PipelineStatus>,
    ) -> io::Result<PipelineState> {
        let Self { directory, journal_bytes } = self;
        // A database that a reload has added has none, and begins as after a gap.
        let found = self.checkpoint()?;
        let mut checkpoint = found.clone().unwrap_or(Checkpoint::at(Position::Lost));
        if checkpoint == Checkpoint::at(Position::Lost) && (found.is_some() || conditions.is_some())
        {
            tracing::error!(
                "a gap in the log of {}: the checkpoint in {directory:?} is damaged or missing",
                plan.source.database
            );
        }
        let journal = Journal::open(directory, checkpoint.journal_end, *journal_bytes)?;
        if let Some(time) = conditions.and_then(|conditions| conditions.replay_from) {
            let offset = journal.find(time).unwrap_or(journal.start());
            tracing::info!("sending the last {} bytes of the journal again", journal.end - offset);
            checkpoint.cursors.values_mut().for_each(|cursor| *cursor = offset.min(*cursor));
        }

        let mode = plan.source.statement_keys;
        let have_been_seen = mode != StatementKeys::Ignored
            && (checkpoint.presumes_statement_keys || have_seen_statement_keys(directory)?);
        set_statement_keys(directory, have_been_seen)?;
        if have_been_seen && mode == StatementKeys::Possible {
            tracing::info!(
                "{directory:?} says that statements may name keys, so lag or a gap costs every key. \
                 If none does, start once with --templates-only"
            );
        }
        let has_statement_keys = have_been_seen || mode == StatementKeys::Expected;

        let cache = conditions.map_or(checkpoint.cache, |conditions| conditions.cache);
        let unfollowed = match conditions {
            Some(StartConditions { is_empty: true, .. }) => BTreeSet::new(),
            _ => self.unfollowed(&plan.source, has_statement_keys, cache, &checkpoint),
        };
        checkpoint.cache = cache;
        let state =
            PipelineState::open(directory, (plan, checkpoint), journal, has_statement_keys, status);
        state.begin(unfollowed, awaited)?;
        Ok(state)
    }

    fn directory_of(&self, name: &DatabaseName) -> PathBuf {
        match name.given() {
            Some(name) => self.directory.join(NAMED_DATABASES).join(name),
            None => self.directory.clone(),
        }
    }

    /// The deletes for the changes that the cache may have missed before it had this checkpoint.
    fn unfollowed(
        &self,
        config: &SourceConfig,
        has_statement_keys: bool,
        cache: u64,
        checkpoint: &Checkpoint,
    ) -> BTreeSet<Invalidation> {
        if cache != checkpoint.cache || checkpoint.rules.is_empty() {
            let key_ranges = config.key_ranges(has_statement_keys);
            tracing::info!(
                "{:?} does not show that this cache has followed, so deleting {}",
                self.directory,
                describe(&key_ranges)
            );
            return key_ranges.into_iter().collect();
        }
        let mut rules = config.rules(has_statement_keys);
        rules.retain(|rule| !checkpoint.rules.contains(&rule.name));
        for rule in &rules {
            let keys = describe([&rule.key_range]);
            tracing::info!("this cache has not followed {}, so deleting {keys}", rule.name);
        }
        rules.into_iter().map(|rule| rule.key_range).collect()
    }
}
