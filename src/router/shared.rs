//! What all cores' routers share: the topology of the moment, and each server's health.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::Duration;

use parking_lot::Mutex;

use super::admin::ConfigSources;
use super::guard::ChangeCounts;
use super::health::{Server, ServerReport};
use super::history::{History, HistoryFile};
use super::layouts::{Layout, Layouts, Stage};
use super::spool::SpoolDirectory;
use super::spool_writer::SpoolWriter;
use crate::protocol::Invalidation;
use crate::protocol::login::Login;
use crate::topology::{Address, Environment, Topology};

/// The settings of a router, which no reload changes.
#[derive(Clone, Copy, Debug)]
pub struct Policy {
    pub timeouts_until_down: u32,
    pub first_probe_delay: Duration,
    pub max_probe_delay: Duration,
    pub hides_get_errors: bool,
    /// Every failure of a server is told as a remote error.
    pub groups_errors: bool,
    pub connect_retries: u32,
    pub limits: RequestLimits,
    pub allows_flush: bool,
    pub allows_prefix_deletes: bool,
    pub max_window: usize,
    /// The window stays at its greatest size, so that one server's timeouts do not slow the others.
    pub is_window_fixed: bool,
    /// The limit of each server's backlog.
    pub max_spool_bytes: usize,
    pub host_id: u64,
    /// A random number, which tells this process from all others.
    pub process_id: u64,
    /// The number of cores. Each has its own connections.
    pub cores: usize,
    /// Answers are given as outcomes, not as bytes.
    pub is_in_client: bool,
    pub uses_datagrams: bool,
}

/// mcrouter's limits on the requests of one core.
#[derive(Clone, Copy, Debug)]
pub struct RequestLimits {
    /// Past this, the client's next request is not read.
    pub per_client: usize,
    /// Past this, requests for the server queue.
    pub per_server: usize,
    /// Past this many in that queue, they fail.
    pub queued_per_server: usize,
}

impl RequestLimits {
    pub const NONE: Self =
        Self { per_client: usize::MAX, per_server: usize::MAX, queued_per_server: usize::MAX };
}

impl Policy {
    /// The settings, by mcrouter's names where it has them.
    pub fn options(&self) -> [(&'static str, u128); 7] {
        [
            ("failures_until_tko", self.timeouts_until_down.into()),
            ("probe_delay_initial_ms", self.first_probe_delay.as_millis()),
            ("probe_delay_max_ms", self.max_probe_delay.as_millis()),
            ("miss_on_get_errors", self.hides_get_errors.into()),
            ("enable_flush_cmd", self.allows_flush.into()),
            ("max_window", self.max_window as u128),
            ("max_spool_bytes", self.max_spool_bytes as u128),
        ]
    }
}

/// Where a topology came from.
#[derive(Clone, Debug, Default)]
pub struct ConfigOrigin {
    pub file: String,
    pub md5_digest: String,
    pub read_at: Duration,
    pub sources: Arc<ConfigSources>,
}

/// What the cores route by. Each reload makes another, and so does each stage of a move.
pub struct ConfigSnapshot {
    pub number: u64,
    pub origin: ConfigOrigin,
    pub(super) layouts: Layouts,
}

/// What a server is to the file, which differs from `Member` only during a move.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Membership {
    Member,
    Joining,
    Leaving,
}

/// One line of `stats servers`.
pub struct ServerStatus<'a> {
    /// The server's name, as the file spells it.
    pub name: &'a Address,
    pub address: &'a Address,
    pub membership: Membership,
    pub report: ServerReport,
}

