//! Values that miss once any of their tags is deleted. `docs/tags.md` has the format and the steps.

mod dependencies;
pub(crate) mod format;
mod generations;
mod look_aside;

pub use dependencies::Dependencies;
