//! One core's turn: wait, act on events and mail, then send and post.

mod halting;
mod spin;

use std::time::{Duration, Instant};
use std::{io, mem, thread};

use arrayvec::ArrayVec;
use socket2::Socket;

use super::acceptor::Acceptor;
use super::connections::{ConnectionOrigin, Connections};
use super::datagrams::Datagrams;
use super::flash::FlashFiles;
use super::role::WorkerRole;
use crate::base::time::Clock;
use crate::io::{Driver, Event, Input, Service, Turn};
use crate::protocol::{guess_key, udp};
use crate::server::config::WorkerSettings;
use crate::server::engine::{Dispatch, Engine, EngineParts};
use crate::server::handoff::{ControlChannel, FlashFile};
use crate::server::mailbox::{Batch, ClientId, CoreId, Inbox, Mailbox, Mailboxes, ReplyTo};
use crate::server::observe::CoreTelemetry;
use crate::store::{PREFETCH_KEYS, Shard};
use spin::Spin;

/// How often a core does maintenance when its shard does not ask for it.
const MAINTENANCE_INTERVAL: Duration = Duration::from_millis(500);
/// The longest that a core sleeps while one of its writes waits for memory.
const WRITE_RETRY_INTERVAL: Duration = Duration::from_millis(10);
/// How long a pooled buffer may lie unused, at least.
const SHED_INTERVAL: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, PartialEq, Eq)]
enum Phase {
    /// It touches neither its sockets nor the store, which may be another process's.
    Parked,
    Serving,
    Halting,
    /// It awaits nothing, and still answers the cores that do.
    Settled,
}

/// The listeners and UDP ports of one core.
#[derive(Default)]
pub struct CoreSockets {
    pub listeners: Vec<Socket>,
    pub ports: Vec<Socket>,
}

/// The values from which one core's [`Worker`] is built.
pub struct WorkerParts {
    pub id: CoreId,
    pub engine: EngineParts,
    pub settings: WorkerSettings,
    pub clock: Clock,
    pub sockets: CoreSockets,
    pub flash_files: &'static [FlashFile],
    pub control: ControlChannel,
}

/// All that one core runs, as a cache or as a router.
pub struct Worker<R: WorkerRole> {
    phase: Phase,
    role: R,
    engine: Engine,
    acceptor: Acceptor,
    inbox: Inbox,
    connections: Connections<R::Dispatch>,
    datagrams: Datagrams<R::Dispatch>,
    flash_files: FlashFiles,
    settings: WorkerSettings,
    mailboxes: &'static Mailboxes,
    mailbox: &'static Mailbox,
    telemetry: &'static CoreTelemetry,
    control: ControlChannel,
    /// Until the first start gives them to the driver.
    sockets: CoreSockets,
    /// Connections that came during a halt.
    latecomers: Vec<Socket>,
    clock: Clock,
    now: Instant,
    next_maintenance: Instant,
    next_shedding: Instant,
    /// The next wait must not sleep.
    busy: bool,
    /// Under `--busy-poll`, no wait sleeps before this time.
    polls_until: Instant,
    spin: Spin,
    /// How many pieces of clients' input this turn has had.
    arrivals: u64,
}

impl<R: WorkerRole> Worker<R> {
    /// The worker is parked until its control channel starts it.
    pub fn new(parts: WorkerParts, mut role: R, now: Instant) -> io::Result<Self> {
        let WorkerParts { id, settings, clock, sockets, control, .. } = parts;
        let EngineParts { mailboxes, telemetry, .. } = parts.engine;
        let engine = Engine::new(parts.engine, id, clock.started());
        let engine = engine.ok_or_else(|| io::Error::other("its shard is taken"))?;
        role.set_key_rules(&engine.executor.key_rules);
        let sizes = engine.budget.sizes;
        Ok(Self {
            phase: Phase::Parked,
            role,
            engine,
            acceptor: Acceptor::new(settings, mailboxes, telemetry, id),
            inbox: Inbox::new(sizes.spare_bytes),
            connections: Connections::new(&mailboxes[id], &telemetry[id]),
            datagrams: Datagrams::new(sizes.pool_bytes),
            flash_files: FlashFiles::new(parts.flash_files),
            settings,
            mailboxes,
            mailbox: &mailboxes[id],
            telemetry: &telemetry[id],
            control,
            sockets,
            latecomers: Vec::new(),
            clock,
            now,
            next_maintenance: now + MAINTENANCE_INTERVAL,
            next_shedding: now + SHED_INTERVAL,
            busy: false,
            polls_until: now,
            spin: Spin::new(settings.siblings, now),
            arrivals: 0,
        })
    }