/// The state that the routers of all cores share.
pub struct SharedRouter {
    pub policy: Policy,
    /// The login for the servers that ask for one.
    pub login: Mutex<Option<Login>>,
    /// The host's settings that [`Policy::options`] lacks, by mcrouter's names.
    pub host_options: Vec<(&'static str, String)>,
    pub spools: Arc<SpoolWriter>,
    /// Some server has said that it guards fills, so a miss of any key may need a lease.
    pub(super) has_guarding_server: AtomicBool,
    /// One core polls the servers and carries out moves.
    pub(super) has_mover: AtomicBool,
    /// In milliseconds since 1970. Until then, other routers may read servers that this one does not know.
    changes_wait_until: AtomicU64,
    /// Until this process has polled for moves, it does not know whether it has started during one.
    pub(super) has_looked_for_moves: AtomicBool,
    pub(super) change_counts: ChangeCounts,
    snapshot_number: AtomicU64,
    /// The number of the last snapshot that the history has. With no history, it is the greatest
    /// number.
    recorded_number: AtomicU64,
    history: Mutex<Option<HistoryFile>>,
    snapshot: Mutex<Arc<ConfigSnapshot>>,
    /// By address. One that has left stays until a later reload, or for as long as only its record
    /// has its backlog.
    servers: Mutex<BTreeMap<Address, Arc<Server>>>,
}

impl SharedRouter {
    pub fn new(policy: Policy, topology: Topology, origin: ConfigOrigin) -> Self {
        let (spools, mut servers) = (Arc::default(), BTreeMap::new());
        let layouts = Layouts::settled(register(topology, &mut servers, &policy, &spools));
        Self {
            policy,
            login: Mutex::default(),
            host_options: Vec::new(),
            spools,
            has_guarding_server: false.into(),
            has_mover: false.into(),
            changes_wait_until: 0.into(),
            has_looked_for_moves: false.into(),
            change_counts: ChangeCounts::default(),
            snapshot_number: 0.into(),
            recorded_number: u64::MAX.into(),
            history: Mutex::default(),
            snapshot: Mutex::new(Arc::new(ConfigSnapshot { number: 0, origin, layouts })),
            servers: Mutex::new(servers),
        }
    }

    /// The settings in effect, for `__mcrouter__.options`.
    pub fn options(&self) -> impl Iterator<Item = (&'static str, String)> {
        let own = self.policy.options().map(|(name, value)| (name, value.to_string()));
        own.into_iter().chain(self.host_options.iter().cloned())
    }

    /// Takes on an earlier process's spools, and any move from the layouts that it used. That
    /// process must have stopped, and no router have started. After a takeover, there was no time
    /// without a router. It blocks.
    pub fn inherit(&self, directory: SpoolDirectory, environment: &Environment, is_takeover: bool) {
        let mut file = HistoryFile::new(directory.path());
        let (history, newest) = (file.read(), Arc::clone(self.snapshot().newest()));
        self.spools.attach(directory);
        self.servers.lock().values().for_each(|server| server.read_spool(&server.address));
        newest.read_spools_by_name();
        let restore = |history: History| {
            history.restore(environment, |topology| self.register(topology), is_takeover)
        };
        match history.and_then(|history| history.map(restore).transpose()) {
            Ok(Some(earlier)) => self.publish(None, |_| Some(earlier.with_target(newest))),
            Ok(None) => self.publish(None, |layouts| Some(layouts.clone())),
            Err(cause) => {
                tracing::warn!("every server will be flushed, since {cause}");
                for server in newest.servers_with_keys() {
                    server.enqueue(Invalidation::Flush);
                }
                self.publish(None, |layouts| Some(layouts.clone()));
            }
        }
        // A slow disk does not delay the start. `record_history` syncs it, and reports a failure.
        let _ = file.write(History::of(&self.snapshot().layouts), false);
        *self.history.lock() = Some(file);
        self.recorded_number.store(0, Release);
    }

    /// Call this whenever [`Self::has_recorded_history`] is false. It blocks.
    pub fn record_history(&self) {
        let Some(file) = &mut *self.history.lock() else { return };
        let snapshot = self.snapshot();
        match file.write(History::of(&snapshot.layouts), true) {
            Ok(()) => self.recorded_number.store(snapshot.number, Release),
            Err(error) => tracing::error!("cannot record the pools in --async-dir: {error}"),
        }
    }

    pub fn has_recorded_history(&self) -> bool {
        self.recorded_number.load(Acquire) >= self.snapshot_number()
    }

    /// Publishes a topology, which each router adopts at its next turn. If it puts keys elsewhere,
    /// a move begins. It blocks.
    pub fn install(&self, topology: Topology, origin: ConfigOrigin) {
        let layout = self.register(topology);
        self.publish(Some(origin), |layouts| Some(layouts.clone().with_target(layout)));
        // If no layout and no core has a server, nothing can add to its backlog.
        self.servers.lock().retain(|_, it| Arc::strong_count(it) > 1 || !it.try_retire());
    }

    #[cfg(test)]
    pub(super) fn server_records(&self) -> usize {
        self.servers.lock().len()
    }

    pub(super) fn delay_changes(&self, until: Duration) {
        self.changes_wait_until.fetch_max(until.as_millis() as u64, Relaxed);
    }

    #[inline]
    pub(super) fn must_changes_wait(&self, now: Duration) -> bool {
        !self.has_looked_for_moves.load(Acquire)
            || now < Duration::from_millis(self.changes_wait_until.load(Relaxed))
    }

