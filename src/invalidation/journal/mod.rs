//! The deletes that wait on disk for their senders, and how far each sender has come.
//!
//! `segments.rs` is the journal's files, and `checkpoint.rs` the file from which a restart resumes.
//! `state.rs` guards both for the threads of a run, and `storage.rs` opens them at its start.

mod checkpoint;
mod cursor;
mod milestones;
mod segments;
mod sink;
mod state;
mod storage;
mod verdict;

pub use checkpoint::Checkpoint;
pub use cursor::SendProgress;
pub use milestones::Milestones;
#[cfg(any(test, feature = "testing"))]
pub use segments::Journal;
pub use segments::Segment;
pub use sink::{Sink, await_inspection};
pub use state::{JournalReader, LaneReport, Next, PipelineState};
pub use storage::{StartConditions, Storage};
pub use verdict::{InspectionState, Verdict};
