//! The thread that reads the database's log, and appends each commit's deletes to the journal.
//!
//! `reader.rs` is its loop, `barrier.rs` its wait for a commit to be visible, `lookups.rs` its
//! queries for dependent rows, and `retries.rs` its backoff after a failure.

mod barrier;
mod lookups;
mod reader;
mod retries;

pub use reader::{Follower, first_position};
