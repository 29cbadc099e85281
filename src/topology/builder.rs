//! What both kinds of file build their tree with.

use std::collections::BTreeSet;
use std::time::Duration;

use super::address::Address;
use super::encryption::{Encryption, TlsUse};
use super::operation::Operation;
use super::placement::Placement;
use super::roots::{Cluster, Roots, UnknownPrefix};
use super::route::{Fault, ReplyPolicy, Route, RouteId};
use super::{ConfigError, Destination, Environment, Pool, Resolve, ServerOptions, Topology};

/// The most servers that one request may reach. Shared handles could make it any number.
const MAX_FAN_OUT: usize = 10_000;
const MAX_DEPTH: usize = 200;
/// A move deletes a key under every name that it may have, whichever child a request picks.
const MAX_REWRITES: usize = 10_000;
/// A short file can use a long list any number of times.
const MAX_BYTES: usize = 256 << 20;
/// Roughly what a server takes, with its route and the copies of its address.
const SERVER_BYTES: usize = 256;

/// A route tree in the making, with a bound on its size.
pub struct TreeBuilder<'a> {
    pub environment: &'a Environment,
    pub ignored: Vec<String>,
    pub warnings: Vec<String>,
    pub encryption: Encryption,
    resolve: Resolve<'a>,
    routes: Vec<Route>,
    pools: Vec<Pool>,
    destinations: Vec<Destination>,
    spent_bytes: usize,
}

/// A pool's servers, as a file gives them.
pub enum PoolMembers {
    Listed(Vec<Address>),
    Dns(Address),
}

/// A pool's servers, as routes and by name.
#[derive(Clone)]
pub struct PoolServers {
    pub routes: Vec<RouteId>,
    pub addresses: Vec<Address>,
    pub is_dns: bool,
}

impl<'a> TreeBuilder<'a> {
    pub fn new(environment: &'a Environment, resolve: Resolve<'a>) -> Self {
        let (ignored, encryption, routes, pools, destinations) = Default::default();
        Self {
            environment,
            ignored,
            warnings: Vec::new(),
            encryption,
            resolve,
            routes,
            pools,
            destinations,
            spent_bytes: 0,
        }
    }

    /// Counts `count` things of about this size against the bound. Call it for whatever grows
    /// faster than the file.
    pub fn spend(&mut self, count: usize, bytes: usize) -> Result<(), ConfigError> {
        self.spent_bytes = self.spent_bytes.saturating_add(count.saturating_mul(bytes));
        if self.spent_bytes > MAX_BYTES {
            let cause = format!("they would take more than {} MB of memory", MAX_BYTES >> 20);
            return Err(ConfigError::new("the routes", cause));
        }
        Ok(())
    }

    pub fn add(&mut self, route: Route) -> RouteId {
        self.routes.push(route);
        RouteId(self.routes.len() - 1)
    }

    pub fn error(&mut self, message: &str) -> RouteId {
        self.error_with(message, Some(Fault::Local))
    }

    pub fn error_with(&mut self, message: &str, fault: Option<Fault>) -> RouteId {
        let line = format!("SERVER_ERROR {}", message.replace(char::is_control, " "));
        self.add(Route::Error { line, fault })
    }

    /// Whether the route is a server, or a pool, that is sent routing prefixes, as a router is.
    pub fn keeps_routing_prefix(&self, route: RouteId) -> bool {
        match &self.routes[route.0] {
            Route::Server(index) => self.destinations[*index].options.keeps_routing_prefix,
            Route::Hash { children, .. } => matches!(
                self.routes[children[0].0],
                Route::Server(index) if self.destinations[index].options.keeps_routing_prefix
            ),
            _ => false,
        }
    }

    /// The timeout that a flag gives to a pool which lies there.
    pub fn timeout_by_distance(
        &self,
        home: Option<&Cluster>,
        region: Option<&str>,
        cluster: Option<&str>,
    ) -> Option<Duration> {
        let timeouts = &self.environment.timeouts;
        match (home, region, cluster) {
            (None, ..) | (_, None, _) => None,
            (Some(home), Some(region), _) if home.region != region => timeouts.cross_region,
            (Some(home), _, Some(cluster)) if home.name == cluster => timeouts.within_cluster,
            _ => timeouts.cross_cluster,
        }
    }

