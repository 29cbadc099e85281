//! The client of lookaside, a memcached-compatible cache. It works with memcached too.
//!
//! ```
//! use std::time::Duration;
//!
//! # async fn read_name_from_database(_id: u32) -> Result<Vec<u8>, lookaside::Error> { Ok("Ada".into()) }
//! # #[tokio::main(flavor = "current_thread")]
//! # async fn main() -> Result<(), Box<dyn std::error::Error>> {
//! # let unused = std::net::TcpListener::bind("127.0.0.1:0")?.local_addr()?.to_string();
//! # let servers = [unused];
//! // let servers = ["10.0.1.1:11211", "10.0.1.2:11211"];
//! let cache = lookaside::Client::connect(servers).await?;
//!
//! // On a miss one caller loads, and its value is stored unless the key is deleted meanwhile.
//! let name = cache.get_or_load("user:1", Duration::from_secs(600), |_| read_name_from_database(1)).await?;
//! assert_eq!(name, b"Ada");
//! # Ok(())
//! # }
//! ```
//!
//! Start with [`Client`]. Use [`Builder`] for a deployment file, and [`Write`] to change the
//! database. With `default-features = false`, none of the server is built. The feature `tls`
//! then adds TLS, and needs a C compiler.

mod client;
#[cfg(feature = "server")]
mod invalidation;
#[cfg_attr(not(feature = "server"), allow(dead_code))]
mod net;
#[cfg(feature = "server")]
mod server;

// These are public only for this package's binaries, tests and benchmarks, and are not stable.
#[doc(hidden)]
pub mod base;
#[cfg(feature = "server")]
#[doc(hidden)]
pub mod cli;
#[cfg(feature = "server")]
#[doc(hidden)]
pub mod io;
#[cfg(all(feature = "server", feature = "testing"))]
#[doc(hidden)]
pub use invalidation::offline;
#[cfg(feature = "server")]
#[doc(hidden)]
pub use net::tls::Tls;
#[doc(hidden)]
pub mod protocol;
#[doc(hidden)]
pub mod router;
#[cfg(feature = "server")]
#[doc(hidden)]
pub mod store;
#[doc(hidden)]
pub mod topology;

/// `tests/loom.rs` compiles the lock-free protocols with loom's atomics here.
#[cfg(feature = "server")]
use std::sync::atomic;

pub use client::{Builder, Client, Dependencies, Error, Fill, Source, Stats, Version, Write};
