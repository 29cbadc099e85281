//! What the server shows of itself: `stats`, `/metrics`, `watch`, hot keys, key families and the log.
//!
//! The cores write into [`Telemetry`]. `stats/table.rs` makes one table of it, for `stats` and `/metrics` alike.

mod connection_info;
mod counters;
mod families;
mod hot_keys;
pub mod logging;
pub mod metrics;
pub mod prefix_counts;
mod stats;
mod telemetry;
mod watch;

pub use connection_info::ConnectionInfo;
pub use counters::{ClassCounter, Counter, Counters};
pub use families::{Census, FamilySampler, Figure};
pub use hot_keys::Sampler;
pub use prefix_counts::{KeyUse, PrefixCounts};
pub use stats::{Listening, StatSources};
pub use telemetry::{CoreTelemetry, Telemetry};
pub use watch::{Subscription, Watchers};
