//! The client's counters.

/// What a client and its clones have done.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Stats {
    pub hits: u64,
    /// With those of the next two.
    pub misses: u64,
    /// Keys that missed because a datagram was lost, late, doubled or out of order.
    pub lost: u64,
    /// Keys that missed because their server did not answer.
    pub failed: u64,
    /// Keys that were given to loaders.
    pub loads: u64,
    /// Those of them that a marker sent to the master.
    pub marked_loads: u64,
}
