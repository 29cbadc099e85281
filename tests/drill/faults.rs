//! What can go wrong, and how each is drawn, caused and healed.

use std::fs;
use std::thread::sleep;
use std::time::Duration;

use nix::sys::signal::Signal;
use rand::RngExt;
use rand::rngs::SmallRng;
use rand::seq::{IndexedRandom, IteratorRandom};

use crate::application;
use crate::harness::site::{DATABASES, PIPELINES, Site, is_router};
use crate::harness::wait_until;
use crate::network::{Condition, Network};

#[derive(Clone, Copy, Debug)]
pub enum Fault {
    /// By `kill -9`. It returns with its memory file.
    Kill(&'static str),
    /// It returns without.
    Wipe(&'static str),
    Freeze(&'static str),
    Takeover(&'static str),
    /// It reaches nothing, and nothing reaches it.
    Isolate(&'static str),
    /// The first does not reach the hosts whose names contain the second.
    Partition(&'static str, &'static str),
    /// All its traffic takes this many milliseconds each way.
    Slow(&'static str, u64),
    /// The master is 0.
    RestartDatabase(usize, Signal),
    /// One of the replica's threads stops.
    ReplicaLag(&'static str),
    /// Commits are logged, and then wait for a replica that never answers.
    SlowCommits,
    /// A timeout changes, which every router and client must take up.
    Reload,
    /// A server leaves a pool and a replica leaves another, or else they return. It is in no deck,
    /// since processes agree on a move only if they reach the servers at the same addresses.
    Membership,
}

const KINDS: usize = 15;
const SEMI_SYNC: &str = "SET GLOBAL rpl_semi_sync_master_wait_point = AFTER_SYNC, \
     GLOBAL rpl_semi_sync_master_timeout = 150, GLOBAL rpl_semi_sync_master_enabled = ON";

impl Fault {
    /// One of each kind, in a random order.
    pub fn deck(site: &Site, random: &mut SmallRng) -> Vec<Self> {
        let kinds = rand::seq::index::sample(random, KINDS, KINDS);
        kinds.into_iter().map(|kind| Self::draw(kind, site, random)).collect()
    }

    fn draw(kind: usize, site: &Site, random: &mut SmallRng) -> Self {
        let mut any_of =
            |names: &mut dyn Iterator<Item = &'static str>| names.choose(random).unwrap();
        let routers = || site.names().filter(|name| is_router(name));
        let cache = any_of(&mut site.names().filter(|name| !is_router(name)));
        // That it forgets its marks is a stated limit.
        let unmarked = any_of(&mut site.names().filter(|name| !name.starts_with("markers")));
        let (router, pipeline) = (any_of(&mut routers()), any_of(&mut PIPELINES.into_iter()));
        let host = any_of(&mut site.names());
        let reader = any_of(&mut routers().chain(application::ALL.map(|(name, ..)| name)));
        let anyone = any_of(&mut [host, reader].into_iter().chain(DATABASES));
        let parts = ["cache-1", "cache", ".a.", "router", "hot-1", "db"];
        let part = any_of(&mut parts.into_iter().filter(|part| talks_to(reader, part)));
        let signal = *[Signal::SIGKILL, Signal::SIGTERM].choose(random).unwrap();
        let kinds: [Self; KINDS] = [
            Self::Kill(cache),
            Self::Kill(router),
            Self::Kill(pipeline),
            Self::Wipe(unmarked),
            Self::Freeze(cache),
            Self::Freeze(router),
            Self::Freeze(pipeline),
            Self::Takeover(if random.random() { host } else { router }),
            Self::Isolate(anyone),
            Self::Partition(reader, part),
            Self::Slow(reader, random.random_range(10..150)),
            Self::RestartDatabase(random.random_range(0..2), signal),
            Self::ReplicaLag(if random.random() { "SQL_THREAD" } else { "IO_THREAD" }),
            Self::SlowCommits,
            Self::Reload,
        ];
        kinds[kind]
    }

    /// Returns once it has healed. Faults of one process take turns.
    pub fn inflict(self, site: &Site, network: &Network, time: Duration) {
        let disturb = |condition, is_affected: &dyn Fn(&str, &str) -> bool| {
            network.set(condition, is_affected);
            sleep(time);
            network.set(Condition::Clear, is_affected);
        };
        match self {
            Self::Kill(name) | Self::Wipe(name) => {
                let mut process = site.process(name);
                *process = None;
                if matches!(self, Self::Wipe(_)) {
                    fs::remove_file(site.memory_file(name)).unwrap();
                }
                sleep(time);
                *process = Some(site.launch(name).start());
            }
            Self::Freeze(name) => {
                let process = site.process(name);
                process.iter().for_each(|server| server.signal(Signal::SIGSTOP));
                sleep(time);
                process.iter().for_each(|server| server.signal(Signal::SIGCONT));
            }
            Self::Takeover(name) => site.take_over(name),
            Self::Isolate(name) => disturb(Condition::Cut, &|from, to| from == name || to == name),
            Self::Partition(name, part) => {
                disturb(Condition::Cut, &|from, to| from == name && to.contains(part))
            }
            Self::Slow(name, delay_ms) => {
                disturb(Condition::Slow(Duration::from_millis(delay_ms)), &|from, _| from == name)
            }
            Self::RestartDatabase(index, signal) => {
                let mut database = site.databases[index].lock();
                database.end(signal);
                database.start();
            }
            Self::ReplicaLag(thread) => {
                let replica = site.databases[1].lock();
                replica.sql(&format!("STOP REPLICA {thread}"));
                sleep(time);
                replica.sql("START REPLICA");
            }
            // After its timeout the master stops waiting, until it is told again.
            Self::SlowCommits => {
                let master = site.databases[0].lock();
                let off = "SET GLOBAL rpl_semi_sync_master_enabled = OFF";
                let spell = format!("{SEMI_SYNC}; DO sleep(0.2); {off}; ");
                master.sql(&spell.repeat(time.as_millis().div_ceil(200) as usize));
            }
            Self::Reload => site.edit_file(|text| {
                let [plain, timed] = ["\"gutter\" }", "\"gutter\", timeout = \"200ms\" }"];
                if text.contains(plain) {
                    text.replace(plain, timed)
                } else {
                    text.replace(timed, plain)
                }
            }),
            Self::Membership => {
                site.edit_file(toggle_members);
                let routers = || site.names().filter(|name| is_router(name));
                let is_moving = |name| site.connect(name).stat("router_moving") == 1;
                wait_until("the move begins", || routers().all(is_moving));
                wait_until("the move is over", || !routers().any(is_moving));
            }
        }
    }
}

fn toggle_members(text: &str) -> String {
    let toggle = |text: String, [stays, leaves]: [&str; 2]| {
        let [one, both] = [format!("{stays:?}]"), format!("{stays:?}, {leaves:?}]")];
        if text.contains(&both) { text.replace(&both, &one) } else { text.replace(&one, &both) }
    };
    let pools = [
        ["cache-1.a.east.internal:11211", "cache-2.a.east.internal:11211"],
        ["hot-1.east.internal:11211", "hot-2.east.internal:11211"],
    ];
    pools.into_iter().fold(text.into(), toggle)
}

/// Whether a partition between the two would cut any traffic.
fn talks_to(reader: &str, part: &str) -> bool {
    match part {
        "db" => PIPELINES.contains(&reader),
        "router" => !is_router(reader) || reader == PIPELINES[0],
        _ if reader.starts_with("routed") => false,
        ".a." => !reader.contains(".b."),
        _ => true,
    }
}
