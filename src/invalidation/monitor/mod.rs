//! Reports on the pipeline, and changes nothing.
//!
//! `sampler.rs` checks that deletes take effect, `mismatch.rs` that templates give the
//! application's keys, and `lag.rs` logs when lag makes keys miss.

mod lag;
mod mismatch;
mod sampler;

pub use lag::log_misses;
pub use mismatch::warn_of_mismatches;
pub use sampler::{DEADLINES, Monitor};
