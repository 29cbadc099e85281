//! The binary log of MySQL or MariaDB, read as a replica reads it.
//!
//! - `binlog.rs` is the source. `start.rs`, `log_end.rs` and `dump.rs` open its stream, and
//!   `visibility.rs` finds what MariaDB's readers can see. `role.rs` tells a replica.
//! - `events.rs` decodes the stream: row events through `rows.rs` and `columns.rs`, and statements
//!   through `statement.rs` and `alter.rs`.
//! - `inspector.rs` checks `settings.rs`, and lists the tables through `wildcards.rs`. It checks
//!   each one's definition (`targets.rs`, `table.rs`, `key_columns.rs`, `cascades.rs`) and
//!   `activity.rs`, and shares its results with the decoder in `catalog.rs`.
//! - `lookup.rs` runs the templates' queries.

mod activity;
mod alter;
mod binlog;
mod cascades;
mod catalog;
mod column_type;
mod columns;
mod commit;
mod compression;
mod connection;
mod dump;
mod events;
mod files;
mod gtid;
mod inspector;
mod key_columns;
mod log_end;
mod lookup;
#[cfg(any(test, feature = "testing"))]
#[cfg_attr(not(feature = "testing"), allow(dead_code))]
pub mod offline;
mod packed;
mod role;
mod rows;
mod settings;
mod start;
mod statement;
mod table;
mod targets;
#[cfg(test)]
mod tests;
mod tokens;
mod visibility;
mod wildcards;

pub use binlog::Binlog;
