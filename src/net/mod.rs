//! Keeps a topology up with its file and with DNS, for the router and the client alike. All of it blocks.

mod names;
mod reloader;
mod source;

#[cfg(feature = "server")]
pub use names::Names;
pub use reloader::{Reloader, Schedule};
pub use source::Source;
