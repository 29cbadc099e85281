//! The blocking side of the network, for threads other than the cores: the one resolver, the one
//! reloader of a topology's file, TLS files, and a blocking connection to a server.

#[cfg(feature = "server")]
pub mod blocking;
#[cfg(feature = "server")]
pub mod exchange;
mod reloader;
mod resolver;
mod source;
#[cfg(feature = "tls")]
pub mod tls;
#[cfg(feature = "server")]
pub mod tls_failure;
#[cfg(feature = "server")]
pub mod unix;

#[cfg(feature = "server")]
pub use resolver::Resolver;

pub use reloader::{Reloader, Schedule};
pub use source::ConfigSource;
