//! The application's library. Each client is a `crate::router` with tokio's sockets.
//!
//! The calls are in `commands.rs`, `look_aside.rs`, `tags/` and `write.rs`. Each puts jobs in
//! `queue.rs`.
//! One task, `driver.rs`, submits all that are ready together, and joins the router to `streams.rs`
//! and `datagrams.rs`. Another, `reload.rs`, keeps the topology up to date.
//! Only `catch_up.rs` has connections of its own.

mod builder;
mod catch_up;
mod clock;
mod commands;
mod datagrams;
mod driver;
mod encryption;
mod error;
mod events;
mod handle;
mod look_aside;
mod queue;
mod reload;
mod single_flight;
mod stats;
mod streams;
mod tags;
mod write;

pub use builder::Builder;
pub use commands::Version;
pub use error::Error;
pub use handle::Client;
pub use look_aside::{Fill, Source};
pub use stats::Stats;
pub use tags::Dependencies;
#[cfg(feature = "server")]
pub(crate) use tags::format as tag_format;
pub use write::Write;
