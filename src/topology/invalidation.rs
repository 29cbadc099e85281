//! What a file says to the pipeline.

use std::collections::{BTreeMap, BTreeSet};
use std::mem;

use super::Topology;
use super::address::Address;
use super::operation::Operation;
use super::rewriting::FullKey;
use super::route::{Failover, Query, ReplyPolicy, Route, RouteId};

/// The file's settings for the invalidation pipeline. It is not `Debug`, since the database's URL
/// may have a password.
pub struct InvalidationConfig {
    pub database: Option<String>,
    /// The URLs of further databases, by name.
    pub named_databases: BTreeMap<String, String>,
    pub templates: Vec<String>,
    pub is_templates_only: bool,
    pub has_statement_keys: bool,
    pub lanes: Vec<Lane>,
    /// This process's cluster, as the names of the lanes have it.
    pub cluster: Option<String>,
    /// The region of all the lanes. With none, they lead only home.
    pub(super) region: Option<String>,
}

/// Pools that the same clusters use, and the routers that reach them.
#[derive(Clone, Debug, PartialEq)]
pub struct Lane {
    pub name: String,
    /// The lane clears markers, and deletes nothing.
    pub is_for_markers: bool,
    /// Any one will do. `Local` is this process.
    pub routers: Vec<Address>,
    /// An empty list stands for all the pools that the router has.
    pub pools: Vec<String>,
    /// Each prefix, in order, and whether its keys are in these pools.
    pub(super) families: Vec<(String, bool)>,
}

impl Default for InvalidationConfig {
    fn default() -> Self {
        Self {
            database: None,
            named_databases: BTreeMap::new(),
            templates: Vec::new(),
            is_templates_only: false,
            has_statement_keys: false,
            lanes: vec![Lane::own()],
            cluster: None,
            region: None,
        }
    }
}

impl Topology {
    /// The servers that the pipeline's delete of this key should reach, gutters too. Each comes
    /// with the key as it is stored there.
    pub fn holders_of(&self, key: &[u8], unix_time: u32) -> Vec<(Address, Vec<u8>)> {
        let query = Query { key, operation: Operation::Delete, unix_time, serial: 0 };
        let holder = |(route, key): (RouteId, FullKey)| {
            let server = &self.destinations[self.destination_of(route)?];
            let stored = if server.options.keeps_routing_prefix { &key.bytes } else { key.key() };
            Some((server.address.clone(), stored.to_vec()))
        };
        let servers = self.reached_servers(&self.region_roots(), &FullKey::new(key, 0), &query);
        BTreeSet::from_iter(servers.into_iter().filter_map(holder)).into_iter().collect()
    }

    /// The same for a prefix, which is given without any routing prefix.
    /// With any `pools`, only their servers count.
    pub fn holders_of_prefix(&self, prefix: &[u8], pools: &[String]) -> Vec<(Address, Vec<u8>)> {
        let (prefix_bytes, roots) = match self.targets(prefix) {
            (0, _) => (0, self.region_roots()),
            (bytes, targets) => (bytes, targets.routes().to_vec()),
        };
        let stored = self.stored_prefixes(&roots, FullKey::new(prefix, prefix_bytes)).into_iter();
        let holder = |(route, prefix): (RouteId, FullKey)| {
            Some((self.address_of(route)?.clone(), prefix.key().to_vec()))
        };
        let mut holders = BTreeSet::from_iter(stored.filter_map(holder));
        if !pools.is_empty() && prefix_bytes == 0 {
            let chosen = || self.pools.iter().filter(|pool| pools.contains(&pool.name));
            let members = self.addresses(chosen().flat_map(|it| it.destinations.clone()).collect());
            holders.retain(|(address, _)| members.contains(address));
        }
        holders.into_iter().collect()
    }

    /// The destinations that this cluster reads, in groups that have different prefixes of keys.
    /// A pool's gutter and shadows are left out.
    pub fn servers_by_family(&self) -> Vec<Vec<usize>> {
        let (mut seen, mut unvisited) = (vec![false; self.routes.len()], vec![self.roots.home]);
        let mut families = Vec::new();
        while let Some(route) = unvisited.pop() {
            match &self[route] {
                _ if mem::replace(&mut seen[route.0], true) => {}
                Route::ByPrefix(table) => unvisited.extend(table.covering(b"")),
                Route::ByOperation(policies) => {
                    let reads = Operation::ALL.into_iter().filter(|it| it.is_read());
                    unvisited.extend(reads.map(|it| policies[it as usize]))
                }
                Route::ModifyExptime { target, .. }
                | Route::Rewriting { target, .. }
                | Route::RateLimited { target, .. }
                | Route::Shadowed { normal: target, .. } => unvisited.push(*target),
                Route::Failover(Failover { children, max_ttl_seconds: Some(_), .. }) => {
                    unvisited.extend(children.first())
                }
                _ => families.push(self.destinations_below(&[route], b"")),
            }
        }
        families
    }

    /// The routers of the region's other clusters, any of which may run the pipeline.
    pub fn routers_of_other_clusters(&self) -> BTreeSet<Address> {
        let listed = self.invalidation.lanes.iter().flat_map(|lane| &lane.routers);
        listed
            .filter(|&it| *it != Address::Local && !self.home.routers.contains(it))
            .cloned()
            .collect()
    }

    /// Whether a delete may be answered before every server has made it.
    pub fn has_asynchronous_routes(&self) -> bool {
        let awaits_all = [ReplyPolicy::Worst, ReplyPolicy::First, ReplyPolicy::Foremost];
        self.routes.iter().any(
            |route| matches!(route, Route::All { reply_policy, .. } if !awaits_all.contains(reply_policy)),
        )
    }

    fn region_roots(&self) -> Vec<RouteId> {
        let clusters = self.roots.clusters.iter();
        let region =
            clusters.filter(|(each, _)| Some(&each.region) == self.invalidation.region.as_ref());
        region.map(|&(_, root)| root).chain([self.roots.home]).collect()
    }

    fn addresses(&self, destinations: Vec<usize>) -> Vec<Address> {
        let addresses =
            destinations.into_iter().map(|index| self.destinations[index].address.clone());
        addresses.collect::<BTreeSet<_>>().into_iter().collect()
    }
}

impl Lane {
    /// All keys, to this process.
    pub(super) fn own() -> Self {
        Self {
            name: "local".into(),
            is_for_markers: false,
            routers: vec![Address::Local],
            pools: Vec::new(),
            families: Vec::new(),
        }
    }

    pub fn takes(&self, key: &[u8]) -> bool {
        // With a routing prefix, it may be in any family.
        key.starts_with(b"/")
            || self
                .families
                .iter()
                .rfind(|(prefix, _)| key.starts_with(prefix.as_bytes()))
                .is_none_or(|family| family.1)
    }

    pub fn takes_some_with(&self, start: &[u8]) -> bool {
        self.takes(start)
            || self
                .families
                .iter()
                .any(|(prefix, is_ours)| *is_ours && prefix.as_bytes().starts_with(start))
    }
}
