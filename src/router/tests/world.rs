//! Routers and servers in one process, in virtual time, with a seeded network.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::Duration;

use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};
use tempfile::TempDir;

use crate::protocol::{
    Command, Hit, ItemLimit, Parser, Protocols, Reply, Request, StoreMode, encode,
};
use crate::router::health::Report;
use crate::router::{Action, Batch, Fleet, LinkId, Origin, Policy, Router, SpoolDirectory};
use crate::topology::{Environment, Format, Timeouts, Topology};

pub const TICK: Duration = Duration::from_millis(2);
pub const TIMEOUT: Duration = Duration::from_millis(100);
pub const POLICY: Policy = Policy {
    timeouts_until_down: 3,
    first_probe_delay: Duration::from_millis(100),
    max_probe_delay: Duration::from_secs(2),
    hides_get_errors: true,
    allows_flush: false,
    max_window: 256,
    is_window_fixed: false,
    max_spool_bytes: 1 << 20,
    host_id: 7,
    is_in_client: false,
    uses_datagrams: false,
};
pub const CORES: usize = 2;

/// A server keeps its items through all of these.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum Condition {
    #[default]
    Well,
    /// Its kernel takes connections and bytes.
    Frozen,
    Dead,
}

#[derive(Default)]
pub struct Server {
    pub condition: Condition,
    /// Each with the second of its end.
    pub items: HashMap<Vec<u8>, (Vec<u8>, u32)>,
    pub connected_at: Vec<Duration>,
    hold_offs: HashMap<Vec<u8>, u32>,
}

struct Wire {
    core: usize,
    /// `None` once the router has closed it. What had arrived is still acted on.
    link: Option<LinkId>,
    host: String,
    parser: Parser,
    input: Vec<u8>,
    output: Vec<u8>,
    /// A server may get to one connection long before another.
    served_from: Duration,
}

pub struct World {
    pub now: Duration,
    pub random: SmallRng,
    pub fleet: Arc<Fleet>,
    pub routers: Vec<Router<usize>>,
    /// By ticket. `|` stands for CRLF.
    pub answers: Vec<Option<String>>,
    pub spools: TempDir,
    /// The replies to this core are delayed.
    pub held_core: Option<usize>,
    servers: BTreeMap<String, Server>,
    wires: Vec<Wire>,
}

fn parser() -> Parser {
    Parser::new(Protocols::Text, ItemLimit { bytes: 1 << 20 })
}

pub fn compile(config: &str) -> Topology {
    let format = if config.starts_with('{') { Format::Mcrouter } else { Format::Deployment };
    let timeouts = Timeouts { default: TIMEOUT, ..Timeouts::default() };
    let home = config.contains("cluster.cold").then(|| "east/cold".parse().unwrap());
    let environment = Environment { timeouts, home, ..Environment::default() };
    Topology::compile(config, format, &environment, &mut |_| Vec::new()).unwrap()
}

impl World {
    pub fn new(config: &str) -> Self {
        Self::with(config, POLICY, 0)
    }

    pub fn with(config: &str, policy: Policy, seed: u64) -> Self {
        let mut world = Self {
            now: Duration::from_secs(1_800_000_000),
            random: SmallRng::seed_from_u64(seed),
            fleet: Arc::new(Fleet::new(policy, compile(config), Origin::default())),
            routers: Vec::new(),
            answers: Vec::new(),
            spools: TempDir::new().unwrap(),
            held_core: None,
            servers: BTreeMap::new(),
            wires: Vec::new(),
        };
        world.restart(config, 1);
        world
    }

    /// As after `kill -9`. Another `boot` stands for a reboot.
    pub fn restart(&mut self, config: &str, boot: u64) {
        self.wires.iter_mut().for_each(|wire| wire.link = None);
        self.routers.clear();
        self.fleet = Arc::new(Fleet::new(self.fleet.policy, compile(config), Origin::default()));
        self.fleet.inherit(
            SpoolDirectory::open(self.spools.path(), boot, &Default::default()).unwrap(),
            self.now,
        );
        self.routers
            .extend((0..CORES).map(|_| Router::new(Arc::clone(&self.fleet), Arc::default())));
        self.tick();
    }

    pub fn reload(&mut self, config: &str) {
        self.fleet.install(compile(config), Origin::default(), self.now);
        self.tick();
    }

    pub fn server(&mut self, host: &str) -> &mut Server {
        self.servers.entry(host.into()).or_default()
    }

    pub fn value_on(&mut self, host: &str, key: &str) -> Option<String> {
        let item = self.server(host).items.get(key.as_bytes());
        item.map(|(value, _)| String::from_utf8(value.clone()).unwrap())
    }

    pub fn report(&self, host: &str) -> Report {
        let edition = self.fleet.edition();
        let mut servers = edition.distinct_servers();
        servers.find(|server| server.address.to_string() == format!("{host}:1")).unwrap().report()
    }

    /// Returns its ticket. The core's number also stands for the client.
    pub fn submit(&mut self, core: usize, request: &str) -> usize {
        let (bytes, ticket) = (request.replace('|', "\r\n"), self.answers.len());
        let request = parser().next_request(&mut bytes.as_bytes()).unwrap();
        self.routers[core].submit(ticket, core as u64, &request);
        self.answers.push(None);
        ticket
    }

    pub fn answer(&mut self, ticket: usize) -> String {
        self.run_until(|world| world.answers[ticket].is_some());
        self.answers[ticket].clone().unwrap()
    }

