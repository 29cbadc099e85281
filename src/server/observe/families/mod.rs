//! `stats families`: figures for groups of keys that look alike, such as `user:*`.
//!
//! `name.rs` finds a key's family, and `table.rs` bounds their number. `sampler.rs` counts hits,
//! misses and evictions as they happen. `census.rs` counts items only when it is asked, so that a
//! write pays nothing.

mod census;
mod name;
mod sampler;
mod table;

pub use census::Census;
pub use sampler::FamilySampler;
pub use table::{FamilyTable, Figure};
