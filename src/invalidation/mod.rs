//! The invalidation pipeline, which deletes keys as a database commits.
//!
//! ```text
//! database's log ──> follower ──┐               ┌──> sender ──> this cache, or a lane's router
//!                               ├──> journal ───┤
//! its catalogs ───> inspection ─┘               └──> sender ──> the same again, after a delay
//! ```
//!
//! Whatever came after the last checkpoint is done again, so a delete may be made twice.
//! Each row of the table imports only from the rows below it.
//!
//! | Part | Job |
//! |---|---|
//! | `pipelines.rs` | One pipeline for each followed database |
//! | `pipeline.rs`, `dry_run.rs`, `preflight.rs` | The entry points: run, print, or only check |
//! | `mysql/`, `postgres/` | Implement `source/`; `dispatch.rs` picks one |
//! | `follower/` | Reads the log, and holds each commit until readers can see it |
//! | `inspection/` | Looks for changes that the log does not show |
//! | `senders/` | Deliver the journal's deletes |
//! | `monitor/` | Reports deletes that are late or have no effect |
//! | `journal/` | The deletes on disk, the checkpoint, and the state that the threads share |
//! | `source/` | What the pipeline needs of any database |
//! | `config.rs`, `status.rs`, `access.rs` | The server's settings, view, and connections to caches |
//! | `catch_up.rs` | The tickets of the callers who wait for their commits' deletes |
//! | `name.rs` | The databases' names, and which of them a template belongs to |
//! | `keys/` | Templates, and the keys that they cover |
//! | `database/` | URLs, hosts and TLS |

mod access;
mod catch_up;
mod config;
mod database;
mod dispatch;
mod dry_run;
mod error;
mod follower;
mod inspection;
mod journal;
mod keys;
mod lag_report;
mod listing;
mod monitor;
mod mysql;
mod name;
#[cfg(any(test, feature = "testing"))]
#[cfg_attr(not(feature = "testing"), allow(dead_code))]
pub mod offline;
mod pipeline;
mod pipelines;
mod postgres;
mod preflight;
mod senders;
mod source;
mod status;
mod threads;

pub use access::Access;
pub use config::{PipelinePlan, SourceConfig, StatementKeys};
pub use database::Database;
pub use dry_run::dry_run;
pub use error::FollowError;
pub use journal::{LaneReport, StartConditions, Storage};
pub use keys::{Coverage, Template};
pub use lag_report::LagReport;
pub use monitor::DEADLINES;
pub use name::{DatabaseName, DatabaseTemplate};
pub use pipeline::Pipeline;
pub use pipelines::{PipelineList, Pipelines};
pub use preflight::{check_database, check_templates};
pub use status::{PipelineCounter, PipelineStatus, TemplateCounts};
