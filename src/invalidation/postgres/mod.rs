//! PostgreSQL's logical replication.
//!
//! - `replication.rs` is the source. `slot.rs` finds where it resumes, and `changes.rs` decodes it.
//!   `log_end.rs` finds how far `catch_up` has to read.
//! - `inspector.rs` checks `settings.rs` and reads `schema.rs`. `publishing.rs` decides whether the
//!   log has a table's changes, and `shape.rs` whether the table has changed unlogged.
//!   `tables.rs` finds the tables.
//! - `lookup.rs` runs the templates' queries.

mod changes;
mod connection;
mod inspector;
mod log_end;
mod lookup;
#[cfg(any(test, feature = "testing"))]
#[cfg_attr(not(feature = "testing"), allow(dead_code))]
pub mod offline;
mod publishing;
mod replication;
mod schema;
mod settings;
mod shape;
mod slot;
mod tables;

pub use replication::ReplicationSlot;
