//! What the sessions of one core have in common.

use super::budget::CoreBudget;
use super::executor::Executor;
use super::guards::GuardBudget;
use super::parts::EngineParts;
use super::replies::PendingReply;
use crate::base::output::SharedBuffer;
use crate::base::time::Moment;
use crate::io::BufferPool;
use crate::protocol::Staging;
use crate::server::config::CommandSettings;
use crate::server::mailbox::{CoreId, Outboxes};
use crate::server::observe::{Counters, Sampler, Watchers};
use crate::server::security::Security;
use crate::store::Store;

/// One core's executor, outgoing mail and pools. Each call into a session is lent it.
pub struct Engine {
    pub id: CoreId,
    pub store: &'static Store,
    pub settings: &'static CommandSettings,
    pub security: &'static Security,
    pub watchers: &'static Watchers,
    pub counters: &'static Counters,
    pub executor: Executor,
    pub outboxes: Outboxes,
    pub budget: CoreBudget,
    pub buffers: BufferPool,
    pub input_buffers: BufferPool,
    /// The input of the request that is being run, if it has a large value.
    pub shared_input: SharedBuffer,
    pub pending_lists: BufferPool<PendingReply>,
    pub staging: Staging,
    pub sampler: Sampler,
    pub guard_budget: GuardBudget,
}

impl Engine {
    /// `None` if that shard already has its engine.
    pub fn new(parts: EngineParts, id: CoreId, now: Moment) -> Option<Self> {
        let EngineParts { store, settings, security, telemetry, mailboxes, budget, .. } = parts;
        Some(Self {
            id,
            store,
            settings,
            security,
            watchers: &telemetry.watchers,
            counters: &telemetry[id].counters,
            executor: Executor::new(parts, id, now)?,
            outboxes: Outboxes::new(id, mailboxes.all().len(), budget.sizes.pool_bytes),
            budget: budget.for_core(id.0),
            buffers: BufferPool::new(budget.sizes.pool_bytes),
            input_buffers: BufferPool::new(budget.sizes.spare_bytes),
            shared_input: SharedBuffer::default(),
            pending_lists: BufferPool::new(budget.sizes.pool_bytes),
            staging: Staging::default(),
            sampler: Sampler::new(&telemetry[id].hot_keys),
            guard_budget: GuardBudget { lease_lifetime: settings.lease_lifetime, misses: 0 },
        })
    }

    /// Frees the store's copies of large items, unless there is room to keep them.
    #[inline]
    pub fn trim_scratch(&mut self) {
        self.executor.reader.trim_scratch(self.budget.sizes.pool_bytes);
        if let Some(shard) = &mut self.executor.shard {
            shard.trim_scratch(self.budget.sizes.spare_bytes);
        }
    }
}
