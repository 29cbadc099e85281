//! Tells whether files have changed, without reading them.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

/// A file's metadata, which differs when the file is written or replaced, or a link on the way to
/// it is.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Fingerprint {
    identity: [u64; 3],
    times: [i64; 4],
}

impl Fingerprint {
    fn of(path: &Path) -> Option<Self> {
        let file = fs::metadata(path).ok().filter(fs::Metadata::is_file)?;
        Some(Self {
            identity: [file.dev(), file.ino(), file.len()],
            times: [file.mtime(), file.mtime_nsec(), file.ctime(), file.ctime_nsec()],
        })
    }
}

/// The state of some files at one time. Missing files are among them, since they may appear.
#[derive(Clone, Default, PartialEq, Eq)]
pub struct Fingerprints(BTreeMap<PathBuf, Option<Fingerprint>>);

impl Fingerprints {
    /// Call it before reading the file, so that a write during the read counts as a change.
    pub fn add(&mut self, path: &Path) {
        self.0.entry(path.into()).or_insert_with(|| Fingerprint::of(path));
    }

    /// The same files, as they are now.
    pub fn retake(&self) -> Self {
        Self(self.0.keys().map(|path| (path.clone(), Fingerprint::of(path))).collect())
    }
}
