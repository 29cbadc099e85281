//! What makes the server a router: `crate::router` joined to files, names and sockets.

mod links;
pub mod options;
pub mod pass;

use std::net::{IpAddr, SocketAddr};
use std::path::{self, Path};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::{io, thread};

use parking_lot::{Mutex, RwLock};
use rustls::ClientConnection;

use super::error::StartError;
use super::following::plan;
use super::settings::Settings;
use super::sockets::patiently;
use crate::base::directory::CacheFileId;
use crate::base::time::boot_id;
use crate::net::blocking::BlockingConnection;
use crate::net::{Reloader, Source};
use crate::router::{Router, RouterStats, SharedRouter, SpoolDirectory};
use crate::store::ShardId;
use crate::topology::{Address, Environment, Topology, stable_hash};
pub use links::Links;
use options::RoutingOptions;
use pass::Pass;

/// `None` if the process is no router.
pub fn load(options: &RoutingOptions) -> Result<Option<(Reloader, Topology)>, StartError> {
    let load = |argument| {
        let (source, schedule) = (Source::new(argument), options.schedule());
        Reloader::load(source, options.environment(), schedule, |topology, resolve| {
            topology.add_peers(resolve);
            plan::check(&topology.invalidation)
        })
    };
    options.config.as_deref().map(load).transpose().map_err(StartError::Config)
}

/// What the cores of a router share.
pub struct Routing {
    pub shared_router: Arc<SharedRouter>,
    /// By core.
    pub stats: Box<[Arc<RouterStats>]>,
    pub config_failures: AtomicU64,
    /// Of the replies that clients have not read, beyond what each may always have.
    pub unread_bytes: AtomicUsize,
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
        cache_file: &CacheFileId,
    ) -> Result<Self, StartError> {
        let boot = boot_id().map_err(StartError::system("read the boot id"))?;
        let open = |directory: &Path| {
            let path = path::absolute(directory)?;
            patiently(|| SpoolDirectory::open(&path, boot, cache_file))
        };
        let spools = settings
            .routing
            .spool_directory()
            .map(|path| open(path).map_err(StartError::directory("--async-dir", path)));
        let process_id = getrandom::u64().map_err(StartError::system("get a random number"))?;
        let policy = settings.routing.policy(process_id, settings.cores, settings.allows.flush);
        let routing = Self {
            shared_router: Arc::new(SharedRouter::new(policy, topology, reloader.origin().clone())),
            stats: (0..settings.cores).map(|_| Arc::default()).collect(),
            config_failures: 0.into(),
            unread_bytes: 0.into(),
            pass: RwLock::new(pass.clone()),
            unread_spools: Mutex::new(spools.transpose()?),
        };
        routing.set_pass(pass);
        let spools = Arc::clone(&routing.shared_router.spools);
        let write = move || {
            loop {
                spools.await_work();
                spools.write();
            }
        };
        let spawned = thread::Builder::new().name("spools".into()).spawn(write);
        spawned.map_err(StartError::system("start a thread"))?;
        Ok(routing)
    }

    /// Call this once any predecessor has stopped, and before a core starts.
    pub fn read_spools(&self, environment: &Environment, is_takeover: bool) {
        if let Some(spools) = self.unread_spools.lock().take() {
            self.shared_router.inherit(spools, environment, is_takeover);
        }
    }

    /// Call this once the cores have halted, so that the files are ready for a successor.
    pub fn finish_writing(&self) {
        self.shared_router.spools.write();
        self.shared_router.record_history();
    }

    /// Returns a topology to install, if there is a new one.
    pub fn poll(&self, reloader: &mut Reloader, is_asked: bool) -> Option<Topology> {
        reloader.poll(is_asked).unwrap_or_else(|cause| {
            tracing::error!("keeping the configuration as it is: {cause}");
            self.config_failures.fetch_add(1, Relaxed);
            None
        })
    }

    pub fn router<T>(&self, core: ShardId) -> Router<T> {
        Router::new(Arc::clone(&self.shared_router), Arc::clone(&self.stats[core.0]))
    }

    pub fn uses_own_store(&self) -> bool {
        self.shared_router
            .snapshot()
            .statuses()
            .iter()
            .any(|server| *server.address == Address::Local)
    }

    /// The same for all connections of one host, so that it keeps to one replica.
    pub fn identify(&self, client: Option<SocketAddr>) -> u64 {
        let octets = client.map(|address| match address.ip() {
            IpAddr::V4(ip) => ip.to_ipv6_mapped().octets(),
            IpAddr::V6(ip) => ip.octets(),
        });
        self.shared_router.policy.host_id ^ stable_hash(&octets.unwrap_or_default())
    }

    /// For the connections that are made from now on.
    pub fn set_pass(&self, pass: Pass) {
        self.shared_router.login.lock().clone_from(&pass.login);
        *self.pass.write() = pass;
    }

    /// For a thread that may block.
    pub fn connect(&self, address: &Address) -> io::Result<BlockingConnection> {
        let login = self.shared_router.login.lock().clone();
        BlockingConnection::to_server(address, self.begin_tls(address)?, login.as_ref())
    }

    fn begin_tls(&self, address: &Address) -> io::Result<Option<ClientConnection>> {
        self.pass.read().begin_tls(self.shared_router.snapshot().tls_name(address))
    }
}
