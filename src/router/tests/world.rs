//! Routers, a client and servers in one process, in virtual time, with a seeded network.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};
use tempfile::TempDir;

use super::server::{Condition, Server};
use crate::protocol::{Command, ItemLimit, Parser, Protocols, Request, encode};
use crate::router::Router;
use crate::router::answers::RoutedAnswers;
use crate::router::backends::{Action, LinkId};
use crate::router::health::ServerReport;
use crate::router::layouts::Stage;
use crate::router::outcome::Outcome;
use crate::router::shared::{ConfigOrigin, Policy, SharedRouter};
use crate::router::spool::SpoolDirectory;
use crate::topology::{Address, Environment, Format, Timeouts, Topology};

pub const TICK: Duration = Duration::from_millis(2);
pub const TIMEOUT: Duration = Duration::from_millis(100);
pub const POLICY: Policy = Policy {
    timeouts_until_down: 3,
    first_probe_delay: Duration::from_millis(500),
    max_probe_delay: Duration::from_secs(10),
    hides_get_errors: true,
    groups_errors: false,
    connect_retries: 0,
    limits: crate::router::RequestLimits::NONE,
    allows_flush: true,
    allows_prefix_deletes: true,
    max_window: 256,
    is_window_fixed: false,
    max_spool_bytes: 1 << 20,
    host_id: 7,
    process_id: 0,
    cores: CORES,
    is_in_client: false,
    uses_datagrams: false,
};
/// Of each process. Core `n` belongs to process `n / CORES`, which listens as `rPROCESS:1`.
pub const CORES: usize = 2;

/// The answer to a request for which a client would return an error.
pub const FAILED: &str = "FAILED|";

pub struct Process {
    pub shared_router: Arc<SharedRouter>,
    /// Empty while it is stopped.
    pub routers: Vec<Router<usize>>,
    pub spools: TempDir,
    pub is_disk_stalled: bool,
    /// No bytes pass between it and this host.
    pub cut_from: Option<String>,
}

struct SimulatedLink {
    core: usize,
    /// `None` once the router has closed it. What had arrived is still acted on.
    link: Option<LinkId>,
    host: String,
    parser: Parser,
    input: Vec<u8>,
    output: Vec<u8>,
    /// On a wire to a router, the tickets of the replies to come.
    unanswered: VecDeque<usize>,
    /// A server may get to one connection long before another.
    served_from: Duration,
}

pub struct World {
    pub now: Duration,
    pub random: SmallRng,
    pub processes: Vec<Process>,
    /// By ticket. `|` stands for CRLF.
    pub answers: Vec<Option<String>>,
    /// The replies to this core are delayed.
    pub held_core: Option<usize>,
    /// After a freeze, a server may leave a connection alone for this many ticks.
    pub max_lateness: u32,
    /// A host that is not here stands for itself.
    pub dns: BTreeMap<&'static str, Vec<&'static str>>,
    servers: BTreeMap<String, Server>,
    wires: Vec<SimulatedLink>,
    /// By ticket, those that a test has submitted and that have no answer yet.
    requests: BTreeMap<usize, String>,
}

fn parser() -> Parser {
    Parser::new(Protocols::Text, ItemLimit { bytes: 1 << 20 })
}

fn environment(config: &str) -> Environment {
    let timeouts = Timeouts { default: TIMEOUT, ..Timeouts::default() };
    let home = config.contains("cluster.cold").then(|| "east/cold".parse().unwrap());
    Environment { timeouts, home, ..Environment::default() }
}

impl World {
    pub fn new(config: &str) -> Self {
        Self::with(config, POLICY, 0)
    }

    pub fn with(config: &str, policy: Policy, seed: u64) -> Self {
        let mut world = Self::empty(seed);
        world.start(config, policy);
        world
    }

    pub fn empty(seed: u64) -> Self {
        Self {
            now: Duration::from_secs(1_800_000_000),
            random: SmallRng::seed_from_u64(seed),
            processes: Vec::new(),
            answers: Vec::new(),
            held_core: None,
            max_lateness: 200,
            dns: BTreeMap::new(),
            servers: BTreeMap::new(),
            wires: Vec::new(),
            requests: BTreeMap::new(),
        }
    }

    /// Returns the number of the new process.
    pub fn start(&mut self, config: &str, policy: Policy) -> usize {
        let shared_router = Arc::new(SharedRouter::new(
            policy,
            self.compile(config, policy.is_in_client),
            ConfigOrigin::default(),
        ));
        let (routers, spools) = (Vec::new(), TempDir::new().unwrap());
        let (is_disk_stalled, cut_from) = (false, None);
        self.processes.push(Process { shared_router, routers, spools, is_disk_stalled, cut_from });
        self.restart_process(self.processes.len() - 1, config, 1);
        self.processes.len() - 1
    }

