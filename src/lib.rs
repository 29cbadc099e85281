//! A thread-per-core, io_uring, memcached-compatible cache.
//!
//! The modules are public only for this package's binaries, tests and
//! benchmarks. They are not a stable interface.

mod debt;
mod directory;
#[doc(hidden)]
pub mod io;
mod pipeline;
#[doc(hidden)]
pub mod protocol;
#[doc(hidden)]
pub mod router;
mod sabotage;
#[doc(hidden)]
pub mod server;
#[doc(hidden)]
pub mod store;
#[doc(hidden)]
pub mod topology;

/// `tests/loom.rs` compiles the lock-free protocols with loom's atomics here.
use std::sync::atomic;
