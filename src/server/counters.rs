//! Event counts. Each core has its own, so counting is a plain add.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

macro_rules! counters {
    ($($counter:ident $name:literal,)+) => {
        #[derive(Clone, Copy)]
        pub enum Counter { $($counter,)+ }

        impl Counter {
            /// Each with its name in `stats`.
            pub const ALL: &[(Self, &str)] = &[$((Self::$counter, $name),)+];
        }
    };
}

counters! {
    GetHits "get_hits",
    GetMisses "get_misses",
    GetsByOwner "get_forwarded",
    Sets "cmd_set",
    Flushes "cmd_flush",
    DeleteHits "delete_hits",
    DeleteMisses "delete_misses",
    IncrementHits "incr_hits",
    IncrementMisses "incr_misses",
    DecrementHits "decr_hits",
    DecrementMisses "decr_misses",
    CasHits "cas_hits",
    CasMisses "cas_misses",
    CasMismatches "cas_badval",
    TouchHits "touch_hits",
    TouchMisses "touch_misses",
    ItemsStored "total_items",
    StoresTooLarge "store_too_large",
    StoresWithoutMemory "store_no_memory",
    BytesRead "bytes_read",
    BytesWritten "bytes_written",
    Connections "total_connections",
    RejectedConnections "rejected_connections",
    AcceptPauses "listen_disabled_num",
    Yields "conn_yields",
}

pub struct Counters([AtomicU64; Counter::ALL.len()]);

impl Default for Counters {
    fn default() -> Self {
        Self(std::array::from_fn(|_| AtomicU64::new(0)))
    }
}

impl Counters {
    /// Only for the core that they belong to.
    #[inline]
    pub fn add(&self, counter: Counter, amount: usize) {
        self.0[counter as usize].store(self.get(counter) + amount as u64, Relaxed);
    }

    #[inline]
    pub fn count(&self, counter: Counter) {
        self.add(counter, 1);
    }

    #[inline]
    pub fn get(&self, counter: Counter) -> u64 {
        self.0[counter as usize].load(Relaxed)
    }
}
