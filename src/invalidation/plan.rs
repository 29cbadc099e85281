//! What one run of the pipeline is to do.

use std::time::Duration;

use super::source::SourceConfig;
use crate::topology::Lane;

#[derive(Clone, PartialEq)]
pub struct PipelinePlan {
    pub subject: SourceConfig,
    pub lanes: Vec<Lane>,
    pub is_in_router: bool,
    /// Each delete is made again after each of these.
    pub repeat_delays: Vec<Duration>,
    /// `None` to serve however far behind.
    pub max_lag: Option<Duration>,
    pub monitor_interval: Duration,
}

impl PipelinePlan {
    /// A marker's arrival is no delete, and is not repeated.
    pub(super) fn repeats(&self) -> impl Iterator<Item = (&Lane, Duration)> {
        let lanes = self.lanes.iter().filter(|lane| !lane.is_for_markers);
        lanes.flat_map(|lane| self.repeat_delays.iter().map(move |&delay| (lane, delay)))
    }
}
