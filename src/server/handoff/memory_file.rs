//! The file of `-e`: whose it is, who is using it, and its blocks.
//!
//! A process that has it mapped holds a read lock, which the kernel drops only
//! when the mapping is gone. A write lock thus proves that nobody else can touch it.

use std::ffi::OsString;
use std::fmt::Display;
use std::fs::{self, File, Metadata, Permissions};
use std::io::{self, BufRead, BufReader, ErrorKind, Read, Seek};
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt, fchown};
use std::path::{self, Path, PathBuf};

use nix::errno::Errno;
use nix::fcntl::{FcntlArg, fcntl, posix_fallocate};
use nix::sys::statfs::{HUGETLBFS_MAGIC, TMPFS_MAGIC, fstatfs};
use nix::unistd::{self, User};
use rustix::fs::{AtFlags, CWD};
use tempfile::TempPath;

use super::room;
use crate::server::error::StartError;
use crate::store::{HEADER_BYTES, SavedHeader};

pub const PRIVATE: u32 = 0o600;
const BLOCK_BYTES: u64 = 512;

/// How a process has the memory file locked.
#[derive(Clone, Copy)]
pub enum FileLock {
    Alone = libc::F_WRLCK as isize,
    Shared = libc::F_RDLCK as isize,
    None = libc::F_UNLCK as isize,
}

/// A new memory file under a temporary name, which goes if this is dropped.
pub struct Staged {
    name: TempPath,
    destination: PathBuf,
}

impl Staged {
    pub fn put_in_place(self) -> io::Result<()> {
        Ok(self.name.persist(self.destination)?)
    }
}

/// The open file of `-e`.
pub struct MemoryFile {
    pub file: File,
    pub path: PathBuf,
    /// Otherwise a crash of the machine could leave any part of it unwritten.
    pub is_in_memory: bool,
}

impl MemoryFile {
    pub fn open(path: &Path) -> Result<Self, StartError> {
        let open = || {
            let file = open_or_create(path)?;
            if !file.metadata()?.is_file() {
                return Err(io::Error::other("it is not a regular file"));
            }
            let is_in_memory =
                [TMPFS_MAGIC, HUGETLBFS_MAGIC].contains(&fstatfs(&file)?.filesystem_type());
            Ok(Self { file, path: path::absolute(path)?, is_in_memory })
        };
        open().map_err(|error| StartError::MemoryFile {
            path: path.into(),
            problem: format!("cannot be opened for -e: {error}"),
        })
    }

    /// A file of zeros with no name, which can later take this one's place. That is done as
    /// `user`, so the file is made as that user too.
    pub fn create_beside(&self, bytes: usize, user: Option<&User>) -> Result<Self, StartError> {
        let create = || {
            let mut options = File::options();
            options.read(true).write(true).mode(PRIVATE).custom_flags(libc::O_TMPFILE);
            let path = self.path.canonicalize()?;
            let file = as_user(user, || options.open(directory_of(&path)))?;
            let is_tmpfs = fstatfs(&file)?.filesystem_type() == TMPFS_MAGIC;
            match room::free_memory_bytes().filter(|&free| is_tmpfs && free < bytes as u64) {
                Some(free) => {
                    Err(io::Error::other(format!("only {} MB of memory is free", free >> 20)))
                }
                None => allocate(&file, bytes).map(|()| file),
            }
        };
        let file = create().map_err(|error| {
            self.problem(format!("has no room beside it for a copy of {} MB: {error}", bytes >> 20))
        })?;
        Ok(Self { file, path: self.path.clone(), is_in_memory: self.is_in_memory })
    }

    /// Gives a file from [`Self::create_beside`] a temporary name.
    pub fn stage(&self) -> io::Result<Staged> {
        let destination = self.path.canonicalize()?;
        let own = format!("/proc/self/fd/{}", self.file.as_raw_fd());
        let link =
            |name: &Path| Ok(rustix::fs::linkat(CWD, &own, CWD, name, AtFlags::SYMLINK_FOLLOW)?);
        let name = tempfile::Builder::new()
            .prefix(&staging_prefix(&destination))
            .make_in(directory_of(&destination), link)?;
        Ok(Staged { name: name.into_temp_path(), destination })
    }

    /// Removes any staged file whose process died before it could put it in place.
    pub fn remove_abandoned_copies(&self) -> io::Result<()> {
        let path = self.path.canonicalize()?;
        for entry in directory_of(&path).read_dir()?.flatten() {
            if entry.file_name().as_bytes().starts_with(staging_prefix(&path).as_bytes()) {
                let mut options = File::options();
                options.read(true).write(true).custom_flags(libc::O_NOFOLLOW | libc::O_NONBLOCK);
                let copy = Self { file: options.open(entry.path())?, path: entry.path(), ..*self };
                if copy.lock(FileLock::Alone).is_ok() {
                    fs::remove_file(copy.path)?;
                }
            }
        }
        Ok(())
    }

    /// Whether its path still leads to it. A resize puts another file there.
    pub fn is_in_place(&self) -> bool {
        let name = |metadata: Metadata| (metadata.dev(), metadata.ino());
        self.path.metadata().map(name).ok() == self.file.metadata().map(name).ok()
    }

