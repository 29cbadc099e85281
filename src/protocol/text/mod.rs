//! memcached's text protocol, and mcrouter's lease commands.

mod admin;
mod encode;
mod line;
mod listing;
mod parser;
pub(super) mod short_hit;

pub use admin::stats;
pub use encode::encode;
pub use listing::{escaped, printable, url_encoded};
pub use parser::{MAX_GET_BYTES, Parser};
