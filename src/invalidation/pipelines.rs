//! The pipelines of one process, one for each database. They share only their totals, so a lag or
//! a gap in one costs no keys of another.

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use super::access::Access;
use super::config::PipelinePlan;
use super::error::FollowError;
use super::journal::{LaneReport, StartConditions, Storage};
use super::pipeline::Pipeline;
use super::status::{PipelineStatus, PipelineTotals};
use crate::base::latest::{Latest, LatestCopy};
use crate::io::Waker;
use crate::protocol::{CatchUpOutcome, CatchUpScope};

/// The pipelines of the moment, in the order of their names.
pub type PipelineList = Vec<Arc<Pipeline>>;

/// The server's handle on invalidation. A reload may add and remove pipelines.
pub struct Pipelines {
    pub list: Latest<PipelineList>,
    pub totals: PipelineTotals,
    /// That of the default database, which has the others' directories in its own.
    storage: Storage,
    on_progress: Arc<dyn Fn() + Send + Sync>,
}

impl Pipelines {
    /// `on_progress` is called whenever a `catch_up` may have its answer.
    pub fn new(storage: Storage, on_progress: impl Fn() + Send + Sync + 'static) -> Self {
        let (list, totals) = Default::default();
        Self { list, totals, storage, on_progress: Arc::new(on_progress) }
    }

    /// A pipeline that is neither in the list nor running. Only those that a process starts with
    /// have `conditions`.
    pub fn create(
        &self,
        plan: PipelinePlan,
        conditions: Option<StartConditions>,
    ) -> Result<Arc<Pipeline>, FollowError> {
        let storage = self.storage.of_database(&plan.source.name).map_err(|error| {
            FollowError::unfit(format!("cannot use {:?}: {error}", self.storage.directory))
        })?;
        let (status, on_progress) =
            (PipelineStatus::new(&self.totals), Arc::clone(&self.on_progress));
        status.catch_ups.connect(Waker::new()?, move || on_progress());
        Ok(Arc::new(Pipeline::new(plan, storage, conditions, status)))
    }

    /// Stops the pipelines that are not in the new list. It starts none.
    pub fn set_list(&self, list: PipelineList) {
        if list.iter().map(Arc::as_ptr).eq(self.all().iter().map(Arc::as_ptr)) {
            return;
        }
        let is_kept = |old: &&Arc<Pipeline>| list.iter().any(|new| Arc::ptr_eq(old, new));
        self.all().iter().filter(|old| !is_kept(old)).for_each(|old| old.stop());
        let names = Vec::from_iter(list.iter().map(|pipeline| pipeline.name.clone()));
        for directory in self.storage.unused_directories(&names) {
            tracing::warn!(
                "{directory:?} has the checkpoint of a database that is not followed now, so its \
                 keys are not deleted; if it is PostgreSQL, drop its slot, which keeps its log"
            );
        }
        self.list.replace(list);
        (self.on_progress)();
    }

    pub fn all(&self) -> LatestCopy<PipelineList> {
        self.list.snapshot()
    }

    /// Starts those that are not running.
    pub fn start(&self, access: &Access) -> io::Result<()> {
        let all = self.all();
        all.iter().filter(|it| !it.is_running()).try_for_each(|it| it.start(access.clone()))
    }

    pub fn stop(&self) {
        self.all().iter().for_each(|pipeline| pipeline.stop());
    }

    /// `None` until every pipeline has answered the ticket.
    pub fn poll_catch_up(&self, ticket: u64, scope: CatchUpScope) -> Option<CatchUpOutcome> {
        // Each has to be polled, since that is what asks it.
        let outcomes =
            Vec::from_iter(self.all().iter().map(|it| it.status.catch_ups.poll(ticket, scope)));
        outcomes.into_iter().collect()
    }

    pub fn any(&self, holds: impl Fn(&PipelineStatus) -> bool) -> bool {
        self.all().iter().any(|pipeline| holds(&pipeline.status))
    }

    /// That of the slowest lane of any database.
    pub fn lag(&self) -> Duration {
        self.all().iter().map(|pipeline| pipeline.status.lag_or_age()).max().unwrap_or_default()
    }

    pub fn suspended_rules(&self) -> usize {
        self.all().iter().map(|pipeline| pipeline.status.suspended_rules()).sum()
    }

    pub fn template_count(&self) -> usize {
        self.all().iter().map(|it| it.status.coverage.snapshot().template_count()).sum()
    }

    /// Each lane, with its backlog in all journals and its greatest lag.
    pub fn lanes(&self) -> Vec<LaneReport> {
        let mut by_name = BTreeMap::<String, LaneReport>::new();
        for lane in self.all().iter().flat_map(|pipeline| pipeline.lanes()) {
            let merge = |sum: &mut LaneReport| {
                sum.backlog_bytes += lane.backlog_bytes;
                sum.lag = sum.lag.max(lane.lag);
                sum.has_unfinished |= lane.has_unfinished;
            };
            by_name.entry(lane.name.clone()).and_modify(merge).or_insert(lane);
        }
        by_name.into_values().collect()
    }
}
