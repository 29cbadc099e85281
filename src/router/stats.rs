//! What one core's router has done. Only that core counts; any may read.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use crate::base::counts::counts;
use crate::base::histogram::Histogram;
use crate::protocol::{Command, Direction, Fetch, Reply, StoreCommand, StoreMode};

counts! {
    /// What a router counts. The names that memcached has mean what they mean there.
    RouterCounter {
        Gets "cmd_get",
        GetHits "get_hits",
        GetMisses "get_misses",
        Sets "cmd_set",
        Touches "cmd_touch",
        TouchHits "touch_hits",
        TouchMisses "touch_misses",
        DeleteHits "delete_hits",
        DeleteMisses "delete_misses",
        IncrementHits "incr_hits",
        IncrementMisses "incr_misses",
        DecrementHits "decr_hits",
        DecrementMisses "decr_misses",
        CasHits "cas_hits",
        CasMisses "cas_misses",
        CasMismatches "cas_badval",
        Flushes "cmd_flush",
        PrefixDeletes "cmd_delete_prefix",
        TooLarge "store_too_large",
        GuardedMisses "guarded_misses",
        GuardedFillsDropped "guarded_fills_dropped",
        LagMisses "lag_misses",
        FailedGets "router_failed_gets" => "router_failed_gets_total" "Gets that no server answered",
        FailedUpdates "router_failed_updates" => "router_failed_updates_total" "Updates that no server answered",
        Failovers "router_failovers" => "router_failovers_total" "Requests that went on to a gutter or another replica",
        Spooled "router_spooled" => "router_spooled_deletes_total" "Deletes that were kept for a server that missed them",
        Relayed "router_relayed" => "router_relayed_deletes_total" "Deletes that another router made for this one",
        Copies "router_copies" => "router_copies_total" "Items that were copied to a replica, or to a key's new server",
        WarmUpCopies "router_warm_up_copies" => "router_warm_up_copies_total" "Items that were copied from a warm cluster",
        WarmUpRefusals "router_warm_up_refusals",
    }
}

/// One core's counters. They share no cache line with another core's.
#[derive(Default)]
#[repr(align(128))]
pub struct RouterStats {
    counts: [AtomicU64; RouterCounter::ALL.len()],
    window: AtomicU64,
    /// From a request to its server's reply.
    pub latency: Histogram,
}

impl RouterStats {
    pub fn get(&self, count: RouterCounter) -> u64 {
        self.counts[count as usize].load(Relaxed)
    }

    pub fn window(&self) -> u64 {
        self.window.load(Relaxed)
    }

    pub(super) fn set_window(&self, size: usize) {
        self.window.store(size as u64, Relaxed);
    }

    #[inline]
    pub(super) fn count(&self, count: RouterCounter) {
        self.counts[count as usize].store(self.get(count) + 1, Relaxed);
    }

    #[inline]
    pub(super) fn count_answer(&self, command: &Command, reply: &Reply) {
        let is_hit = matches!(
            reply,
            Reply::Hit(_)
                | Reply::Touched(_)
                | Reply::Deleted
                | Reply::Number(..)
                | Reply::Stored { .. }
        );
        let (total, [hits, misses]) = match command {
            Command::Touch(_) | Command::Get(Fetch { touch: Some(_), .. }) => (
                Some(RouterCounter::Touches),
                [RouterCounter::TouchHits, RouterCounter::TouchMisses],
            ),
            Command::Get(_) | Command::LeaseGet => {
                (Some(RouterCounter::Gets), [RouterCounter::GetHits, RouterCounter::GetMisses])
            }
            Command::Store(
                StoreCommand { compare: None, .. } | StoreCommand { mode: StoreMode::LeaseSet, .. },
            ) => {
                return self.count(RouterCounter::Sets);
            }
            Command::Store(_) if *reply == Reply::Exists => {
                (Some(RouterCounter::Sets), [RouterCounter::CasMismatches; 2])
            }
            Command::Store(_) => {
                (Some(RouterCounter::Sets), [RouterCounter::CasHits, RouterCounter::CasMisses])
            }
            Command::Delete(_) => (None, [RouterCounter::DeleteHits, RouterCounter::DeleteMisses]),
            Command::Arithmetic(arithmetic) if arithmetic.direction == Direction::Increment => {
                (None, [RouterCounter::IncrementHits, RouterCounter::IncrementMisses])
            }
            Command::Arithmetic(_) => {
                (None, [RouterCounter::DecrementHits, RouterCounter::DecrementMisses])
            }
            Command::FlushAll(_) => return self.count(RouterCounter::Flushes),
            Command::DeletePrefix => return self.count(RouterCounter::PrefixDeletes),
            Command::StoreTooLarge { .. } => return self.count(RouterCounter::TooLarge),
            _ => return,
        };
        total.into_iter().for_each(|total| self.count(total));
        self.count(if is_hit { hits } else { misses });
    }
}
