//! What an engine is built from.

use super::budget::Budget;
use crate::base::latest::Latest;
use crate::base::time::Moment;
use crate::invalidation::Coverage;
use crate::protocol::{Reply, StatsGroup};
use crate::server::config::CommandSettings;
use crate::server::mailbox::Mailboxes;
use crate::server::observe::Telemetry;
use crate::server::roles::PipelineHost;
use crate::server::security::Security;
use crate::store::Store;

/// The values from which one core's engine is built. A test can make each of them.
#[derive(Clone, Copy)]
pub struct EngineParts {
    pub store: &'static Store,
    pub settings: &'static CommandSettings,
    pub mailboxes: &'static Mailboxes,
    pub telemetry: &'static Telemetry,
    pub security: &'static Security,
    pub coverage: &'static Latest<Coverage>,
    pub pipeline: Option<&'static PipelineHost>,
    pub admin: &'static dyn Admin,
    pub budget: &'static Budget,
}

/// The commands that concern the whole process, which the engine only passes on.
pub trait Admin: Sync {
    /// `asker` is the descriptor of the connection that asks.
    fn report_stats(
        &self,
        group: StatsGroup,
        asker: i32,
        now: Moment,
        reply: &mut dyn FnMut(Reply),
    );

    /// Whether the own store has all the items that clients can read.
    fn has_all_items(&self) -> bool;

    fn set_verbosity(&self, level: u32);

    fn request_stop(&self);
}
