//! The settings of the flash tier that can change while it runs.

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
