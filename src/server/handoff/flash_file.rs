//! A file of `-o ext_path`: whose it is, and who may use it. A takeover's two processes share it.
//!
//! Its first block is a header, and the store has the rest.
//!
//! ```text
//! 16 bytes  "lookaside flash\n"
//!  8 bytes  the format's version
//!  8 bytes  a random id, by which a memory file knows that its pointers lead here
//!           the memory file of the processes that have it locked, as text, and zeros
//! ```

use std::fs::{File, Permissions};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{FileExt, MetadataExt, PermissionsExt, fchown};
use std::path::PathBuf;

use nix::unistd::{self, User};
use rustix::fs::{FallocateFlags, FlockOperation, OFlags, SeekFrom};
use rustix::io::Errno;

use super::memory_file::{PRIVATE, open_or_create};
use crate::base::directory::{CacheFileId, is_granted};
use crate::base::retry::retry_while_in_use;
use crate::base::transfer::BLOCK_BYTES;
use crate::server::config::FlashPath;
use crate::server::error::StartError;

const MAGIC: &[u8; 16] = b"lookaside flash\n";
const FORMAT_VERSION: u64 = 1;
const HOLDER_AT: usize = 32;

/// An open flash file. [`FlashFile::claim`] readies it for the cores.
pub struct FlashFile {
    pub file: File,
    pub path: PathBuf,
    pub bytes: u64,
    pub id: u64,
}

impl FlashFile {
    /// Creates those that are missing, and changes none that another process may be using.
    pub fn open_all(paths: &[FlashPath], user: Option<&User>) -> Result<Vec<Self>, StartError> {
        let mut files = Vec::new();
        for path in paths {
            let failed = |source| StartError::FlashFile { path: path.path.clone(), source };
            files.push(Self::open(path, &files, user).map_err(failed)?);
        }
        Ok(files)
    }

    fn open(wanted: &FlashPath, others: &[Self], user: Option<&User>) -> io::Result<Self> {
        let file = open_or_create(&wanted.path)?;
        let metadata = file.metadata()?;
        let trusted = [Some(unistd::geteuid()), user.map(|user| user.uid)];
        if !metadata.is_file() {
            return Err(io::Error::other("it is not a regular file"));
        } else if !trusted.contains(&Some(metadata.uid().into())) {
            return Err(io::Error::other("it belongs to another user"));
        }
        // memcached takes this other kind of lock, and its file is empty until its first write.
        if rustix::fs::fcntl_lock(&file, FlockOperation::NonBlockingLockShared) == Err(Errno::AGAIN)
        {
            return Err(io::Error::other("another process is using it"));
        }
        let mut flash = Self { file, path: wanted.path.clone(), bytes: wanted.bytes, id: 0 };
        // A file that someone has only allocated holds no data.
        if rustix::fs::seek(&flash.file, SeekFrom::Data(0)) == Err(Errno::NXIO) {
            flash.id = getrandom::u64()?;
            flash.lock(&CacheFileId::default())?;
        }
        flash.id = flash.read_header()?.0;
        if others.iter().any(|other| other.id == flash.id) {
            return Err(io::Error::other("it is named twice, or is a copy of another ext_path"));
        }
        Ok(flash)
    }

    /// Locks it, unless a process with another memory file has it, and gives it its size.
    pub fn claim(&self, cache_file: &CacheFileId, user: Option<&User>) -> Result<(), StartError> {
        let claim = || {
            retry_while_in_use(|| self.lock(cache_file))?;
            self.file.set_permissions(Permissions::from_mode(PRIVATE))?;
            let (uid, gid) = user.map(|user| (user.uid.as_raw(), user.gid.as_raw())).unzip();
            fchown(&self.file, uid, gid)
        };
        claim().map_err(|source| StartError::FlashFile { path: self.path.clone(), source })?;
        let path = &self.path;
        if let Err(error) =
            rustix::fs::fallocate(&self.file, FallocateFlags::empty(), 0, self.bytes)
        {
            tracing::warn!("cannot reserve the room for {path:?}, so its writes may fail: {error}");
        }
        if let Err(error) = rustix::fs::fcntl_setfl(&self.file, OFlags::DIRECT) {
            tracing::warn!("{path:?} goes through the page cache, for lack of direct I/O: {error}");
        }
        Ok(())
    }

    /// Gives back what it has beyond its size. Any predecessor must have stopped.
    pub fn trim(&self) {
        if self.file.metadata().is_ok_and(|metadata| metadata.len() > self.bytes) {
            let _ = self.file.set_len(self.bytes);
        }
    }

    fn lock(&self, cache_file: &CacheFileId) -> io::Result<()> {
        let own = cache_file.as_bytes();
        let is_alone = is_granted(self.file.try_lock())?;
        if is_alone && self.read_header().ok() != Some((self.id, own.into())) {
            let words = [FORMAT_VERSION, self.id].map(u64::to_le_bytes);
            let mut header = [MAGIC, words.as_flattened(), own].concat();
            header.resize(BLOCK_BYTES, 0);
            self.file.write_all_at(&header, 0)?;
            // A page of the kernel's that is written later could cover more than this block.
            self.file.sync_data()?;
        }
        // Once the lock is shared, nobody can rewrite the header.
        if is_granted(self.file.try_lock_shared())?
            && (is_alone || (!own.is_empty() && self.read_header()?.1 == own))
        {
            return Ok(());
        }
        self.file.unlock()?;
        Err(io::Error::new(ErrorKind::AddrInUse, "another process is using it"))
    }

    /// Returns the id and the holder.
    fn read_header(&self) -> io::Result<(u64, Vec<u8>)> {
        let mut header = vec![0; BLOCK_BYTES];
        let bytes = self.file.read_at(&mut header, 0)?;
        let word = |index: usize| u64::from_le_bytes(header.as_chunks().0[index]);
        match (header.starts_with(MAGIC) && bytes == BLOCK_BYTES, word(2), word(3)) {
            (true, FORMAT_VERSION, id) => Ok((
                id,
                header[HOLDER_AT..].iter().copied().take_while(|&byte| byte != 0).collect(),
            )),
            (true, version, _) => Err(io::Error::other(format!(
                "it has format version {version}, and this program reads version {FORMAT_VERSION}"
            ))),
            (false, ..) => Err(io::Error::other(
                "it is not a flash file of lookaside's, and is left as it is; remove it, or name another file",
            )),
        }
    }
}
