//! One client's session: bytes in, replies out, and no I/O.
//!
//! Give it input with [`Session::receive`] and other cores' answers with [`Session::take_answer`].
//! Then call [`Session::resume`], and send what [`Session::take_output`] returns. A request about a key
//! goes to the session's [`Dispatch`], in `cache.rs` or `forward.rs`. `keyless.rs` has all the others.

use std::mem;
use std::net::SocketAddr;

use arrayvec::ArrayVec;

mod cache;
mod forward;
mod handoff;
mod keyless;
mod login;
mod shedding;
mod unread;

use super::context::Engine;
use super::dump::DumpCursor;
use super::guards::Guards;
use super::replies::{Blocks, Part, Replies};
use super::snapshot::{AuthState, SessionSnapshot};
use crate::io::Output;
use crate::protocol::{Command, MAX_KEY_BYTES, Parser, Protocols, Request};
use crate::server::mailbox::{Answer, ClientId, ReplyTo, Ticket};
use crate::server::observe::{Counter, Subscription};
use crate::server::security::RefreshOutcome;
use crate::store::{Key, KeyHash, PREFETCH_KEYS, ShardId};
pub use cache::Cache;
pub use forward::Forwarder;

/// A client gives way to the others after this many small requests.
const WORK_PER_TURN: usize = 1024;
/// A driver delivers only a little after a pause. If a paused connection holds this much more than
/// one request can be, flow control has failed, and the connection is closed.
const MAX_EXCESS_INPUT_BYTES: usize = 8 << 20;
/// Stands in logs for the connection of a client that has none.
const NO_DESCRIPTOR: i32 = -1;

/// Where a core's sessions send requests about keys. This is all that sets a cache apart from a router.
pub trait Dispatch: Sized {
    /// What it keeps in each session.
    type State;
    /// What a connection holds between a guarded miss and its fill.
    type Lease;

    /// The most replies that one session may have pending.
    const MAX_PENDING: usize;
    /// Whether requests read this process's store, so that their keys are worth hashing and prefetching.
    const READS_STORE: bool;

    fn new_state(&self, client: ClientId, peer: Option<SocketAddr>) -> Self::State;

    /// The key is decoded, and hashed under [`Self::READS_STORE`]. After a pause, the same request comes again.
    fn keyed(
        &mut self,
        session: &mut Session<Self>,
        request: &Request,
        key: Key,
        engine: &mut Engine,
    ) -> Result<(), Pause>;

    /// A flush or a prefix delete.
    fn bulk_delete(
        &mut self,
        session: &mut Session<Self>,
        request: &Request,
        engine: &mut Engine,
    ) -> Result<(), Pause>;

    /// Follows the last key of a get.
    fn end_get(
        &mut self,
        session: &mut Session<Self>,
        request: &Request,
        engine: &mut Engine,
    ) -> Result<(), Pause>;

    /// Another core has answered one of the session's requests.
    fn on_answer(_session: &mut Session<Self>, _answer: &Answer, _engine: &mut Engine) {}

    /// The session begins a turn.
    fn on_resume(&mut self, _session: &mut Session<Self>, _engine: &mut Engine) {}

    /// The session ends, or moves to another process.
    fn on_end(&mut self, _session: &mut Session<Self>, _engine: &mut Engine) {}

    /// The field of a snapshot that has this kind of lease.
    fn guards_in(snapshot: &mut SessionSnapshot) -> &mut Option<Box<Guards<Self::Lease>>>;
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
    /// The shards are making room for its request.
    AwaitingMemory,
    /// Its `refresh_certs` is under way.
    AwaitingCertificates,
    /// It has done its share of this turn.
    TurnUsed,
    /// Its core is about to hand its connections over.
    Halted,
    /// From now on the client only listens.
    Watching,
    /// The client quit or lost step.
    Finished,
}

/// The state of one connection, datagram or local link.
pub struct Session<D: Dispatch> {
    reply_to: ReplyTo,
    state: D::State,
    descriptor: i32,
    auth: AuthState,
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
    is_peer_gone: bool,
    /// No flag restricts this process's own pipeline.
    is_pipeline: bool,
    /// One client has the connection, so its `set` can be paired with its miss.
    may_guard: bool,
    guards: Option<Box<Guards<D::Lease>>>,
    /// The progress of the dump that is next in the input.
    dump: Option<Box<DumpCursor>>,
    /// The outcome of the `refresh_certs` that is next in the input.
    refresh: Option<RefreshOutcome>,
    subscription: Option<Subscription>,
}

