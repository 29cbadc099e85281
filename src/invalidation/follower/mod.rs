//! The thread that reads the database's log, and appends each commit's deletes to the journal.
//!
//! `reader.rs` is its loop, `barrier.rs` its wait for a commit to be visible, and `retries.rs` its
//! backoff after a failure. `catch_up.rs` finds the end of the log for callers who wait for it.
//! `lookups.rs` asks for dependent rows, and `confirmation.rs` waits for the commits that those saw.

mod barrier;
mod catch_up;
mod confirmation;
mod lookups;
mod reader;
mod retries;

pub use reader::{Follower, first_position};
