//! memcached's text protocol, and mcrouter's lease commands.

mod admin;
mod encode;
mod line;
mod listing;
mod parser;
mod short_hit;

pub use admin::stats;
pub use encode::{encode, encode_hit};
pub use listing::{escaped, printable, url_encoded};
pub use parser::{MAX_GET_BYTES, Parser};
