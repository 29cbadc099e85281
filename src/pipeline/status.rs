//! What the cores read of the pipeline.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::Duration;

use crate::histogram::Histogram;
use crate::time::uptime;

#[derive(Clone, Copy)]
pub enum Count {
    Transactions,
    Keys,
    InvalidKeys,
    Extents,
    Gaps,
    FenceWaits,
    Deletes,
    Hits,
    Packets,
    Refusals,
    Overruns,
    Samples,
    Looks,
    Unanswered,
    Copies,
    GoneAfter1s,
    GoneAfter10s,
    GoneAfter60s,
    LeftAfter1s,
    LeftAfter10s,
    LeftAfter60s,
}

impl Count {
    /// Each with its name in `stats`.
    pub const ALL: [(Self, &str); 21] = [
        (Self::Transactions, "pipeline_transactions"),
        (Self::Keys, "pipeline_keys"),
        (Self::InvalidKeys, "pipeline_invalid_keys"),
        (Self::Extents, "pipeline_whole_templates"),
        (Self::Gaps, "pipeline_gaps"),
        (Self::FenceWaits, "pipeline_fence_waits"),
        (Self::Deletes, "pipeline_deletes"),
        (Self::Hits, "pipeline_delete_hits"),
        (Self::Packets, "pipeline_packets"),
        (Self::Refusals, "pipeline_refusals"),
        (Self::Overruns, "pipeline_overruns"),
        (Self::Samples, "monitor_samples"),
        (Self::Looks, "monitor_looks"),
        (Self::Unanswered, "monitor_unanswered"),
        (Self::Copies, "monitor_copies"),
        (Self::GoneAfter1s, "monitor_gone_after_1s"),
        (Self::GoneAfter10s, "monitor_gone_after_10s"),
        (Self::GoneAfter60s, "monitor_gone_after_60s"),
        (Self::LeftAfter1s, "monitor_left_after_1s"),
        (Self::LeftAfter10s, "monitor_left_after_10s"),
        (Self::LeftAfter60s, "monitor_left_after_60s"),
    ];
}

pub struct Status {
    counts: [AtomicU64; Count::ALL.len()],
    /// How long each delete's batch took.
    pub deliveries: Histogram,
    is_connected: AtomicBool,
    /// In microseconds of uptime. Every cluster has had the deletes of all that was visible then.
    current_at: AtomicU64,
    pub(super) started_at: Duration,
}

impl Default for Status {
    fn default() -> Self {
        Self {
            counts: Default::default(),
            deliveries: Histogram::default(),
            is_connected: false.into(),
            current_at: 0.into(),
            started_at: uptime(),
        }
    }
}

impl Status {
    pub fn get(&self, count: Count) -> u64 {
        self.counts[count as usize].load(Relaxed)
    }

    pub fn is_connected(&self) -> bool {
        self.is_connected.load(Relaxed)
    }

    /// `None` until it has first caught up.
    pub fn lag(&self) -> Option<Duration> {
        let current_at = Duration::from_micros(self.current_at.load(Acquire));
        (!current_at.is_zero()).then(|| uptime().saturating_sub(current_at))
    }

    pub fn age(&self) -> Duration {
        uptime() - self.started_at
    }

    pub(super) fn add(&self, count: Count, amount: u64) {
        self.counts[count as usize].fetch_add(amount, Relaxed);
    }

    pub(super) fn set_connected(&self, is_connected: bool) {
        self.is_connected.store(is_connected, Relaxed);
    }

    pub(super) fn set_current_at(&self, uptime: Duration) {
        self.current_at.store(uptime.as_micros() as u64, Release);
    }
}
