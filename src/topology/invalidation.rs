//! What a file says to the pipeline.

use std::collections::BTreeSet;

use super::Topology;
use super::address::Address;
use super::operation::Operation;
use super::rewriting::FullKey;
use super::route::{Query, RouteId};

/// The file's settings for the invalidation pipeline. It is not `Debug`, since the database's URL
/// may have a password.
pub struct InvalidationConfig {
    pub database: Option<String>,
    pub templates: Vec<String>,
    pub is_templates_only: bool,
    pub has_statement_keys: bool,
    pub lanes: Vec<Lane>,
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
            templates: Vec::new(),
            is_templates_only: false,
            has_statement_keys: false,
            lanes: vec![Lane::own()],
            region: None,
        }
    }
}

impl Topology {
    /// The servers that the pipeline's delete of this key should reach, gutters too.
    pub fn holders_of(&self, key: &[u8], unix_time: u32) -> Vec<Address> {
        let query = Query { key, operation: Operation::Delete, unix_time, serial: 0 };
        self.addresses(self.reached(&self.region_roots(), &query))
    }

    /// The same for a prefix, which is also given as each server knows it: without a routing prefix.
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
