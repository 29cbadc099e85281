//! What a move means for each key that a server lists.

use std::slice;
use std::sync::Arc;
use std::time::Duration;

use crate::protocol::upstream::is_abbreviated;
use crate::router::layouts::{Layouts, Stage};
use crate::router::plan::{RoutePlan, ServerRef};
use crate::router::tasks::ItemCopy;
use crate::topology::{Cluster, RouteId};

/// One server's part in a purge or a drain.
pub struct Transfer {
    /// The server, in the layout that gives it the keys in question.
    pub server: ServerRef,
    /// The server keeps a key that one of these puts there. A drain copies to the first.
    others: Vec<Arc<RoutePlan>>,
    /// Its keys are copied to their new homes.
    is_source: bool,
    /// The replicas of the serving layout.
    replicas: Arc<[ServerRef]>,
}

/// What a sweep does with one key.
pub enum Treatment {
    Delete,
    Copy(ItemCopy),
}

/// The servers of `own` that may have keys which they do not have in `other`.
fn gainers(own: &Arc<RoutePlan>, other: &RoutePlan) -> Vec<ServerRef> {
    let (topology, servers) = (own.topology(), own.topology().keeping_servers());
    let gainers = topology.footprint.gainers_over(&other.topology().footprint);
    own.server_refs(gainers.filter_map(|address| servers.get(address).copied()))
}

fn replica_sets(plan: &Arc<RoutePlan>) -> impl Iterator<Item = Vec<ServerRef>> {
    plan.topology().replica_sets().map(|set| plan.server_refs(set.iter().copied()))
}

impl Transfer {
    /// The transfers of this stage. `plan` is the serving one.
    pub fn all(layouts: &Layouts, plan: &Arc<RoutePlan>) -> Vec<Self> {
        let (mut transfers, target) = (Vec::new(), layouts.target().id());
        let replicas = Arc::from(plan.server_refs(plan.topology().replicas()));
        let read = || Vec::from_iter([plan].into_iter().chain(&plan.sources).cloned());
        for other in &plan.others {
            let id = other.layout.id();
            let has_served = layouts.kept.iter().any(|it| it.has_served && it.layout.id() == id);
            let is_source = layouts.sources.contains(&id);
            let (servers, others) = match layouts.stage {
                // The copies in a source are up to date.
                Stage::Purging if id == target && !is_source => (gainers(other, plan), read()),
                // The target already serves, since other processes have bypassed the old layout.
                Stage::Purging if has_served && layouts.serving == target => {
                    (gainers(plan, other), vec![Arc::clone(other)])
                }
                Stage::Draining if is_source => (gainers(other, plan), vec![Arc::clone(plan)]),
                Stage::Draining if has_served => (gainers(other, plan), read()),
                _ => continue,
            };
            let is_source = is_source && layouts.stage == Stage::Draining;
            let transfer = |server| Self {
                server,
                others: others.clone(),
                is_source,
                replicas: Arc::clone(&replicas),
            };
            transfers.extend(servers.into_iter().map(transfer));
        }
        if layouts.stage == Stage::Draining {
            // Writes are not copied while routers may disagree on the primary, so any replica of a
            // pool that has changed may have the only copy of some key.
            let is_changed = |set: &[ServerRef]| {
                let is_same = |old: Vec<ServerRef>| {
                    old.iter().map(ServerRef::backend).eq(set.iter().map(ServerRef::backend))
                };
                plan.others.iter().any(|other| !replica_sets(other).any(is_same))
            };
            transfers.extend(Self::among_replicas(plan, is_changed));
        }
        transfers
    }

    /// Copies each replica's keys to the replicas that lack them, in the chosen pools.
    pub fn among_replicas(
        plan: &Arc<RoutePlan>,
        is_chosen: impl Fn(&[ServerRef]) -> bool,
    ) -> Vec<Self> {
        let replicas = Arc::from(plan.server_refs(plan.topology().replicas()));
        let mut servers = Vec::new();
        for server in replica_sets(plan).filter(|set| is_chosen(set)).flatten() {
            if !server.is_in(&servers) {
                servers.push(server);
            }
        }
        let transfer = |server| Self {
            server,
            others: vec![Arc::clone(plan)],
            is_source: true,
            replicas: Arc::clone(&replicas),
        };
        servers.into_iter().map(transfer).collect()
    }

