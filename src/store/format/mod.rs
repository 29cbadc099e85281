//! The memory format: what lies where in the mapping, and how another process takes it over.
//!
//! The mapping can outlive the process, so it holds offsets and no pointers. A change to what it
//! stores needs a new [`header::FORMAT_VERSION`].

pub(super) mod bits;
pub(super) mod extents;
pub(super) mod header;
pub(super) mod item;
pub(super) mod layout;
pub(super) mod mapping;
pub(super) mod page_sizes;
pub(super) mod pinned;
pub(super) mod pointer;
pub(super) mod recovery;
