//! One client's conversation: bytes in, replies out, and no I/O.
//!
//! Give it input with [`Session::receive`] and other cores' answers with
//! [`Session::take_answer`]. Then call [`Session::resume`], and send what
//! [`Session::take_output`] returns. `dispatch.rs` acts on each request,
//! or in a router leaves it to `forward.rs`.

use std::mem;
use std::net::SocketAddr;

use arrayvec::ArrayVec;

mod conversation;
mod dispatch;
mod forward;
mod login;
mod unread;

use super::dump::Walk;
use super::executor::Executor;
use super::guards::{Budget, Guards};
use super::hot_keys::Sampler;
use super::mail::{Answer, Client, Outboxes, Ticket};
use super::replies::{Gap, Part, Replies};
use super::security::refresher::Outcome;
use super::watch::Subscription;
use crate::io::BufferPool;
use crate::protocol::{Parser, Protocols, Request};
use crate::router::{Leases, Router};
use crate::store::{KeyHash, PREFETCH_KEYS, ShardId, Token};
pub use conversation::Conversation;
use forward::{ExpectedReplies, Forwarding};
use login::Standing;

/// A client gives way to the others after this many small requests.
pub const WORK_PER_TURN: usize = 1024;
/// The most requests that one client may have out with other cores, or with servers.
const MAX_MAILED: usize = 128;
const MAX_ROUTED: usize = 16_384;
/// Stands in logs for the connection of a client that has none.
const NO_DESCRIPTOR: i32 = -1;

/// What the sessions of one core work with.
pub struct Context {
    pub executor: Executor,
    pub outboxes: Outboxes,
    pub buffers: BufferPool,
    pub gap_lists: BufferPool<Gap>,
    pub router: Option<Box<Router<Ticket>>>,
    pub expected_replies: ExpectedReplies,
    pub sampler: Sampler,
    pub guard_budget: Budget,
}

/// Why a session has input that it is not acting on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pause {
    /// The client has too many replies to read.
    OutputFull,
    /// Another core, or a server, has yet to answer.
    AwaitingOwner,
    /// The batch for this core is full.
    OutboxFull(ShardId),
    /// The shards are tidying, to make room for its request.
    AwaitingMemory,
    /// Its `refresh_certs` is under way.
    AwaitingCertificates,
    TurnUsed,
    /// From now on the client only listens.
    Watching,
    /// The client quit or lost step.
    Finished,
}

pub struct Session {
    client: Client,
    descriptor: i32,
    standing: Standing,
    parser: Parser,
    /// Input not yet acted on, from `input_start` on. Usually there is none,
    /// because requests run straight from the driver's buffer.
    input: Vec<u8>,
    input_start: usize,
    replies: Replies,
    /// The bytes that were taken and have not been reported sent.
    unsent_bytes: usize,
    max_output_bytes: usize,
    work_left: usize,
    pause: Option<Pause>,
    /// Nobody reads the replies. Writes that have arrived are still applied.
    unheard: bool,
    /// No flag restricts this process's own pipeline.
    is_pipeline: bool,
    /// One client has the connection, so its `set` can be paired with its miss.
    may_guard: bool,
    guards: Option<Box<Guards<Token>>>,
    /// In a router, in place of those.
    routed_guards: Option<Box<Guards<Leases>>>,
    forwarding: Option<Box<Forwarding>>,
    /// The progress of the dump that is next in the input.
    walk: Option<Box<Walk>>,
    /// Of the `refresh_certs` that is next in the input.
    refresh: Option<Outcome>,
    subscription: Option<Subscription>,
}

impl Session {
    /// It pauses once it holds `max_output_bytes`, which one reply may exceed.
    pub fn new(
        client: Client,
        peer: Option<SocketAddr>,
        max_output_bytes: usize,
        context: &Context,
    ) -> Self {
        let (shared, is_local) = (context.executor.shared, matches!(client, Client::Local(_)));
        let settings = &shared.settings;
        let routing = shared.routing.as_ref().filter(|_| !is_local);
        let protocols = if is_local { Protocols::Text } else { settings.protocols };
        let needs_login = shared.security.accounts.is_some() && !is_local;
        Self {
            client,
            standing: if needs_login {
                Standing::Outside { steps: 0 }
            } else {
                Standing::Anonymous
            },
            descriptor: NO_DESCRIPTOR,
            parser: Parser::new(protocols, settings.item_limit),
            input: Vec::new(),
            input_start: 0,
            replies: Replies::new(if routing.is_some() { MAX_ROUTED } else { MAX_MAILED }),
            unsent_bytes: 0,
            max_output_bytes,
            work_left: WORK_PER_TURN,
            pause: None,
            unheard: false,
            is_pipeline: false,
            may_guard: matches!(client, Client::Connection(_)),
            guards: None,
            routed_guards: None,
            forwarding: routing.map(|routing| Forwarding::new(routing.identify(peer))),
            walk: None,
            refresh: None,
            subscription: None,
        }
    }

    pub fn on_descriptor(self, descriptor: i32) -> Self {
        Self { descriptor, ..self }
    }

    /// For a new session.
    pub fn serve_pipeline(&mut self, context: &Context) {
        self.parser = Parser::new(Protocols::Text, context.executor.shared.settings.item_limit);
        (self.is_pipeline, self.standing, self.may_guard) = (true, Standing::Anonymous, false);
    }

    pub fn pause(&self) -> Option<Pause> {
        self.pause
    }

    pub fn awaits_owner(&self) -> bool {
        self.replies.has_gaps()
    }

    pub fn buffered_input_bytes(&self) -> usize {
        self.input.len() - self.input_start
    }

