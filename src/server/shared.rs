//! All that more than one core can reach.

use std::net::SocketAddr;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::sync::{Mutex, OnceLock};

use crossbeam::utils::CachePadded;

use super::clock::Clock;
use super::counters::Counters;
use super::error::StartError;
use super::mail::Mailbox;
use super::settings::Settings;
use super::sockets::Sockets;
use crate::io::DriverKind;
use crate::store::{self, ShardId, Store};

pub struct Shared {
    pub settings: Settings,
    pub store: Store,
    pub clock: Clock,
    pub cores: Box<[PerCore]>,
    pub driver: OnceLock<DriverKind>,
    pub tcp_port: u16,
    pub udp_port: u16,
    pub accepting: AtomicBool,
    /// The totals as of the last `stats reset`.
    pub stats_baseline: Mutex<Vec<u64>>,
}

pub struct PerCore {
    pub mailbox: Mailbox,
    pub counters: CachePadded<Counters>,
    pub open_connections: CachePadded<AtomicUsize>,
}

impl Shared {
    pub fn new(settings: Settings, sockets: &Sockets) -> Result<Self, StartError> {
        let store = Store::create(store::Config {
            memory_bytes: settings.memory_bytes,
            shards: settings.cores,
            max_item_bytes: settings.item_limit.bytes as usize,
            seed: getrandom::u64().map_err(StartError::system("get a random seed"))?,
        })?;
        let per_core = |_| {
            Ok(PerCore {
                mailbox: Mailbox::new(settings.cores)
                    .map_err(StartError::system("make a core's waker"))?,
                counters: CachePadded::default(),
                open_connections: CachePadded::default(),
            })
        };
        Ok(Self {
            cores: store.shard_ids().map(per_core).collect::<Result<_, StartError>>()?,
            store,
            settings,
            clock: Clock::start(),
            driver: OnceLock::new(),
            tcp_port: sockets.tcp_addresses.first().map_or(0, SocketAddr::port),
            udp_port: sockets.udp_addresses.iter().flatten().next().map_or(0, SocketAddr::port),
            accepting: AtomicBool::new(true),
            stats_baseline: Mutex::default(),
        })
    }

    pub fn mailbox(&self, core: ShardId) -> &Mailbox {
        &self.cores[core.0].mailbox
    }

    pub fn open_connections(&self) -> usize {
        self.cores.iter().map(|core| core.open_connections.load(Relaxed)).sum()
    }
}
