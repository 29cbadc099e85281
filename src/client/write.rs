//! What surrounds a change of the database, so that its writer reads it back.

use std::hash::{BuildHasher, RandomState};

use super::commands::done;
use super::error::Error;
use super::handle::Client;
use super::queue::{Job, check_key, invalid_key};
use crate::base::time::unix_time;
use crate::protocol::{Command, Exptime, StoreCommand, StoreMode, marker};

/// A change of the database that is under way.
///
/// ```no_run
/// # async fn execute(_: &str) -> Result<(), lookaside::Error> { Ok(()) }
/// # async fn rename(cache: lookaside::Client) -> Result<(), lookaside::Error> {
/// let write = cache.begin_write(&["user:1"]).await?;
/// execute(&format!("{} UPDATE users SET name = 'Ada' WHERE id = 1", write.comment())).await?;
/// write.committed().await?;
/// # Ok(())
/// # }
/// ```
///
/// If it is dropped, the pipeline still deletes its keys. But if it never reaches the log, misses
/// of those keys in a replica region read the master for an hour.
#[derive(Debug)]
#[must_use]
pub struct Write {
    client: Client,
    keys: Vec<String>,
    /// Names the write in its markers. Only a write in a replica region has an id.
    id: Option<String>,
    is_marked: bool,
}

impl Client {
    /// Call this before a transaction on the master that outdates these keys. In a replica region
    /// it marks them, so that their loaders read the master until the change has arrived. It fails
    /// only for a bad key; see [`Write::is_marked`].
    pub async fn begin_write(&self, keys: &[impl AsRef<str>]) -> Result<Write, Error> {
        let keys: Vec<String> = keys.iter().map(|key| key.as_ref().into()).collect();
        for key in &keys {
            check_key(key)?;
            if key.contains("*/") || key.contains("/*") {
                return Err(invalid_key(key, "it would end or nest the statement's comment"));
            }
        }
        let random = RandomState::new().hash_one(&keys);
        let id = self.0.reads_replica.then(|| format!("{}.{random:016x}", unix_time()));
        let write = Write { client: self.clone(), keys, id, is_marked: true };
        let lifetime = Exptime::new(marker::LIFETIME_SECONDS.into());
        let append = StoreCommand {
            creates: true,
            ..StoreCommand::new(StoreMode::Append, 0, lifetime, None)
        };
        // An append leaves an item's time as it is.
        let jobs = write
            .for_markers(Command::Touch(lifetime), "")
            .chain(write.for_markers(Command::Store(append), "+"));
        let results = self.0.queue.submit(jobs.collect()).await;
        let is_marked =
            results.into_iter().skip(write.keys.len()).all(|result| done(result) == Ok(true));
        Ok(Write { is_marked, ..write })
    }
}

impl Write {
    /// `false` if the pool of markers is down or full. The change can still be made, and its keys
    /// are still deleted, but this region may read the old values until the replica has it.
    pub fn is_marked(&self) -> bool {
        self.is_marked
    }

    /// For MariaDB and MySQL: put it at the very start of a statement that changes a row.
    pub fn comment(&self) -> String {
        self.lists()
            .map(|(label, list)| format!("/* {label}: {list} */"))
            .collect::<Vec<_>>()
            .join(" ")
    }

    /// For PostgreSQL: run it within the transaction.
    pub fn postgres_statement(&self) -> String {
        let emit = |(label, list)| {
            format!(
                "pg_logical_emit_message(true, '{label}', decode('{}', 'hex'))",
                hex::encode(list)
            )
        };
        format!("SELECT {}", self.lists().map(emit).collect::<Vec<_>>().join(", "))
    }

    /// Call this after the commit, and if its outcome is unknown. It deletes the keys in this
    /// cluster, so that the next read here sees the change. The pipelines delete them everywhere.
    pub async fn committed(self) -> Result<(), Error> {
        self.submit(
            self.keys
                .iter()
                .map(|key| Job::unchecked(Command::delete(0), key[..].into()))
                .collect(),
        )
        .await
    }

    /// Call this only if it is certain that nothing was changed. It takes the marks back.
    pub async fn rolled_back(self) -> Result<(), Error> {
        let append = Command::Store(StoreCommand::new(StoreMode::Append, 0, Exptime::NEVER, None));
        self.submit(self.for_markers(append, "-").collect()).await
    }

    async fn submit(&self, jobs: Vec<Job>) -> Result<(), Error> {
        self.client
            .0
            .queue
            .submit(jobs)
            .await
            .into_iter()
            .try_for_each(|result| done(result).map(drop))
    }

    fn lists(&self) -> impl Iterator<Item = (&str, String)> {
        let keys = self.keys.join(" ");
        let marks = self.id.as_ref().map(|id| ("unmark", format!("{id} {keys}")));
        [("invalidate", keys)].into_iter().chain(marks)
    }

    fn for_markers(&self, command: Command, sign: &str) -> impl Iterator<Item = Job> {
        self.id.iter().flat_map(move |id| {
            let word = if sign.is_empty() { String::new() } else { format!("{sign}{id} ") };
            self.keys.iter().map(move |key| {
                Job::unchecked(command, marker::key_of(key.as_bytes()).into()).with_value(&word[..])
            })
        })
    }
}