    pub fn ask(&mut self, core: usize, request: &str) -> String {
        let ticket = self.submit(core, request);
        self.answer(ticket)
    }

    pub fn get(&mut self, core: usize, key: &str) -> Option<String> {
        self.ask(core, &format!("get {key}|")).split('|').nth(1).map(str::to_owned)
    }

    pub fn run_for(&mut self, time: Duration) {
        let end = self.now + time;
        self.run_until(|world| world.now >= end);
    }

    #[track_caller]
    pub fn run_until(&mut self, mut is_done: impl FnMut(&mut Self) -> bool) {
        let end = self.now + Duration::from_secs(120);
        while !is_done(self) {
            assert!(self.now < end, "it never happens");
            self.tick();
        }
    }

    pub fn revive(&mut self, host: &str) {
        self.server(host).condition = Condition::Well;
        self.run_until(|world| world.report(host).is_up);
    }

    pub fn tick(&mut self) {
        self.now += TICK;
        self.routers.iter_mut().for_each(|router| router.begin_turn(self.now));
        let mut wires = std::mem::take(&mut self.wires);
        wires.retain_mut(|wire| self.serve(wire));
        self.wires = wires;
        for core in 0..CORES {
            let (router, batch) = (&mut self.routers[core], &mut Batch::default());
            router.advance();
            router.take_answers(batch);
            batch.drain(|answer| {
                let text = String::from_utf8_lossy(answer.reply).replace("\r\n", "|");
                assert_eq!(self.answers[answer.ticket].replace(text), None, "answered twice");
            });
            while let Some(action) = self.routers[core].poll_action() {
                self.act(core, action);
            }
        }
    }

    fn act(&mut self, core: usize, action: Action) {
        let (Action::Connect(link, _) | Action::Send(link, _) | Action::Close(link)) = action
        else {
            panic!("it uses no datagrams")
        };
        let wire = self.wires.iter_mut().find(|wire| (wire.core, wire.link) == (core, Some(link)));
        match (action, wire) {
            (Action::Connect(_, address), None) => {
                let (host, now) = (address.to_string().replace(":1", ""), self.now);
                self.server(&host).connected_at.push(now);
                let (link, parser) = (Some(link), parser());
                self.wires.push(Wire {
                    core,
                    link,
                    host,
                    parser,
                    input: Vec::new(),
                    output: Vec::new(),
                    served_from: now,
                });
            }
            (Action::Connect(..), Some(_)) => panic!("a link's number is in use"),
            (Action::Send(_, bytes), Some(wire)) => {
                wire.input.extend(&bytes);
                self.routers[core].on_sent(link, bytes);
            }
            (Action::Close(_), Some(wire)) => wire.link = None,
            _ => {}
        }
    }

    /// Returns whether the wire is still there.
    fn serve(&mut self, wire: &mut Wire) -> bool {
        let server = self.servers.get_mut(&wire.host).unwrap();
        let mut is_open = server.condition != Condition::Dead;
        if server.condition == Condition::Frozen {
            wire.served_from = self.now + TICK * self.random.random_range(0..200);
            return true;
        }
        if is_open && (self.now < wire.served_from || self.random.random_bool(0.3)) {
            return true;
        }
        let mut rest = &wire.input[..];
        while is_open && let Some(request) = wire.parser.next_request(&mut rest) {
            is_open = request.command != Command::Quit;
            server.execute(&request, self.now.as_secs() as u32, &mut wire.output);
        }
        wire.input.drain(..wire.input.len() - rest.len());
        let Some(link) = wire.link else { return false };
        if is_open && self.held_core == Some(wire.core) {
            return true;
        }
        let output = std::mem::take(&mut wire.output);
        let (first, second) = output.split_at(self.random.random_range(0..=output.len()));
        for piece in [first, second].into_iter().filter(|piece| !piece.is_empty()) {
            self.routers[wire.core].on_received(link, piece);
        }
        if !is_open {
            self.routers[wire.core].on_ended(link, "closed");
        }
        is_open
    }
}

impl Server {
    fn execute(&mut self, request: &Request, now: u32, out: &mut Vec<u8>) {
        self.items.retain(|_, (_, end)| *end > now);
        let key = request.key;
        let is_taken =
            self.items.contains_key(key) || self.hold_offs.get(key).is_some_and(|&end| end >= now);
        let reply = match request.command {
            Command::Stats(_) => return out.extend(b"STAT lookaside_version 0\r\nEND\r\n"),
            Command::Quit => return,
            Command::Get(_) => self.items.get(key).map_or(Reply::Miss, |(value, end)| {
                let ttl = (*end < u32::MAX).then(|| end - now);
                Reply::Hit(Hit { value, ttl, earlier_ttl: ttl, ..Hit::default() })
            }),
            Command::EndOfGet => Reply::End,
            Command::Store(store) if store.mode == StoreMode::Add && is_taken => Reply::NotStored,
            Command::Store(store) => {
                self.items.insert(key.into(), (request.value.into(), store.exptime.deadline(now)));
                Reply::Stored { cas: 0, value_bytes: 0 }
            }
            Command::Delete(delete) => {
                if delete.hold_off_seconds > 0 {
                    self.hold_offs.insert(key.into(), now + delete.hold_off_seconds);
                }
                self.items.remove(key).map_or(Reply::NotFound, |_| Reply::Deleted)
            }
            Command::FlushAll(_) | Command::DeletePrefix => {
                self.items.retain(|key, _| !key.starts_with(request.value));
                Reply::Ok
            }
            command => panic!("{command:?} is not modelled"),
        };
        encode(request, &reply, out);
    }
}
