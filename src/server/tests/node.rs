//! A server built from plain values, whose cores take a turn only when a test says so.

use std::fs::File;
use std::time::Duration;

use crate::base::latest::Latest;
use crate::base::time::{Clock, Moment};
use crate::io::simulated::{Network, Simulated};
use crate::io::{Driver, Service, Waker};
use crate::protocol::{
    CatchUp, CatchUpOutcome, CatchUpScope, Failure, ItemLimit, Protocols, Reply, StatsGroup,
};
use crate::server::config::{AllowedCommands, BufferSizes, CommandSettings, WorkerSettings};
use crate::server::engine::{Admin, Budget, Cache, EngineParts};
use crate::server::handoff::{FlashFile, Start, Workers};
use crate::server::mailbox::{CoreId, Mailboxes};
use crate::server::observe::{Telemetry, Watchers};
use crate::server::roles::Role;
use crate::server::security::Security;
use crate::server::worker::{CoreSockets, Worker, WorkerParts};
use crate::store::{Config, FlashCount, FlashTuning, Geometry, Store};

pub const CORES: usize = 3;
pub const MAX_ITEM_BYTES: usize = 600 << 10;
pub const STARTED_AT: Moment = Moment(1_800_000_000_000_000);
const WORKER_SETTINGS: WorkerSettings = WorkerSettings {
    max_connections: 1000,
    is_limit_derived: false,
    backlog: 0,
    refuses_excess_connections: true,
    idle_timeout: None,
    busy_poll: None,
    siblings: 0,
    times_turns: false,
};

/// The memory file, and the process that now serves it.
pub struct Node {
    network: Network,
    file: File,
    config: Config,
    disk: Disk,
    clock: Clock,
    waker: Waker,
    process: SimulatedProcess,
    /// While the cores halt: whether the successor will win.
    takeover: Option<bool>,
}

/// A node's flash, which has no file unless the seed gives it some.
struct Disk {
    files: &'static [FlashFile],
    geometry: Geometry,
    tuning: FlashTuning,
    is_faulty: bool,
}

impl Disk {
    /// If memory is short, so is flash, and it fails too. Otherwise every value goes there at once.
    fn new(has_flash: bool, is_memory_short: bool) -> Self {
        let bytes = if is_memory_short { 5 << 20 } else { 64 << 20 };
        let sizes = if has_flash { vec![bytes; 2] } else { Vec::new() };
        let file = |&bytes| {
            let file = tempfile::tempfile().unwrap();
            file.set_len(bytes).unwrap();
            FlashFile { file, path: "flash".into(), bytes, id: 0 }
        };
        let item_age = (!is_memory_short).then_some(0);
        Self {
            files: Vec::from_iter(sizes.iter().map(file)).leak(),
            geometry: Geometry::with_extents_of(1 << 20, &sizes),
            tuning: FlashTuning { item_size: 0, item_age, ..FlashTuning::default() },
            is_faulty: is_memory_short,
        }
    }
}

struct SimulatedProcess {
    workers: Workers,
    cores: Vec<(Worker<Cache>, Simulated)>,
}

struct NoAdmin;

impl Admin for NoAdmin {
    fn report_stats(&self, _: StatsGroup, _: i32, _: Moment, reply: &mut dyn FnMut(Reply)) {
        reply(Reply::End);
    }

    fn has_all_items(&self) -> bool {
        true
    }

    fn set_verbosity(&self, _: u32) {}

    fn request_stop(&self) {}

    fn begin_catch_up(&self, _: CatchUp) -> u64 {
        0
    }

    fn poll_catch_up(&self, _: u64, _: CatchUpScope) -> Option<CatchUpOutcome> {
        Some(Err(Failure::NotFollowing))
    }

    fn catch_up_version(&self) -> u64 {
        0
    }
}

fn leak<T>(part: T) -> &'static T {
    Box::leak(Box::new(part))
}

pub fn engine_parts(store: Store, waker: &Waker) -> EngineParts {
    let cores = CORES;
    let mailboxes = leak(Mailboxes::new(&vec![waker.clone(); cores]));
    let settings = CommandSettings {
        protocols: Protocols::Any,
        item_limit: ItemLimit { bytes: MAX_ITEM_BYTES as u32 },
        uses_cas: true,
        allows: AllowedCommands { shutdown: false, flush: true, dumps: true, watch: true },
        allows_sasl: false,
        lease_lifetime: Duration::from_secs(10),
        guarded_prefixes: vec![b"guarded:".into()],
        prefix_delimiter: b':',
    };
    EngineParts {
        store: leak(store),
        settings: leak(settings),
        mailboxes,
        telemetry: leak(Telemetry::new(cores, Watchers::new(mailboxes, Duration::default), false)),
        security: leak(Security::default()),
        coverage: leak(Latest::default()),
        pipeline: None,
        admin: &NoAdmin,
        budget: leak(Budget::new(BufferSizes::new(0, cores, false), cores)),
    }
}