impl<D: Dispatch> Session<D> {
    /// The session pauses once it holds `max_output_bytes`, which one reply may exceed.
    pub fn new(
        reply_to: ReplyTo,
        state: D::State,
        max_output_bytes: usize,
        engine: &Engine,
    ) -> Self {
        let (settings, is_local) = (engine.settings, matches!(reply_to, ReplyTo::Local(_)));
        let protocols = if is_local { Protocols::Text } else { settings.protocols };
        let needs_login = engine.security.accounts.is_some() && !is_local;
        Self {
            reply_to,
            state,
            auth: if needs_login { AuthState::Outside { steps: 0 } } else { AuthState::Anonymous },
            descriptor: NO_DESCRIPTOR,
            parser: Parser::new(protocols, settings.item_limit),
            input: Vec::new(),
            input_start: 0,
            replies: Replies::new(D::MAX_PENDING),
            unsent_bytes: 0,
            max_output_bytes,
            work_left: WORK_PER_TURN,
            pause: None,
            is_peer_gone: false,
            is_pipeline: false,
            may_guard: reply_to.is_connection(),
            guards: None,
            dump: None,
            refresh: None,
            subscription: None,
        }
    }

    pub fn on_descriptor(self, descriptor: i32) -> Self {
        Self { descriptor, ..self }
    }

    /// Makes a new session that of this process's own pipeline.
    pub fn serve_pipeline(&mut self, engine: &Engine) {
        self.parser = Parser::new(Protocols::Text, engine.settings.item_limit);
        (self.is_pipeline, self.auth, self.may_guard) = (true, AuthState::Anonymous, false);
    }

    pub fn pause(&self) -> Option<Pause> {
        self.pause
    }

    pub fn awaits_owner(&self) -> bool {
        self.replies.has_pending()
    }

    pub fn buffered_input_bytes(&self) -> usize {
        self.input.len() - self.input_start
    }

    /// The bytes of replies that are held, being sent, or expected from other cores.
    #[inline]
    pub fn output_bytes(&self) -> usize {
        self.replies.bytes() + self.unsent_bytes
    }

    #[inline]
    pub fn receive(&mut self, bytes: &[u8], dispatch: &mut D, engine: &mut Engine) {
        if !self.input.is_empty() {
            self.buffer(bytes, engine);
            return self.run_buffered(dispatch, engine);
        }
        let consumed = self.run(bytes, dispatch, engine);
        self.buffer(&bytes[consumed..], engine);
    }

    pub fn take_answer(&mut self, answer: &Answer, engine: &mut Engine) {
        let (number, buffers) = (answer.ticket.number, &mut engine.buffers);
        match answer.segment {
            Some(segment) => self.replies.complete_with_segment(number, segment.clone(), buffers),
            None => self.replies.complete(number, answer.reply, Part::Reply, buffers),
        }
        D::on_answer(self, answer, engine);
    }

    /// Starts a new turn, and tries again what had to pause.
    #[inline]
    pub fn resume(&mut self, dispatch: &mut D, engine: &mut Engine) {
        let may_go_on = match self.pause {
            None | Some(Pause::Finished | Pause::Watching | Pause::Halted) => false,
            Some(Pause::OutboxFull(owner)) => engine.outboxes.has_room(owner),
            Some(_) => true,
        };
        self.work_left = WORK_PER_TURN;
        dispatch.on_resume(self, engine);
        if may_go_on {
            self.pause = None;
            self.run_buffered(dispatch, engine);
        }
        if let Some(subscription) = self.subscription.as_ref().filter(|_| !self.is_sending()) {
            subscription.take_lines(self.replies.tail(&mut engine.buffers));
        }
    }

    /// The replies to send now. There are none while earlier output is unsent.
    #[inline]
    pub fn take_output(&mut self, engine: &mut Engine) -> Option<Output> {
        self.replies.release_list(&mut engine.pending_lists);
        if self.is_sending() {
            return None;
        }
        let output = self.replies.take_ready(&mut engine.buffers)?;
        self.unsent_bytes = output.len();
        Some(output)
    }

    pub fn is_sending(&self) -> bool {
        self.unsent_bytes > 0
    }

    #[inline]
    pub fn output_was_sent(&mut self, delivered: bool) {
        self.unsent_bytes = 0;
        self.is_peer_gone |= !delivered;
    }

    /// Gives back the buffers and the budget that it has from its core.
    pub fn end(mut self, dispatch: &mut D, engine: &mut Engine) {
        dispatch.on_end(&mut self, engine);
        engine.guard_budget.misses -= self.unfilled_misses();
        engine.buffers.give_back(self.input);
    }

    pub fn shed_guards(&mut self, engine: &mut Engine) {
        let (budget, now) = (&mut engine.guard_budget, engine.executor.moment());
        self.guards.iter_mut().for_each(|guards| guards.shed(budget, now));
    }

    fn unfilled_misses(&self) -> usize {
        self.guards.as_ref().map_or(0, |guards| guards.count())
    }

