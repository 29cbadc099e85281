//! The thread that inspects the database once a second, so that the reader of the log never waits.

use std::time::Duration;

use super::trust::TrustTracker;
use crate::base::time::uptime;
use crate::base::warnings::Warnings;
use crate::invalidation::config::{Scope, SourceConfig};
use crate::invalidation::error::FollowError;
use crate::invalidation::journal::Sink;
use crate::invalidation::source::{Inspection, Inspector};
use crate::invalidation::status::{PipelineCounter, PipelineStatus};

const INTERVAL: Duration = Duration::from_secs(1);
const FIRST_BACKOFF: Duration = Duration::from_millis(20);
/// For this long, a log that still flows is trusted with no inspection to vouch for it.
const MAX_UNINSPECTED_TIME: Duration = Duration::from_secs(5);

/// Inspects the database again and again, and gives each verdict to a [`Sink`].
pub struct InspectionLoop<'a, I: Inspector> {
    pub config: &'a SourceConfig,
    pub sink: &'a dyn Sink,
    pub status: &'a PipelineStatus,
    pub catalog: &'a I::Catalog,
    pub trust: TrustTracker,
}

impl<I: Inspector> InspectionLoop<'_, I> {
    /// Runs until the sink stops.
    pub fn run(mut self) {
        let (mut inspector, mut failing_since) = (None, None);
        let (mut backoff, mut warnings) = (Duration::ZERO, Warnings::default());
        while self.sink.sleep(backoff) {
            let error = match self.inspect(&mut inspector) {
                Ok((inspection, baseline)) => {
                    (failing_since, backoff) = (None, INTERVAL);
                    self.conclude(inspection, baseline, &mut warnings);
                    continue;
                }
                Err(error) => error,
            };
            // A database that has restarted is back soon, and may have lost commits.
            backoff =
                if failing_since.is_none() { FIRST_BACKOFF } else { INTERVAL.min(2 * backoff) };
            let now = uptime();
            let since = failing_since.get_or_insert(now);
            if !self.status.is_connected() {
                *since = now;
                if !self.sink.is_inspected() {
                    let database = &self.config.database;
                    warnings
                        .warn(format!("cannot follow {database}, and will keep trying: {error}"));
                }
            } else if now - *since > MAX_UNINSPECTED_TIME {
                let mut inspection = Inspection::default();
                let cause = format!("the database cannot be inspected: {error}");
                inspection.add_problem(Scope::Server, cause);
                self.conclude(
                    inspection,
                    self.trust.inspection_state().baseline.clone(),
                    &mut warnings,
                );
            }
        }
    }

    fn inspect(
        &self,
        kept: &mut Option<I>,
    ) -> Result<(Inspection, serde_json::Value), FollowError> {
        let mut inspector = kept.take().map_or_else(|| I::open(self.config), Ok)?;
        let baseline = serde_json::from_value(self.trust.inspection_state().baseline.clone());
        let mut baseline = baseline.unwrap_or_default();
        let inspection = inspector.inspect(self.catalog, &mut baseline)?;
        *kept = Some(inspector);
        Ok((inspection, serde_json::to_value(baseline).map_err(std::io::Error::from)?))
    }

    fn conclude(
        &mut self,
        inspection: Inspection,
        baseline: serde_json::Value,
        warnings: &mut Warnings,
    ) {
        let rules = self.config.rules(self.sink.has_statement_keys());
        let verdict = self.trust.judge(self.config, &rules, inspection, baseline, uptime());
        // Some findings come only once, so their deletes must not be given up.
        while let Err(error) = self.sink.apply_verdict(&verdict) {
            if !self.sink.sleep(INTERVAL) {
                return;
            }
            warnings.warn(format!("the deletes after an inspection have to wait: {error}"));
        }
        self.status.add(PipelineCounter::KeyRanges, verdict.deletes.len() as u64);
        self.status.add(PipelineCounter::Gaps, verdict.is_gap.into());
        self.trust.accept(verdict.inspection_state);
    }
}
