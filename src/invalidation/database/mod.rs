//! Where the database is and how to log in. No error or text that leaves here has the password.
//!
//! `url.rs` splits a URL, and `parameters.rs` turns its parts into the [`Database`] of `config.rs`.
//! `connect.rs` picks a server and starts TLS, and `verifier.rs` checks the server's certificate.

mod certificate;
mod config;
mod connect;
mod parameters;
mod server;
#[cfg(test)]
mod tests;
mod unsupported;
mod url;
mod verifier;

pub use certificate::end_point_hash;
pub use config::{ChannelBinding, Database, Family, TargetSessionAttrs};
pub use server::Server;
pub use unsupported::{behind_pooler, too_old, version_numbers};
