//! A new memory file for another `-m`, `-t` or flash, or for a corrected clock, and the copy into it.
//!
//! It has no name until the copy is whole, so a process that dies leaves nothing behind.

use std::io;
use std::time::Duration;

use nix::unistd::User;

use super::downtime;
use super::memory_file::{FileLock, MemoryFile, Staged};
use crate::base::time::Clock;
use crate::server::error::StartError;
use crate::store::{BootIdentity, Config, Migration, Store};

/// So many take a few milliseconds, which clients can wait.
const FEW_BUCKETS: usize = 2000;
const MAX_PASSES: usize = 16;

/// The file that will take the place of the one that `-e` names.
pub struct Replacement {
    pub file: MemoryFile,
    pub clock: Clock,
    pub boot_identity: BootIdentity,
    clock_error: Duration,
}

/// A copy into a [`Replacement`].
pub struct Copy<'a> {
    replacement: &'a Replacement,
    migration: Migration<'a>,
}

impl Replacement {
    /// `config` must have the old store's seed. The old file's clock is `clock_error` ahead.
    pub fn create(
        old: &MemoryFile,
        config: Config,
        (old_clock, clock_error): (Clock, Duration),
        user: Option<&User>,
    ) -> Result<(Self, Store), StartError> {
        let file = old.create_beside(config.memory_bytes, user)?;
        file.make_private(user)?;
        file.lock(FileLock::Shared).map_err(file.failed_to("locked"))?;
        let store = Store::create_in(&file.file, config)?;
        let clock = Clock::starting_at(old_clock.now() - clock_error);
        let boot_identity = downtime::boot_identity(&clock, &file.metadata()?)?;
        Ok((Self { file, clock, boot_identity, clock_error }, store))
    }

    pub fn begin_copy<'a>(&'a self, source: &'a Store, target: &'a Store) -> Copy<'a> {
        // Huge pages are cheapest to get now, and the cores then find their page tables ready.
        target.map_ahead();
        let migration = Migration::new(source, target, self.clock_error, self.clock.now());
        Copy { replacement: self, migration }
    }
}

impl Copy<'_> {
    /// Copies until little is left, while the source is being served. Once that changes about as fast
    /// as it is copied, each pass begins with `throttle`.
    pub fn catch_up(&mut self, mut throttle: impl FnMut()) -> Result<(), StartError> {
        let (mut is_behind, mut earlier) = (false, usize::MAX);
        for _ in 0..MAX_PASSES {
            let changed =
                self.migration.pass(self.replacement.clock.now()).map_err(self.failure())?;
            if changed < FEW_BUCKETS && (changed == 0 || changed > earlier / 2) {
                break;
            }
            is_behind |= changed > earlier / 2;
            if is_behind {
                throttle();
            }
            earlier = changed;
        }
        Ok(())
    }

    /// The source must be at rest. Once its owner has changed, put the result in place.
    pub fn finish(&mut self) -> Result<Staged, StartError> {
        self.migration.finish(self.replacement.clock.now()).map_err(self.failure())?;
        self.replacement.file.stage().map_err(self.replacement.file.failed_to("replaced"))
    }

    fn failure(&self) -> impl FnOnce(io::Error) -> StartError {
        self.replacement.file.failed_to("copied")
    }
}
