//! A place for `-o ext_path`.

use std::path::PathBuf;

use tempfile::TempDir;

use super::{Client, Launch, wait_until};

pub struct FlashFile {
    pub directory: TempDir,
    pub path: PathBuf,
}

impl FlashFile {
    /// In memory, so that no busy disk makes a transfer overdue.
    pub fn new() -> Self {
        Self::within("/dev/shm")
    }

    pub fn within(parent: &str) -> Self {
        let directory = tempfile::tempdir_in(parent).unwrap();
        Self { path: directory.path().join("flash"), directory }
    }

    pub fn used_by(&self, launch: Launch, size: &str) -> Launch {
        launch.arguments(["-o", &format!("ext_path={}:{size}", self.path.display())])
    }
}

impl Client {
    /// Moves every value that may go to flash there, and expects so many.
    #[track_caller]
    pub fn demote_all(&mut self, count: u64) {
        self.check("extstore item_age 0|", "OK|");
        wait_until("the values are on flash", || self.stat("extstore_objects_used") == count);
        self.check("extstore item_age 4294967295|", "OK|");
    }
}
