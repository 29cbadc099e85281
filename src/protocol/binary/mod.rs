//! memcached's binary protocol: a header of 24 big-endian bytes, and then
//! extras, key and value.

mod encode;
mod header;
mod parser;

pub use encode::{encode, form_of_reply};
pub use header::{
    AUTHENTICATE, HEADER_BYTES, Header, LIST_MECHANISMS, REQUEST_MAGIC, VERSION, key_of,
};
pub use parser::Parser;
