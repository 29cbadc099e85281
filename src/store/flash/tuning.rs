//! The settings of the flash tier that can change while it runs.

use crate::store::format::item::ItemHeader;

/// What memcached adds to a key and a value when it compares them with `ext_item_size`.
pub(super) const MEMCACHED_OVERHEAD_BYTES: usize = 59;
/// A stub would save little of a shorter value.
pub(super) const MIN_VALUE_BYTES: usize = 32;

/// They have the names of memcached's `ext_*` options.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct FlashTuning {
    /// Only a larger item goes to flash, by memcached's measure of its size.
    pub item_size: u32,
    /// An item that has been idle for so many seconds goes even if memory is not short.
    pub item_age: Option<u32>,
    /// A value comes back into memory never at 0, with every read at 1, and otherwise if it is
    /// read often.
    pub recache_rate: u32,
    /// An extent is compacted only if at most this part of it is live.
    pub max_frag: f64,
}

impl Default for FlashTuning {
    fn default() -> Self {
        Self { item_size: 512, item_age: None, recache_rate: 2000, max_frag: 0.8 }
    }
}

impl FlashTuning {
    /// Whether the item has a value in memory that is large enough to go to flash.
    pub(in crate::store) fn admits(&self, header: ItemHeader) -> bool {
        let bytes = header.key_bytes() + header.value_bytes() + MEMCACHED_OVERHEAD_BYTES;
        bytes > self.item_size as usize
            && !header.is_stub()
            && header.value_bytes() >= MIN_VALUE_BYTES
    }
}
