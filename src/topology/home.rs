//! What a client needs to know of its own cluster.

use std::time::Duration;

use super::{Address, Destination, Failover, Fault, Operation, Route, RouteId, Terms, Topology};

#[derive(Default)]
pub struct Home {
    pub routers: Vec<Address>,
    /// Its region is not the master.
    pub reads_replica: bool,
}

impl Topology {
    /// Leaves gets, and the return of their leases, to go straight to servers.
    ///
    /// A delete is repeated there. The router may only have spooled it, for a server that the
    /// client can reach, and knows nothing of what the client has put in a gutter.
    pub fn send_writes_through(&mut self, routers: &[Address], timeout: Duration) {
        if routers.is_empty() {
            return;
        }
        let terms = Terms {
            timeout,
            connect_timeout: timeout,
            keeps_routing_prefix: true,
            flushes_for_prefix: false,
            is_router: true,
        };
        let mut children = Vec::new();
        for address in routers {
            self.destinations.push(Destination { address: address.clone(), terms });
            children.push(self.add(Route::Server(self.destinations.len() - 1)));
        }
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

    fn add(&mut self, route: Route) -> RouteId {
        self.routes.push(route);
        RouteId(self.routes.len() - 1)
    }
}
