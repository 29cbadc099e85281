//! What a sender works with, which the other threads of its run share.

use std::sync::Arc;

use super::purge::Purger;
use crate::invalidation::access::Access;
use crate::invalidation::config::PipelinePlan;
use crate::invalidation::journal::PipelineState;
use crate::invalidation::status::PipelineStatus;

/// What the threads of one run share.
pub struct RunContext {
    pub plan: Arc<PipelinePlan>,
    pub state: Arc<PipelineState>,
    pub status: Arc<PipelineStatus>,
    pub access: Access,
    pub purger: Purger,
}
