//! Where keys go. A deployment file or mcrouter's JSON compiles to one
//! [`Topology`]: a tree of routes with servers for leaves. It does no I/O.

mod address;
mod builder;
mod deployment;
mod encryption;
mod explain;
mod footprint;
mod hash;
mod home;
mod invalidation;
mod mcrouter;
mod operation;
mod placement;
mod recipe;
mod rewriting;
mod roots;
mod route;
mod throttle;

#[cfg(test)]
mod tests;

use std::ops::{Index, Range};
use std::time::Duration;

use serde::{Deserialize, Serialize};

pub use address::Address;
pub use encryption::Encryption;
pub use footprint::Footprint;
pub use hash::stable_hash;
pub use home::Home;
pub use invalidation::{InvalidationConfig, Lane};
pub use mcrouter::macros::{MacroHost, expand_macros, indented_json};
pub use operation::Operation;
pub use recipe::Recipe;
pub use rewriting::FullKey;
pub use roots::{Cluster, Targets};
pub use route::{
    Failover, FailoverLimit, Fault, Query, ReplyPolicy, Route, RouteId, nth_child, ranked,
};
pub use throttle::{RateLimit, SlowWarmUp};

/// The longest that a file, a flag or a client may let a server take.
pub const MAX_TIMEOUT: Duration = Duration::from_secs(3600);

/// A compiled configuration: the route tree, its pools and their servers.
pub struct Topology {
    routes: Vec<Route>,
    roots: roots::Roots,
    pub pools: Vec<Pool>,
    pub destinations: Vec<Destination>,
    /// The settings in the file that mean nothing here.
    pub ignored: Vec<String>,
    /// What the file may not have meant, each with its place.
    pub warnings: Vec<String>,
    pub encryption: Encryption,
    pub invalidation: InvalidationConfig,
    pub home: Home,
    pub footprint: Footprint,
    pub recipe: Recipe,
}

/// A named group of servers.
#[derive(Debug)]
pub struct Pool {
    pub name: String,
    pub destinations: Range<usize>,
    /// The name whose addresses are its servers.
    pub dns: Option<Address>,
}

impl Pool {
    fn seat_of(&self, destination: usize) -> u64 {
        stable_hash(self.name.as_bytes())
            .wrapping_add((destination - self.destinations.start) as u64)
    }
}

/// A server, as one pool uses it.
#[derive(Debug)]
pub struct Destination {
    /// The server's name, as the file spells it.
    pub name: Address,
    /// What that resolves to, which identifies the server. A name with no address stands for itself.
    pub address: Address,
    /// A hash of the address, which is the same in every process.
    pub id: u64,
    pub options: ServerOptions,
}

impl Destination {
    fn new(name: &Address, options: ServerOptions, resolve: Resolve) -> Self {
        let resolved = if name.host_name().is_some() { resolve(name) } else { Vec::new() };
        let address = resolved.into_iter().next().unwrap_or_else(|| name.canonical());
        Self { name: name.clone(), id: address.id(), address, options }
    }
}

/// How a pool's requests are sent to a server.
#[derive(Clone, Copy, Debug)]
pub struct ServerOptions {
    pub timeout: Duration,
    pub connect_timeout: Duration,
    pub keeps_routing_prefix: bool,
    /// A server that cannot delete a prefix may be flushed instead.
    pub flushes_for_prefix: bool,
    /// The server is a router. It holds no items, so no invalidation is ever enqueued for it.
    pub is_router: bool,
}

/// The syntax of a configuration file.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Format {
    #[default]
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
    /// Constants for macros, from `--config-params`.
    pub constants: Vec<(String, String)>,
    /// The number of cores, which macros know as `%num-proxies%`.
    pub cores: usize,
}

/// The timeouts of the pools that set none, by their distance from home.
#[derive(Clone, Copy, Debug, Default)]
pub struct Timeouts {
    pub default: Duration,
    pub within_cluster: Option<Duration>,
    pub cross_cluster: Option<Duration>,
    pub cross_region: Option<Duration>,
}

/// A mistake in a configuration file, and where it is.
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

/// Gives the addresses of a name. A server that is named uses the first.
pub type Resolve<'a> = &'a mut dyn FnMut(&Address) -> Vec<Address>;

