//! Which servers keep which keys, for comparing one topology with another.
//!
//! A key's *homes* are the servers that its reads and changes may reach, gutters and replicas too.
//! Shadows and the warm side of a warm-up are left out, since their keys are someone else's.

use std::collections::{BTreeMap, BTreeSet};

use super::Topology;
use super::address::Address;
use super::hash::{mix, stable_hash};
use super::operation::Operation;
use super::placement::Placement;
use super::roots::Cluster;
use super::route::{Query, Route, RouteId, phase, ranked};

/// A summary of the keys that each server keeps. It ignores timeouts and the like.
#[derive(Default)]
pub struct Footprint {
    /// A hash that is the same in every process that keeps the keys on the same servers.
    pub id: u64,
    shares: BTreeMap<Address, KeyShare>,
    /// The children of all consistent hashes. One more child takes keys, and gives none to the others.
    hash_members: BTreeSet<u64>,
    /// The routes that rewrite keys. Two with the same id get the same keys, and rewrite them alike.
    pub(super) rewrites: Vec<(u64, RouteId)>,
}

/// Hashes of all the ways from the roots to a route.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
struct KeyShare {
    /// A route with the same hash gets the same keys.
    exact: u64,
    /// This hash leaves out the other children of consistent hashes.
    shape: u64,
}

impl KeyShare {
    fn below(self, exact: u64, shape: u64) -> Self {
        Self { exact: mix(self.exact ^ mix(exact)), shape: mix(self.shape ^ mix(shape)) }
    }

    fn join(&mut self, other: Self) {
        self.exact = self.exact.wrapping_add(other.exact);
        self.shape = self.shape.wrapping_add(other.shape);
    }
}

impl Footprint {
    pub(super) fn of(topology: &Topology) -> Self {
        let (mut footprint, mut shares) = (Self::default(), vec![None; topology.routes.len()]);
        let give = |shares: &mut [Option<KeyShare>], route: RouteId, share| {
            shares[route.0].get_or_insert_default().join(share)
        };
        for (cluster, root) in topology.named_roots() {
            let name = stable_hash(cluster.map(Cluster::to_string).unwrap_or_default().as_bytes());
            give(&mut shares, root, KeyShare::default().below(name, name));
        }
        // A parent comes after its children, so its share is whole before it is divided.
        for (index, route) in topology.routes.iter().enumerate().rev() {
            let Some(share) = shares[index] else { continue };
            match route {
                Route::Server(index) => {
                    let address = topology.destinations[*index].address.clone();
                    footprint.shares.entry(address).or_default().join(share);
                }
                Route::Hash { placement, children } => {
                    let whole = placement.digest(children.len());
                    for (index, &child) in children.iter().enumerate() {
                        let (exact, seat) = (whole ^ index as u64, placement.seat(index));
                        let share = share.below(exact, seat.unwrap_or(exact));
                        footprint.hash_members.extend(seat.map(|_| share.shape));
                        give(&mut shares, child, share);
                    }
                }
                Route::ByPrefix(table) => {
                    let prefixes = || table.entries().map(|(prefix, _)| stable_hash(prefix));
                    let whole = prefixes().fold(0, |whole, prefix| mix(whole ^ prefix));
                    for (prefix, child) in table.entries() {
                        let branch = whole ^ stable_hash(prefix);
                        give(&mut shares, child, share.below(branch, branch));
                    }
                }
                Route::Rewriting { rewrite, target, .. } => {
                    let share = share.below(rewrite.digest(), rewrite.digest());
                    footprint.rewrites.push((share.exact, RouteId(index)));
                    give(&mut shares, *target, share);
                }
                // Their order moves no key, but it chooses the primaries.
                Route::Replicas(replicas) => {
                    let ids = replicas.iter().filter_map(|&it| Some(topology.address_of(it)?.id()));
                    footprint.id ^= ids.fold(share.exact, |order, id| mix(order ^ id));
                    replicas.iter().for_each(|&child| give(&mut shares, child, share));
                }
                _ => key_holding_children(route)
                    .into_iter()
                    .for_each(|child| give(&mut shares, child, share)),
            }
        }
        let hash = |(address, share): (&Address, &KeyShare)| mix(address.id() ^ share.exact);
        footprint.id = footprint.shares.iter().map(hash).fold(footprint.id, u64::wrapping_add);
        footprint
    }

    pub fn servers(&self) -> impl Iterator<Item = &Address> {
        self.shares.keys()
    }

    /// The servers that may keep a key here which they do not keep in `other`.
    pub fn gainers_over<'a>(&'a self, other: &'a Self) -> impl Iterator<Item = &'a Address> {
        let has_all_members = self.hash_members.is_superset(&other.hash_members);
        let may_gain = move |(address, own): &(&Address, &KeyShare)| {
            other.shares.get(address).is_none_or(|other| {
                own.exact != other.exact && !(own.shape == other.shape && has_all_members)
            })
        };
        self.shares.iter().filter(may_gain).map(|(address, _)| address)
    }
}

