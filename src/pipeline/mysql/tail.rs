//! The part of MariaDB's log that its search for a GTID skips.
//!
//! It begins in the last file that has no new GTID before it. An incident has no GTID, so
//! one may lie before that. Then the log is asked for again, by file and offset.

use std::ops::Range;

use super::Place;
use super::dump::FIRST_OFFSET;

pub struct Tail {
    /// Where the position was reached, until the server shows where it begins.
    start: Option<Place>,
    /// From the one last asked for, up to the one that the search found.
    files: Range<u64>,
}

impl Tail {
    pub fn new(start: Option<Place>) -> Self {
        Self { start, files: 0..0 }
    }

    /// The file and offset to ask for, if the first event shows that some were skipped.
    pub fn after_event(&mut self, file: u64) -> Option<(u64, u32)> {
        let start = self.start.take().filter(|start| start.file < file)?;
        // A request cannot name a larger one.
        let offset = start.offset.try_into().ok()?;
        self.files = start.file..file;
        Some((start.file, offset))
    }

    /// The same, if the server cannot read on in a skipped file. A crash has then torn its
    /// last event, which is of no commit.
    pub fn after_damage(&mut self, file: u64) -> Option<(u64, u32)> {
        self.files.contains(&file).then(|| {
            self.files.start = file + 1;
            (self.files.start, FIRST_OFFSET)
        })
    }
}
