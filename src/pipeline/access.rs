//! How the pipeline reaches caches and routers.

use std::io;
use std::sync::Arc;

use crate::topology::Address;
use crate::wire::Wire;

type Connector = dyn Fn(&Address) -> io::Result<Wire> + Send + Sync;
type Locator = dyn Fn(&[u8]) -> Vec<Address> + Send + Sync;

#[derive(Clone)]
pub struct Access {
    /// Opens a connection that is ready for requests. `Local` is this process.
    pub connect: Arc<Connector>,
    /// Gives the servers that may have a key, of those that the pipeline answers for.
    pub locate: Arc<Locator>,
}
