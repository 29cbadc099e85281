//! How the pipeline reaches caches and routers.

use std::io;
use std::sync::Arc;

use socket2::Socket;

use super::wire::Wire;
use crate::topology::Address;

type Locator = dyn Fn(&[u8]) -> Vec<Address> + Send + Sync;

#[derive(Clone)]
pub struct Access {
    /// Opens a connection to this process's own cache or router.
    pub door: Arc<dyn Fn() -> io::Result<Socket> + Send + Sync>,
    /// Gives the servers that may have a key, of those that the pipeline answers for.
    pub locator: Arc<Locator>,
}

impl Access {
    pub(super) fn connect(&self, address: &Address) -> io::Result<Wire> {
        match address {
            Address::Tcp { host, port } => Wire::to_host(host, *port),
            Address::Unix(path) => Wire::to_path(path.as_ref()),
            Address::Local => Wire::new((self.door)()?),
        }
    }
}
