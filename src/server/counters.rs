//! Event counts. Each core has its own, so counting is a plain add.

use std::array;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use crate::counts::counts;
use crate::store::{CLASS_COUNT, Class};

counts! {
    Counter {
        GetMisses "get_misses",
        GetsByOwner "get_forwarded",
        Flushes "cmd_flush",
        PrefixDeletes "cmd_delete_prefix",
        DeleteMisses "delete_misses",
        IncrementMisses "incr_misses",
        DecrementMisses "decr_misses",
        CasMisses "cas_misses",
        TouchMisses "touch_misses",
        ItemsStored "total_items",
        StoresTooLarge "store_too_large",
        StoresWithoutMemory "store_no_memory",
        LeasesGiven "leases_given",
        HotMisses "lease_hot_misses",
        StaleValuesServed "lease_stale_served",
        LeaseFillsRefused "lease_fills_refused",
        GuardedMisses "guarded_misses",
        GuardedFillsDropped "guarded_fills_dropped",
        LagMisses "lag_misses",
        AddsHeldOff "adds_held_off",
        BytesRead "bytes_read",
        BytesWritten "bytes_written",
        Connections "total_connections",
        RejectedConnections "rejected_connections",
        AcceptPauses "listen_disabled_num",
        IdleKicks "idle_kicks",
        Yields "conn_yields",
        Logins "auth_cmds",
        FailedLogins "auth_errors",
        FailedHandshakes "ssl_handshake_errors",
        TlsErrors "ssl_proto_errors",
    }
}

counts! {
    /// Counted for each size class.
    ClassCounter {
        GetHits "get_hits",
        Sets "cmd_set",
        DeleteHits "delete_hits",
        IncrementHits "incr_hits",
        DecrementHits "decr_hits",
        CasHits "cas_hits",
        CasMismatches "cas_badval",
        TouchHits "touch_hits",
    }
}

/// Only the core that they belong to may count.
pub struct Counters {
    plain: [AtomicU64; Counter::ALL.len()],
    by_class: [[AtomicU64; ClassCounter::ALL.len()]; CLASS_COUNT],
}

impl Default for Counters {
    fn default() -> Self {
        Self { plain: Default::default(), by_class: array::from_fn(|_| Default::default()) }
    }
}

impl Counters {
    #[inline]
    pub fn add(&self, counter: Counter, amount: usize) {
        self.plain[counter as usize].store(self.get(counter) + amount as u64, Relaxed);
    }

    #[inline]
    pub fn count(&self, counter: Counter) {
        self.add(counter, 1);
    }

    #[inline]
    pub fn get(&self, counter: Counter) -> u64 {
        self.plain[counter as usize].load(Relaxed)
    }

    #[inline]
    pub fn count_in(&self, class: Class, counter: ClassCounter) {
        self.by_class[class.index()][counter as usize]
            .store(self.get_in(class, counter) + 1, Relaxed);
    }

    #[inline]
    pub fn get_in(&self, class: Class, counter: ClassCounter) -> u64 {
        self.by_class[class.index()][counter as usize].load(Relaxed)
    }
}
