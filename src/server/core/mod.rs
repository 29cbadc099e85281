//! One core's turn: wait, act on events and mail, then send and post.

mod halting;
mod routing;

use std::time::{Duration, Instant};
use std::{io, mem};

use arrayvec::ArrayVec;
use socket2::Socket;

use super::acceptor::Acceptor;
use super::connections::Connections;
use super::crew::Link;
use super::datagrams::Datagrams;
use super::executor::Executor;
use super::guards::Budget;
use super::hot_keys::Sampler;
use super::inbox::Inbox;
use super::mail::{Client, Mailbox, Outboxes, Ticket};
use super::metrics::Vitals;
use super::routing::Links;
use super::session::Context;
use super::shared::Shared;
use super::sockets::CoreSockets;
use crate::io::{BufferPool, Driver, Event, Input, Service, Turn};
use crate::protocol::{guess_key, udp};
use crate::router::RoutedAnswers;
use crate::store::{PREFETCH_KEYS, ShardId};

/// How often a core tidies when its shard does not ask for it.
const TIDY_INTERVAL: Duration = Duration::from_millis(500);
/// How long a pooled buffer may lie unused, at least.
const SHED_INTERVAL: Duration = Duration::from_secs(1);
/// How often it looks whether other shards have given up the pages that it wants.
const MEMORY_POLL_INTERVAL: Duration = Duration::from_micros(200);

#[derive(Clone, Copy, PartialEq, Eq)]
enum Phase {
    Unstarted,
    Serving,
    Halting,
    Settled,
}

pub struct Core {
    phase: Phase,
    link: Link,
    /// Until the first start.
    sockets: CoreSockets,
    /// Connections that came during a halt.
    latecomers: Vec<Socket>,
    shared: &'static Shared,
    mailbox: &'static Mailbox,
    context: Context,
    acceptor: Acceptor,
    inbox: Inbox,
    connections: Connections,
    datagrams: Datagrams,
    links: Links,
    routed_answers: RoutedAnswers<Ticket>,
    now: Instant,
    next_tidy: Instant,
    next_shedding: Instant,
    /// The next wait must not sleep.
    busy: bool,
    /// Nor must any before this, under `--busy-poll`.
    polls_until: Instant,
    awaits_memory: bool,
    /// Of clients' input, in this turn.
    arrivals: u64,
}

impl Core {
    /// It touches neither the sockets nor the store before the crew starts it.
    pub fn new(
        shared: &'static Shared,
        id: ShardId,
        sockets: CoreSockets,
        link: Link,
    ) -> io::Result<Self> {
        let executor =
            Executor::new(shared, id).ok_or_else(|| io::Error::other("its shard is taken"))?;
        let mut router = shared.routing.as_ref().map(|routing| Box::new(routing.router(id)));
        router.iter_mut().for_each(|router| executor.key_rules.tell(router));
        let now = Instant::now();
        Ok(Self {
            phase: Phase::Unstarted,
            link,
            sockets,
            latecomers: Vec::new(),
            shared,
            mailbox: shared.mailbox(id),
            acceptor: Acceptor::new(shared, executor.counters),
            context: Context {
                executor,
                outboxes: Outboxes::new(id, shared.cores.len()),
                buffers: BufferPool::default(),
                gap_lists: BufferPool::default(),
                sampler: Sampler::new(&shared.cores[id.0].hot_keys),
                router,
                expected_replies: Default::default(),
                guard_budget: Budget {
                    lease_lifetime: shared.settings.lease_terms.lifetime,
                    misses: 0,
                },
            },
            inbox: Inbox::default(),
            connections: Connections::default(),
            datagrams: Datagrams::default(),
            links: Links::default(),
            routed_answers: RoutedAnswers::default(),
            now,
            next_tidy: now + TIDY_INTERVAL,
            next_shedding: now + SHED_INTERVAL,
            busy: false,
            polls_until: now,
            awaits_memory: false,
            arrivals: 0,
        })
    }

    fn wait(&mut self, driver: &mut dyn Driver) -> io::Result<()> {
        if self.busy || self.now < self.polls_until {
            return driver.wait(Duration::ZERO);
        }
        let doorbell = &self.mailbox.doorbell;
        let deadline = match self.acceptor.deadline() {
            _ if !doorbell.may_sleep(|| self.mailbox.has_mail()) => self.now,
            _ if self.awaits_memory => self.now + MEMORY_POLL_INTERVAL,
            Some(deadline) if self.phase == Phase::Serving => deadline.min(self.next_tidy),
            _ => self.next_tidy,
        };
        let result = driver.wait(deadline.duration_since(self.now).min(self.routers_patience()));
        doorbell.awake();
        result
    }

