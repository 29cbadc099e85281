//! The memory format: what lies where in the mapping, and how another process takes it over.
//!
//! The mapping can outlive the process, so it holds offsets and no pointers. A change to what it
//! stores needs a new [`header::FORMAT_VERSION`].

pub mod bits;
pub mod header;
pub mod item;
pub mod layout;
pub mod mapping;
pub mod recovery;