    /// Ends a stage of a move, unless a reload has come first.
    pub(super) fn advance(&self, epoch: u64, step: impl FnOnce(Layouts) -> Layouts) {
        self.publish(None, |layouts| (layouts.epoch == epoch).then(|| step(layouts.clone())));
    }

    #[inline]
    pub(super) fn snapshot_number(&self) -> u64 {
        self.snapshot_number.load(Acquire)
    }

    pub fn snapshot(&self) -> Arc<ConfigSnapshot> {
        Arc::clone(&self.snapshot.lock())
    }

    fn register(&self, topology: Topology) -> Arc<Layout> {
        register(topology, &mut self.servers.lock(), &self.policy, &self.spools)
    }

    fn publish(
        &self,
        origin: Option<ConfigOrigin>,
        change: impl FnOnce(&Layouts) -> Option<Layouts>,
    ) {
        let mut snapshot = self.snapshot.lock();
        let Some(layouts) = change(&snapshot.layouts) else { return };
        let origin = origin.unwrap_or_else(|| snapshot.origin.clone());
        *snapshot = Arc::new(ConfigSnapshot { number: snapshot.number + 1, origin, layouts });
        self.snapshot_number.store(snapshot.number, Release);
    }
}

fn register(
    topology: Topology,
    servers: &mut BTreeMap<Address, Arc<Server>>,
    policy: &Policy,
    spools: &Arc<SpoolWriter>,
) -> Arc<Layout> {
    let mut register = |address: &Address| {
        Arc::clone(servers.entry(address.clone()).or_insert_with(|| {
            let server = Server::new(address.clone(), policy.max_spool_bytes, Arc::clone(spools));
            server.read_spool(address);
            Arc::new(server)
        }))
    };
    let servers = topology.destinations.iter().map(|it| register(&it.address)).collect();
    Arc::new(Layout { topology, servers })
}

impl ConfigSnapshot {
    /// The topology of the file as it was last read.
    pub fn topology(&self) -> &Topology {
        &self.newest().topology
    }

    /// All topologies that may have keys on servers, newest first. There are several only during a
    /// move.
    pub fn topologies(&self) -> impl Iterator<Item = &Topology> {
        self.layouts.all().rev().map(|layout| &layout.topology)
    }

    /// Whether some server has said that it follows a database itself.
    pub fn has_following_server(&self) -> bool {
        let Layout { topology, servers } = &**self.newest();
        let mut servers = topology.destinations.iter().zip(servers);
        servers.any(|(it, server)| !it.options.is_router && server.follows_database.load(Relaxed))
    }

    pub fn stage(&self) -> Stage {
        self.layouts.stage
    }

    /// The name that this server's certificate must have. `None` for a plain connection.
    pub fn tls_name<'a>(&'a self, address: &'a Address) -> Option<&'a str> {
        let topology = self.topologies().find(|topology| topology.encryption.has(address));
        topology.unwrap_or(self.topology()).encryption.name_for(address)
    }

    /// Each server once, by address, with those that a move has yet to empty.
    pub fn statuses(&self) -> Vec<ServerStatus<'_>> {
        let mut statuses = BTreeMap::new();
        for layout in self.layouts.all().rev() {
            let servers = layout.topology.destinations.iter().zip(&layout.servers);
            for (destination, server) in servers.filter(|(it, _)| !it.options.is_router) {
                let (name, address) = (&destination.name, &destination.address);
                statuses.entry(address).or_insert_with(|| {
                    let is_in = |it: &Arc<Layout>| it.topology.encryption.has(address);
                    let membership = match (is_in(self.newest()), self.layouts.all().all(is_in)) {
                        (false, _) => Membership::Leaving,
                        (true, false) => Membership::Joining,
                        (true, true) => Membership::Member,
                    };
                    // A name that has moved is the new server's.
                    let has_moved = membership == Membership::Leaving
                        && self.topology().destinations.iter().any(|it| it.name == *name);
                    let name = if has_moved { address } else { name };
                    let (mut report, topology) = (server.report(), &layout.topology);
                    report.awaits_refill = report.awaits_refill
                        && topology.includes(&Vec::from_iter(topology.replicas()), address);
                    ServerStatus { name, address, membership, report }
                });
            }
        }
        statuses.into_values().collect()
    }

    fn newest(&self) -> &Arc<Layout> {
        self.layouts.target()
    }
}
