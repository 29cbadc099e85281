//! How the pipeline reaches caches and routers.

use std::io;
use std::sync::Arc;

use crate::topology::{Address, Topology};
use crate::wire::Wire;

type Connector = dyn Fn(&Address) -> io::Result<Wire> + Send + Sync;
/// Calls its argument with the topology of the moment, if the process is a router.
type TopologyLender = dyn Fn(&mut dyn FnMut(&Topology)) + Send + Sync;

#[derive(Clone)]
pub struct Access {
    /// Opens a connection that is ready for requests. `Local` is this process.
    pub connect: Arc<Connector>,
    pub with_topology: Arc<TopologyLender>,
    /// Whether this process, as a router, reads nothing from that server for now.
    pub is_down: Arc<dyn Fn(&Address) -> bool + Send + Sync>,
}

impl Access {
    /// The servers that may have this key, of those that the pipeline answers for.
    pub(super) fn holders_of(&self, key: &[u8]) -> Vec<Address> {
        let mut servers = vec![Address::Local];
        (self.with_topology)(&mut |it| servers = it.holders_of(key, crate::time::unix_time()));
        servers
    }

    /// The same for a prefix, which is also given as the servers know it: without a routing prefix.
    pub(super) fn holders_of_prefix<'a>(
        &self,
        prefix: &'a [u8],
        pools: &[String],
    ) -> (Vec<Address>, &'a [u8]) {
        let mut found = (vec![Address::Local], prefix);
        (self.with_topology)(&mut |topology| found = topology.holders_of_prefix(prefix, pools));
        found
    }
}
