//! What the follower and the inspector write to: the journal, or standard output in a dry run.

use std::io;
use std::time::Duration;

use super::verdict::Verdict;
use crate::invalidation::source::Position;
use crate::protocol::Invalidation;

const INSPECTION_POLL_INTERVAL: Duration = Duration::from_millis(1);

/// Where fenced deletes go.
pub trait Sink: Sync {
    fn append(&self, records: &[u8]) -> io::Result<()>;

    /// Appends what an inspection has found to delete.
    fn apply_verdict(&self, verdict: &Verdict) -> io::Result<()>;

    /// Whether there has been a verdict. Until then the log cannot be decoded.
    fn is_inspected(&self) -> bool;

    /// Whether statements are known to name keys, so that any key may be one of the log's.
    fn has_statement_keys(&self) -> bool;

    fn note_statement_keys(&self) -> io::Result<()>;

    /// Wakes early if the run ends, and returns whether it goes on.
    fn sleep(&self, time: Duration) -> bool;

    /// These keys miss until the next `note_current`, and the deletes before it are made. With no
    /// limit on lag, they wait only for the deletes so far.
    fn suspend_until_current(&self, _extents: Vec<Invalidation>) {}

    /// All deletes up to there have been appended.
    fn advance(&self, _position: Position) {}

    /// So have those of all that readers could see at that time.
    fn note_current(&self, _uptime: Duration) {}

    fn durable_position(&self) -> Position {
        Position::Lost
    }

    fn is_stopped(&self) -> bool {
        !self.sleep(Duration::ZERO)
    }
}

pub fn await_inspection(sink: &dyn Sink) {
    while !sink.is_inspected() && sink.sleep(INSPECTION_POLL_INTERVAL) {}
}
