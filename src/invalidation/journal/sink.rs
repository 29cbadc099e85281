//! What the follower and the inspector write to: the journal, or standard output in a dry run.

use std::io;
use std::time::Duration;

use super::verdict::Verdict;
use crate::invalidation::source::Position;
use crate::protocol::Invalidation;

const INSPECTION_POLL_INTERVAL: Duration = Duration::from_millis(1);

/// Takes the deletes of the commits that have passed the visibility barrier.
pub trait Sink: Sync {
    fn append(&self, records: &[u8]) -> io::Result<()>;

    /// Appends what an inspection has found to delete.
    fn apply_verdict(&self, verdict: &Verdict) -> io::Result<()>;

    /// Whether there has been a verdict. Until then the log cannot be decoded.
    fn is_inspected(&self) -> bool;

    /// Whether statements are known to name keys, so that any key may be one of the log's.
    fn has_statement_keys(&self) -> bool;

    fn note_statement_keys(&self) -> io::Result<()>;

    /// Sleeps, or wakes early if the run stops. Returns whether the run goes on.
    fn sleep(&self, time: Duration) -> bool;

    /// Makes these keys miss until the next `note_current`, and until the deletes before that are
    /// made. With no limit on lag, the keys wait only for the deletes so far.
    fn suspend_until_current(&self, _extents: Vec<Invalidation>) {}

    /// Notes that all deletes up to this position have been appended.
    fn advance(&self, _position: Position) {}

    /// Notes that the deletes of all that readers could see at this uptime have been appended.
    fn note_current(&self, _uptime: Duration) {}

    /// Notes that the deletes of all commits before this ticket of `catch_up` have been appended.
    fn note_caught_up(&self, _ticket: u64) {}

    /// The position of the last checkpoint. The database may drop its log up to there.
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