    /// Held, being sent, or expected from other cores.
    #[inline]
    pub fn output_bytes(&self) -> usize {
        self.replies.bytes() + self.unsent_bytes
    }

    #[inline]
    pub fn receive(&mut self, bytes: &[u8], context: &mut Context) {
        if !self.input.is_empty() {
            self.buffer(bytes, context);
            return self.run_buffered(context);
        }
        let consumed = self.run(bytes, context);
        self.buffer(&bytes[consumed..], context);
    }

    pub fn take_answer(&mut self, answer: &Answer, context: &mut Context) {
        self.replies.fill_gap(
            answer.ticket.number,
            answer.reply,
            Part::Reply,
            &mut context.buffers,
        );
        self.update_guard(answer.hash, answer.guard, context);
    }

    /// Starts a new turn, and tries again what had to pause.
    #[inline]
    pub fn resume(&mut self, context: &mut Context) {
        let may_go_on = match self.pause {
            None | Some(Pause::Finished | Pause::Watching) => false,
            Some(Pause::OutboxFull(owner)) => context.outboxes.has_room(owner),
            Some(_) => true,
        };
        self.work_left = WORK_PER_TURN;
        self.tend_unread(context);
        if may_go_on {
            self.pause = None;
            self.run_buffered(context);
        }
        if let Some(subscription) = self.subscription.as_ref().filter(|_| !self.is_sending()) {
            subscription.take_lines(self.replies.tail(&mut context.buffers));
        }
    }

    /// Nothing while earlier output is unsent.
    #[inline]
    pub fn take_output(&mut self, context: &mut Context) -> Option<Vec<u8>> {
        self.replies.rest(&mut context.gap_lists);
        if self.is_sending() {
            return None;
        }
        let output = self.replies.take_ready(&mut context.buffers)?;
        self.unsent_bytes = output.len();
        Some(output)
    }

    pub fn is_sending(&self) -> bool {
        self.unsent_bytes > 0
    }

    #[inline]
    pub fn output_was_sent(&mut self, delivered: bool) {
        self.unsent_bytes = 0;
        self.unheard |= !delivered;
    }

    /// Gives back what it has of its core's.
    pub fn end(mut self, context: &mut Context) {
        self.give_up_unread(context);
        context.guard_budget.misses -= self.unfilled_misses();
        context.buffers.give_back(self.input);
    }

    pub fn shed_guards(&mut self, context: &mut Context) {
        let (budget, now) = (&mut context.guard_budget, context.executor.moment());
        self.guards.iter_mut().for_each(|guards| guards.shed(budget, now));
        self.routed_guards.iter_mut().for_each(|guards| guards.shed(budget, now));
    }

    fn unfilled_misses(&self) -> usize {
        self.guards.as_ref().map_or(0, |guards| guards.count())
            + self.routed_guards.as_ref().map_or(0, |guards| guards.count())
    }

    #[inline]
    fn buffer(&mut self, bytes: &[u8], context: &mut Context) {
        if bytes.is_empty() || matches!(self.pause, Some(Pause::Finished | Pause::Watching)) {
            return;
        }
        context.buffers.ensure_allocated(&mut self.input);
        if self.input_start > self.input.len() / 2 {
            self.input.drain(..mem::take(&mut self.input_start));
        }
        self.input.extend_from_slice(bytes);
    }

    fn run_buffered(&mut self, context: &mut Context) {
        let input = mem::take(&mut self.input);
        self.input_start += self.run(&input[self.input_start..], context);
        if self.input_start == input.len()
            || matches!(self.pause, Some(Pause::Finished | Pause::Watching))
        {
            self.input_start = 0;
            context.buffers.give_back(input);
        } else {
            self.input = input;
        }
    }

    /// Parses a window of requests, so that their cache misses overlap, and
    /// then acts on them in order. Returns how many bytes it has finished with.
    fn run(&mut self, input: &[u8], context: &mut Context) -> usize {
        context.executor.notice_observers();
        let store = &context.executor.shared.store;
        let turn_end = context.executor.work() + self.work_left;
        let mut rest = input;
        if matches!(self.standing, Standing::Outside { .. }) && !self.log_in(&mut rest, context) {
            return input.len() - rest.len();
        }
        while self.pause.is_none() {
            let window_start = (self.parser, rest);
            let mut requests = ArrayVec::<Request, PREFETCH_KEYS>::new();
            self.parser.fill(&mut requests, &mut rest);
            let mut hashes = ArrayVec::<KeyHash, PREFETCH_KEYS>::new();
            if self.forwarding.is_none() {
                let keyed = requests.iter().filter(|request| !request.key.is_empty());
                hashes.extend(keyed.map(|request| store.key(request.key).hash));
                context.executor.reader.prefetch(hashes.iter().copied());
            }

            let mut hashes = hashes.iter().copied();
            let mut served = &requests[..];
            for (done, request) in requests.iter().enumerate() {
                let hash = if request.key.is_empty() { None } else { hashes.next() };
                if let Err(pause) =
                    self.dispatch(request, hash.unwrap_or_default(), turn_end, context)
                {
                    self.pause = Some(pause);
                    // Wind the parser back to the request that has to wait.
                    (self.parser, rest) = window_start;
                    for _ in 0..done {
                        self.parser.next_request(&mut rest);
                    }
                    served = &requests[..done];
                    break;
                }
            }
            // What a router sends to its own store has been sampled already.
            if !matches!(self.client, Client::Local(_)) {
                context.sampler.pass(served, context.executor.moment());
            }
            if !requests.is_full() {
                break;
            }
        }
        self.work_left = turn_end.saturating_sub(context.executor.work());
        input.len() - rest.len()
    }
}
