//! What one core's router has done. Only that core counts; any may read.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use crate::counts::counts;
use crate::histogram::Histogram;
use crate::protocol::{Command, Direction, Fetch, Reply, Store, StoreMode};

counts! {
    /// The names that memcached has mean what they mean there.
    Count {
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
        FailedGets "router_failed_gets",
        FailedUpdates "router_failed_updates",
        Failovers "router_failovers",
        Spooled "router_spooled",
        Relayed "router_relayed",
        Copies "router_copies",
        WarmUpCopies "router_warm_up_copies",
        WarmUpRefusals "router_warm_up_refusals",
    }
}

/// A cache line is not shared with another core's.
#[derive(Default)]
#[repr(align(128))]
pub struct Tally {
    counts: [AtomicU64; Count::ALL.len()],
    window: AtomicU64,
    /// From a request to its server's reply.
    pub latency: Histogram,
}

impl Tally {
    pub fn get(&self, count: Count) -> u64 {
        self.counts[count as usize].load(Relaxed)
    }

    pub fn window(&self) -> u64 {
        self.window.load(Relaxed)
    }

    pub(super) fn set_window(&self, size: usize) {
        self.window.store(size as u64, Relaxed);
    }

    #[inline]
    pub(super) fn count(&self, count: Count) {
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
            Command::Touch(_) | Command::Get(Fetch { touch: Some(_), .. }) => {
                (Some(Count::Touches), [Count::TouchHits, Count::TouchMisses])
            }
            Command::Get(_) | Command::LeaseGet => {
                (Some(Count::Gets), [Count::GetHits, Count::GetMisses])
            }
            Command::Store(
                Store { compare: None, .. } | Store { mode: StoreMode::LeaseSet, .. },
            ) => {
                return self.count(Count::Sets);
            }
            Command::Store(_) if *reply == Reply::Exists => {
                (Some(Count::Sets), [Count::CasMismatches; 2])
            }
            Command::Store(_) => (Some(Count::Sets), [Count::CasHits, Count::CasMisses]),
            Command::Delete(_) => (None, [Count::DeleteHits, Count::DeleteMisses]),
            Command::Adjust(adjust) if adjust.direction == Direction::Increment => {
                (None, [Count::IncrementHits, Count::IncrementMisses])
            }
            Command::Adjust(_) => (None, [Count::DecrementHits, Count::DecrementMisses]),
            Command::FlushAll(_) => return self.count(Count::Flushes),
            Command::DeletePrefix => return self.count(Count::PrefixDeletes),
            Command::StoreTooLarge { .. } => return self.count(Count::TooLarge),
            _ => return,
        };
        total.into_iter().for_each(|total| self.count(total));
        self.count(if is_hit { hits } else { misses });
    }
}
