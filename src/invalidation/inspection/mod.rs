//! The thread that looks for changes which the log does not show, and appends deletes for them.
//!
//! `polling.rs` is its loop, and `trust.rs` decides what each inspection's findings cost.

mod polling;
mod trust;

pub use polling::InspectionLoop;
pub use trust::TrustTracker;
