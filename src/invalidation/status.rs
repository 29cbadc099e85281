//! What the cores read of the pipeline.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::time::Duration;

use parking_lot::Mutex;

use super::catch_up::CatchUpProgress;
use super::keys::{Coverage, Template};
use crate::base::counts::counts;
use crate::base::histogram::Histogram;
use crate::base::latest::Latest;
use crate::base::time::uptime;
use crate::protocol::Invalidation;

counts! {
    PipelineCounter {
        Transactions "pipeline_transactions" => "pipeline_transactions_total" "Transactions that were read from the log",
        Keys "pipeline_keys",
        InvalidKeys "pipeline_invalid_keys" => "pipeline_invalid_keys_total" "Keys from the log that no cache can hold",
        KeyRanges "pipeline_whole_templates",
        Lookups "pipeline_lookups" => "pipeline_lookups_total" "Statements that were sent for the templates' lookups",
        LookupFallbacks "pipeline_lookup_fallbacks" => "pipeline_lookup_fallbacks_total" "Times that a lookup failed or overflowed, and its template's prefix was deleted",
        Gaps "pipeline_gaps" => "pipeline_gaps_total" "Parts of the log that were lost",
        BarrierWaits "pipeline_fence_waits",
        Deletes "pipeline_deletes" => "pipeline_deletes_total" "Deletes that were delivered",
        Hits "pipeline_delete_hits" => "pipeline_delete_hits_total" "Those that found an item",
        Repeats "pipeline_repeats" => "pipeline_repeats_total" "Deletes that were made again for --delete-again",
        RepeatHits "pipeline_repeat_hits" => "pipeline_repeat_hits_total" "Those that found an item, and so may cost a read of the database",
        Packets "pipeline_packets",
        Refusals "pipeline_refusals" => "pipeline_refusals_total" "Deletes that a router refused",
        Overruns "pipeline_overruns" => "pipeline_overruns_total" "Times that a lane lost deletes off the end of the journal",
        CatchUpQueries "pipeline_catch_up_queries" => "pipeline_catch_up_queries_total" "Times that the database was asked where its log ends, for catch_up",
        Samples "monitor_samples" => "monitor_samples_total" "Deletes that the monitor picked",
        Looks "monitor_looks" => "monitor_looks_total" "First looks at a server",
        Unanswered "monitor_unanswered" => "monitor_unanswered_total" "First looks that got no answer",
        Copies "monitor_copies" => "monitor_copies_total" "Copies that were found before their delete",
        GoneAfter1s "monitor_gone_after_1s",
        GoneAfter10s "monitor_gone_after_10s",
        GoneAfter60s "monitor_gone_after_60s",
        LeftAfter1s "monitor_left_after_1s",
        LeftAfter10s "monitor_left_after_10s",
        LeftAfter60s "monitor_left_after_60s",
    }
}

/// The counts of all pipelines of a process together, with those that a reload has removed.
#[derive(Clone, Default)]
pub struct PipelineTotals {
    counts: Arc<[AtomicU64; PipelineCounter::ALL.len()]>,
    /// How long each delete's batch took.
    pub deliveries: Arc<Histogram>,
}

/// One pipeline's counters, lag and coverage, which outlast its runs.
pub struct PipelineStatus {
    counts: [AtomicU64; PipelineCounter::ALL.len()],
    totals: Arc<[AtomicU64; PipelineCounter::ALL.len()]>,
    pub(super) deliveries: Arc<Histogram>,
    is_connected: AtomicBool,
    pub coverage: Arc<Latest<Coverage>>,
    pub catch_ups: CatchUpProgress,
    suspended_rules: AtomicUsize,
    /// Two uptimes, in microseconds. The deletes of all that was visible at the first have been
    /// sent along this process's own lanes. Those up to the second have taken effect in every
    /// cluster.
    current_at: [AtomicU64; 2],
    /// The first of those for each lane of deletes. This copy spares a core the journal's lock.
    lanes_current_at: Mutex<Vec<(String, Duration)>>,
    by_template: Mutex<HashMap<String, TemplateCounts>>,
    pub(super) started_at: Duration,
}

/// One template's deletes of single keys, without their repeats.
#[derive(Clone, Default)]
pub struct TemplateCounts {
    pub deletes: u64,
    pub hits: u64,
    pub(super) last_key: Vec<u8>,
}

impl PipelineTotals {
    pub fn get(&self, count: PipelineCounter) -> u64 {
        self.counts[count as usize].load(Relaxed)
    }
}

impl Default for PipelineStatus {
    fn default() -> Self {
        Self::new(&PipelineTotals::default())
    }
}

