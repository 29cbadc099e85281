//! The slab allocator.
//!
//! Shards draw pages from one shared pool, each up to its quota. A shard's slabs cut each page into
//! chunks of one size class, and an item takes one chunk or several.

pub mod chunk;
pub mod class;
pub mod page_list;
pub mod pool;
pub mod quota;
pub mod slabs;
