//! From a client's bytes to its replies, with no process, socket or clock.
//!
//! A [`Session`] parses one client's requests and keeps their replies in order. Its [`Dispatch`] says
//! where a request about a key goes: [`Cache`] to the store, through `executor/` or the owner's mailbox,
//! and [`Forwarder`] to the router. [`Engine`] is what the sessions of one core have in common.

mod budget;
mod context;
mod dump;
mod executor;
mod guards;
mod key_rules;
mod parts;
mod replies;
mod session;
mod snapshot;

pub use budget::{Budget, GateKind, Permit};
pub use context::Engine;
pub use key_rules::CoreKeyRules;
pub use parts::{Admin, EngineParts};
pub use session::{Cache, Dispatch, Forwarder, Need, Pause, Session};
pub use snapshot::SessionSnapshot;
