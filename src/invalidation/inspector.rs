//! The thread that inspects the database once a second, so that the reader of the log never waits.

use std::time::Duration;

use super::error::FollowError;
use super::follower::Sink;
use super::inspection::{Inspection, Inspector, Scope};
use super::source::SourceConfig;
use super::status::{PipelineCounter, PipelineStatus};
use super::trust::Trust;
use crate::base::time::uptime;
use crate::base::warnings::Warnings;

const INTERVAL: Duration = Duration::from_secs(1);
const FIRST_RETRY_PAUSE: Duration = Duration::from_millis(20);
/// For this long, a log that flows is trusted with no inspection to vouch for it.
const MAX_BLIND_TIME: Duration = Duration::from_secs(5);

pub struct InspectionLoop<'a, I: Inspector> {
    pub subject: &'a SourceConfig,
    pub sink: &'a dyn Sink,
    pub status: &'a PipelineStatus,
    pub catalog: &'a I::Catalog,
    pub trust: Trust,
}

impl<I: Inspector> InspectionLoop<'_, I> {
    /// Until the sink is over.
    pub fn run(mut self) {
        let (mut inspector, mut blind_since) = (None, None);
        let (mut pause, mut warnings) = (Duration::ZERO, Warnings::default());
        while self.sink.sleep(pause) {
            let trouble = match self.inspect(&mut inspector) {
                Ok((inspection, baseline)) => {
                    (blind_since, pause) = (None, INTERVAL);
                    self.conclude(inspection, baseline, &mut warnings);
                    continue;
                }
                Err(trouble) => trouble,
            };
            // A database that has restarted is back soon, and may have lost commits.
            pause = if blind_since.is_none() { FIRST_RETRY_PAUSE } else { INTERVAL.min(2 * pause) };
            let now = uptime();
            let since = blind_since.get_or_insert(now);
            if !self.status.is_connected() {
                *since = now;
                if !self.sink.is_inspected() {
                    let database = &self.subject.database;
                    warnings
                        .warn(format!("cannot follow {database}, and will keep trying: {trouble}"));
                }
            } else if now - *since > MAX_BLIND_TIME {
                let mut inspection = Inspection::default();
                let cause = format!("the database cannot be inspected: {trouble}");
                inspection.add_problem(Scope::Server, cause);
                self.conclude(inspection, self.trust.knowledge().baseline.clone(), &mut warnings);
            }
        }
    }

    fn inspect(
        &self,
        kept: &mut Option<I>,
    ) -> Result<(Inspection, serde_json::Value), FollowError> {
        let mut inspector = kept.take().map_or_else(|| I::open(self.subject), Ok)?;
        let baseline = serde_json::from_value(self.trust.knowledge().baseline.clone());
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
        let rules = self.subject.rules(self.sink.has_statement_keys());
        let verdict = self.trust.judge(self.subject, &rules, inspection, baseline, uptime());
        // Some findings come only once, so their deletes must not be given up.
        while let Err(error) = self.sink.carry_out(&verdict) {
            if !self.sink.sleep(INTERVAL) {
                return;
            }
            warnings.warn(format!("the deletes after an inspection have to wait: {error}"));
        }
        self.status.add(PipelineCounter::Extents, verdict.deletes.len() as u64);
        self.status.add(PipelineCounter::Gaps, verdict.is_gap.into());
        self.trust.accept(verdict.knowledge);
    }
}