impl Topology {
    pub fn compile(
        text: &str,
        format: Format,
        environment: &Environment,
        resolve: Resolve,
    ) -> Result<Self, ConfigError> {
        let text = text.trim_start_matches('\u{feff}');
        // Neither format allows one, and UTF-16 with no byte order mark is full of them.
        if let Some((before, _)) = text.split_once('\0') {
            let place = format!("line {}", 1 + before.matches('\n').count());
            return Err(ConfigError::new(place, "it has a zero byte; save it as UTF-8"));
        }
        let mut recipe = Recipe::new(text, format, environment);
        let resolve = &mut |name: &Address| recipe.note_answer(name, resolve(name));
        let topology = match format {
            Format::Deployment => deployment::compile(text, environment, resolve),
            Format::Mcrouter => mcrouter::compile(text, environment, resolve),
        }?;
        Ok(Self { footprint: Footprint::of(&topology), recipe, ..topology })
    }

    /// The servers of all replicated pools.
    pub fn replicas(&self) -> impl Iterator<Item = RouteId> {
        self.replica_sets().flatten().copied()
    }

    /// The same, by pool.
    pub fn replica_sets(&self) -> impl Iterator<Item = &[RouteId]> {
        self.routes.iter().filter_map(|route| {
            if let Route::Replicas(set) = route { Some(&set[..]) } else { None }
        })
    }

    /// A hash of a server's pool and its place there, which does not depend on its address.
    pub fn seat_of(&self, destination: usize) -> u64 {
        let pool = self.pools.iter().find(|pool| pool.destinations.contains(&destination));
        pool.map_or(0, |pool| pool.seat_of(destination))
    }

    pub fn server_in_seat(&self, seat: u64) -> Option<RouteId> {
        let find = |pool: &Pool| pool.destinations.clone().find(|&it| pool.seat_of(it) == seat);
        self.route_to(self.pools.iter().find_map(find)?)
    }

    pub fn server_with_id(&self, id: u64) -> Option<RouteId> {
        self.route_to(self.destinations.iter().position(|it| it.id == id && !it.options.is_router)?)
    }

    fn route_to(&self, index: usize) -> Option<RouteId> {
        (0..self.routes.len()).map(RouteId).find(|&route| self.destination_of(route) == Some(index))
    }

    /// `None` unless the route is a server.
    #[inline]
    pub fn destination_of(&self, route: RouteId) -> Option<usize> {
        if let Route::Server(index) = self[route] { Some(index) } else { None }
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

    /// The destination of a plain get, if a hit there involves no other. Also whether it is a
    /// replica, whose miss does.
    #[inline]
    pub fn sole_reader(&self, query: &Query, client: u64) -> Option<(usize, bool)> {
        let (mut route, mut is_replica) = (self.roots.home, false);
        loop {
            route = match &self[self.descend(route, query)] {
                Route::Server(destination) => return Some((*destination, is_replica)),
                Route::Replicas(replicas) => {
                    is_replica = true;
                    nth_child(replicas, Some(client), 0)
                }
                Route::ModifyExptime { target, .. } => *target,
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
        let servers = self.servers_below(roots, prefix).into_iter();
        servers.filter_map(|route| self.destination_of(route)).collect()
    }

    /// One route to each server below `roots` that may hold keys with this prefix.
    pub fn servers_below(&self, roots: &[RouteId], prefix: &[u8]) -> Vec<RouteId> {
        self.servers_until(roots, prefix, |_| false)
    }

    /// The same, without what lies below a route for which `stops` is true.
    fn servers_until(
        &self,
        roots: &[RouteId],
        prefix: &[u8],
        mut stops: impl FnMut(&Route) -> bool,
    ) -> Vec<RouteId> {
        let (mut seen, mut unvisited) = (vec![false; self.routes.len()], roots.to_vec());
        let mut servers = Vec::new();
        while let Some(route) = unvisited.pop() {
            match &self[route] {
                _ if std::mem::replace(&mut seen[route.0], true) => {}
                other if stops(other) => {}
                Route::Server(index) => servers.push((&self.destinations[*index], route)),
                Route::ByPrefix(table) => unvisited.extend(table.covering(prefix)),
                other => unvisited.extend(other.children()),
            }
        }
        servers.sort_by_key(|(server, _)| (&server.address, !server.options.flushes_for_prefix));
        servers.dedup_by_key(|(server, _)| (&server.address, server.options.keeps_routing_prefix));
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
