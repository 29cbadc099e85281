//! The network, for threads other than the cores: the one resolver, the one reloader of a
//! topology's file, TLS files, a blocking connection to a server, and those for `catch_up`.

#[cfg(feature = "server")]
pub mod blocking;
pub mod catch_up;
#[cfg(feature = "server")]
pub mod exchange;
mod fingerprint;
mod imports;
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
