//! How much memory the buffers outside the mapping may take, which follows `-m`.

use crate::io::DriverSizes;

const MIN_TOTAL_BYTES: usize = 3 << 20;
/// A core's rings, stacks and tables come out of the total first.
const FIXED_CORE_BYTES: usize = 256 << 10;
/// Less would slow small requests down, and more would speed nothing up.
const MIN_CORE_BYTES: usize = 8 << 10;
const MAX_CORE_BYTES: usize = 8 << 20;

/// The parts of one total.
#[derive(Clone, Copy, Debug)]
pub struct BufferSizes {
    /// For the process: of each share and each gate of the engine's budget, and of free heap.
    pub share_bytes: usize,
    /// For the process: of replies that a router holds beyond the budget, in place of fetching them again.
    pub unread_bytes: usize,
    /// For each core: of its receive buffers, of its spare buffers for replies, and of its copy of an item.
    pub pool_bytes: usize,
    /// For each core: of each other kind of buffer that it keeps between turns.
    pub spare_bytes: usize,
}

impl BufferSizes {
    /// A router seldom has items of its own, so it may use much more of `-m`.
    pub fn new(memory_bytes: usize, cores: usize, is_router: bool) -> Self {
        let total = memory_bytes / if is_router { 4 } else { 32 };
        let total = total.saturating_sub(cores * FIXED_CORE_BYTES).max(MIN_TOTAL_BYTES);
        let for_each_core =
            |bytes: usize| (bytes / cores.max(1)).clamp(MIN_CORE_BYTES, MAX_CORE_BYTES);
        Self {
            share_bytes: total / 8,
            unread_bytes: (memory_bytes / 4 * 3).max(MIN_TOTAL_BYTES),
            // A small cache needs most of its total for what is in transit.
            pool_bytes: for_each_core((total - MIN_TOTAL_BYTES / 3) / 4),
            spare_bytes: for_each_core((total - MIN_TOTAL_BYTES * 3 / 4) / 6),
        }
    }

    pub fn of_driver(&self) -> DriverSizes {
        DriverSizes { receive_bytes: self.pool_bytes, pool_bytes: self.spare_bytes }
    }
}
