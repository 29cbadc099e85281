//! What a process does besides keeping items: it may be a router, and it may follow databases.
//!
//! Each role joins a library, `crate::router` or `crate::invalidation`, to files, threads and flags.

mod catch_up;
mod databases;
mod followers;
mod pipeline;
mod planner;
mod rates;
mod router;
pub mod totals;

pub use catch_up::{CatchUps, ProgressSignal};
pub use pipeline::{PipelineHost, Replan, dry_run};
pub use planner::Planner;
pub use router::{Role, RouterFiles, RouterRole, load_topology};
