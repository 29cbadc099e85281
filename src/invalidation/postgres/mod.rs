//! PostgreSQL's logical replication.
//!
//! - `replication.rs` is the source. `slot.rs` finds where it resumes, and `changes.rs` decodes it.
//!   `log_end.rs` finds how far `catch_up` has to read.
//! - `inspector.rs` checks `settings.rs` and reads `schema.rs`. `publishing.rs` decides whether the
//!   log has a table's changes, and `shape.rs` whether the table has changed unlogged.

mod changes;
mod connection;
mod inspector;
mod log_end;
#[cfg(any(test, feature = "testing"))]
#[cfg_attr(not(feature = "testing"), allow(dead_code))]
pub mod offline;
mod publishing;
mod replication;
mod schema;
mod settings;
mod shape;
mod slot;

pub use replication::ReplicationSlot;
