//! A place for `-e`, on tmpfs.

use std::path::PathBuf;

use tempfile::TempDir;

use super::Launch;

pub struct CacheFile {
    pub directory: TempDir,
    pub path: PathBuf,
}

impl CacheFile {
    pub fn new() -> Self {
        let directory = tempfile::tempdir_in("/dev/shm").unwrap();
        Self { path: directory.path().join("cache"), directory }
    }

    /// It is small, because containers have little room there.
    pub fn used_by(&self, launch: Launch) -> Launch {
        launch.flags("-m 4 --max-downtime 1h").arguments(["-e", self.path.to_str().unwrap()])
    }
}
