//! What the cores record as they serve, for any thread to read.

use std::ops::Index;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use crossbeam::utils::CachePadded;
use parking_lot::Mutex;
use rustix::time::{ClockId, clock_gettime};
use slab::Slab;

use super::connection_info::ConnectionInfo;
use super::counters::{ClassCounter, Counter, Counters};
use super::families::FamilyTable;
use super::hot_keys::HotKeys;
use super::prefix_counts::PrefixCounts;
use super::watch::Watchers;
use crate::base::histogram::Histogram;
use crate::base::time::Moment;
use crate::server::mailbox::CoreId;
use crate::store::{Class, ReadTotals};

/// The records of all cores, and the switches for those that cost time.
pub struct Telemetry {
    pub cores: Box<[CoreTelemetry]>,
    pub watchers: Watchers,
    pub families: CachePadded<Mutex<FamilyTable>>,
    /// Whether `stats detail` is on.
    pub counts_detail: AtomicBool,
    pub is_accepting: AtomicBool,
    /// The process began with the items of the one before it.
    pub has_started_warm: AtomicBool,
}

/// What one core records.
#[derive(Default)]
pub struct CoreTelemetry {
    pub counters: CachePadded<Counters>,
    /// Locked only to open, close and list connections.
    pub connections: Mutex<Slab<Arc<ConnectionInfo>>>,
    pub prefix_counts: PrefixCounts,
    pub hot_keys: HotKeys,
    /// From the core's waking with a client's input to the end of that turn.
    pub turns: CachePadded<Histogram>,
    pub heartbeat: Heartbeat,
}

/// When a core last showed that it runs, and its CPU time by then.
#[derive(Default)]
pub struct Heartbeat {
    last_beat: AtomicU64,
    cpu_microseconds: AtomicU64,
}

impl Telemetry {
    pub fn new(cores: usize, watchers: Watchers, counts_detail: bool) -> Self {
        Self {
            cores: (0..cores).map(|_| CoreTelemetry::default()).collect(),
            watchers,
            families: Default::default(),
            counts_detail: counts_detail.into(),
            is_accepting: true.into(),
            has_started_warm: false.into(),
        }
    }

    /// The gets and touches that this process's store has answered.
    pub fn read_totals(&self) -> ReadTotals {
        let mut totals = ReadTotals::default();
        for CoreTelemetry { counters, .. } in &self.cores {
            let misses = counters.get(Counter::GetMisses) + counters.get(Counter::TouchMisses);
            let hits = Class::all().map(|class| {
                counters.get_in(class, ClassCounter::GetHits)
                    + counters.get_in(class, ClassCounter::TouchHits)
            });
            totals.reads += hits.sum::<u64>() + misses;
            totals.misses += misses;
        }
        totals
    }
}

impl Index<CoreId> for Telemetry {
    type Output = CoreTelemetry;

    #[inline]
    fn index(&self, core: CoreId) -> &CoreTelemetry {
        &self.cores[core.0]
    }
}

impl Heartbeat {
    /// Call this on the core's own thread.
    pub fn beat(&self, now: Moment) {
        let cpu_time = Duration::try_from(clock_gettime(ClockId::ThreadCPUTime));
        self.cpu_microseconds.store(cpu_time.unwrap_or_default().as_micros() as u64, Relaxed);
        self.last_beat.store(now.0, Relaxed);
    }

    pub fn last_beat(&self) -> Moment {
        Moment(self.last_beat.load(Relaxed))
    }

    pub fn cpu_time(&self) -> Duration {
        Duration::from_micros(self.cpu_microseconds.load(Relaxed))
    }
}