    fn wait(&mut self, driver: &mut dyn Driver) -> io::Result<()> {
        let wake_at = self.engine.wake_at.take();
        if self.busy || self.now < self.polls_until {
            return driver.wait(Duration::ZERO);
        }
        if self.spin.goes_on(self.now) {
            let before = driver.now();
            thread::yield_now();
            self.spin.note_yield(before, driver.now());
            return driver.wait(Duration::ZERO);
        }
        let doorbell = &self.mailbox.doorbell;
        let deadline =
            match self.acceptor.deadline().into_iter().chain(self.connections.deadline()).min() {
                _ if !doorbell.may_sleep(|| self.mailbox.has_mail()) => self.now,
                Some(deadline) if self.phase == Phase::Serving => {
                    deadline.min(self.next_maintenance)
                }
                _ => self.next_maintenance,
            };
        let mut timeout = self.role.timeout(self.engine.executor.moment());
        if self.engine.executor.shard.as_ref().is_some_and(Shard::has_waiting_write) {
            timeout = timeout.min(WRITE_RETRY_INTERVAL);
        }
        if let Some(wake_at) = wake_at {
            timeout = timeout.min(wake_at.since(self.engine.executor.moment()));
        }
        let result = driver.wait(deadline.duration_since(self.now).min(timeout));
        doorbell.awake();
        result
    }

    fn begin_turn(&mut self, now: Instant) {
        let executor = &mut self.engine.executor;
        self.now = now;
        executor.advance_to(self.clock.moment(now));
        if executor.key_rules.refresh() {
            self.role.set_key_rules(&executor.key_rules);
        }
        let moment = executor.moment();
        executor.shard_with_flash().into_iter().for_each(|shard| shard.tick_flash(moment));
        self.role.begin_turn(moment);
    }

    /// Returns whether there was any event or mail.
    fn take_input(&mut self, driver: &mut dyn Driver) -> bool {
        if R::Dispatch::READS_STORE {
            self.prefetch(driver);
        }
        let mut served = false;
        driver.drain(&mut |event| {
            served = true;
            if let Some(event) = self.role.intercept(event) {
                self.on_event(event);
            }
        });
        self.role.finish_input(driver, &mut self.engine);
        if self.mailbox.has_mail() {
            served = true;
            self.read_mail(driver);
        }
        served
    }

    /// A lone get has no others of its own to overlap its cache misses with,
    /// so those of all the turn's clients are started together.
    fn prefetch(&self, driver: &mut dyn Driver) {
        let reader = &self.engine.executor.reader;
        let mut hashes = ArrayVec::<_, PREFETCH_KEYS>::new();
        driver.preview(&mut |input| {
            let requests = match input {
                Input::Stream(bytes) => bytes,
                Input::Datagram(bytes) => udp::Header::split(bytes).map_or(bytes, |(_, rest)| rest),
            };
            hashes.extend(guess_key(requests).map(|key| self.engine.store.key(key).hash));
            if hashes.is_full() {
                reader.prefetch(hashes.drain(..));
            }
        });
        if hashes.len() > 1 {
            reader.prefetch(hashes.into_iter());
        }
    }

