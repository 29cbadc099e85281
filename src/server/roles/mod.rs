//! What a process does besides keeping items: it may be a router, and it may follow a database.
//!
//! Each role joins a library, `crate::router` or `crate::invalidation`, to files, threads and flags.

mod pipeline;
mod planner;
mod rates;
mod router;
pub mod totals;

pub use pipeline::{PipelineHost, dry_run};
pub use planner::Planner;
pub use router::{Role, RouterFiles, RouterRole, load_topology};
