//! What all cores' routers share: the topology of the moment, and each server's health.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::Duration;

use parking_lot::Mutex;

use super::guard::ChangeCounts;
use super::health::Server;
use super::spool::SpoolDirectory;
use crate::debt::Debt;
use crate::protocol::login::Login;
use crate::topology::{Address, Operation, Query, Topology};

#[derive(Clone, Copy, Debug)]
pub struct Policy {
    pub timeouts_until_down: u32,
    pub first_probe_delay: Duration,
    pub max_probe_delay: Duration,
    pub hides_get_errors: bool,
    pub allows_flush: bool,
    pub max_window: usize,
    /// It stays at its greatest size. This is only for measuring what adapting gains.
    pub is_window_fixed: bool,
    /// For each server.
    pub max_spool_bytes: usize,
    pub host_id: u64,
    /// Answers are given as outcomes, not as bytes.
    pub is_in_client: bool,
    pub uses_datagrams: bool,
}

impl Policy {
    /// By mcrouter's names, where it has them.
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
pub struct Origin {
    pub file: String,
    pub md5_digest: String,
    pub read_at: Duration,
}

pub struct Edition {
    pub number: u64,
    pub topology: Topology,
    pub origin: Origin,
    /// By destination.
    pub servers: Vec<Arc<Server>>,
}

pub struct Fleet {
    pub policy: Policy,
    /// For the servers that ask for one.
    pub login: Mutex<Option<Login>>,
    /// Some server has said that it guards fills, so a miss of any key may need a lease.
    pub(super) has_guarding_server: AtomicBool,
    pub(super) change_counts: ChangeCounts,
    edition_number: AtomicU64,
    edition: Mutex<Arc<Edition>>,
    registry: Mutex<Registry>,
}

#[derive(Default)]
struct Registry {
    /// Those that have left stay, with their debts, in case they return.
    servers: BTreeMap<Address, Arc<Server>>,
    spools: Option<SpoolDirectory>,
}

impl Fleet {
    pub fn new(policy: Policy, topology: Topology, origin: Origin) -> Self {
        let mut registry = Registry::default();
        let servers = registry.enrol(&topology, &policy, origin.read_at);
        let edition = Mutex::new(Arc::new(Edition { number: 0, topology, origin, servers }));
        let (login, registry) = (Mutex::default(), Mutex::new(registry));
        let (has_guarding_server, change_counts, edition_number) = Default::default();
        Self {
            policy,
            login,
            has_guarding_server,
            change_counts,
            edition_number,
            edition,
            registry,
        }
    }

    /// Takes on what an earlier process owed. That one must have stopped, and no router have started.
    pub fn inherit(&self, spools: SpoolDirectory, now: Duration) {
        let mut registry = self.registry.lock();
        registry.spools = Some(spools);
        registry.servers.values().for_each(|server| server.inherit(registry.spools.as_ref(), now));
    }

    /// Each router adopts it at its next turn.
    pub fn install(&self, topology: Topology, origin: Origin, now: Duration) {
        let servers = self.registry.lock().enrol(&topology, &self.policy, now);
        let old = self.edition();
        // Its keys are about to be written elsewhere, and nobody chose that.
        for pool in old.topology.pools.iter().filter(|pool| pool.dns.is_some()) {
            let members = old.servers[pool.destinations.clone()].iter();
            members
                .filter(|member| !servers.iter().any(|server| Arc::ptr_eq(server, member)))
                .for_each(|member| member.owe(Debt::Flush));
        }
        let number = old.number + 1;
        *self.edition.lock() = Arc::new(Edition { number, topology, origin, servers });
        self.edition_number.store(number, Release);
    }

    /// Has each core leave its connections to the address that this name used to have.
    pub fn note_move(&self, name: &str) {
        for server in self.registry.lock().servers.values() {
            if matches!(&server.address, Address::Tcp { host, .. } if host == name) {
                server.mark_down("its name has another address now");
            }
        }
    }

    #[inline]
    pub(super) fn edition_number(&self) -> u64 {
        self.edition_number.load(Acquire)
    }

    pub fn edition(&self) -> Arc<Edition> {
        Arc::clone(&self.edition.lock())
    }
}

impl Edition {
    /// While a warm server was owed these, other routers and clients may have copied from it.
    /// So once they are paid, the cold side is owed them. Returns whether there is one.
    pub(super) fn pass_on(&self, server: &Address, paid: &[Debt], now: Duration) -> bool {
        let (topology, copiers) = (&self.topology, self.topology.copiers_of(server));
        for debt in paid {
            let (operation, unix_time) = (Operation::Delete, now.as_secs() as u32);
            let below = |prefix| topology.destinations_below(&copiers, prefix);
            let cold = match debt {
                // It came through no warm-up.
                Debt::Key { hold_off_seconds: 0, .. } => continue,
                Debt::Key { key, .. } => {
                    topology.reached(&copiers, &Query { key, operation, unix_time, serial: 0 })
                }
                Debt::Prefix { prefix, .. } => below(prefix),
                Debt::Flush => below(b""),
            };
            cold.into_iter().for_each(|index| self.servers[index].owe(debt.clone()));
        }
        !copiers.is_empty()
    }

    /// Each once, by address.
    pub fn distinct_servers(&self) -> impl Iterator<Item = &Server> {
        let by_address: BTreeMap<_, _> =
            self.servers.iter().map(|server| (&server.address, &**server)).collect();
        by_address.into_values()
    }
}

impl Registry {
    fn enrol(&mut self, topology: &Topology, policy: &Policy, now: Duration) -> Vec<Arc<Server>> {
        let mut enrol = |address: &Address| {
            Arc::clone(self.servers.entry(address.clone()).or_insert_with(|| {
                let server = Server::new(address.clone(), policy.max_spool_bytes);
                server.inherit(self.spools.as_ref(), now);
                Arc::new(server)
            }))
        };
        topology.destinations.iter().map(|destination| enrol(&destination.address)).collect()
    }
}
