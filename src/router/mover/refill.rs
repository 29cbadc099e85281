//! Fills a replica that has restarted empty, from the other replicas.
//!
//! Reads alone would refill only the keys that are read from that replica, so the next restart of
//! a peer would lose all the others. A router that sees the restart leaves a reserved key on the
//! replica, and whichever router completes a refill deletes it. So the work outlives any one router.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::transfer::Transfer;
use crate::base::warnings::Warnings;
use crate::protocol::upstream::RESERVED_PREFIX;
use crate::protocol::{
    Arithmetic, Command, Direction, Exptime, Reply, Request, StoreCommand, StoreMode,
};
use crate::router::outcome::Outcome;
use crate::router::plan::{RoutePlan, ServerRef};
use crate::router::requester::MoverTag;
use crate::router::tasks::{Parent, Purpose, Tasks};

/// After a refill has failed.
const BACKOFF: Duration = Duration::from_secs(10);

/// Decides when the replicas of a settled layout are swept.
pub struct Refill {
    tag: MoverTag,
    plan: Arc<RoutePlan>,
    replicas: Vec<ServerRef>,
    /// The indices of the replicas that the present sweeps fill.
    filling: Vec<usize>,
    /// The replicas that those sweeps list, each with its count of outages at their beginning.
    listed: Vec<(ServerRef, u32)>,
    not_before: Duration,
    warnings: Warnings,
}

impl Refill {
    pub fn new(tag: MoverTag, plan: &Arc<RoutePlan>) -> Self {
        let replicas = plan.server_refs(plan.topology().replicas());
        let (filling, listed, not_before, warnings) = Default::default();
        Self { tag, plan: Arc::clone(plan), replicas, filling, listed, not_before, warnings }
    }

    /// Leaves the reserved key on each replica that has restarted, and looks for it on the others.
    pub fn poll<T>(&self, tasks: &mut Tasks<T>) {
        for (index, replica) in self.replicas.iter().enumerate() {
            let command = if replica.server().has_restarted_empty.load(Relaxed) {
                Command::Store(StoreCommand::new(StoreMode::Set, 0, Exptime::NEVER, None))
            } else {
                Command::Arithmetic(Arithmetic::new(Direction::Increment, 0))
            };
            self.send(index, command, tasks);
        }
    }

    pub fn on_outcome(&self, index: usize, outcome: &Outcome) {
        let server = self.replicas[index].server();
        match outcome.reply {
            _ if outcome.fault.is_some() => {}
            Reply::Stored { .. } => {
                server.has_refill_key.store(true, Relaxed);
                server.has_restarted_empty.store(false, Relaxed);
            }
            Reply::Number(..) => server.has_refill_key.store(true, Relaxed),
            Reply::NotFound | Reply::Deleted => server.has_refill_key.store(false, Relaxed),
            _ => {}
        }
    }

    /// Call this while no sweep is under way. Returns the transfers of the next sweeps, if any are due.
    pub fn next_transfers<T>(
        &mut self,
        has_given_up: bool,
        tasks: &mut Tasks<T>,
    ) -> Option<Vec<Transfer>> {
        if !self.filling.is_empty() {
            self.conclude(has_given_up, tasks);
            return None;
        }
        let is_due =
            |server: &ServerRef| server.is_up() && server.server().has_refill_key.load(Relaxed);
        let can_fill = |set: &[ServerRef]| {
            set.iter().any(is_due) && set.iter().filter(|it| it.is_up()).count() > 1
        };
        if tasks.now < self.not_before || !self.replicas.iter().any(is_due) {
            return None;
        }
        let mut transfers = Transfer::among_replicas(&self.plan, can_fill);
        transfers.retain(|transfer| transfer.server.is_up());
        let listed = Vec::from_iter(transfers.iter().map(|transfer| transfer.server.clone()));
        for (index, replica) in
            self.replicas.iter().enumerate().filter(|(_, it)| is_due(it) && it.is_in(&listed))
        {
            tracing::info!(
                "{} has restarted empty, and is refilled from the other replicas",
                replica.server().address
            );
            self.filling.push(index);
        }
        self.listed = listed.into_iter().map(|it| (it.clone(), it.server().outages())).collect();
        Some(transfers)
    }

    fn conclude<T>(&mut self, has_given_up: bool, tasks: &mut Tasks<T>) {
        let had_outage =
            self.listed.iter().any(|(replica, outages)| replica.server().outages() != *outages);
        for index in std::mem::take(&mut self.filling) {
            if has_given_up || had_outage {
                let address = &self.replicas[index].server().address;
                self.warnings.warn(format!("the refill of {address} will be tried again, since a replica has failed or does not list its keys"));
                self.not_before = tasks.now + BACKOFF;
            } else {
                self.send(index, Command::delete(0), tasks);
            }
        }
    }

    fn send<T>(&self, index: usize, command: Command, tasks: &mut Tasks<T>) {
        let key = format!("{RESERVED_PREFIX}refill");
        let value: &[u8] = if matches!(command, Command::Store(_)) { b"1" } else { b"" };
        let request = Request { value, ..Request::keyed(command, key.as_bytes()) };
        let parent = Parent::Mover(self.tag.with_index(index));
        tasks.send(&self.replicas[index], &request, 0, Purpose::Poll, parent);
    }
}
