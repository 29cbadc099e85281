//! The settings of the routes that spare a server some of its requests.

/// A token bucket, for one core.
#[derive(Clone, Copy, Debug)]
pub struct RateLimit {
    pub per_second: f64,
    pub burst: f64,
}

/// While a server's hit rate is low, it gets only a part of its reads.
#[derive(Clone, Copy, Debug)]
pub struct SlowWarmUp {
    /// The warm-up begins below this hit rate.
    pub begins_below: f64,
    /// It ends at this one.
    pub ends_at: f64,
    /// The server's part of the reads is `start + step * hit rate`.
    pub start: f64,
    pub step: f64,
    /// A server that has answered fewer requests counts as warm.
    pub min_requests: u64,
}