impl SimulatedProcess {
    fn new(mut store: Store, disk: &Disk, network: &Network, clock: Clock, waker: &Waker) -> Self {
        store.use_flash(disk.geometry.clone(), disk.tuning);
        let engine = engine_parts(store, waker);
        let (workers, channels) = Workers::new(&engine, Role::Cache);
        let core = |(id, control): (CoreId, _)| {
            let listeners = Vec::from_iter((id.0 == 0).then(Network::handle));
            let (sockets, mut driver) =
                (CoreSockets { listeners, ports: Vec::new() }, network.driver());
            driver.disk.is_faulty = disk.is_faulty;
            let parts = WorkerParts {
                id,
                engine,
                settings: WORKER_SETTINGS,
                clock,
                sockets,
                flash_files: disk.files,
                control,
            };
            (Worker::new(parts, Cache, driver.now()).unwrap(), driver)
        };
        Self { workers, cores: (0..).map(CoreId).zip(channels).map(core).collect() }
    }

    /// A parked worker's turn blocks, so each takes its first one right after it is started.
    fn unpark(&mut self) {
        for (worker, driver) in &mut self.cores {
            worker.turn(driver).unwrap();
        }
    }
}

impl Node {
    pub fn new(network: &Network, seed: u64, is_memory_short: bool) -> Self {
        let memory_bytes = if is_memory_short { 3 << 20 } else { 48 << 20 };
        let disk = Disk::new(seed % 4 >= 2, is_memory_short);
        let config = Config {
            memory_bytes,
            // For some seeds, one core owns no shard.
            shards: CORES - (seed % 2) as usize,
            max_item_bytes: MAX_ITEM_BYTES,
            seed,
            flash: disk.geometry.shape([].into_iter()),
            ..Config::default()
        };
        let (file, waker) = (tempfile::tempfile().unwrap(), Waker::new().unwrap());
        file.set_len(memory_bytes as u64).unwrap();
        let clock = Clock::new(network.driver().now(), STARTED_AT);
        let store = Store::create_in(&file, config).unwrap();
        let mut process = SimulatedProcess::new(store, &disk, network, clock, &waker);
        process.workers.start(Start::Cold, Vec::new());
        process.unpark();
        Self { network: network.clone(), file, config, disk, clock, waker, process, takeover: None }
    }

    /// One turn of a core. Returns its [`Worker::congestion`].
    pub fn step(&mut self, core: usize, may_maintain: bool) -> [bool; 2] {
        let (worker, driver) = &mut self.process.cores[core];
        if !worker.is_parked() && worker.turn(driver).unwrap().needs_maintenance && may_maintain {
            worker.maintain();
        }
        worker.congestion()
    }

    pub fn begin_takeover(&mut self, succeeds: bool) {
        if self.takeover.is_none() {
            self.takeover = Some(succeeds);
            self.process.workers.order_halt();
        }
    }

    /// Once all cores are parked, a new process or the old one goes on. Returns whether that was now.
    pub fn finish_takeover(&mut self) -> bool {
        let are_parked = self.process.cores.iter().all(|(worker, _)| worker.is_parked());
        let Some(succeeds) = self.takeover.take_if(|_| are_parked) else { return false };
        let mut connections = self.process.workers.await_halt();
        if succeeds {
            for (_, snapshot) in connections.iter_mut().flatten() {
                let mut message = Vec::new();
                ciborium::into_writer(snapshot, &mut message).unwrap();
                *snapshot = ciborium::from_reader(&message[..]).unwrap();
            }
            let store = Store::attach(&self.file, self.config).unwrap();
            self.process =
                SimulatedProcess::new(store, &self.disk, &self.network, self.clock, &self.waker);
            self.process.workers.start(Start::Takeover, connections);
        } else {
            self.process.workers.resume(connections);
        }
        self.process.unpark();
        true
    }

    /// Of the present process.
    pub fn flash_count(&self, count: FlashCount) -> u64 {
        self.process.workers.store.flash_count(count)
    }

    pub fn evictions(&self) -> u64 {
        self.process.workers.store.usage().evictions
    }
}

impl Drop for Node {
    /// The mappings are never unmapped, so this frees their pages.
    fn drop(&mut self) {
        for file in self.disk.files.iter().map(|flash| &flash.file).chain([&self.file]) {
            let _ = file.set_len(0);
        }
    }
}
