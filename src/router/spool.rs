//! A server's backlog on disk: a file that exists for as long as the backlog does.
//!
//! `docs/routing.md` has the format. A record reaches the kernel before its delete
//! is acknowledged, so it outlives the process. Only the file's existence is
//! synced: after a reboot, as after any damage, a spool stands for a flush.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::path::{Path, PathBuf};

use percent_encoding::{AsciiSet, CONTROLS, utf8_percent_encode};

use crate::base::directory::{CacheFileId, DirectoryLock, create_private};
use crate::protocol::{Invalidation, Record};
use crate::topology::Address;

const MAGIC: &[u8; 12] = b"lookaspool\r\n";
const VERSION: u32 = 1;
const ESCAPED: &AsciiSet = &CONTROLS.add(b'/').add(b'%');

/// The directory of one router's spools, locked for as long as this value lives.
pub struct SpoolDirectory {
    path: PathBuf,
    boot: u64,
    _lock: DirectoryLock,
}

impl SpoolDirectory {
    /// `boot` differs each time the machine starts.
    pub fn open(path: &Path, boot: u64, cache_file: &CacheFileId) -> io::Result<Self> {
        let lock = DirectoryLock::take(path, "router", cache_file)?;
        Ok(Self { path: path.into(), boot, _lock: lock })
    }

    pub fn spool_of(&self, address: &Address) -> Spool {
        let name = format!("{}.spool", utf8_percent_encode(&address.to_string(), ESCAPED));
        let header = [&MAGIC[..], &VERSION.to_le_bytes(), &self.boot.to_le_bytes()].concat();
        Spool { path: self.path.join(name), header, state: State::Absent }
    }

    pub(super) fn path(&self) -> &Path {
        &self.path
    }
}

/// The spool file of one server.
pub struct Spool {
    path: PathBuf,
    header: Vec<u8>,
    state: State,
}

enum State {
    Absent,
    Open(File),
    /// After a flush there is seldom more, and its server may have left for good.
    Closed,
    /// The file is unreadable, or should be, which stands for a flush.
    Spoiled,
}

impl Spool {
    pub fn load(&mut self) -> Vec<Invalidation> {
        self.try_load().unwrap_or_else(|error| {
            tracing::warn!("cannot replay {:?}, so its server will be flushed: {error}", self.path);
            self.state = State::Spoiled;
            vec![Invalidation::Flush]
        })
    }

    /// Returns whether the invalidation was written.
    pub fn append(&mut self, invalidation: &Invalidation) -> bool {
        if matches!(self.state, State::Spoiled) {
            return false;
        }
        let Err(error) = self.try_append(invalidation) else {
            if *invalidation == Invalidation::Flush {
                self.state = State::Closed;
            }
            return true;
        };
        tracing::error!(
            "cannot write {:?}, so after a restart its server would be flushed: {error}",
            self.path
        );
        // An empty file needs no room on the disk.
        let _ = create_private(&self.path);
        self.state = State::Spoiled;
        false
    }

    /// Whether there is a file, with all that has been appended.
    pub fn is_intact(&self) -> bool {
        matches!(self.state, State::Open(_) | State::Closed)
    }

    pub fn remove(&mut self) {
        if !matches!(self.state, State::Absent) {
            self.state = State::Absent;
            if let Err(error) = fs::remove_file(&self.path) {
                tracing::warn!("cannot remove {:?}: {error}", self.path);
            }
        }
    }

    fn try_load(&mut self) -> io::Result<Vec<Invalidation>> {
        let contents = match fs::read(&self.path) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Vec::new()),
            contents => contents?,
        };
        let mut rest = contents.strip_prefix(&self.header[..]).ok_or_else(|| {
            io::Error::other("it is damaged, of another version, or from before the machine booted")
        })?;
        let mut invalidations = Vec::new();
        while let Some(record) = Record::read(&mut rest)? {
            invalidations.push(record.invalidation()?);
        }
        // What is left is a torn record, whose delete was never acknowledged.
        let file = File::options().append(true).open(&self.path)?;
        file.set_len((contents.len() - rest.len()) as u64)?;
        self.state = State::Open(file);
        Ok(invalidations)
    }

    fn try_append(&mut self, invalidation: &Invalidation) -> io::Result<()> {
        let mut record = Vec::new();
        invalidation.record().write(&mut record);
        if let State::Closed = self.state {
            self.state = State::Open(File::options().append(true).open(&self.path)?);
        }
        if let State::Open(file) = &mut self.state {
            return file.write_all(&record);
        }
        let mut file = create_private(&self.path)?;
        file.write_all(&[&self.header[..], &record].concat())?;
        File::open(self.path.with_file_name("."))?.sync_all()?;
        self.state = State::Open(file);
        Ok(())
    }
}
