//! What a client or a router needs to know of its own cluster.

use std::time::Duration;

use super::address::Address;
use super::operation::Operation;
use super::route::{Failover, Fault, Route, RouteId};
use super::{Destination, Resolve, ServerOptions, Topology};

/// The routers of this process's cluster, and whether its region reads a replica.
#[derive(Default)]
pub struct Home {
    pub routers: Vec<Address>,
    /// In a router, a route to each of those. It may be one of them itself.
    pub peers: Vec<RouteId>,
    /// This cluster's region is not the master.
    pub reads_replica: bool,
}

impl Topology {
    /// Adds routes to a router's peers, to which it hands the deletes that it cannot deliver.
    pub fn add_peers(&mut self, resolve: Resolve) {
        let slowest = self.destinations.iter().map(|server| server.options.timeout).max();
        let routers = self.home.routers.clone();
        self.home.peers = self.add_routers(&routers, 2 * slowest.unwrap_or_default(), resolve);
    }

    /// Leaves gets, and the return of their leases, to go straight to servers.
    ///
    /// A delete is repeated there. The router may only have spooled it, for a server that the
    /// client can reach, and knows nothing of what the client has put in a gutter.
    pub fn send_writes_through(
        &mut self,
        routers: &[Address],
        timeout: Duration,
        resolve: Resolve,
    ) {
        if routers.is_empty() {
            return;
        }
        let children = self.add_routers(routers, timeout, resolve);
        let mut failover = Failover { by_client: true, are_alike: true, ..Failover::new(children) };
        // An update that may have been made is not made again.
        let [_, updates, _] = &mut failover.triggers;
        *updates = [Fault::Down, Fault::ConnectError, Fault::ConnectTimeout].into_iter().collect();
        let routers = self.add(Route::Failover(failover));
        let split = |this: &mut Self, root: RouteId| {
            // No fault leads on to the servers, but a delete that the routers have had does.
            let both =
                Failover { triggers: Default::default(), ..Failover::new(vec![routers, root]) };
            let both = this.add(Route::Failover(both));
            this.add(Route::ByOperation(Box::new(Operation::ALL.map(
                |operation| match operation {
                    Operation::Get | Operation::LeaseGet | Operation::LeaseSet => root,
                    Operation::Delete => both,
                    _ => routers,
                },
            ))))
        };
        let home = self.roots.home;
        self.roots.home = split(self, home);
        for index in 0..self.roots.clusters.len() {
            let root = self.roots.clusters[index].1;
            self.roots.clusters[index].1 = split(self, root);
        }
    }

    /// Whether this is a client's, whose changes go to routers.
    pub fn writes_through_routers(&self) -> bool {
        self.home.peers.is_empty()
            && self.destinations.last().is_some_and(|it| it.options.is_router)
    }

    fn add_routers(
        &mut self,
        names: &[Address],
        timeout: Duration,
        resolve: Resolve,
    ) -> Vec<RouteId> {
        let options = ServerOptions {
            timeout,
            connect_timeout: timeout,
            keeps_routing_prefix: true,
            flushes_for_prefix: false,
            is_router: true,
        };
        let add = |name: &Address| {
            let destination = Destination::new(name, options, resolve);
            self.encryption.add_router(&destination.address, name);
            self.destinations.push(destination);
            self.add(Route::Server(self.destinations.len() - 1))
        };
        names.iter().map(add).collect()
    }

    fn add(&mut self, route: Route) -> RouteId {
        self.routes.push(route);
        RouteId(self.routes.len() - 1)
    }
}
