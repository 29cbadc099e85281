//! A server's file, and its place in the kernel's page cache.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;
use std::{io, panic, thread};

use anyhow::{Context, Result};
use nix::fcntl::{PosixFadviseAdvice, posix_fadvise};
use nix::unistd::{User, chown, geteuid};
use tempfile::TempDir;

const UNCACHE_INTERVAL: Duration = Duration::from_millis(10);

/// Removed when dropped.
pub struct FlashFile(TempDir);

impl FlashFile {
    /// The server creates the file itself.
    pub fn new(parent: &Path) -> Result<Self> {
        let directory = TempDir::with_prefix_in("lookaside-bench-", parent)
            .with_context(|| format!("cannot make a directory in {}", parent.display()))?;
        // A server that root starts runs as nobody.
        if geteuid().is_root() {
            let user = User::from_name("nobody")?.context("there is no user nobody")?;
            chown(directory.path(), Some(user.uid), None)?;
        }
        Ok(Self(directory))
    }

    pub fn path(&self) -> PathBuf {
        self.0.path().join("flash")
    }

    pub fn sync(&self) -> Result<()> {
        Ok(self.open()?.sync_data()?)
    }

    pub fn cache(&self) -> Result<()> {
        Ok(io::copy(&mut self.open()?, &mut io::sink()).map(drop)?)
    }

    pub fn uncache(&self) -> Result<()> {
        self.sync()?;
        drop_clean_pages(&self.open()?)
    }

    /// Keeps the file out of the page cache while `work` runs.
    pub fn uncached<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        self.uncache()?;
        let (file, (working, finished)) = (self.open()?, mpsc::channel::<()>());
        thread::scope(|scope| {
            let dropper = scope.spawn(move || -> Result<()> {
                while finished.recv_timeout(UNCACHE_INTERVAL) == Err(RecvTimeoutError::Timeout) {
                    drop_clean_pages(&file)?;
                }
                Ok(())
            });
            let result = work();
            drop(working);
            dropper.join().unwrap_or_else(|cause| panic::resume_unwind(cause))?;
            result
        })
    }

    fn open(&self) -> Result<File> {
        File::open(self.path()).with_context(|| format!("cannot open {}", self.path().display()))
    }
}

fn drop_clean_pages(file: &File) -> Result<()> {
    Ok(posix_fadvise(file, 0, 0, PosixFadviseAdvice::POSIX_FADV_DONTNEED)?)
}