    /// As by `kill -9`.
    pub fn stop(&mut self, number: usize) {
        self.wires.iter_mut().filter(|it| it.core / CORES == number).for_each(|it| it.link = None);
        let policy = self.processes[number].shared_router.policy;
        let unused = self.compile("pool.default.servers = ['none:1']", false);
        let process = &mut self.processes[number];
        process.routers.clear();
        process.shared_router =
            Arc::new(SharedRouter::new(policy, unused, ConfigOrigin::default()));
    }

    /// Another `boot` stands for a reboot.
    pub fn restart_process(&mut self, number: usize, config: &str, boot: u64) {
        self.stop(number);
        let topology =
            self.compile(config, self.processes[number].shared_router.policy.is_in_client);
        let process = &mut self.processes[number];
        let policy = Policy { process_id: self.random.random(), ..process.shared_router.policy };
        process.shared_router =
            Arc::new(SharedRouter::new(policy, topology, ConfigOrigin::default()));
        if !process.shared_router.policy.is_in_client {
            let spools = SpoolDirectory::open(process.spools.path(), boot, &Default::default());
            process.shared_router.inherit(spools.unwrap(), &environment(config), false);
        }
        process.routers.extend(
            (0..CORES).map(|_| Router::new(Arc::clone(&process.shared_router), Arc::default())),
        );
        self.tick();
    }

    pub fn restart(&mut self, config: &str, boot: u64) {
        self.restart_process(0, config, boot);
    }

    pub fn reload_process(&mut self, number: usize, config: &str) {
        let process = &self.processes[number];
        process.shared_router.install(
            self.compile(config, process.shared_router.policy.is_in_client),
            ConfigOrigin::default(),
        );
    }

    pub fn reload(&mut self, config: &str) {
        self.reload_process(0, config);
        self.tick();
    }

    pub fn stage(&self, number: usize) -> Stage {
        self.processes[number].shared_router.snapshot().stage()
    }

    #[track_caller]
    pub fn finish_moves(&mut self) {
        self.run_until(|world| {
            (0..world.processes.len()).all(|it| world.stage(it) == Stage::Settled)
        });
    }

    pub fn router(&mut self, core: usize) -> &mut Router<usize> {
        &mut self.processes[core / CORES].routers[core % CORES]
    }

    pub fn server(&mut self, host: &str) -> &mut Server {
        self.servers.entry(host.into()).or_default()
    }

    pub fn value_on(&mut self, host: &str, key: &str) -> Option<String> {
        let now = self.now.as_secs() as u32;
        let item = self.server(host).items.get(key.as_bytes()).filter(|item| item.end > now);
        item.map(|item| String::from_utf8(item.value.clone()).unwrap())
    }

    /// As the first process sees it.
    pub fn report(&self, host: &str) -> ServerReport {
        let snapshot = self.processes[0].shared_router.snapshot();
        let mut servers = snapshot.statuses().into_iter();
        servers.find(|server| server.address.to_string() == format!("{host}:1")).unwrap().report
    }

    /// A write that a killed router has left with a frozen server is only waited for, not drained.
    pub fn has_unread_write(&self) -> bool {
        self.wires.iter().any(|wire| wire.input.windows(4).any(|word| word == b"set "))
    }

    pub fn is_all_up(&self) -> bool {
        let mut running = self.processes.iter().filter(|process| !process.routers.is_empty());
        running.all(|it| {
            it.shared_router.snapshot().statuses().iter().all(|server| server.report.is_up)
        })
    }

    /// Returns its ticket. The core's number also stands for the client.
    pub fn submit(&mut self, core: usize, request: &str) -> usize {
        let bytes = request.replace('|', "\r\n");
        self.requests.insert(self.answers.len(), bytes.clone());
        self.submit_request(core, &parser().next_request(&mut bytes.as_bytes()).unwrap())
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
        while self.now < end {
            self.tick();
        }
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
        for process in &mut self.processes {
            process.routers.iter_mut().for_each(|router| router.begin_turn(self.now));
        }
        let mut wires = std::mem::take(&mut self.wires);
        wires.retain_mut(|wire| self.serve(wire));
        self.wires = wires;
        for core in 0..CORES * self.processes.len() {
            let process = &mut self.processes[core / CORES];
            let Some(router) = process.routers.get_mut(core % CORES) else { continue };
            if !process.is_disk_stalled {
                process.shared_router.spools.write();
                if !process.shared_router.has_recorded_history() {
                    process.shared_router.record_history();
                }
            }
            let batch = &mut RoutedAnswers::default();
            router.advance();
            router.take_answers(batch);
            let mut replies = Vec::new();
            batch.drain(|answer| replies.push((answer.ticket, answer.reply.to_vec())));
            for (ticket, outcome) in router.take_outcomes() {
                let request = parser().next_request(&mut self.requests[&ticket].as_bytes());
                let mut reply = Vec::new();
                match outcome.get() {
                    Outcome { fault: Some(_), .. } => reply.extend(FAILED.bytes()),
                    outcome => encode(&request.unwrap(), &outcome.reply, &mut reply),
                }
                replies.push((ticket, reply));
            }
            for (ticket, reply) in replies {
                let text = String::from_utf8_lossy(&reply).replace("\r\n", "|");
                assert_eq!(self.answers[ticket].replace(text), None, "answered twice");
                self.requests.remove(&ticket);
            }
            while let Some(action) = self.router(core).poll_action() {
                self.act(core, action);
            }
        }
    }

