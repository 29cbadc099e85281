//! A config snapshot as one core uses it. A request keeps the plan that it started with.

use std::sync::Arc;
use std::time::Duration;

use super::backends::{BackendId, Backends};
use super::health::{Health, Server};
use super::layouts::{Layout, Stage};
use super::limits::NOTICE_TIME;
use super::shared::ConfigSnapshot;
use crate::topology::{Address, RouteId, ServerOptions, Topology};

/// A layout, with this core's backend for each server and what it needs to know of a move.
pub struct RoutePlan {
    pub layout: Arc<Layout>,
    /// By destination.
    pub backends: Vec<BackendId>,
    pub routes_adds_apart: bool,
    /// In the serving plan during a move, the plans of the other layouts.
    pub others: Vec<Arc<RoutePlan>>,
    /// The other plans that misses are read from, newest first.
    pub sources: Vec<Arc<RoutePlan>>,
    pub is_retargeted: bool,
    /// No router serves by another layout.
    pub is_served_by_all: bool,
    /// Requests for the keys that move must wait.
    pub is_in_doubt: bool,
    /// Until then, other routers may still serve by a source, and a counter or a lock of a key
    /// that moves would be in two places.
    pub switches_until: Duration,
}

/// One server, as one plan reaches it.
#[derive(Clone)]
pub struct ServerRef {
    pub plan: Arc<RoutePlan>,
    pub destination: usize,
    pub route: RouteId,
}

impl RoutePlan {
    /// Makes the plan of the serving layout, and has the backends adopt the snapshot.
    pub fn adopt(snapshot: &Arc<ConfigSnapshot>, backends: &mut Backends) -> Arc<Self> {
        let layouts = &snapshot.layouts;
        let plan = |(layout, backends): (&Arc<Layout>, _)| Self {
            layout: Arc::clone(layout),
            backends,
            routes_adds_apart: layout.topology.routes_adds_apart(),
            others: Vec::new(),
            sources: Vec::new(),
            is_retargeted: layouts.is_retargeted,
            is_served_by_all: layouts.stage > Stage::Switching,
            switches_until: Duration::ZERO,
            is_in_doubt: layouts.stage == Stage::Checking,
        };
        let mut plans = Vec::from_iter(layouts.all().zip(backends.adopt(snapshot)).map(plan));
        let serving = plans.iter().position(|plan| plan.layout.id() == layouts.serving);
        let serving = plans.remove(serving.expect("the serving layout is kept"));
        let others = Vec::from_iter(plans.into_iter().map(Arc::new));
        let source = |&id: &u64| others.iter().find(|plan| plan.layout.id() == id).cloned();
        let sources = Vec::from_iter(layouts.sources.iter().filter_map(source));
        let is_switching = layouts.stage == Stage::Switching && !sources.is_empty();
        let switches_until = if is_switching { backends.now + NOTICE_TIME } else { Duration::ZERO };
        Arc::new(Self { others, sources, switches_until, ..serving })
    }

    #[inline]
    pub fn topology(&self) -> &Topology {
        &self.layout.topology
    }

    #[inline]
    pub fn is_moving(&self) -> bool {
        !self.others.is_empty()
    }

    /// This plan and the others.
    pub fn all(self: &Arc<Self>) -> impl Iterator<Item = &Arc<Self>> {
        [self].into_iter().chain(&self.others)
    }

    /// The servers that keep keys, and that other processes can reach too.
    pub fn shared_servers(self: &Arc<Self>) -> Vec<ServerRef> {
        let mut servers = self.topology().keeping_servers();
        servers.remove(&Address::Local);
        self.server_refs(servers.into_values())
    }

    /// The servers among these routes.
    pub fn server_refs(
        self: &Arc<Self>,
        routes: impl IntoIterator<Item = RouteId>,
    ) -> Vec<ServerRef> {
        let server_ref = |route| {
            let destination = self.topology().destination_of(route)?;
            Some(ServerRef { plan: Arc::clone(self), destination, route })
        };
        routes.into_iter().filter_map(server_ref).collect()
    }
}

impl ServerRef {
    pub fn server(&self) -> &Arc<Server> {
        &self.plan.layout.servers[self.destination]
    }

    pub fn backend(&self) -> BackendId {
        self.plan.backends[self.destination]
    }

    pub fn options(&self) -> &ServerOptions {
        &self.plan.topology().destinations[self.destination].options
    }

    pub fn is_up(&self) -> bool {
        self.server().health() == Health::Up
    }

    /// Whether one of `server_refs` is the same server.
    pub fn is_in(&self, server_refs: &[Self]) -> bool {
        server_refs.iter().any(|server_ref| server_ref.backend() == self.backend())
    }
}
