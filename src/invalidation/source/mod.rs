//! What the pipeline needs of any database: its log (`log.rs`), inspections that say whether the
//! log can be trusted (`inspection.rs`), and lookups (`lookup.rs`). `mysql/` and `postgres/`
//! implement all three.

mod inspection;
mod log;
mod lookup;
mod position;
#[cfg(any(test, feature = "testing"))]
#[cfg_attr(not(feature = "testing"), allow(dead_code))]
pub mod samples;
mod transaction;
mod wildcards;

pub use inspection::{Finding, Inspection, Inspector};
pub use log::{CatalogOf, Commit, Source, Start};
pub use lookup::{
    Binding, Found, LOOKUP_TIMEOUT, LookupChecker, LookupConnection, Parameter, PendingLookup,
    PendingLookups, batched_sql,
};
pub use position::{Coordinates, MysqlPosition, Position, PostgresPosition};
pub use transaction::{Image, TransactionKeys};
pub use wildcards::{MAX_MATCHED_TABLES, bind, common_syntaxes, note_made_and_dropped, shape_name};
