//! A server's debts on disk: a file that exists for as long as there are any.
//!
//! `docs/routing.md` has the format. A record reaches the kernel before its delete
//! is acknowledged, so it outlives the process. Only the file's existence is
//! synced: after a reboot, as after any damage, a spool stands for a flush.

use std::fs::{self, File, TryLockError};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use percent_encoding::{AsciiSet, CONTROLS, utf8_percent_encode};

use super::ledger::Debt;
use crate::protocol::MAX_KEY_BYTES;
use crate::topology::Address;

const MAGIC: &[u8; 12] = b"lookaspool\r\n";
const VERSION: u32 = 1;
const PRIVATE: u32 = 0o600;
const ESCAPED: &AsciiSet = &CONTROLS.add(b'/').add(b'%');

const FLUSH: u8 = 0;
const PREFIX: u8 = 1;
const KEY: u8 = 2;

/// One router's, for as long as this value lives.
pub struct SpoolDirectory {
    path: PathBuf,
    boot: u64,
    _lock: File,
}

impl SpoolDirectory {
    /// `boot` differs each time the machine starts. A successor shares the
    /// directory with the process that it is taking over from.
    pub fn open(path: &Path, boot: u64, is_successor: bool) -> io::Result<Self> {
        let lock =
            File::options().append(true).create(true).mode(PRIVATE).open(path.join("lock"))?;
        let alone = if is_successor { Ok(()) } else { lock.try_lock() };
        alone.and_then(|()| lock.try_lock_shared()).map_err(|error| match error {
            TryLockError::WouldBlock => {
                io::Error::new(ErrorKind::AddrInUse, "another router is using it")
            }
            TryLockError::Error(error) => error,
        })?;
        Ok(Self { path: path.into(), boot, _lock: lock })
    }

    pub(super) fn spool_of(&self, address: &Address) -> Spool {
        let name = format!("{}.spool", utf8_percent_encode(&address.to_string(), ESCAPED));
        let header = [&MAGIC[..], &VERSION.to_le_bytes(), &self.boot.to_le_bytes()].concat();
        Spool { path: self.path.join(name), header, state: State::Absent }
    }
}

pub struct Spool {
    path: PathBuf,
    header: Vec<u8>,
    state: State,
}

enum State {
    Absent,
    Open(File),
    /// It is unreadable, or should be, which stands for a flush.
    Spoiled,
}

impl Spool {
    pub fn load(&mut self) -> Vec<Debt> {
        self.try_load().unwrap_or_else(|error| {
            tracing::warn!("cannot replay {:?}, so its server will be flushed: {error}", self.path);
            self.state = State::Spoiled;
            vec![Debt::Flush]
        })
    }

    /// Returns whether the debt is safe.
    pub fn append(&mut self, debt: &Debt) -> bool {
        if matches!(self.state, State::Spoiled) {
            return false;
        }
        let Err(error) = self.try_append(debt) else { return true };
        tracing::error!("cannot write {:?}, so its server will be flushed: {error}", self.path);
        // An empty file needs no room on the disk.
        let _ =
            File::options().write(true).create(true).truncate(true).mode(PRIVATE).open(&self.path);
        self.state = State::Spoiled;
        false
    }

    pub fn remove(&mut self) {
        if !matches!(self.state, State::Absent) {
            self.state = State::Absent;
            if let Err(error) = fs::remove_file(&self.path) {
                tracing::warn!("cannot remove {:?}: {error}", self.path);
            }
        }
    }

    fn try_load(&mut self) -> io::Result<Vec<Debt>> {
        let contents = match fs::read(&self.path) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Vec::new()),
            contents => contents?,
        };
        let mut rest = contents.strip_prefix(&self.header[..]).ok_or_else(|| {
            io::Error::other("it is damaged, of another version, or from before the machine booted")
        })?;
        let mut debts = Vec::new();
        while let Some(debt) = read_record(&mut rest)? {
            debts.push(debt);
        }
        // What is left is a torn record, whose delete was never acknowledged.
        let file = File::options().append(true).open(&self.path)?;
        file.set_len((contents.len() - rest.len()) as u64)?;
        self.state = State::Open(file);
        Ok(debts)
    }

    fn try_append(&mut self, debt: &Debt) -> io::Result<()> {
        if let State::Open(file) = &mut self.state {
            return file.write_all(&record(debt));
        }
        let mut file = File::options()
            .write(true)
            .create(true)
            .truncate(true)
            .mode(PRIVATE)
            .open(&self.path)?;
        file.write_all(&[&self.header[..], &record(debt)].concat())?;
        File::open(self.path.with_file_name("."))?.sync_all()?;
        self.state = State::Open(file);
        Ok(())
    }
}

/// The length comes twice, so that a damaged one is not taken for a torn record.
fn record(debt: &Debt) -> Vec<u8> {
    let (kind, number, bytes): (_, u32, &[u8]) = match debt {
        Debt::Flush => (FLUSH, 0, &[]),
        Debt::Prefix { prefix, may_flush } => (PREFIX, (*may_flush).into(), prefix),
        Debt::Key { key, hold_off_seconds } => (KEY, *hold_off_seconds, key),
    };
    let body = [&[kind][..], &number.to_le_bytes(), bytes].concat();
    let length = body.len() as u16;
    [
        &length.to_le_bytes()[..],
        &(!length).to_le_bytes(),
        &crc32fast::hash(&body).to_le_bytes(),
        &body,
    ]
    .concat()
}

/// `None` if the input ends before the record does.
fn read_record(input: &mut &[u8]) -> io::Result<Option<Debt>> {
    let damaged = || io::Error::other("a record is damaged");
    let Some((head, rest)) = input.split_first_chunk() else { return Ok(None) };
    let head = u64::from_le_bytes(*head);
    let (length, inverse, checksum) = (head as u16, (head >> 16) as u16, (head >> 32) as u32);
    if length != !inverse {
        return Err(damaged());
    }
    let Some((body, rest)) = rest.split_at_checked(length.into()) else { return Ok(None) };
    let (&[kind, number @ ..], bytes) = body
        .split_first_chunk::<5>()
        .filter(|_| crc32fast::hash(body) == checksum)
        .ok_or_else(damaged)?;
    *input = rest;
    let number = u32::from_le_bytes(number);
    Ok(Some(match (kind, bytes.len()) {
        (FLUSH, 0) => Debt::Flush,
        (PREFIX, 1..=MAX_KEY_BYTES) => {
            Debt::Prefix { prefix: bytes.into(), may_flush: number != 0 }
        }
        (KEY, 1..=MAX_KEY_BYTES) => Debt::Key { key: bytes.into(), hold_off_seconds: number },
        _ => return Err(damaged()),
    }))
}
