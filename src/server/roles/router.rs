//! What makes the server a router: `crate::router` joined to files, names and threads.

use std::path::{self, Path};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::time::Instant;
use std::{io, thread};

use parking_lot::{Mutex, RwLock};
use rustls::{ClientConfig, ClientConnection};
use socket2::TcpKeepalive;

use super::followers::FollowerWatch;
use super::rates::RateWindow;
use super::{planner, totals};
use crate::base::directory::CacheFileId;
use crate::base::retry::retry_while_in_use;
use crate::base::time::{boot_id, since_1970};
use crate::net::blocking::BlockingConnection;
use crate::net::{ConfigSource, Reloader};
use crate::router::{ConfigOrigin, Router, RouterStats, SharedRouter, SpoolDirectory};
use crate::server::config::{RoutingOptions, Settings};
use crate::server::error::StartError;
use crate::server::mailbox::CoreId;
use crate::server::security::BackendCredentials;
use crate::topology::{Address, Environment, Topology};

/// Whether a process answers from its own store or passes requests on.
#[derive(Clone, Copy)]
pub enum Role {
    Cache,
    Router(&'static RouterRole),
}

/// What a router reads while the process may still be root.
pub struct RouterFiles {
    pub reloader: Reloader,
    pub topology: Topology,
    pub credentials: BackendCredentials,
}

/// What the threads of a router share.
pub struct RouterRole {
    pub shared_router: Arc<SharedRouter>,
    /// By core.
    pub stats: Box<[Arc<RouterStats>]>,
    pub config_failures: AtomicU64,
    /// In seconds since 1970.
    pub config_failed_at: AtomicU64,
    /// Of [`totals::read`].
    pub rates: Mutex<RateWindow>,
    /// For the connections to servers.
    pub keepalive: Option<TcpKeepalive>,
    /// Of the replies that clients have not read, beyond what each may always have.
    pub unread_bytes: AtomicUsize,
    /// The keys of the file's templates are guarded, and miss for lag, even if another process follows
    /// the database.
    pub followers: FollowerWatch,
    /// A delete may be answered before every server has made it.
    pub has_asynchronous_routes: AtomicBool,
    credentials: RwLock<BackendCredentials>,
    environment: Environment,
    /// Until the cores first start.
    unread_spools: Mutex<Option<SpoolDirectory>>,
}

impl Role {
    pub fn router(self) -> Option<&'static RouterRole> {
        match self {
            Self::Cache => None,
            Self::Router(router) => Some(router),
        }
    }
}

/// Reads and compiles `--config`. `None` if the process is a cache.
pub fn load_topology(
    options: &RoutingOptions,
    cores: usize,
) -> Result<Option<(Reloader, Topology)>, StartError> {
    let load = |argument| {
        let (source, schedule) = (ConfigSource::new(argument), options.schedule());
        let environment = Environment { cores, ..options.environment() };
        Reloader::load(source, environment, schedule, |topology, resolve| {
            topology.add_peers(resolve);
            planner::check(&topology.invalidation)
        })
    };
    options.config.as_deref().map(load).transpose().map_err(StartError::Config)
}

impl RouterFiles {
    /// `None` if the process is a cache.
    pub fn read(settings: &Settings) -> Result<Option<Self>, StartError> {
        let Some((reloader, topology)) = load_topology(&settings.router, settings.cores)? else {
            return Ok(None);
        };
        let credentials =
            BackendCredentials::read(&settings.credentials).map_err(StartError::Usage)?;
        Ok(Some(Self { reloader, topology, credentials }))
    }
}

