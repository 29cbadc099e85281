//! The client's counters.

/// What a client and its clones have done.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Stats {
    pub hits: u64,
    /// All misses, including `lost` and `failed`.
    pub misses: u64,
    /// Keys that missed because a datagram was lost, late, doubled or out of order.
    pub lost: u64,
    /// Keys that missed because their server did not answer.
    pub failed: u64,
    /// Keys that were given to loaders.
    pub loads: u64,
    /// The `loads` that a marker sent to the master.
    pub marked_loads: u64,
}