    pub fn problem(&self, problem: impl Display) -> StartError {
        StartError::MemoryFile { path: self.path.clone(), problem: problem.to_string() }
    }

    pub fn failed_to<'a>(&'a self, be: &'a str) -> impl FnOnce(io::Error) -> StartError {
        move |error| self.problem(format!("cannot be {be}: {error}"))
    }

    pub fn metadata(&self) -> Result<Metadata, StartError> {
        self.file.metadata().map_err(self.failed_to("examined"))
    }

    /// The path of the handoff socket, to which successors connect.
    pub fn socket_path(&self) -> io::Result<PathBuf> {
        Ok(self.path.canonicalize()?.with_added_extension("sock"))
    }

    /// Changes the lock in one step, or fails with `AddrInUse` and keeps the old one.
    pub fn lock(&self, lock: FileLock) -> io::Result<()> {
        let whole = libc::flock { l_type: lock as _, l_whence: 0, l_start: 0, l_len: 0, l_pid: 0 };
        match fcntl(&self.file, FcntlArg::F_OFD_SETLK(&whole)) {
            Err(Errno::EAGAIN | Errno::EACCES) => Err(ErrorKind::AddrInUse.into()),
            result => Ok(result.map(drop)?),
        }
    }

    /// `None` if it holds nothing but zeros. It is an error if it holds anything else than a cache.
    pub fn header(&self) -> Result<Option<SavedHeader>, StartError> {
        let (mut start, mut file) = (Vec::new(), &self.file);
        file.rewind()
            .and_then(|()| file.take(HEADER_BYTES as u64).read_to_end(&mut start))
            .map_err(self.failed_to("read"))?;
        let header = SavedHeader::parse(&start);
        if header.is_none() && !self.is_blank().map_err(self.failed_to("read"))? {
            return Err(self.problem("is not a lookaside cache, and is left as it is; remove it, or give -e another file"));
        }
        Ok(header)
    }

    fn is_blank(&self) -> io::Result<bool> {
        let mut reader = BufReader::with_capacity(1 << 20, &self.file);
        reader.rewind()?;
        while let chunk @ [_, ..] = reader.fill_buf()? {
            if chunk.iter().fold(0, |bits, byte| bits | byte) != 0 {
                return Ok(false);
            }
            let bytes = chunk.len();
            reader.consume(bytes);
        }
        Ok(true)
    }

    pub fn make_private(&self, user: Option<&User>) -> Result<(), StartError> {
        let (uid, gid) = user.map(|user| (user.uid.as_raw(), user.gid.as_raw())).unzip();
        self.file
            .set_permissions(Permissions::from_mode(PRIVATE))
            .and_then(|()| fchown(&self.file, uid, gid))
            .map_err(self.failed_to("made private"))
    }

    pub fn has_holes(&self) -> Result<bool, StartError> {
        self.metadata().map(|metadata| metadata.blocks() * BLOCK_BYTES < metadata.len())
    }

    /// Leaves it all zero, with every block allocated. If it cannot be so large, it is left as it was.
    pub fn clear(&self, bytes: usize) -> Result<(), StartError> {
        if self.metadata()?.len() > 0 {
            self.allocate(bytes)?;
            self.file.set_len(0).map_err(self.failed_to("emptied"))?;
        }
        self.allocate(bytes)
    }

    /// Touching a block that the file system cannot supply would end the process.
    pub fn allocate(&self, bytes: usize) -> Result<(), StartError> {
        allocate(&self.file, bytes).map_err(|error| {
            let megabytes = bytes >> 20;
            self.problem(format!(
                "cannot have the {megabytes} MB of -m on its file system: {error}"
            ))
        })
    }
}

fn allocate(file: &File, bytes: usize) -> io::Result<()> {
    let block_bytes = file.metadata()?.blksize() as usize;
    Ok(posix_fallocate(file, 0, bytes.next_multiple_of(block_bytes) as i64)?)
}

fn staging_prefix(canonical: &Path) -> OsString {
    canonical.with_added_extension("lookaside-copy-").file_name().unwrap_or_default().into()
}

/// Runs `act` with that user's rights to files.
fn as_user<T>(user: Option<&User>, act: impl FnOnce() -> T) -> T {
    let own = user.map(|user| (unistd::setfsgid(user.gid), unistd::setfsuid(user.uid)));
    let result = act();
    if let Some((gid, uid)) = own {
        unistd::setfsuid(uid);
        unistd::setfsgid(gid);
    }
    result
}

fn directory_of(canonical: &Path) -> &Path {
    canonical.parent().unwrap_or(canonical)
}

/// In a shared directory, anyone could have put a link there, for root to create what it names.
pub fn open_or_create(path: &Path) -> io::Result<File> {
    let mut options = File::options();
    options.read(true).write(true).create(true).truncate(false).mode(PRIVATE);
    match options.clone().custom_flags(libc::O_NOFOLLOW).open(path) {
        Err(error) if error.raw_os_error() == Some(libc::ELOOP) => {}
        result => return result,
    }
    if ![0, unistd::geteuid().as_raw()].contains(&path.symlink_metadata()?.uid()) {
        return Err(io::Error::other("it is another user's symbolic link"));
    }
    options.open(path)
}