    #[inline]
    fn on_event(&mut self, event: Event) {
        let (dispatch, engine) = (self.role.dispatch(), &mut self.engine);
        match event {
            Event::Received { stream, bytes } => {
                self.arrivals += 1;
                self.connections.on_received(stream, bytes, dispatch, engine)
            }
            Event::Sent { stream, buffer, delivered } => {
                self.connections.on_sent(stream, buffer, delivered, engine)
            }
            Event::Ended { stream } => self.connections.on_ended(stream),
            Event::TlsFailed { stream, error, in_handshake } => {
                self.connections.on_tls_failure(stream, error, in_handshake, engine)
            }
            Event::Datagram { ingress, peer, bytes } => {
                self.arrivals += 1;
                self.datagrams.on_received(ingress, peer, bytes, dispatch, engine)
            }
            Event::DatagramSent { buffer } => self.datagrams.on_sent(buffer, engine),
            Event::Transferred { transfer, outcome } => {
                self.spin.note_disk(self.now);
                if let Some(shard) = engine.executor.shard_with_flash() {
                    self.flash_files.on_transferred(transfer, outcome, shard);
                }
            }
            Event::Accepted(socket) if self.phase != Phase::Serving => self.latecomers.push(socket),
            Event::Accepted(socket) => self.acceptor.on_accepted(socket),
            Event::AcceptFailed(error) => self.acceptor.on_failure(&error, self.now),
        }
    }

    fn read_mail(&mut self, driver: &mut dyn Driver) {
        self.mailbox.clear_nudge();
        self.read_batches();
        if self.phase != Phase::Serving {
            return self.turn_back_connections();
        }
        let accepted = self
            .mailbox
            .connections()
            .map(|(socket, permit)| (socket, ConnectionOrigin::Accepted(permit)));
        let of_pipeline =
            self.mailbox.pipeline_connections().map(|socket| (socket, ConnectionOrigin::Pipeline));
        for (socket, origin) in accepted.chain(of_pipeline) {
            self.connections.open(socket, origin, driver, self.role.dispatch(), &mut self.engine);
        }
        // A halt is ordered only after the last of these was sent.
        let is_halt_ordered = self.control.is_halt_ordered();
        while let Some(connections) = self.control.try_receive() {
            self.inherit(connections, driver);
        }
        if is_halt_ordered {
            self.begin_halt(driver);
        }
    }

    /// Returns whether any has come for the inbox.
    fn read_batches(&mut self) -> bool {
        let mut has_work = false;
        for batch in self.mailbox.batches() {
            if batch.is_late && self.engine.store.has_flash() {
                self.spin.note_disk(self.now);
            } else if batch.sender != batch.owner {
                self.spin.note_mail();
            }
            if batch.is_answered {
                self.take_answers(batch);
            } else {
                self.inbox.push(batch);
                has_work = true;
            }
        }
        has_work
    }

    /// With flash, a core posts to itself too. Neither that mail nor its answers wait for another turn.
    fn advance_inbox_with_flash(&mut self) -> bool {
        self.engine.outboxes.post(self.engine.executor.moment(), self.mailboxes);
        self.read_batches();
        let has_more = self.inbox.advance(&mut self.engine.executor, self.mailboxes);
        if let Some(shard) = &mut self.engine.executor.shard {
            shard.release_values(|hash| self.inbox.defers(hash));
        }
        self.read_batches() || has_more
    }

    fn take_answers(&mut self, batch: Box<Batch>) {
        let engine = &mut self.engine;
        engine.executor.advance_to(batch.now);
        for answer in batch.answers() {
            match answer.ticket.to {
                ReplyTo::Client(ClientId::Connection(stream)) => self
                    .connections
                    .with_session(stream, |session| session.take_answer(&answer, engine)),
                ReplyTo::Client(ClientId::Datagram(index)) => {
                    self.datagrams.session(index).take_answer(&answer, engine)
                }
                ReplyTo::Local(link) => self.role.on_local_answer(link, &answer, engine),
            }
        }
        engine.outboxes.recycle(batch);
    }

