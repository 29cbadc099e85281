//! The slab allocator.
//!
//! Shards draw pages from one shared pool, each up to its quota. A shard's slabs cut each page into
//! chunks of one size class, and an item takes one chunk or several.

pub(super) mod chunk;
pub(super) mod class;
pub(super) mod page_list;
pub(super) mod pool;
pub(super) mod quota;
pub(super) mod slabs;
