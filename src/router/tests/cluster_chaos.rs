//! Three routers and a client, whose pools keep changing, with one fault at a time.
//!
//! Each key stands for a row whose version counts up. A writer raises the version, and then makes some
//! change of the key. A reader that gets a lease fills it later, with the version that it saw. No read
//! may give a version older than the last change that was acknowledged when it began.

use crate::router::layouts::Stage;
use std::time::Duration;

use rand::RngExt;
use rand::seq::{IndexedRandom, SliceRandom};

use super::server::Condition;
use super::world::{CORES, FAILED, POLICY, TICK, World};
use crate::router::shared::Policy;

const KEYS: usize = 12;
const ROUTERS: usize = 3;
/// The client is the last.
const PROCESSES: usize = ROUTERS + 1;
const RUN_TIME: Duration = Duration::from_secs(60);
const HOSTS: [&str; 6] = ["a", "b", "c", "d", "e", "g"];

#[derive(Clone, Default)]
struct Row {
    version: u64,
    acknowledged: u64,
    /// The ticket of the change that is under way.
    change: Option<usize>,
}

struct Read {
    ticket: usize,
    core: usize,
    key: usize,
    least: u64,
    at: Duration,
}

#[derive(Clone, Copy, Debug)]
enum Fault {
    Server(&'static str),
    Cut(usize),
    Stopped(usize),
}

struct Run {
    world: World,
    seed: u64,
    has_memcached: bool,
    config: String,
    /// By process, when it will notice the present file and names.
    reloads: [Option<Duration>; PROCESSES],
    /// With the time of its end.
    fault: Option<(Fault, Duration)>,
    rows: Vec<Row>,
    reads: Vec<Read>,
    /// Each with its time, its core and its request.
    fills: Vec<(Duration, usize, String)>,
    hits: usize,
}

impl Run {
    fn new(seed: u64) -> Self {
        let (mut world, has_memcached) = (World::empty(seed), seed % 2 == 1);
        world.max_lateness = 20;
        for host in HOSTS {
            world.server(host).is_memcached = has_memcached && world.random.random_bool(0.7);
        }
        let (reloads, fault, reads, fills, config) = Default::default();
        let rows = vec![Row::default(); KEYS];
        let mut run = Self {
            world,
            seed,
            has_memcached,
            config,
            reloads,
            fault,
            rows,
            reads,
            fills,
            hits: 0,
        };
        run.change_names();
        run.change_file();
        for number in 0..PROCESSES {
            let (host_id, is_in_client) = (run.world.random.random(), number == ROUTERS);
            run.world.start(&run.config, Policy { host_id, is_in_client, ..POLICY });
        }
        run
    }

    fn some_hosts(&mut self) -> Vec<&'static str> {
        let mut hosts = HOSTS[..4].to_vec();
        hosts.shuffle(&mut self.world.random);
        hosts.truncate(self.world.random.random_range(2..=4));
        hosts
    }

    fn change_names(&mut self) {
        let (members, host) =
            (self.some_hosts(), *["d", "e"].choose(&mut self.world.random).unwrap());
        self.world.dns.extend([("members", members), ("name", vec![host])]);
    }

    fn change_file(&mut self) {
        let servers = self.some_hosts().into_iter().map(|host| host.replace('d', "name") + ":1");
        let servers = format!("servers = {:?}", Vec::from_iter(servers));
        let random = &mut self.world.random;
        let members = if random.random_bool(0.3) { "dns = 'members:1'" } else { &servers };
        let kind = ["", ", replicated = true", ", gutter = 'spare'"].choose(random).unwrap();
        self.config = format!(
            "pool.spare = {{ servers = ['g:1'], max_ttl = '5s' }}
            region.e.cluster.a = {{ routers = ['r0:1', 'r1:1', 'r2:1'], pool.default = {{ {members}{kind} }} }}"
        );
    }

    fn is_running(&self, process: usize) -> bool {
        !self.world.processes[process].routers.is_empty()
    }

    fn change_pools_at_times(&mut self) {
        // A router that has just started finds out what it has missed from those that have its file.
        if (0..PROCESSES).any(|process| self.world.stage(process) == Stage::Checking) {
            return;
        }
        match self.world.random.random_range(0..8000) {
            0 => self.change_file(),
            1 => self.change_names(),
            _ => return,
        }
        for reload in &mut self.reloads {
            let delay = Duration::from_millis(self.world.random.random_range(0..6000));
            reload.get_or_insert(self.world.now + delay);
        }
    }

    fn reload_when_due(&mut self) {
        for process in 0..PROCESSES {
            let is_due = self.reloads[process].take_if(|time| *time <= self.world.now).is_some();
            if is_due && self.is_running(process) {
                self.world.reload_process(process, &self.config);
            }
        }
    }

