//! What the cores read of the pipeline.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::Duration;

use crate::counts::counts;
use crate::histogram::Histogram;
use crate::time::uptime;

counts! {
    Count {
        Transactions "pipeline_transactions",
        Keys "pipeline_keys",
        InvalidKeys "pipeline_invalid_keys",
        Extents "pipeline_whole_templates",
        Gaps "pipeline_gaps",
        FenceWaits "pipeline_fence_waits",
        Deletes "pipeline_deletes",
        Hits "pipeline_delete_hits",
        Packets "pipeline_packets",
        Refusals "pipeline_refusals",
        Overruns "pipeline_overruns",
        Samples "monitor_samples",
        Looks "monitor_looks",
        Unanswered "monitor_unanswered",
        Copies "monitor_copies",
        GoneAfter1s "monitor_gone_after_1s",
        GoneAfter10s "monitor_gone_after_10s",
        GoneAfter60s "monitor_gone_after_60s",
        LeftAfter1s "monitor_left_after_1s",
        LeftAfter10s "monitor_left_after_10s",
        LeftAfter60s "monitor_left_after_60s",
    }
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
