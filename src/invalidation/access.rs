//! How the pipeline reaches caches and routers.

use std::collections::BTreeSet;
use std::io;
use std::sync::Arc;

use crate::net::blocking::BlockingConnection;
use crate::topology::{Address, Topology};

type Connector = dyn Fn(&Address) -> io::Result<BlockingConnection> + Send + Sync;
/// Calls its argument with each topology in use, if the process is a router. There are several
/// topologies while keys move between servers.
type TopologyLender = dyn Fn(&mut dyn FnMut(&Topology)) + Send + Sync;

/// The server's hooks for reaching caches, and for finding which of them hold a key.
#[derive(Clone)]
pub struct Access {
    /// Opens a connection that is ready for requests. `Local` is this process.
    pub connect: Arc<Connector>,
    pub with_topology: Arc<TopologyLender>,
    /// Whether this process, as a router, reads nothing from that server for now.
    pub is_down: Arc<dyn Fn(&Address) -> bool + Send + Sync>,
}

impl Access {
    /// The servers that may have this key, of those that this pipeline invalidates. Each comes with
    /// the key as it is stored there.
    pub(super) fn holders_of(&self, key: &[u8]) -> Vec<(Address, Vec<u8>)> {
        self.in_any_topology(|topology| topology.holders_of(key, crate::base::time::unix_time()))
            .unwrap_or_else(|| vec![(Address::Local, key.into())])
    }

    /// The servers that may have keys with this prefix, each with the prefix as it knows it, which
    /// is without any routing prefix.
    pub(super) fn holders_of_prefix(
        &self,
        prefix: &[u8],
        pools: &[String],
    ) -> Vec<(Address, Vec<u8>)> {
        let holders = self.in_any_topology(|topology| topology.holders_of_prefix(prefix, pools));
        holders.unwrap_or_else(|| vec![(Address::Local, prefix.into())])
    }

    /// `None` in a process that is no router.
    fn in_any_topology<T: Ord>(&self, mut find: impl FnMut(&Topology) -> Vec<T>) -> Option<Vec<T>> {
        let mut found: Option<BTreeSet<_>> = None;
        (self.with_topology)(&mut |it| found.get_or_insert_default().extend(find(it)));
        found.map(Vec::from_iter)
    }
}