    #[inline]
    fn buffer(&mut self, bytes: &[u8], engine: &mut Engine) {
        if bytes.is_empty() || matches!(self.pause, Some(Pause::Finished | Pause::Watching)) {
            return;
        }
        let max_bytes = engine.settings.item_limit.bytes as usize + MAX_EXCESS_INPUT_BYTES;
        if self.pause.is_some()
            && self.reply_to.is_connection()
            && self.buffered_input_bytes() > max_bytes
        {
            tracing::debug!("closing a connection: its input does not stop when it is paused");
            return (self.pause, self.input, self.input_start) =
                (Some(Pause::Finished), Vec::new(), 0);
        }
        engine.buffers.ensure_allocated(&mut self.input);
        if self.input_start > self.input.len() / 2 {
            self.input.drain(..mem::take(&mut self.input_start));
        }
        self.input.extend_from_slice(bytes);
    }

    fn run_buffered(&mut self, dispatch: &mut D, engine: &mut Engine) {
        let input = mem::take(&mut self.input);
        self.input_start += self.run(&input[self.input_start..], dispatch, engine);
        if self.input_start == input.len()
            || matches!(self.pause, Some(Pause::Finished | Pause::Watching))
        {
            self.input_start = 0;
            engine.buffers.give_back(input);
        } else {
            self.input = input;
        }
    }

    /// Parses a window of requests, so that their cache misses overlap, and
    /// then acts on them in order. Returns how many bytes it has finished with.
    fn run(&mut self, input: &[u8], dispatch: &mut D, engine: &mut Engine) -> usize {
        engine.executor.notice_observers();
        let store = engine.store;
        let turn_end = engine.executor.work() + self.work_left;
        let mut rest = input;
        if matches!(self.auth, AuthState::Outside { .. }) && !self.log_in(&mut rest, engine) {
            return input.len() - rest.len();
        }
        while self.pause.is_none() {
            let window_start = (self.parser, rest);
            let mut requests = ArrayVec::<Request, PREFETCH_KEYS>::new();
            self.parser.fill(&mut requests, &mut rest);
            let mut hashes = ArrayVec::<KeyHash, PREFETCH_KEYS>::new();
            if D::READS_STORE {
                let keyed = requests.iter().filter(|request| !request.key.is_empty());
                hashes.extend(keyed.map(|request| store.key(request.key).hash));
                engine.executor.reader.prefetch(hashes.iter().copied());
            }

            let mut hashes = hashes.iter().copied();
            let mut served = &requests[..];
            for (done, request) in requests.iter().enumerate() {
                let hash = if request.key.is_empty() { None } else { hashes.next() };
                if let Err(pause) =
                    self.dispatch(request, hash.unwrap_or_default(), turn_end, dispatch, engine)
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
            if !matches!(self.reply_to, ReplyTo::Local(_)) {
                engine.sampler.pass(served, engine.executor.moment());
            }
            if !requests.is_full() {
                break;
            }
        }
        self.work_left = turn_end.saturating_sub(engine.executor.work());
        input.len() - rest.len()
    }

    /// Acts on one request. After a pause it can be called again with the same request.
    #[inline]
    fn dispatch(
        &mut self,
        request: &Request,
        hash: KeyHash,
        turn_end: usize,
        dispatch: &mut D,
        engine: &mut Engine,
    ) -> Result<(), Pause> {
        self.admit(turn_end, engine)?;
        engine.executor.charge(0);
        if request.key.is_empty() {
            return match request.command {
                Command::EndOfGet => dispatch.end_get(self, request, engine),
                Command::FlushAll(_) | Command::DeletePrefix | Command::FlushPool => {
                    dispatch.bulk_delete(self, request, engine)
                }
                _ => self.dispatch_keyless(request, turn_end, engine),
            };
        }
        if request.has_encoded_key() {
            return self.dispatch_encoded(request, dispatch, engine);
        }
        dispatch.keyed(self, request, Key { bytes: request.key, hash }, engine)
    }

    #[inline(never)]
    fn dispatch_encoded(
        &mut self,
        request: &Request,
        dispatch: &mut D,
        engine: &mut Engine,
    ) -> Result<(), Pause> {
        let mut room = [0; MAX_KEY_BYTES];
        let request = request.decoded(&mut room);
        dispatch.keyed(self, &request, engine.store.key(request.key), engine)
    }

    /// Whether the session may start another request now.
    #[inline]
    fn admit(&self, turn_end: usize, engine: &Engine) -> Result<(), Pause> {
        if self.output_bytes() >= self.max_output_bytes {
            Err(Pause::OutputFull)
        } else if self.replies.blocks_all() {
            Err(Pause::AwaitingOwner)
        } else if engine.executor.work() >= turn_end {
            engine.counters.count(Counter::Yields);
            Err(Pause::TurnUsed)
        } else {
            Ok(())
        }
    }

    /// Reserves the place of a reply that another core will give.
    #[inline]
    fn ticket(&mut self, blocks: Blocks, reply_bytes: usize, engine: &mut Engine) -> Ticket {
        Ticket {
            to: self.reply_to,
            number: self.replies.reserve(blocks, reply_bytes, &mut engine.pending_lists),
        }
    }
}
