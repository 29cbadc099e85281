//! The server: joins protocol, store, router and drivers.
//!
//! A get goes from `worker/turn/` through `worker/connections/` to `engine/session/`, which parses
//! it, has `engine/executor/read.rs` read the store, and queues the reply.
//!
//! Each module imports only those before it in this order: `config`, `error`, `mailbox`, `security`,
//! `roles`, `observe`, `engine`, `handoff`, `worker`, `process`.

mod config;
mod engine;
mod error;
mod handoff;
mod mailbox;
pub mod observe;
pub mod process;
mod roles;
mod security;
#[cfg(test)]
mod tests;
mod worker;

pub use config::{CredentialOptions, McrouterFlags, Options, Settings, duration};
pub use error::StartError;
pub use process::serve;
pub use roles::{Planner, RouterFiles, dry_run, load_topology};
pub use security::{BackendCredentials, Security};
