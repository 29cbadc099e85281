//! One core's real router, and modelled servers that answer in the next tick of virtual time.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::Duration;

use lookaside::protocol::{Command, Hit, ItemLimit, Parser, Protocols, Reply, Request, encode};
use lookaside::router::{
    Action, ConfigOrigin, LinkId, Policy, RoutedAnswers, Router, SharedRouter,
};
use lookaside::topology::{Environment, Format, Timeouts, Topology};

use crate::rig::key_of;

const TICK: Duration = Duration::from_millis(1);
const POLICY: Policy = Policy {
    timeouts_until_down: 3,
    allows_prefix_deletes: false,
    process_id: 1,
    cores: 1,
    first_probe_delay: Duration::from_secs(10),
    max_probe_delay: Duration::from_secs(60),
    hides_get_errors: false,
    groups_errors: false,
    connect_retries: 0,
    limits: lookaside::router::RequestLimits::NONE,
    allows_flush: false,
    max_window: 4096,
    is_window_fixed: false,
    max_spool_bytes: 1 << 20,
    host_id: 0,
    is_in_client: false,
    uses_datagrams: false,
};

#[derive(Default)]
pub struct Server {
    pub is_dead: bool,
    pub gets: usize,
    /// Each key with the second of its end.
    pub items: HashMap<Vec<u8>, u32>,
}

struct Wire {
    address: String,
    parser: Parser,
    input: Vec<u8>,
}

/// By id.
#[derive(Default)]
pub struct Unserved {
    pub missed: Vec<usize>,
    pub failed: Vec<usize>,
}

pub struct World {
    /// By address.
    pub servers: HashMap<String, Server>,
    now: Duration,
    router: Router<usize>,
    /// By link.
    wires: BTreeMap<usize, Wire>,
}

fn parser() -> Parser {
    Parser::new(Protocols::Text, ItemLimit { bytes: 1 << 20 })
}

fn compile(file: &str) -> Topology {
    let timeouts = Timeouts { default: Duration::from_secs(1), ..Timeouts::default() };
    let environment = Environment { timeouts, ..Environment::default() };
    Topology::compile(file, Format::Deployment, &environment, &mut |_| Vec::new()).unwrap()
}

impl World {
    pub fn new(file: &str) -> Self {
        let fleet = Arc::new(SharedRouter::new(POLICY, compile(file), ConfigOrigin::default()));
        let (router, now) =
            (Router::new(fleet, Arc::default()), Duration::from_secs(1_800_000_000));
        let mut world = Self { servers: HashMap::new(), now, router, wires: BTreeMap::new() };
        world.pass(TICK);
        world
    }

    /// A new router, which copies no key, in front of the same servers.
    pub fn replace_router(&mut self, file: &str) {
        *self = Self { servers: std::mem::take(&mut self.servers), ..Self::new(file) };
    }

    pub fn connections(&self) -> usize {
        self.wires.len()
    }

    pub fn now(&self) -> Duration {
        self.now
    }

    pub fn get(&mut self, ids: impl IntoIterator<Item = usize>) -> Unserved {
        self.ask(ids, |key| format!("get {key}\r\n"))
    }

    pub fn set(&mut self, ids: impl IntoIterator<Item = usize>) -> Unserved {
        self.ask(ids, |key| format!("set {key} 0 0 1\r\nv\r\n"))
    }

    pub fn pass(&mut self, time: Duration) {
        self.now += time;
        self.router.begin_turn(self.now);
    }

    /// Submits as the window allows, until all are answered.
    fn ask(
        &mut self,
        ids: impl IntoIterator<Item = usize>,
        text: fn(String) -> String,
    ) -> Unserved {
        let (mut ids, mut unserved) = (ids.into_iter().peekable(), Unserved::default());
        while ids.peek().is_some() || !self.router.is_idle() {
            while let Some(id) = ids.next_if(|_| self.router.has_room()) {
                let text = text(key_of(id));
                self.router.submit(id, 0, &parser().next_request(&mut text.as_bytes()).unwrap());
            }
            self.tick();
            let mut batch = RoutedAnswers::default();
            self.router.take_answers(&mut batch);
            batch.drain(|answer| match answer.reply {
                [] => unserved.missed.push(answer.ticket),
                reply if reply.starts_with(b"VALUE") || reply.starts_with(b"STORED") => {}
                _ => unserved.failed.push(answer.ticket),
            });
        }
        unserved
    }

    fn tick(&mut self) {
        while let Some(action) = self.router.poll_action() {
            self.act(action);
        }
        self.pass(TICK);
        for (&link, wire) in self.wires.iter_mut().filter(|(_, wire)| !wire.input.is_empty()) {
            let server = self.servers.entry(wire.address.clone()).or_default();
            let (input, mut output) = (std::mem::take(&mut wire.input), Vec::new());
            if server.is_dead {
                self.router.on_ended(LinkId(link), "refused");
                continue;
            }
            let mut rest = &input[..];
            while let Some(request) = wire.parser.next_request(&mut rest) {
                server.execute(&request, self.now.as_secs() as u32, &mut output);
            }
            self.router.on_received(LinkId(link), &output);
        }
        self.router.advance();
    }

    fn act(&mut self, action: Action) {
        match action {
            Action::Connect(link, address) => {
                let wire =
                    Wire { address: address.to_string(), parser: parser(), input: Vec::new() };
                self.wires.insert(link.0, wire);
            }
            Action::Send(link, output) => {
                let bytes = output.into_vec();
                self.wires.get_mut(&link.0).unwrap().input.extend(&bytes);
                self.router.on_sent(link, bytes);
            }
            Action::Close(link) => drop(self.wires.remove(&link.0)),
            Action::Exchange { .. } => unreachable!("the policy has no datagrams"),
        }
    }
}

impl Server {
    fn execute(&mut self, request: &Request, now: u32, out: &mut Vec<u8>) {
        let reply = match request.command {
            Command::Stats(_) => return out.extend(b"STAT lookaside_version 0\r\nEND\r\n"),
            Command::Get(_) => {
                self.gets += 1;
                let item = self.items.get(request.key).filter(|&&end| end > now);
                item.map_or(Reply::Miss, |_| Reply::Hit(Hit { value: b"v", ..Hit::default() }))
            }
            Command::EndOfGet => Reply::End,
            Command::Store(store) => {
                self.items.insert(request.key.into(), store.exptime.deadline(now));
                Reply::Stored { cas: 0, value_bytes: 0 }
            }
            Command::Delete(_) => {
                self.items.remove(request.key).map_or(Reply::NotFound, |_| Reply::Deleted)
            }
            // The router's polls.
            Command::Touch(_) | Command::Arithmetic(_) => Reply::NotFound,
            command => panic!("{command:?} is not modelled"),
        };
        encode(request, &reply, out);
    }
}
