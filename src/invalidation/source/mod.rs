//! What the pipeline needs of any database: its log (`log.rs`), and inspections that say whether
//! the log can be trusted (`inspection.rs`). `mysql/` and `postgres/` implement both.

mod inspection;
mod log;
mod position;
#[cfg(any(test, feature = "testing"))]
#[cfg_attr(not(feature = "testing"), allow(dead_code))]
pub mod samples;
mod transaction;

pub use inspection::{Finding, Inspection, Inspector};
pub use log::{CatalogOf, Commit, Source, Start};
pub use position::{Coordinates, MysqlPosition, Position, PostgresPosition};
pub use transaction::{Image, TransactionKeys};
