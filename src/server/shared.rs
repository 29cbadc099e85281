//! All that more than one core can reach.

use std::net::SocketAddr;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use crossbeam::utils::CachePadded;
use parking_lot::{Mutex, RwLock};
use slab::Slab;

use super::counters::Counters;
use super::crew::Halt;
use super::detail::Detail;
use super::error::StartError;
use super::following::{Following, plan};
use super::hot_keys::HotKeys;
use super::mail::Mailbox;
use super::metrics::Vitals;
use super::peers::Peer;
use super::routing::Routing;
use super::security::Security;
use super::settings::Settings;
use super::sockets::Sockets;
use super::stats::Baseline;
use super::watch::Watchers;
use crate::base::latest::Latest;
use crate::base::time::Clock;
use crate::invalidation::Coverage;
use crate::io::DriverKind;
use crate::store::{ShardId, Store};

pub struct Shared {
    pub settings: Settings,
    pub security: Security,
    pub store: Store,
    pub routing: Option<Routing>,
    /// Unset if the process began with no items.
    pub start: OnceLock<Start>,
    pub following: Option<Following>,
    /// The pipeline keeps it up. In a router that has none, the file does.
    pub coverage: Arc<Latest<Coverage>>,
    pub clock: Clock,
    pub cores: Box<[PerCore]>,
    pub driver: OnceLock<DriverKind>,
    pub tcp_port: u16,
    /// Those of the first address, by core.
    pub udp_ports: Vec<u16>,
    pub halt: Halt,
    pub accepting: AtomicBool,
    pub listeners: Vec<Peer>,
    pub watchers: Watchers,
    pub detail_is_on: AtomicBool,
    pub stats_baseline: RwLock<Baseline>,
}

pub struct PerCore {
    pub mailbox: Mailbox,
    pub counters: CachePadded<Counters>,
    pub open_connections: CachePadded<AtomicUsize>,
    /// Locked only to open, close and list connections.
    pub peers: Mutex<Slab<Arc<Peer>>>,
    pub detail: Detail,
    pub hot_keys: HotKeys,
    pub vitals: CachePadded<Vitals>,
}

impl Shared {
    pub fn new(
        settings: Settings,
        security: Security,
        store: Store,
        routing: Option<Routing>,
        following: Option<Following>,
        clock: Clock,
        sockets: &Sockets,
    ) -> Result<Self, StartError> {
        let per_core = |_| {
            Ok(PerCore {
                mailbox: Mailbox::new(settings.cores)
                    .map_err(StartError::system("make a core's waker"))?,
                counters: CachePadded::default(),
                open_connections: CachePadded::default(),
                peers: Mutex::default(),
                detail: Detail::default(),
                hot_keys: HotKeys::default(),
                vitals: CachePadded::default(),
            })
        };
        let of_pipeline = following.as_ref().map(|it| Arc::clone(&it.pipeline.status.coverage));
        let shared = Self {
            coverage: of_pipeline.unwrap_or_default(),
            cores: store.shard_ids().map(per_core).collect::<Result<_, StartError>>()?,
            security: Security { transports: sockets.tcp_addresses.clone(), ..security },
            store,
            routing,
            following,
            listeners: sockets
                .listeners
                .iter()
                .map(|socket| Peer::of(socket, clock.started().seconds()))
                .collect(),
            watchers: Watchers::default(),
            detail_is_on: settings.counts_detail.into(),
            settings,
            clock,
            driver: OnceLock::new(),
            tcp_port: sockets.tcp_addresses.first().map_or(0, |(address, _)| address.port()),
            udp_ports: sockets
                .udp_addresses
                .iter()
                .take(1)
                .flatten()
                .map(SocketAddr::port)
                .collect(),
            halt: Halt::default(),
            start: OnceLock::new(),
            accepting: AtomicBool::new(true),
            stats_baseline: RwLock::default(),
        };
        shared.cover_templates_of_file();
        Ok(shared)
    }

    /// So that a router guards their keys, although another process follows the database.
    pub fn cover_templates_of_file(&self) {
        if let (Some(routing), None) = (&self.routing, &self.following) {
            let templates =
                plan::templates(&routing.shared_router.snapshot().topology().invalidation);
            self.coverage.publish(Coverage::of_templates(&templates.unwrap_or_default()));
        }
    }

    /// By more than `--max-lag`.
    #[inline]
    pub fn is_behind(&self) -> bool {
        self.following.as_ref().is_some_and(Following::is_behind)
    }

    pub fn mailbox(&self, core: ShardId) -> &Mailbox {
        &self.cores[core.0].mailbox
    }

    pub fn nudge_all(&self) {
        self.cores.iter().for_each(|core| core.mailbox.nudge());
    }

    #[inline]
    pub fn counts_detail(&self) -> bool {
        self.detail_is_on.load(Relaxed)
    }

    pub fn open_connections(&self) -> usize {
        self.cores.iter().map(|core| core.open_connections.load(Relaxed)).sum()
    }
}

/// How a process came by the items of the one before it.
#[derive(PartialEq, Eq)]
pub enum Start {
    Restart,
    Takeover,
}
