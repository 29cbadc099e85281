//! The threads that deliver the journal's deletes: one for each lane, and one for each of its
//! repeats. A lane is one destination, such as a cluster, and any of its routers will do.
//!
//! `sender.rs` is the loop. `ranges.rs` paces prefix deletes and flushes, `purge.rs` carries out
//! the prefix deletes that a router refuses, and `markers.rs` clears the markers of writes.
//! `origins.rs` says for each delete which table's change it is for.

mod context;
mod markers;
mod origins;
mod purge;
mod ranges;
mod sender;

pub use context::RunContext;
pub use purge::Purger;
pub use sender::Sender;
