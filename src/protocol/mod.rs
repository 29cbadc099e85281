//! Bytes to requests, and replies to bytes. Nothing here knows the store.

mod reply;
mod request;
pub mod text;
pub mod udp;

pub use reply::{Failure, Hit, Reply};
pub use request::{
    Command, Direction, Exptime, ItemLimit, MAX_KEY_BYTES, Request, StatsGroup, StoreMode,
};

/// What `version` answers. Clients parse it, and some reject any other form.
pub const MEMCACHED_VERSION: &str = "1.6.45";
