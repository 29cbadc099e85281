//! Where the stream is in the server's files, and whether a change of file shows a crash.

use crate::invalidation::error::FollowError;
use crate::invalidation::source::Coordinates;

/// Follows the stream's coordinates through format, rotate and stop events.
#[derive(Default)]
pub struct FileTracker {
    pub coordinates: Coordinates,
    /// When the file was begun. A log that is reset has files of the same names again.
    pub time: u32,
    /// When the first file was begun, according to the checkpoint.
    expected_time: Option<u32>,
    /// The server has not been seen to close the file.
    is_open: bool,
    /// At the checkpoint, a crash could have lost commits.
    was_volatile: bool,
}

impl FileTracker {
    pub fn new(expected_time: Option<u32>, was_volatile: bool) -> Self {
        Self { expected_time, was_volatile, ..Self::default() }
    }

    /// `end` is the low half of the offset after an event, or 0 for one that is in no file.
    pub fn advance(&mut self, end: u32) {
        if end != 0 {
            self.coordinates.offset += u64::from(end.wrapping_sub(self.coordinates.offset as u32));
        }
    }

    pub fn on_format(&mut self, time: u32) -> Result<(), FollowError> {
        (self.time, self.is_open) = (time, true);
        match self.expected_time.take() {
            Some(expected) if expected != time => {
                Err(FollowError::Gap("the log has been reset, or is another server's".into()))
            }
            _ => Ok(()),
        }
    }

    pub fn on_stop(&mut self) {
        self.is_open = false;
    }

    /// Returns whether the last file ends in a crash that may have lost commits. Unless the server
    /// syncs each one, its log and its tables can each lose some that the other keeps.
    pub fn on_rotate(&mut self, next_name: &str, is_in_file: bool, is_durable: bool) -> bool {
        let next = Coordinates::new(next_name, 0);
        let has_crashed = self.is_open && !is_in_file && next.file != self.coordinates.file;
        (self.coordinates, self.is_open) = (next, false);
        has_crashed && (self.was_volatile || !is_durable)
    }
}
