//! A host of a database, and the server that its open connections share.

use std::fmt::{self, Display};
use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;

/// One entry in a URL's list of hosts.
#[derive(Clone, PartialEq)]
pub struct Host {
    /// A name, an IP address, or the absolute path of a unix socket or of its directory.
    pub name: String,
    pub port: u16,
}

impl Host {
    pub fn is_path(&self) -> bool {
        self.name.starts_with('/')
    }
}

impl Display for Host {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let Self { name, port } = self;
        if self.is_path() {
            write!(out, "{}:{port}", name.replace('/', "%2F").escape_debug())
        } else if name.contains(':') {
            write!(out, "[{name}]:{port}")
        } else {
            write!(out, "{name}:{port}")
        }
    }
}

/// One address of one host. Each open connection holds the `Arc` that it was given.
pub struct Server {
    pub host: Host,
    pub address: Endpoint,
}

/// The resolved address of a host.
pub enum Endpoint {
    Tcp(SocketAddr),
    Unix(PathBuf),
}

impl Server {
    pub fn is_unix(&self) -> bool {
        matches!(self.address, Endpoint::Unix(_))
    }
}

/// The server of the connections that are open. A snapshot of one server says nothing of a stream
/// from another, so a `Database` and its clones choose again only once all their connections are
/// closed.
#[derive(Clone, Default)]
pub struct CurrentServer(pub Arc<Mutex<Weak<Server>>>);

/// The current server is no part of what a URL means, so it never makes two `Database`s differ.
impl PartialEq for CurrentServer {
    fn eq(&self, _: &Self) -> bool {
        true
    }
}
