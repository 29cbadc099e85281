//! Templates, which turn a changed row into keys.
//!
//! `template.rs` parses and renders one. `pattern.rs` goes the other way, and tells whether a key
//! is a template's. `coverage.rs` gives the cores the patterns of all templates.

mod coverage;
mod pattern;
mod ranges;
mod records;
mod template;

pub use coverage::{Coverage, Syntaxes};
pub use ranges::describe;
pub use records::{ARRIVAL, TIME, write_arrivals};
pub use template::{Field, Filter, Syntax, Template, Value};
