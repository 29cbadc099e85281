//! Says in the log when lag begins to make keys miss, and when that ends.

use std::time::Duration;

use crate::invalidation::config::PipelinePlan;
use crate::invalidation::journal::Sink;
use crate::invalidation::keys::describe;
use crate::invalidation::status::PipelineStatus;

/// Long enough for an ordinary start to catch up before the first check.
const INTERVAL: Duration = Duration::from_secs(2);

/// Runs until the sink stops.
pub fn log_misses(plan: &PipelinePlan, sink: &dyn Sink, status: &PipelineStatus) {
    let mut was_behind = false;
    while sink.sleep(INTERVAL) {
        let is_behind = status.is_behind(plan.max_lag);
        let keys = || describe(&plan.source.key_ranges(sink.has_statement_keys()));
        match (was_behind, is_behind) {
            (false, true) => tracing::warn!(
                "answering misses for {} until the pipeline has caught up (see --max-lag)",
                keys()
            ),
            (true, false) => tracing::info!("the pipeline has caught up, so serving {}", keys()),
            _ => {}
        }
        was_behind = is_behind;
    }
}
