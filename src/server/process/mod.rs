//! The process around the cores: its start, its signals and its sockets.
//!
//! `startup.rs` has the order of the start. `supervisor.rs` is what the main thread does afterwards.

mod announce;
pub mod daemon;
mod hooks;
mod limits;
mod prefault;
mod signals;
mod sockets;
mod startup;
mod supervisor;
mod user;

pub use startup::serve;