    /// Runs other cores' batches, resumes the sessions, and sends all that is ready.
    fn advance(&mut self, driver: &mut dyn Driver) {
        self.busy = match self.engine.store.has_flash() {
            true => self.advance_inbox_with_flash(),
            false => self.inbox.advance(&mut self.engine.executor, self.mailboxes),
        };
        let engine = &mut self.engine;
        self.role.hand_out_answers(&mut self.connections, &mut self.datagrams, engine);
        // Posting first gives the freed room to clients that have been waiting for it.
        engine.outboxes.post(engine.executor.moment(), self.mailboxes);
        if self.phase == Phase::Serving {
            self.acceptor.advance(driver, self.now);
            self.busy |= self.connections.advance(self.now, driver, self.role.dispatch(), engine);
        }
        self.busy |= self.datagrams.advance(driver, self.role.dispatch(), engine);
        self.busy |= self.role.end_turn(driver, engine);
        engine.outboxes.post(engine.executor.moment(), self.mailboxes);
        engine.budget.end_turn(self.mailboxes);
        engine.executor.pass_on_wake_up();
        if let Some(shard) = engine.executor.shard_with_flash() {
            self.flash_files.start_transfers(shard, driver);
        }
    }

    fn end_turn(&mut self, driver: &mut dyn Driver, served: bool) {
        if let Some(time) = self.settings.busy_poll.filter(|_| served) {
            self.polls_until = self.now + time;
        }
        if served && self.engine.outboxes.await_answers() {
            self.spin.expect_mail();
        }
        if let (arrivals @ 1.., true) = (mem::take(&mut self.arrivals), self.settings.times_turns) {
            self.telemetry.turns.record(driver.now() - self.now, arrivals);
        }
        self.control.obey_throttle(|| driver.now() - self.now);
        self.engine.trim_scratch();
        if self.next_shedding <= self.now {
            self.next_shedding = self.now + SHED_INTERVAL;
            if self.phase == Phase::Serving {
                self.busy |= self.connections.end_stalled(self.now, driver, &self.engine);
            }
            self.engine.buffers.shed();
            self.engine.input_buffers.shed();
            self.engine.pending_lists.shed();
            self.inbox.shed_buffers();
            self.role.shed_buffers();
            driver.shed_buffers();
        }
    }

    /// Whether a batch to some core is full, and whether an operation is deferred.
    #[cfg(test)]
    pub fn congestion(&self) -> [bool; 2] {
        let is_full = |owner| !self.engine.outboxes.has_room(owner);
        [CoreId::owners(self.engine.store).any(is_full), self.inbox.has_deferred()]
    }
}

impl<R: WorkerRole> Service for Worker<R> {
    fn turn(&mut self, driver: &mut dyn Driver) -> io::Result<Turn> {
        if self.is_parked() {
            self.start(driver)?;
        }
        self.engine.executor.reader.sleep();
        self.wait(driver)?;
        self.engine.executor.reader.wake();
        self.begin_turn(driver.now());
        let served = self.take_input(driver);
        self.advance(driver);
        if self.phase != Phase::Serving {
            self.go_on_halting(driver);
        }
        self.end_turn(driver, served);
        let needs_maintenance = !self.is_parked()
            && (self.engine.executor.needs_maintenance() || self.next_maintenance <= self.now);
        self.busy |= needs_maintenance;
        Ok(Turn { served, needs_maintenance })
    }

    fn maintain(&mut self) {
        // The step may have been asked for before the halt.
        if self.is_parked() {
            return;
        }
        let executor = &mut self.engine.executor;
        executor.maintain();
        if self.next_maintenance <= self.now {
            self.next_maintenance = self.now + MAINTENANCE_INTERVAL;
            let moment = executor.moment();
            executor.note_alive();
            self.telemetry.heartbeat.beat(moment);
            self.engine.sampler.tick(moment);
            self.engine.outboxes.trim();
            self.settings
                .idle_timeout
                .inspect(|&timeout| self.connections.end_idle(timeout, &self.engine));
            self.connections.shed_guards(&mut self.engine);
        }
    }
}