    fn begin_or_end_fault(&mut self) {
        let world = &mut self.world;
        if self.fault.is_none() && world.random.random_ratio(1, 1500) && world.is_all_up() {
            let (host, process) = (
                *HOSTS.choose(&mut world.random).unwrap(),
                world.random.random_range(0..PROCESSES),
            );
            let end = world.now + TICK.mul_f64(world.random.random_range(3.0..12.0f64).exp2());
            let is_idle = world.processes[process].routers.iter().all(|router| router.is_idle());
            let fault = match world.random.random_range(0..5) {
                kind @ 0..3 => {
                    world.server(host).condition =
                        if kind == 0 { Condition::Frozen } else { Condition::Dead };
                    if kind == 1 {
                        world.server(host).restart_empty();
                    }
                    Fault::Server(host)
                }
                3 => {
                    world.processes[process].cut_from = Some(host.into());
                    Fault::Cut(process)
                }
                _ if is_idle && process < ROUTERS => {
                    world.stop(process);
                    Fault::Stopped(process)
                }
                _ => return,
            };
            self.fault = Some((fault, end));
        }
        // A router starts with the newest file, so the others must have it by then.
        let are_reloads_over = self.reloads.iter().all(Option::is_none);
        match self.fault.take_if(|(fault, end)| {
            *end <= self.world.now && (are_reloads_over || !matches!(fault, Fault::Stopped(_)))
        }) {
            Some((Fault::Server(host), _)) => self.world.server(host).condition = Condition::Well,
            Some((Fault::Cut(process), _)) => self.world.processes[process].cut_from = None,
            Some((Fault::Stopped(process), _)) => {
                self.world.restart_process(process, &self.config, 1)
            }
            None => {}
        }
    }

    fn make_request(&mut self) {
        let random = &mut self.world.random;
        let (key, core) = (random.random_range(0..KEYS), random.random_range(0..CORES * PROCESSES));
        let (dice, process) = (random.random_range(0..100), core / CORES);
        if !self.is_running(process) {
            return;
        }
        let (row, name) = (&mut self.rows[key], format!("k{key:02}"));
        let request = match dice {
            0..8 if row.change.is_none() => {
                row.version += 1;
                let change = match dice {
                    0 if row.version % 8 == 0 && !self.has_memcached && process < ROUTERS => {
                        format!("delete-prefix {name}|")
                    }
                    0 | 1 => format!("delete {name}|"),
                    2 => format!("gat -1 {name}|"),
                    3 => format!("replace {name} 0 0 8|{:08}|", row.version),
                    _ => format!("set {name} 0 0 8|{:08}|", row.version),
                };
                return row.change = Some(self.world.submit(core, &change));
            }
            8 if row.change.is_none() => format!("gat 100 {name}|"),
            10..30 => format!("get {name}|"),
            30..45 => format!("lease-get {name}|"),
            _ => return,
        };
        let (ticket, least, at) =
            (self.world.submit(core, &request), row.acknowledged, self.world.now);
        self.reads.push(Read { ticket, core, key, least, at });
    }

    fn check_answers(&mut self) {
        let Self { world, seed, rows, reads, fills, hits, .. } = self;
        for row in rows.iter_mut() {
            let ticket = row.change.take_if(|ticket| world.answers[*ticket].is_some());
            if ticket.is_some_and(|ticket| world.answers[ticket].as_deref() != Some(FAILED)) {
                row.acknowledged = row.version;
            }
        }
        reads.retain(|read| {
            let Some(answer) = &world.answers[read.ticket] else {
                assert!(world.now < read.at + Duration::from_secs(10), "seed {seed}: a read hangs");
                return true;
            };
            match Vec::from_iter(answer.split([' ', '|']))[..] {
                ["VALUE", _, _, _, .., version, ""] => {
                    let possible = read.least..=rows[read.key].version;
                    let is_right = possible.contains(&version.parse().unwrap());
                    assert!(
                        is_right,
                        "seed {seed}, core {}, {:?}: {answer} is not in {possible:?}",
                        read.core, world.now
                    );
                    *hits += 1;
                }
                ["LVALUE", key, token, ..] if token.len() > 1 => {
                    let fill =
                        format!("lease-set {key} {token} 0 0 8|{:08}|", rows[read.key].version);
                    fills.push((
                        world.now + TICK * world.random.random_range(0..100),
                        read.core,
                        fill,
                    ));
                }
                _ => {}
            }
            false
        });
        let due = Vec::from_iter(fills.extract_if(.., |(time, ..)| *time <= world.now));
        for (_, core, fill) in due {
            if self.is_running(core / CORES) {
                self.world.submit(core, &fill);
            }
        }
    }
}

/// Returns how many reads were hits.
fn run(seed: u64) -> usize {
    let mut run = Run::new(seed);
    let end = run.world.now + RUN_TIME;
    while run.world.now < end || run.fault.is_some() || run.reloads.iter().any(Option::is_some) {
        if run.world.now < end {
            run.change_pools_at_times();
        }
        run.reload_when_due();
        run.begin_or_end_fault();
        run.make_request();
        run.world.tick();
        run.check_answers();
    }
    run.world.finish_moves();
    run.world.run_until(|world| world.is_all_up());
    run.hits
}

#[test]
fn no_process_reads_a_value_older_than_a_change_that_any_has_acknowledged() {
    let number = |name, default| std::env::var(name).map_or(default, |text| text.parse().unwrap());
    let (first, seeds) = (number("FIRST_SEED", 0), number("SEEDS", 24));
    let hits: usize = (first..first + seeds).map(run).sum();
    assert!(hits > 3000 * seeds as usize, "only {hits} hits");
}
