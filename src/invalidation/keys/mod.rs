//! Templates, which turn a changed row into keys.
//!
//! - `template.rs` has a template as a whole. `parser.rs` reads its key, and `format.rs` renders
//!   that with `field.rs`, `filter.rs` and `date.rs`.
//! - `query.rs` reads a lookup, and `dependents.rs` checks that it can miss no row.
//! - `pattern.rs` goes the other way, and tells whether a key is a template's. `coverage.rs` gives
//!   the cores the patterns of all templates.

mod coverage;
mod date;
mod dependents;
mod field;
mod filter;
mod format;
mod parser;
mod pattern;
mod query;
mod ranges;
mod records;
mod template;
#[cfg(test)]
mod tests;

pub use coverage::{Coverage, Syntaxes};
pub use dependents::{FollowedTable, incomplete_lookups, longest_chain};
pub use field::{Field, Syntax, Value};
pub use filter::Filter;
pub use format::KeyFormat;
pub use query::Query;
pub use ranges::{covers, describe, widened};
pub use records::{ARRIVAL, TIME, write_arrivals};
pub use template::Template;
