//! One core's event loop, which joins the engine to a driver.
//!
//! `turn/` is the loop. It passes the driver's events to `acceptor.rs`, `connections/` and
//! `datagrams.rs`. A router's cores also have `links.rs`, their connections to servers.

mod acceptor;
mod connections;
mod datagrams;
mod flash;
mod links;
mod role;
mod turn;

pub use role::RouterCore;
pub use turn::{CoreSockets, Worker, WorkerParts};
