//! What makes the server a router: `crate::router` joined to files, names and sockets.

mod links;
pub mod options;
pub mod pass;
mod reload;
mod source;

use std::collections::HashMap;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::path::{self, Path};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use parking_lot::{Mutex, RwLock};
use rustls::ClientConnection;
use socket2::SockAddr;

use super::clock;
use super::error::StartError;
use super::settings::Settings;
use super::sockets::patiently;
use crate::directory::Lineage;
use crate::names::Names;
use crate::router::{Fleet, Router, SpoolDirectory, Tally};
use crate::store::{Moment, ShardId};
use crate::topology::{Address, Topology, stable_hash};
use crate::wire::Wire;
pub use links::Links;
use pass::Pass;
pub use reload::Reloader;
pub use source::Source;

/// What the cores of a router share.
pub struct Routing {
    pub fleet: Arc<Fleet>,
    /// By core.
    pub tallies: Box<[Arc<Tally>]>,
    pub config_failures: AtomicU64,
    /// The address in use for each host name.
    hosts: RwLock<HashMap<String, IpAddr>>,
    pass: RwLock<Pass>,
    /// Until the cores first start.
    unread_spools: Mutex<Option<SpoolDirectory>>,
}

impl Routing {
    pub fn new(
        settings: &Settings,
        reloader: &Reloader,
        topology: Topology,
        pass: Pass,
        lineage: &Lineage,
    ) -> Result<Self, StartError> {
        let boot = clock::boot_id()?;
        let open = |directory: &Path| {
            let path = path::absolute(directory)?;
            patiently(|| SpoolDirectory::open(&path, boot, lineage))
        };
        let spools = settings
            .routing
            .spool_directory()
            .map(|path| open(path).map_err(StartError::directory("--async-dir", path)));
        let origin = reloader.document.origin.clone();
        let routing = Self {
            fleet: Arc::new(Fleet::new(settings.routing.policy(), topology, origin)),
            tallies: (0..settings.cores).map(|_| Arc::default()).collect(),
            config_failures: 0.into(),
            hosts: RwLock::default(),
            pass: RwLock::new(pass.clone()),
            unread_spools: Mutex::new(spools.transpose()?),
        };
        routing.set_pass(pass);
        routing.learn_addresses(&reloader.names);
        Ok(routing)
    }

    /// Call this once any predecessor has stopped, and before a core starts.
    pub fn read_spools(&self, now: Moment) {
        if let Some(spools) = self.unread_spools.lock().take() {
            self.fleet.inherit(spools, now.into());
        }
    }

    pub fn router<T>(&self, core: ShardId) -> Router<T> {
        Router::new(Arc::clone(&self.fleet), Arc::clone(&self.tallies[core.0]))
    }

    pub fn uses_own_store(&self) -> bool {
        self.fleet.edition().distinct_servers().any(|server| server.address == Address::Local)
    }

    /// The same for all connections of one host, so that it keeps to one replica.
    pub fn identify(&self, client: Option<SocketAddr>) -> u64 {
        let octets = client.map(|address| match address.ip() {
            IpAddr::V4(ip) => ip.to_ipv6_mapped().octets(),
            IpAddr::V6(ip) => ip.octets(),
        });
        self.fleet.policy.host_id ^ stable_hash(&octets.unwrap_or_default())
    }

    /// For the connections that are made from now on.
    pub fn set_pass(&self, pass: Pass) {
        self.fleet.login.lock().clone_from(&pass.login);
        *self.pass.write() = pass;
    }

    /// For a thread that may block.
    pub fn connect(&self, address: &Address) -> io::Result<Wire> {
        let login = self.fleet.login.lock().clone();
        Wire::to_server(address, self.begin_tls(address)?, login.as_ref())
    }

    fn begin_tls(&self, address: &Address) -> io::Result<Option<ClientConnection>> {
        self.pass.read().begin_tls(self.fleet.edition().topology.encryption.name_for(address))
    }

    fn socket_address(&self, host: &str, port: u16) -> io::Result<SockAddr> {
        let ip = host.parse().ok().or_else(|| self.hosts.read().get(host).copied());
        let ip = ip.ok_or_else(|| io::Error::other("its name has no address"))?;
        Ok(SocketAddr::new(ip, port).into())
    }

    /// A name keeps its address for as long as that is among the answers.
    fn learn_addresses(&self, names: &Names) {
        for name in names.all() {
            let (answers, old) = (names.of(name), self.hosts.read().get(name).copied());
            if let Some(&new) =
                answers.first().filter(|_| old.is_none_or(|old| !answers.contains(&old)))
            {
                self.hosts.write().insert(name.clone(), new);
                old.inspect(|_| self.fleet.note_move(name));
            }
        }
    }
}
