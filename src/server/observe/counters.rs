//! Event counts. Each core has its own, so counting is a plain add.

use std::array;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use crate::base::counts::counts;
use crate::store::{CLASS_COUNT, Class};

counts! {
    /// A new line here is a new stat, and with the part after `=>` a new metric.
    Counter {
        GetMisses "get_misses" => "get_misses_total" "Keys that were read and not found",
        ExpiredGets "get_expired",
        FlushedGets "get_flushed",
        GetsByOwner "get_forwarded",
        Flushes "cmd_flush" => "flushes_total" "Flushes",
        PrefixDeletes "cmd_delete_prefix" => "prefix_deletes_total" "Deletes of a prefix",
        DeleteMisses "delete_misses" => "delete_misses_total" "Deletes that found none",
        IncrementMisses "incr_misses",
        DecrementMisses "decr_misses",
        CasMisses "cas_misses",
        TouchMisses "touch_misses",
        ItemsStored "total_items",
        StoresTooLarge "store_too_large" => "stores_too_large_total" "Stores that were refused for the limit of -I",
        StoresWithoutMemory "store_no_memory" => "stores_without_memory_total" "Stores that were refused for lack of memory",
        LeasesGiven "leases_given" => "leases_total" "Tokens that were given",
        HotMisses "lease_hot_misses" => "lease_hot_misses_total" "Misses that were told to wait for another client's fill",
        StaleValuesServed "lease_stale_served" => "lease_stale_values_total" "Deleted values that were shown with a miss",
        LeaseFillsRefused "lease_fills_refused" => "lease_refused_fills_total" "Fills whose token was void",
        GuardedMisses "guarded_misses",
        GuardedFillsDropped "guarded_fills_dropped" => "guarded_dropped_fills_total" "Fills of guarded keys that were dropped",
        LagMisses "lag_misses" => "lag_misses_total" "Gets that missed because their value may be stale",
        CatchUps "cmd_catch_up" => "catch_ups_total" "Commands that wait for the deletes of earlier commits",
        CatchUpTimeouts "catch_up_timeouts" => "catch_up_timeouts_total" "Those that ran out of time",
        CatchUpErrors "catch_up_errors" => "catch_up_errors_total" "Those that were answered with an error",
        AddsHeldOff "adds_held_off" => "held_off_adds_total" "Adds that a hold-off refused",
        BytesRead "bytes_read" => "received_bytes_total" "Input from clients, without TLS",
        BytesWritten "bytes_written" => "sent_bytes_total" "Output to clients, without TLS",
        Connections "total_connections" => "accepted_connections_total" "Connections that were admitted",
        RejectedConnections "rejected_connections" => "rejected_connections_total" "Connections that were refused for the limit of -c",
        AcceptPauses "listen_disabled_num" => "accept_pauses_total" "Times that new connections had to wait",
        IdleKicks "idle_kicks",
        Yields "conn_yields",
        Logins "auth_cmds" => "logins_total" "Attempts to log in",
        FailedLogins "auth_errors" => "failed_logins_total" "Attempts with a wrong user or password",
        FailedHandshakes "ssl_handshake_errors" => "tls_handshake_errors_total" "TLS handshakes that failed",
        TlsErrors "ssl_proto_errors",
    }
}

counts! {
    /// Counted for each size class.
    ClassCounter {
        GetHits "get_hits" => "get_hits_total" "Keys that were read and found",
        Sets "cmd_set" => "stores_total" "Commands that store a value",
        DeleteHits "delete_hits" => "delete_hits_total" "Deletes that found an item",
        IncrementHits "incr_hits",
        DecrementHits "decr_hits",
        CasHits "cas_hits",
        CasMismatches "cas_badval",
        TouchHits "touch_hits",
    }
}

/// One core's counts. Only that core may add to them.
pub struct Counters {
    plain: [AtomicU64; Counter::ALL.len()],
    by_class: [[AtomicU64; ClassCounter::ALL.len()]; CLASS_COUNT],
}

impl Default for Counters {
    fn default() -> Self {
        Self {
            plain: array::from_fn(|_| Default::default()),
            by_class: array::from_fn(|_| Default::default()),
        }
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
