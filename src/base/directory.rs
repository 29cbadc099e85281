//! The directories of spools and journals. Their files are private, and two processes
//! cannot use one, unless one is taking over from the other.

use std::fs::{self, File, TryLockError};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

/// The mode of each file there, since keys may reveal something of users.
const PRIVATE: u32 = 0o600;

/// An empty file, for reading and writing, in place of any that is there.
pub fn create_private(path: &Path) -> io::Result<File> {
    File::options().read(true).write(true).create(true).truncate(true).mode(PRIVATE).open(path)
}

/// Makes the user the file's owner, if there is a user. A link is not followed.
#[cfg(feature = "server")]
pub fn give_to(user: Option<&nix::unistd::User>, path: &Path) -> io::Result<()> {
    let (uid, gid) = user.map(|user| (user.uid.as_raw(), user.gid.as_raw())).unzip();
    std::os::unix::fs::lchown(path, uid, gid)
}

/// Names a memory file, which only a process and its successors can have at once.
/// The default is that of a process with none.
#[derive(Clone, Default)]
pub struct CacheFileId(String);

impl CacheFileId {
    pub fn new([device, inode]: [u64; 2]) -> Self {
        Self(format!("{device} {inode}\n"))
    }

    pub fn as_bytes(&self) -> &[u8] {
        self.0.as_bytes()
    }
}

/// A lock on a directory. The lock file holds the [`CacheFileId`] of its holders, so that a
/// successor can share the lock.
pub struct DirectoryLock {
    _file: File,
}

impl DirectoryLock {
    /// There is one lock for each `role`, so a router and a pipeline may share a directory.
    pub fn take(directory: &Path, role: &str, holder: &CacheFileId) -> io::Result<Self> {
        let own = holder.as_bytes();
        let path = directory.join(role).with_extension("lock");
        let mut file =
            File::options().read(true).append(true).create(true).mode(PRIVATE).open(&path)?;
        let is_alone = is_granted(file.try_lock())?;
        if is_alone {
            file.set_len(0)?;
            // A full disk must not stop a start. It only has a takeover refused.
            let _ = file.write_all(own);
        }
        // Once the lock is shared, nobody can rewrite the file.
        if is_granted(file.try_lock_shared())?
            && (is_alone || (!own.is_empty() && fs::read(path)? == own))
        {
            Ok(Self { _file: file })
        } else {
            Err(io::Error::new(ErrorKind::AddrInUse, format!("another {role} is using it")))
        }
    }
}

pub fn is_granted(outcome: Result<(), TryLockError>) -> io::Result<bool> {
    match outcome {
        Ok(()) => Ok(true),
        Err(TryLockError::WouldBlock) => Ok(false),
        Err(TryLockError::Error(error)) => Err(error),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_holders_successor_may_share_a_directory() {
        let directory = tempfile::tempdir().unwrap();
        let [first, second] = [[1, 2], [1, 3]].map(CacheFileId::new);
        let cache_files = [first, second, CacheFileId::default()];
        let take = |cache_file| DirectoryLock::take(directory.path(), "router", cache_file);
        let admitted = [[true, false, false], [false, true, false], [false; 3]];
        for (holder, admitted) in cache_files.iter().zip(admitted) {
            let _lock = take(holder).unwrap();
            assert_eq!(cache_files.each_ref().map(|cache_file| take(cache_file).is_ok()), admitted);
        }
    }
}