impl RouterRole {
    pub fn new(
        settings: &Settings,
        RouterFiles { reloader, topology, credentials }: RouterFiles,
        cache_file: &CacheFileId,
    ) -> Result<(Self, Reloader), StartError> {
        let boot = boot_id().map_err(StartError::system("read the boot id"))?;
        let open = |directory: &Path| {
            let path = path::absolute(directory)?;
            retry_while_in_use(|| SpoolDirectory::open(&path, boot, cache_file))
        };
        let spools = settings
            .router
            .spool_directory()
            .map(|path| open(path).map_err(StartError::directory("--async-dir", path)));
        let process_id = getrandom::u64().map_err(StartError::system("get a random number"))?;
        let policy =
            settings.router.policy(process_id, settings.cores, settings.commands.allows.flush);
        let mut shared_router = SharedRouter::new(policy, topology, reloader.origin().clone());
        shared_router.host_options = settings.mcrouter_options();
        let role = Self {
            shared_router: Arc::new(shared_router),
            stats: (0..settings.cores).map(|_| Arc::default()).collect(),
            config_failures: 0.into(),
            config_failed_at: 0.into(),
            rates: Mutex::new(RateWindow::new(Instant::now())),
            keepalive: settings.router.keepalive(),
            unread_bytes: 0.into(),
            followers: FollowerWatch::new(
                settings.pipeline.lag_limit().filter(|_| !settings.pipeline.is_wanted()),
            ),
            has_asynchronous_routes: false.into(),
            environment: settings.router.environment(),
            credentials: RwLock::new(credentials.clone()),
            unread_spools: Mutex::new(spools.transpose()?),
        };
        role.set_credentials(credentials);
        role.note_topology();
        let spools = Arc::clone(&role.shared_router.spools);
        let write = move || {
            loop {
                spools.await_work();
                spools.write();
            }
        };
        let spawned = thread::Builder::new().name("spools".into()).spawn(write);
        spawned.map_err(StartError::system("start a thread"))?;
        Ok((role, reloader))
    }

    /// Call this once any predecessor has stopped, and before a core starts.
    pub fn read_spools(&self, is_takeover: bool) {
        if let Some(spools) = self.unread_spools.lock().take() {
            self.shared_router.inherit(spools, &self.environment, is_takeover);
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
            self.config_failed_at.store(since_1970().as_secs(), Relaxed);
            None
        })
    }

    /// Call this every few seconds at least.
    pub fn sample_rates(&self) {
        let read = || {
            totals::read(&self.stats, &self.shared_router)
                .into_iter()
                .map(|(_, total)| total)
                .collect()
        };
        self.rates.lock().sample(Instant::now(), read);
    }

    pub fn router<T>(&self, core: CoreId) -> Router<T> {
        Router::new(Arc::clone(&self.shared_router), Arc::clone(&self.stats[core.0]))
    }

    pub fn uses_own_store(&self) -> bool {
        self.shared_router
            .snapshot()
            .statuses()
            .iter()
            .any(|server| *server.address == Address::Local)
    }

    /// Whether a listing of the own store would cover all the servers.
    pub fn uses_only_own_store(&self) -> bool {
        let snapshot = self.shared_router.snapshot();
        snapshot.statuses().iter().all(|server| *server.address == Address::Local)
    }

    pub fn install(&self, topology: Topology, origin: ConfigOrigin) {
        self.shared_router.install(topology, origin);
        self.note_topology();
    }

    /// Works out what the cores need to know of a new topology besides its routes.
    fn note_topology(&self) {
        let snapshot = self.shared_router.snapshot();
        self.has_asynchronous_routes.store(snapshot.topology().has_asynchronous_routes(), Relaxed);
        self.followers.note_topology(snapshot.topology());
    }

    /// For the connections that are made from now on.
    pub fn set_credentials(&self, credentials: BackendCredentials) {
        self.shared_router.login.lock().clone_from(&credentials.login);
        *self.credentials.write() = credentials;
    }

    /// For a thread that may block.
    pub fn connect(&self, address: &Address) -> io::Result<BlockingConnection> {
        let login = self.shared_router.login.lock().clone();
        BlockingConnection::to_server(address, self.begin_tls(address)?, login.as_ref())
    }

    pub fn tls_config(&self) -> Arc<ClientConfig> {
        Arc::clone(&self.credentials.read().tls)
    }

    pub fn begin_tls(&self, address: &Address) -> io::Result<Option<ClientConnection>> {
        self.credentials.read().begin_tls(self.shared_router.snapshot().tls_name(address))
    }
}
