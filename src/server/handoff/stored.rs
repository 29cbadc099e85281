//! Judges the cache that a memory file holds: whether it can be used, and whether it is recent.

use std::time::{Duration, Instant};

use super::downtime;
use super::memory_file::MemoryFile;
use super::process::own_id;
use crate::base::time::Clock;
use crate::server::error::StartError;
use crate::store::{BootIdentity, Config, Owner, SavedHeader, Store};

/// `config` with the file's own size and shards, or why the file's contents cannot be trusted.
pub fn inspect(
    saved: &SavedHeader,
    file: &MemoryFile,
    config: Config,
    here: BootIdentity,
) -> Result<Result<Config, String>, StartError> {
    let earlier = saved.boot_identity();
    let is_same = (earlier.boot, earlier.inode) == (here.boot, here.inode);
    Ok(Err(match saved.check(config, file.metadata()?.len()) {
        Err(mismatch) => mismatch.to_string(),
        Ok(_) if is_same && file.is_in_memory && file.has_holes()? => {
            "was truncated, and has holes".into()
        }
        Ok(_) if !is_same && saved.owner() != Owner::NOBODY => {
            "was copied, or the machine went down, while it was in use".into()
        }
        Ok(_) if earlier.boot != here.boot && !file.is_in_memory => {
            "was last used before the machine booted, and may not all have reached the disk".into()
        }
        Ok(config) => return Ok(Ok(config)),
    }))
}

/// A file that has been without a process, and for how long that is allowed.
pub struct Downtime<'a> {
    pub file: &'a MemoryFile,
    pub clock: Clock,
    pub here: BootIdentity,
    pub limit: Duration,
}

impl Downtime<'_> {
    /// Makes the file's store fit to serve. Returns whether all items are kept.
    pub fn recover(&self, store: &Store) -> Result<bool, StartError> {
        let (path, saved) = (&self.file.path, self.header()?);
        // If this process dies in what follows, the stop must not look clean.
        store.set_owner(own_id());
        let Some(downtime) = self.enforce_limit(store)? else { return Ok(false) };
        // Nobody is served while stubs are salvaged, and storing them takes longer than finding them.
        let (began, allowed) = (Instant::now(), (self.limit - downtime) / 4);
        let emptied = store.recover(self.clock.now(), || began.elapsed() < allowed);
        if emptied > 0 && store.has_flash() && self.enforce_limit(store)?.is_none() {
            return Ok(false);
        }
        if saved.owner() != Owner::NOBODY {
            let but = if store.has_flash() { " (values on flash are kept)" } else { "" };
            let shards = store.shard_ids().count();
            tracing::warn!(
                "the last process did not stop cleanly; {emptied} of {shards} shards were in mid-write, and start empty{but}"
            );
        }
        tracing::info!(
            "attached {path:?} with {} items, after {downtime:.1?}",
            store.usage().items
        );
        Ok(emptied == 0)
    }

    /// Returns the downtime so far, or empties the store if that is too long.
    pub fn enforce_limit(&self, store: &Store) -> Result<Option<Duration>, StartError> {
        let Self { file: MemoryFile { path, .. }, limit, .. } = *self;
        let downtime = downtime::downtime(&self.header()?, &self.clock, self.here);
        // Two processes' clocks can make a short gap look like none, so a limit of 0 admits nothing.
        if downtime.is_some_and(|downtime| downtime < limit) {
            return Ok(downtime);
        }
        store.condemn();
        store.recover(self.clock.now(), || false);
        let time = downtime.map_or("an unknown time".into(), |time| format!("{time:.1?}"));
        tracing::warn!(
            "starting cold: {path:?} was not served for {time}, and --max-downtime is {limit:?}"
        );
        Ok(None)
    }

    fn header(&self) -> Result<SavedHeader, StartError> {
        self.file.header()?.ok_or_else(|| self.file.problem("was emptied by another program"))
    }
}