impl PipelineStatus {
    pub(super) fn new(totals: &PipelineTotals) -> Self {
        Self {
            counts: Default::default(),
            totals: Arc::clone(&totals.counts),
            deliveries: Arc::clone(&totals.deliveries),
            is_connected: false.into(),
            coverage: Arc::default(),
            catch_ups: CatchUpProgress::default(),
            suspended_rules: 0.into(),
            current_at: Default::default(),
            lanes_current_at: Mutex::default(),
            by_template: Mutex::default(),
            started_at: uptime(),
        }
    }

    pub fn get(&self, count: PipelineCounter) -> u64 {
        self.counts[count as usize].load(Relaxed)
    }

    pub fn is_connected(&self) -> bool {
        self.is_connected.load(Relaxed)
    }

    /// The lag of the slowest lane. `None` until that lane has first caught up.
    pub fn lag(&self) -> Option<Duration> {
        lag_since(self.current_at()[1])
    }

    /// The lag of the lanes that this process's clients read, leaving out keys that miss anyway.
    #[inline]
    pub fn own_lag(&self) -> Option<Duration> {
        lag_since(self.current_at()[0])
    }

    #[inline]
    pub fn is_behind(&self, max_lag: Option<Duration>) -> bool {
        max_lag.is_some_and(|most| self.own_lag().is_none_or(|lag| lag > most))
    }

    pub fn suspended_rules(&self) -> usize {
        self.suspended_rules.load(Relaxed)
    }

    pub fn template_counts(&self, template: &Template) -> TemplateCounts {
        self.by_template.lock().get(&template.to_string()).cloned().unwrap_or_default()
    }

    /// The lag, or the pipeline's age if it has never caught up.
    pub fn lag_or_age(&self) -> Duration {
        self.lag().unwrap_or_else(|| uptime() - self.started_at)
    }

    pub(super) fn add(&self, count: PipelineCounter, amount: u64) {
        self.counts[count as usize].fetch_add(amount, Relaxed);
        self.totals[count as usize].fetch_add(amount, Relaxed);
    }

    pub(super) fn set_connected(&self, is_connected: bool) {
        self.is_connected.store(is_connected, Relaxed);
    }

    pub(super) fn set_suspended_rules(&self, count: usize) {
        self.suspended_rules.store(count, Relaxed);
    }

    #[inline]
    pub(super) fn current_at(&self) -> [Duration; 2] {
        self.current_at.each_ref().map(|time| Duration::from_micros(time.load(Acquire)))
    }

    pub(super) fn set_current_at(&self, uptimes: [Duration; 2]) {
        for (time, uptime) in self.current_at.iter().zip(uptimes) {
            time.store(uptime.as_micros() as u64, Release);
        }
    }

    /// Each lane of deletes, with its lag as [`Self::own_lag`] counts it.
    pub(super) fn lane_lags(&self) -> Vec<(String, Option<Duration>)> {
        let lanes = self.lanes_current_at.lock();
        lanes.iter().map(|(name, current_at)| (name.clone(), lag_since(*current_at))).collect()
    }

    pub(super) fn set_lanes_current_at<'a>(
        &self,
        lanes: impl Iterator<Item = (&'a String, Duration)>,
    ) {
        let (mut known, mut count) = (self.lanes_current_at.lock(), 0);
        for (name, current_at) in lanes {
            if count == known.len() {
                known.push(Default::default());
            }
            known[count].0.clone_from(name);
            known[count].1 = current_at;
            count += 1;
        }
        known.truncate(count);
    }

    /// The journal does not say where a key came from, so a key counts for each template that can
    /// give it.
    pub(super) fn count_by_template<'a>(
        &self,
        templates: &[Template],
        deletes: impl Iterator<Item = (&'a Invalidation, bool)>,
    ) {
        let (coverage, mut sums) =
            (self.coverage.snapshot(), vec![(0, 0, &[][..]); templates.len()]);
        for (invalidation, is_hit) in deletes {
            let Invalidation::Key { key, .. } = invalidation else { continue };
            for index in coverage.templates_of(key) {
                // After a reload, the coverage may be the next run's.
                let Some((deletes, hits, last_key)) = sums.get_mut(index) else { continue };
                (*deletes, *hits, *last_key) = (*deletes + 1, *hits + u64::from(is_hit), key);
            }
        }
        let mut by_template = self.by_template.lock();
        for (template, (deletes, hits, last_key)) in templates.iter().zip(sums) {
            if deletes > 0 {
                let counts = by_template.entry(template.to_string()).or_default();
                (counts.deletes, counts.hits) = (counts.deletes + deletes, counts.hits + hits);
                last_key.clone_into(&mut counts.last_key);
            }
        }
    }
}

#[inline]
fn lag_since(current_at: Duration) -> Option<Duration> {
    (!current_at.is_zero()).then(|| uptime().saturating_sub(current_at))
}
