//! The meta commands. They come in the text protocol's stream.

mod encode;
mod flags;
mod parse;

pub use encode::{encode, shows_value};
pub use parse::parse;
