//! Where keys go. A deployment file or mcrouter's JSON compiles to one
//! [`Topology`]: a tree of routes with servers for leaves. It does no I/O.

mod address;
mod builder;
mod deployment;
mod encryption;
mod explain;
mod home;
mod invalidation;
mod mcrouter;
mod operation;
mod placement;
mod roots;
mod route;

#[cfg(test)]
mod tests;

use std::ops::{Index, Range};
use std::time::Duration;

pub use address::Address;
pub use encryption::Encryption;
pub use home::Home;
pub use invalidation::{Invalidation, Lane};
pub use operation::Operation;
pub use placement::stable_hash;
pub use roots::{Cluster, Targets};
pub use route::{Failover, FailoverLimit, Fault, Query, Route, RouteId, Verdict, nth_child};

/// The longest that a file, a flag or a client may let a server take.
pub const MAX_TIMEOUT: Duration = Duration::from_secs(3600);

pub struct Topology {
    routes: Vec<Route>,
    roots: roots::Roots,
    pub pools: Vec<Pool>,
    pub destinations: Vec<Destination>,
    /// The settings in the file that mean nothing here.
    pub ignored: Vec<String>,
    pub encryption: Encryption,
    pub invalidation: Invalidation,
    pub home: Home,
}

#[derive(Debug)]
pub struct Pool {
    pub name: String,
    pub destinations: Range<usize>,
    /// The name whose addresses are its servers.
    pub dns: Option<Address>,
}

/// A server, as one pool uses it.
#[derive(Debug)]
pub struct Destination {
    pub address: Address,
    pub terms: Terms,
}

#[derive(Clone, Copy, Debug)]
pub struct Terms {
    pub timeout: Duration,
    pub connect_timeout: Duration,
    pub keeps_routing_prefix: bool,
    /// A server that cannot delete a prefix may be flushed instead.
    pub flushes_for_prefix: bool,
    /// It holds no items, so it is never owed a delete.
    pub is_router: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    Deployment,
    Mcrouter,
}

/// What a file leaves to the process that reads it.
#[derive(Clone, Debug, Default)]
pub struct Environment {
    /// Where keys with no routing prefix go.
    pub home: Option<Cluster>,
    /// The file is only being checked, so any cluster will do for a home.
    pub is_only_checking: bool,
    pub sends_unknown_prefixes_home: bool,
    pub timeouts: Timeouts,
    /// Spreads the hosts over replicas.
    pub host_id: u64,
}

/// For the pools that set none, by their distance from home.
#[derive(Clone, Copy, Debug, Default)]
pub struct Timeouts {
    pub default: Duration,
    pub within_cluster: Option<Duration>,
    pub cross_cluster: Option<Duration>,
    pub cross_region: Option<Duration>,
}

#[derive(Debug, thiserror::Error)]
#[error("{place}: {cause}")]
pub struct ConfigError {
    /// A line, or a path of fields.
    place: String,
    cause: String,
}

impl ConfigError {
    fn new(place: impl ToString, cause: impl ToString) -> Self {
        Self { place: place.to_string(), cause: cause.to_string() }
    }
}

/// Gives the present members of a pool that is a DNS name.
pub type Members<'a> = &'a mut dyn FnMut(&Address) -> Vec<Address>;

impl Topology {
    pub fn compile(
        text: &str,
        format: Format,
        environment: &Environment,
        members: Members,
    ) -> Result<Self, ConfigError> {
        let text = text.trim_start_matches('\u{feff}');
        // Neither format allows one, and UTF-16 with no byte order mark is full of them.
        if let Some((before, _)) = text.split_once('\0') {
            let place = format!("line {}", 1 + before.matches('\n').count());
            return Err(ConfigError::new(place, "it has a zero byte; save it as UTF-8"));
        }
        match format {
            Format::Deployment => deployment::compile(text, environment, members),
            Format::Mcrouter => mcrouter::compile(text, environment, members),
        }
    }

    pub fn has_warm_up(&self) -> bool {
        self.routes.iter().any(|route| matches!(route, Route::WarmUp { .. }))
    }

    pub fn routes_adds_apart(&self) -> bool {
        let [set, add] = [Operation::Set, Operation::Add].map(|operation| operation as usize);
        self.routes
            .iter()
            .any(|route| matches!(route, Route::ByOperation(it) if it[set] != it[add]))
    }

    /// The cold sides that copy from this server. One that is cold itself has none, so there is no circle.
    pub fn copiers_of(&self, server: &Address) -> Vec<RouteId> {
        let includes = |side| {
            let members = self.destinations_below(&[side], b"");
            members.into_iter().any(|index| self.destinations[index].address == *server)
        };
        let mut copiers = Vec::new();
        for route in &self.routes {
            match *route {
                Route::WarmUp { cold, .. } if includes(cold) => return Vec::new(),
                Route::WarmUp { cold, warm, .. } if includes(warm) => copiers.push(cold),
                _ => {}
            }
        }
        copiers
    }

    /// Follows routes for as long as they only choose.
    #[inline]
    pub fn descend(&self, mut route: RouteId, query: &Query) -> RouteId {
        while let Some(child) = self[route].select(query) {
            route = child;
        }
        route
    }

    /// The destination of a plain get, if only its failure would involve another.
    #[inline]
    pub fn sole_reader(&self, query: &Query, client: u64) -> Option<usize> {
        let mut route = self.roots.home;
        loop {
            route = match &self[self.descend(route, query)] {
                Route::Server(destination) => return Some(*destination),
                Route::Retime { target, .. } => *target,
                Route::Failover(Failover { children, by_client, limit: None, .. }) => {
                    nth_child(children, by_client.then_some(client), 0)
                }
                _ => return None,
            };
        }
    }

    /// One route to each of its servers.
    pub fn servers_of_pool(&self, name: &[u8]) -> Option<Vec<RouteId>> {
        let pool = self.pools.iter().find(|pool| pool.name.as_bytes() == name)?;
        let is_member = |route: &RouteId| matches!(&self[*route], Route::Server(index) if pool.destinations.contains(index));
        Some((0..self.routes.len()).map(RouteId).filter(is_member).collect())
    }

    pub fn destinations_below(&self, roots: &[RouteId], prefix: &[u8]) -> Vec<usize> {
        let destination =
            |route| if let Route::Server(index) = self[route] { Some(index) } else { None };
        self.servers_below(roots, prefix).into_iter().filter_map(destination).collect()
    }

    /// One route to each server below `roots` that may hold keys with this prefix.
    pub fn servers_below(&self, roots: &[RouteId], prefix: &[u8]) -> Vec<RouteId> {
        let (mut seen, mut unvisited) = (vec![false; self.routes.len()], roots.to_vec());
        let mut servers = Vec::new();
        while let Some(route) = unvisited.pop() {
            match &self[route] {
                _ if std::mem::replace(&mut seen[route.0], true) => {}
                Route::Server(index) => servers.push((&self.destinations[*index], route)),
                Route::ByPrefix(table) => unvisited.extend(table.covering(prefix)),
                other => unvisited.extend(other.children()),
            }
        }
        servers.sort_by_key(|(server, _)| (&server.address, !server.terms.flushes_for_prefix));
        servers.dedup_by_key(|(server, _)| (&server.address, server.terms.keeps_routing_prefix));
        servers.into_iter().map(|(_, route)| route).collect()
    }
}

impl Index<RouteId> for Topology {
    type Output = Route;

    #[inline]
    fn index(&self, id: RouteId) -> &Route {
        &self.routes[id.0]
    }
}