    fn is_among_replicas(&self) -> bool {
        Arc::ptr_eq(&self.server.plan, &self.others[0])
    }

    /// Whether the server's keys are copied to another layout.
    pub fn is_drain(&self) -> bool {
        self.is_source && !self.is_among_replicas()
    }

    /// Whether the other layouts do not have the server at all.
    pub fn is_of_new_server(&self) -> bool {
        !self.others.iter().any(|it| it.backends.contains(&self.server.backend()))
    }

    /// `None` if the move does not concern the key.
    pub fn treatment(&self, key: &[u8], now: Duration) -> Option<Treatment> {
        // Its real key, and so its homes, are unknown.
        if is_abbreviated(key) {
            return (!self.is_among_replicas()).then_some(Treatment::Delete);
        }
        // Either side of a migration may have a copy, but only the side in use keeps it up to date.
        let now = now.as_secs() as u32;
        // The client's key is unknown, so it is kept only where the same route goes on storing it.
        let address = &self.server.server().address;
        let is_kept = |id| {
            self.others.iter().any(|it| {
                it.topology().rewrites_storing(key, address, Some(now)).any(|it| it == id)
            })
        };
        if !self.server.plan.topology().rewrites_storing(key, address, None).all(is_kept) {
            return Some(Treatment::Delete);
        }
        let is_home_in = |plan: &Arc<RoutePlan>, time| {
            let (roots, key) = self.roots_of(plan, key);
            let roots = Vec::from_iter(roots.into_iter().map(|(_, root)| root));
            let topology = plan.topology();
            topology.includes(&topology.homes(&roots, key, time), address)
        };
        if !is_home_in(&self.server.plan, None) {
            return None;
        }
        let is_lost = !self.others.iter().any(|other| is_home_in(other, Some(now)));
        match self.is_source.then(|| self.copy_of(key, now)).flatten() {
            Some(copy) => {
                Some(Treatment::Copy(copy.draining(is_lost.then(|| self.server.clone()))))
            }
            None => is_lost.then_some(Treatment::Delete),
        }
    }

    /// The copy to the key's new homes, in the cluster for which this server has its value.
    fn copy_of(&self, key: &[u8], now: u32) -> Option<ItemCopy> {
        let (old, new) = (&self.server.plan, &self.others[0]);
        let (old_roots, bare_key) = self.roots_of(old, key);
        let (cluster, _) = old_roots.into_iter().find(|&(_, root)| {
            let holders = old.server_refs(old.topology().holders(root, bare_key, now));
            self.server.is_in(&holders)
        })?;
        let (new_roots, _) = self.roots_of(new, key);
        let (_, root) = new_roots.into_iter().find(|(other, _)| *other == cluster)?;
        let holders = new.server_refs(new.topology().holders(root, bare_key, now));
        let (primary, mut followers) =
            holders.split_first().map(|(first, rest)| (first, rest.to_vec()))?;
        // Only a replicated pool keeps its followers up to date with the primary.
        followers.retain(|it| it.is_in(&self.replicas) && it.backend() != self.server.backend());
        // A follower copies only from its primary.
        let copy = if primary.backend() == self.server.backend() {
            ItemCopy::if_missing(slice::from_ref(primary), followers.pop()?)
        } else if self.server.is_in(&holders) {
            let is_follower = self.server.is_in(&self.replicas);
            is_follower
                .then(|| ItemCopy::if_missing(slice::from_ref(&self.server), primary.clone()))?
                .checking_intents(true)
        } else {
            ItemCopy::new(self.server.clone(), primary.clone()).checking_intents(new.is_retargeted)
        };
        Some(copy.then_to(primary, followers))
    }

    /// The roots by which a key of this server may have come, and the key without a routing prefix.
    fn roots_of<'p, 'k>(
        &self,
        plan: &'p RoutePlan,
        key: &'k [u8],
    ) -> (Vec<(Option<&'p Cluster>, RouteId)>, &'k [u8]) {
        let (prefix_bytes, targets) = plan.topology().targets(key);
        if prefix_bytes > 0 && self.server.options().keeps_routing_prefix {
            (targets.routes().iter().map(|&root| (None, root)).collect(), &key[prefix_bytes..])
        } else {
            (plan.topology().named_roots(), key)
        }
    }
}