    /// `tls_of` is given each server's place in the pool.
    pub fn pool<'t>(
        &mut self,
        name: &str,
        membership: PoolMembers,
        options: ServerOptions,
        tls_of: impl Fn(usize) -> Option<&'t TlsUse>,
    ) -> Result<PoolServers, ConfigError> {
        let (addresses, dns) = match membership {
            PoolMembers::Listed(addresses) => (addresses, None),
            // Every router must build the same pool, in whatever order its resolver answers.
            PoolMembers::Dns(name) => {
                let members = BTreeSet::from_iter((self.resolve)(&name));
                (Vec::from_iter(members), Some(name))
            }
        };
        self.spend(addresses.len(), SERVER_BYTES)?;
        let start = self.destinations.len();
        for (index, name) in addresses.iter().enumerate() {
            let destination = Destination::new(name, options, self.resolve);
            self.encryption.add(&destination.address, dns.as_ref().unwrap_or(name), tls_of(index));
            self.destinations.push(destination);
        }
        let (destinations, is_dns) = (start..self.destinations.len(), dns.is_some());
        let routes = destinations.clone().map(|index| self.add(Route::Server(index))).collect();
        self.pools.push(Pool { name: name.into(), destinations, dns });
        Ok(PoolServers { routes, addresses, is_dns })
    }

    /// `make` is only given two children or more.
    pub fn branch(
        &mut self,
        children: Vec<RouteId>,
        make: impl FnOnce(Vec<RouteId>) -> Route,
    ) -> RouteId {
        match children[..] {
            [] => self.error("the pool has no servers"),
            [only] => only,
            _ => self.add(make(children)),
        }
    }

    pub fn hash(&mut self, placement: Placement, children: Vec<RouteId>) -> RouteId {
        self.branch(children, |children| Route::Hash { placement, children })
    }

    pub fn all(&mut self, children: Vec<RouteId>, reply_policy: ReplyPolicy) -> RouteId {
        match children[..] {
            [_] if reply_policy == ReplyPolicy::Unheard => {
                self.add(Route::All { children, reply_policy })
            }
            _ => self.branch(children, |children| Route::All { children, reply_policy }),
        }
    }

    pub fn by_operation(&mut self, policy: impl FnMut(Operation) -> RouteId) -> RouteId {
        self.add(Route::ByOperation(Box::new(Operation::ALL.map(policy))))
    }

    pub fn finish(
        self,
        (home, home_route): (Option<&Cluster>, RouteId),
        mut clusters: Vec<(Cluster, RouteId)>,
        unknown: UnknownPrefix,
    ) -> Result<Topology, ConfigError> {
        self.check_size()?;
        self.check_rewrites()?;
        clusters.sort_by_key(|(cluster, _)| {
            home.map(|home| (home.region != cluster.region, home.name != cluster.name))
        });
        let unknown = if self.environment.sends_unknown_prefixes_home {
            UnknownPrefix::GoesHome
        } else {
            unknown
        };
        let Self { routes, pools, destinations, ignored, warnings, encryption, .. } = self;
        Ok(Topology {
            routes,
            roots: Roots { home: home_route, clusters, unknown },
            pools,
            destinations,
            ignored,
            warnings,
            encryption,
            invalidation: Default::default(),
            home: Default::default(),
            footprint: Default::default(),
            recipe: Default::default(),
        })
    }

    fn check_size(&self) -> Result<(), ConfigError> {
        let mut sizes: Vec<(usize, usize)> = Vec::new();
        for route in &self.routes {
            let (fan_outs, depths): (Vec<_>, Vec<_>) =
                route.children().iter().map(|child| sizes[child.0]).unzip();
            let fan_out = match route.only_chooses() {
                true => fan_outs.into_iter().max().unwrap_or(1),
                false => fan_outs.into_iter().sum::<usize>().max(1),
            };
            let depth = 1 + depths.into_iter().max().unwrap_or(0);
            if fan_out > MAX_FAN_OUT || depth > MAX_DEPTH {
                let cause = format!(
                    "a request may pass {MAX_DEPTH} routes and reach {MAX_FAN_OUT} servers at most"
                );
                return Err(ConfigError::new("the routes", cause));
            }
            sizes.push((fan_out, depth));
        }
        Ok(())
    }

    fn check_rewrites(&self) -> Result<(), ConfigError> {
        let mut counts: Vec<usize> = Vec::new();
        for route in &self.routes {
            let children = BTreeSet::from_iter(route.children().iter().map(|child| child.0));
            let below = children.into_iter().map(|child| counts[child]);
            let count = match route {
                Route::Hash { .. } | Route::ByPrefix(_) => below.max().unwrap_or(0),
                Route::Rewriting { .. } => 1 + below.sum::<usize>(),
                _ => below.sum(),
            };
            if count > MAX_REWRITES {
                let cause = format!("a key may be modified in {MAX_REWRITES} ways at most");
                return Err(ConfigError::new("the routes", cause));
            }
            counts.push(count);
        }
        Ok(())
    }
}