    /// A lone get has no others of its own to overlap its cache misses with,
    /// so those of all the turn's clients are started together.
    fn prefetch(&self, driver: &mut dyn Driver) {
        let reader = &self.context.executor.reader;
        let mut hashes = ArrayVec::<_, PREFETCH_KEYS>::new();
        driver.preview(&mut |input| {
            let requests = match input {
                Input::Stream(bytes) => bytes,
                Input::Datagram(bytes) => udp::Header::split(bytes).map_or(bytes, |(_, rest)| rest),
            };
            hashes.extend(guess_key(requests).map(|key| self.shared.store.key(key).hash));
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
        let context = &mut self.context;
        match event {
            Event::Received { stream, bytes } => {
                self.arrivals += 1;
                self.connections.on_received(stream, bytes, context)
            }
            Event::Sent { stream, buffer, delivered } => {
                self.connections.on_sent(stream, buffer, delivered, context)
            }
            Event::Ended { stream } => self.connections.on_ended(stream),
            Event::TlsFailed { stream, error, in_handshake } => {
                self.connections.on_tls_failure(stream, error, in_handshake, context)
            }
            Event::Datagram { port, peer, bytes } => {
                self.arrivals += 1;
                self.datagrams.on_received(port, peer, bytes, context)
            }
            Event::DatagramSent { buffer } => self.datagrams.on_sent(buffer, context),
            Event::Accepted(socket) if self.phase != Phase::Serving => self.latecomers.push(socket),
            Event::Accepted(socket) => self.acceptor.on_accepted(socket),
            Event::AcceptFailed(error) => self.acceptor.on_failure(&error, self.now),
        }
    }

    fn read_mail(&mut self, driver: &mut dyn Driver) {
        let context = &mut self.context;
        self.mailbox.clear_nudge();
        for batch in self.mailbox.batches() {
            if batch.owner == context.executor.id {
                self.inbox.push(batch);
                continue;
            }
            context.executor.advance_to(batch.now);
            for answer in batch.answers() {
                match answer.ticket.client {
                    Client::Connection(stream) => {
                        self.connections
                            .with_session(stream, |session| session.take_answer(&answer, context));
                    }
                    Client::Datagram(index) => {
                        self.datagrams.session(index).take_answer(&answer, context)
                    }
                    Client::Local(index) => self.links.on_answer(index, &answer, context),
                }
            }
            context.outboxes.recycle(batch);
        }
        if self.phase != Phase::Serving {
            return self.turn_back_connections();
        }
        for socket in self.mailbox.connections() {
            self.connections.open(socket, driver, context);
        }
        if let Some(following) = &self.shared.following {
            following
                .knocks(context.executor.id)
                .for_each(|socket| self.connections.open_for_pipeline(socket, driver, context));
        }
        if self.shared.halt.is_ordered() {
            self.begin_halt(driver);
        }
    }

    fn shed_buffers(&mut self, driver: &mut dyn Driver) {
        self.next_shedding = self.now + SHED_INTERVAL;
        self.context.buffers.shed();
        self.context.gap_lists.shed();
        self.routed_answers.shed_buffer();
        driver.shed_buffers();
    }

    fn vitals(&self) -> &'static Vitals {
        &self.shared.cores[self.context.executor.id.0].vitals
    }

    fn post(&mut self) {
        self.context
            .outboxes
            .post(self.context.executor.moment(), |owner| self.shared.mailbox(owner));
    }
}

impl Service for Core {
    fn turn(&mut self, driver: &mut dyn Driver) -> io::Result<Turn> {
        if self.phase == Phase::Unstarted {
            self.start(driver)?;
        }
        self.wait(driver)?;
        self.now = Instant::now();
        self.context.executor.advance_to(self.shared.clock.moment(self.now));
        let Context { executor, router, .. } = &mut self.context;
        if executor.key_rules.refresh(self.shared) {
            router.iter_mut().for_each(|router| executor.key_rules.tell(router));
        }

        let mut served = false;
        if self.context.router.is_some() {
            served = self.drain_for_router(driver);
        } else {
            self.prefetch(driver);
            driver.drain(&mut |event| {
                served = true;
                self.on_event(event);
            });
        }
        if self.mailbox.has_mail() {
            served = true;
            self.read_mail(driver);
        }
        self.busy = self.inbox.advance(&mut self.context.executor);
        self.hand_out_routed_answers();
        // Posting first gives the freed room to clients that have been waiting for it.
        self.post();
        if self.phase == Phase::Serving {
            self.acceptor.advance(driver, self.now);
            self.busy |= self.connections.advance(driver, &mut self.context);
        }
        self.busy |= self.datagrams.advance(driver, &mut self.context);
        if let Some(routing) = &self.shared.routing {
            self.busy |= self.links.advance(driver, routing, &mut self.context);
        }
        self.post();
        self.awaits_memory = self.context.executor.shard.take_new_want();
        if self.awaits_memory {
            self.shared.nudge_all();
        }
        if self.phase != Phase::Serving {
            self.go_on_halting(driver)?;
        }

        let settings = &self.shared.settings;
        if let Some(time) = settings.busy_poll.filter(|_| served) {
            self.polls_until = self.now + time;
        }
        if let (arrivals @ 1.., Some(_)) = (mem::take(&mut self.arrivals), &settings.metrics) {
            self.vitals().turns.record(self.now.elapsed(), arrivals);
        }

        if self.next_shedding <= self.now {
            self.shed_buffers(driver);
        }

        let needs_maintenance =
            self.context.executor.shard.needs_maintenance() || self.next_tidy <= self.now;
        self.busy |= needs_maintenance;
        Ok(Turn { served, needs_maintenance })
    }

    fn maintain(&mut self) {
        let executor = &mut self.context.executor;
        executor.notice_observers();
        executor.shard.maintain(executor.now());
        if self.next_tidy <= self.now {
            self.next_tidy = self.now + TIDY_INTERVAL;
            let moment = executor.moment();
            executor.shard.note_alive(moment);
            self.vitals().beat(moment);
            self.context.sampler.tick(moment);
            self.context.outboxes.trim();
            self.connections.end_idle(&self.context);
            self.connections.shed_guards(&mut self.context);
        }
    }
}