    fn compile(&self, config: &str, is_client: bool) -> Topology {
        let format = if config.starts_with('{') { Format::Mcrouter } else { Format::Deployment };
        let resolve = &mut |name: &Address| {
            let hosts = name.host_name().and_then(|name| self.dns.get(name)).into_iter().flatten();
            hosts.map(|host| format!("{host}:1").parse().unwrap()).collect()
        };
        let mut topology =
            Topology::compile(config, format, &environment(config), resolve).unwrap();
        if is_client {
            topology.send_writes_through(&topology.home.routers.clone(), 40 * TIMEOUT, resolve);
        } else {
            topology.add_peers(resolve);
        }
        topology
    }

    fn submit_request(&mut self, core: usize, request: &Request) -> usize {
        let ticket = self.answers.len();
        self.answers.push(None);
        self.router(core).submit(ticket, core as u64, request);
        ticket
    }

    fn act(&mut self, core: usize, action: Action) {
        let (Action::Connect(link, _) | Action::Send(link, _) | Action::Close(link)) = action
        else {
            panic!("it uses no datagrams")
        };
        let wire = self.wires.iter_mut().find(|wire| (wire.core, wire.link) == (core, Some(link)));
        match (action, wire) {
            (Action::Connect(_, address), None) => {
                let (host, served_from) = (address.to_string().replace(":1", ""), self.now);
                self.server(&host).connected_at.push(served_from);
                let (link, parser, (input, output, unanswered)) =
                    (Some(link), parser(), Default::default());
                self.wires.push(SimulatedLink {
                    core,
                    link,
                    host,
                    parser,
                    input,
                    output,
                    unanswered,
                    served_from,
                });
            }
            (Action::Connect(..), Some(_)) => panic!("a link's number is in use"),
            (Action::Send(_, output), Some(wire)) => {
                let bytes = output.into_vec();
                wire.input.extend(&bytes);
                self.router(core).on_sent(link, bytes);
            }
            (Action::Close(_), Some(wire)) => wire.link = None,
            _ => {}
        }
    }

    /// Returns whether the wire is still there.
    fn serve(&mut self, wire: &mut SimulatedLink) -> bool {
        if self.processes[wire.core / CORES].cut_from.as_ref() == Some(&wire.host) {
            return wire.link.is_some();
        }
        let router = wire.host.strip_prefix('r').and_then(|number| number.parse::<usize>().ok());
        let condition = match router {
            Some(number) if self.processes.get(number).is_none_or(|it| it.routers.is_empty()) => {
                Condition::Dead
            }
            _ => self.servers[&wire.host].condition,
        };
        let mut is_open = condition != Condition::Dead;
        if condition == Condition::Frozen {
            wire.served_from = self.now + TICK * self.random.random_range(0..self.max_lateness);
            return true;
        }
        let is_idle = wire.input.is_empty() && wire.output.is_empty() && wire.unanswered.is_empty();
        if is_open
            && (self.now < wire.served_from
                || (is_idle && wire.link.is_some())
                || self.random.random_bool(0.3))
        {
            return true;
        }
        let mut rest = &wire.input[..];
        while is_open && let Some(request) = wire.parser.next_request(&mut rest) {
            match router {
                _ if request.command == Command::Quit => is_open = false,
                Some(number) if !matches!(request.command, Command::Stats(_)) => {
                    wire.unanswered.push_back(self.submit_to_router(number, &request));
                }
                _ => self.servers.get_mut(&wire.host).unwrap().execute(
                    &request,
                    self.now.as_secs() as u32,
                    &mut wire.output,
                ),
            }
        }
        wire.input.drain(..wire.input.len() - rest.len());
        while let Some(ticket) =
            wire.unanswered.pop_front_if(|ticket| self.answers[*ticket].is_some())
        {
            wire.output.extend(self.answers[ticket].as_ref().unwrap().replace('|', "\r\n").bytes());
        }
        let Some(link) = wire.link else { return false };
        if is_open && self.held_core == Some(wire.core) {
            return true;
        }
        let output = std::mem::take(&mut wire.output);
        let (first, second) = output.split_at(self.random.random_range(0..=output.len()));
        for piece in [first, second].into_iter().filter(|piece| !piece.is_empty()) {
            self.router(wire.core).on_received(link, piece);
        }
        if !is_open {
            self.router(wire.core).on_ended(link, "closed");
        }
        is_open
    }

    fn submit_to_router(&mut self, number: usize, request: &Request) -> usize {
        if request.command == Command::EndOfGet {
            self.answers.push(Some("END|".into()));
            return self.answers.len() - 1;
        }
        self.submit_request(number * CORES, request)
    }
}
