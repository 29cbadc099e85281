//! Fills a replica that has restarted empty, from the other replicas.
//!
//! Reads alone would refill only the keys that are read from that replica, so the next restart of
//! a peer would lose all the others.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::transfer::Transfer;
use crate::router::plan::{RoutePlan, ServerRef};

/// Decides when the replicas of a settled layout are swept.
pub struct Refill {
    plan: Arc<RoutePlan>,
    replicas: Vec<ServerRef>,
    /// Those that the present sweeps fill, each with its counts of empty starts and of outages at their beginning.
    filling: Vec<(ServerRef, u32, u32)>,
}

impl Refill {
    pub fn new(plan: &Arc<RoutePlan>) -> Self {
        let replicas = plan.server_refs(plan.topology().replicas());
        Self { plan: Arc::clone(plan), replicas, filling: Vec::new() }
    }

    /// Call this while no sweep is under way. Returns the transfers of the next ones, if any are due.
    pub fn next_transfers(&mut self) -> Option<Vec<Transfer>> {
        for (replica, empty_starts, outages) in self.filling.drain(..) {
            if replica.server().outages() == outages {
                replica.server().refilled_starts.store(empty_starts, Relaxed);
            }
        }
        for replica in self.replicas.iter().filter(|it| it.is_up() && it.server().awaits_refill()) {
            let server = replica.server();
            tracing::info!(
                "{} has restarted empty, and is refilled from the other replicas",
                server.address
            );
            self.filling.push((
                replica.clone(),
                server.empty_starts.load(Relaxed),
                server.outages(),
            ));
        }
        let is_filling =
            |set: &[ServerRef]| self.filling.iter().any(|(replica, ..)| replica.is_in(set));
        (!self.filling.is_empty()).then(|| Transfer::among_replicas(&self.plan, is_filling))
    }
}