impl Placement {
    fn digest(&self, count: usize) -> u64 {
        mix(stable_hash(format!("{self:?}").as_bytes()) ^ count as u64)
    }

    /// What identifies a child, in a hash where more children never move a key between the others.
    fn seat(&self, index: usize) -> Option<u64> {
        match self {
            Self::Ch3 { salt } => Some(stable_hash(salt) ^ index as u64),
            Self::Jump(_) => Some(self.digest(0) ^ index as u64),
            Self::Rendezvous(seeds) => Some(seeds[index]),
            _ => None,
        }
    }
}

/// The children that keep the keys of a route which does not choose by key. Reads go to the first.
fn key_holding_children(route: &Route) -> Vec<RouteId> {
    match route {
        Route::Shadowed { normal: only, .. } | Route::WarmUp { cold: only, .. } => vec![*only],
        Route::ByOperation(_) | Route::ByTime { .. } => {
            let (mut children, mut seen) = (route.children(), BTreeSet::new());
            children.retain(|child| seen.insert(child.0));
            children
        }
        _ => route.children(),
    }
}

impl Topology {
    /// Each cluster's root, or the only root if there are no clusters.
    pub fn named_roots(&self) -> Vec<(Option<&Cluster>, RouteId)> {
        match &self.roots.clusters[..] {
            [] => vec![(None, self.roots.home)],
            clusters => clusters.iter().map(|(cluster, root)| (Some(cluster), *root)).collect(),
        }
    }

    /// One route to each home of the key below these roots. The first is the one that decides its value.
    /// Homes that have the key under another name are left to [`Self::rewritten_homes`].
    ///
    /// With a time, a migration counts only with the side that the key is then read from. The other
    /// side may have an old copy, from before the route was loaded.
    pub fn homes(&self, roots: &[RouteId], key: &[u8], unix_time: Option<u32>) -> Vec<RouteId> {
        let mut homes = self.key_holders(roots, key, unix_time);
        homes.retain(|&home| self.destination_of(home).is_some());
        homes
    }

    /// The key's homes, and the routes that rewrite it on the way to others.
    pub(super) fn key_holders(
        &self,
        roots: &[RouteId],
        key: &[u8],
        unix_time: Option<u32>,
    ) -> Vec<RouteId> {
        let query =
            Query { key, operation: Operation::Get, unix_time: unix_time.unwrap_or(0), serial: 0 };
        let (mut homes, mut unvisited) = (Vec::new(), Vec::from_iter(roots.iter().rev().copied()));
        let mut seen = Vec::new();
        while let Some(id) = unvisited.pop() {
            if seen.contains(&id) {
                continue;
            }
            seen.push(id);
            match &self[id] {
                Route::Server(index) if self.destinations[*index].options.is_router => {}
                Route::Server(index)
                    if self.includes(&homes, &self.destinations[*index].address) => {}
                Route::Server(_) | Route::Rewriting { .. } => homes.push(id),
                route @ (Route::Hash { .. } | Route::ByPrefix(_)) => {
                    unvisited.extend(route.select(&query))
                }
                &Route::ByTime { start, interval, sides: [from, to], .. }
                    if unix_time.is_some() =>
                {
                    unvisited.push(if phase(start, interval, &query) < 2 { from } else { to })
                }
                Route::Replicas(replicas) => unvisited.extend(ranked(replicas, key).rev()),
                route => unvisited.extend(key_holding_children(route).into_iter().rev()),
            }
        }
        homes
    }

    /// The homes that should have the key's value while all is well: the first, and the others in its pool.
    pub fn holders(&self, root: RouteId, key: &[u8], unix_time: u32) -> Vec<RouteId> {
        let mut homes = self.homes(&[root], key, Some(unix_time));
        let pool = |route| {
            self.destination_of(route)
                .map(|it| self.pools.partition_point(|pool| pool.destinations.end <= it))
        };
        let first_pool = homes.first().and_then(|&first| pool(first));
        homes.retain(|&home| pool(home) == first_pool);
        homes
    }

    /// `None` unless the route is a server.
    pub fn address_of(&self, route: RouteId) -> Option<&Address> {
        self.destination_of(route).map(|index| &self.destinations[index].address)
    }

    pub fn includes(&self, servers: &[RouteId], address: &Address) -> bool {
        servers.iter().any(|&route| self.address_of(route) == Some(address))
    }

    /// One route to each server that keeps keys, by address.
    pub fn keeping_servers(&self) -> BTreeMap<&Address, RouteId> {
        let mut servers = self.all_servers();
        servers.retain(|address, _| self.footprint.shares.contains_key(address));
        servers
    }

    /// A route to each server, whether or not it keeps keys.
    pub fn all_servers(&self) -> BTreeMap<&Address, RouteId> {
        let routes = (0..self.routes.len()).map(RouteId);
        routes.filter_map(|route| Some((self.address_of(route)?, route))).collect()
    }
}
