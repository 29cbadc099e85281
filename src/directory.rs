//! The directories of spools and journals. Their files are private, and two processes
//! cannot use one, unless one is taking over from the other.

use std::fs::{File, TryLockError};
use std::io::{self, ErrorKind};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

/// The mode of each file there, since keys may tell of users.
const PRIVATE: u32 = 0o600;

/// An empty file, for reading and writing, in place of any that is there.
pub fn create_private(path: &Path) -> io::Result<File> {
    File::options().read(true).write(true).create(true).truncate(true).mode(PRIVATE).open(path)
}

pub struct DirectoryLock {
    _file: File,
}

impl DirectoryLock {
    /// A router and a pipeline may share a directory.
    pub fn take(directory: &Path, role: &str, is_successor: bool) -> io::Result<Self> {
        let path = directory.join(role).with_extension("lock");
        let file = File::options().append(true).create(true).mode(PRIVATE).open(path)?;
        let alone = if is_successor { Ok(()) } else { file.try_lock() };
        match alone.and_then(|()| file.try_lock_shared()) {
            Ok(()) => Ok(Self { _file: file }),
            Err(TryLockError::WouldBlock) => {
                Err(io::Error::new(ErrorKind::AddrInUse, format!("another {role} is using it")))
            }
            Err(TryLockError::Error(error)) => Err(error),
        }
    }
}
