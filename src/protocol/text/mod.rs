//! memcached's text protocol.

mod admin;
mod encode;
mod line;
mod parser;
mod tokens;

#[cfg(test)]
mod tests;

pub use encode::encode;
pub use parser::Parser;
