//! One client's session: bytes in, replies out, and no I/O.
//!
//! Give it input with [`Session::receive`] and other cores' answers with [`Session::take_answer`].
//! Then call [`Session::resume`], and send what [`Session::take_output`] returns. A request about a key
//! goes to the session's [`Dispatch`], in `cache.rs` or `forward.rs`. `keyless.rs` has all the others.
//!
//! A connection's turn ends with [`Session::settle`], which squares it with the process's budget. It may
//! then have a [`Need`], for which its worker gets it a permit.

use std::net::SocketAddr;

use arrayvec::ArrayVec;

mod cache;
mod catch_up;
mod census;
mod forward;
mod handoff;
mod hits;
mod input;
mod keyless;
mod login;
mod output;
mod shedding;
mod unread;

use super::budget::{GateKind, Permit};
use super::context::Engine;
use super::dump::DumpCursor;
use super::guards::Guards;
use super::replies::{Blocks, Part, Replies};
use super::snapshot::{AuthState, SessionSnapshot};
use crate::base::output::Output;
use crate::protocol::{Command, Failure, MAX_KEY_BYTES, Parser, Protocols, Request};
use crate::server::mailbox::{Answer, ClientId, CoreId, ReplyTo, Ticket};
use crate::server::observe::{Census, Counter, Subscription};
use crate::server::security::RefreshOutcome;
use crate::store::{Key, KeyHash, PREFETCH_KEYS, Probe, Probes};
pub use cache::Cache;
use catch_up::CatchUpWait;
pub use forward::Forwarder;
use input::{FREE_INPUT_BYTES, InputClaim};
use output::OutputClaim;

/// A client gives way to the others after this many small requests.
const WORK_PER_TURN: usize = 1024;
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

    /// Answers as many of the first requests as it has a short path for, and returns how many. It takes
    /// one of the `probes` for each that has a key.
    #[inline]
    fn answer_run(
        _session: &mut Session<Self>,
        _requests: &[Request],
        _probes: &mut &[Probe<'static>],
        _turn_end: usize,
        _engine: &mut Engine,
    ) -> usize {
        0
    }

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

    /// Whether it has room of its own for the large value that it has just sent on. If not, the value
    /// counts as the session's input until it is answered.
    fn covers_forwarded_value(&self, _engine: &Engine) -> bool {
        false
    }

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
    /// The client has too many replies to read, or the budget has no room for the next.
    OutputFull,
    /// Another core, or a server, has yet to answer.
    AwaitingOwner,
    /// The batch for this core is full.
    OutboxFull(CoreId),
    /// The shards are making room for its request.
    AwaitingMemory,
    /// Its `refresh_certs` is under way.
    AwaitingCertificates,
    /// Its `catch_up` is under way.
    CatchingUp,
    /// It has done its share of this turn.
    TurnUsed,
    /// Its core is about to hand its connections over.
    Halted,
    /// From now on the client only listens.
    Watching,
    /// The client quit or lost step.
    Finished,
}

/// What a connection has found no room for in the budget's shares.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Need {
    /// A request of this length, of which some is still to be received.
    Value {
        bytes: usize,
        missing_bytes: usize,
    },
    Reply {
        bytes: usize,
    },
    /// The rest of a paused get.
    LongGet,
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
    input_claim: InputClaim,
    output_claim: OutputClaim,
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
    /// The same for a `stats families`.
    census: Option<Box<Census>>,
    /// The outcome of the `refresh_certs` that is next in the input.
    refresh: Option<RefreshOutcome>,
    /// The wait of the `catch_up` that is next in the input.
    catch_up: Option<Box<CatchUpWait>>,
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
            input_claim: InputClaim::default(),
            output_claim: if reply_to.is_connection() {
                OutputClaim::default()
            } else {
                OutputClaim::unlimited()
            },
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
            census: None,
            refresh: None,
            catch_up: None,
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

    /// The bytes of replies that are held, being sent, or expected from other cores.
    #[inline]
    pub fn output_bytes(&self) -> usize {
        self.replies.bytes() + self.unsent_bytes
    }

    pub fn take_answer(&mut self, answer: &Answer, engine: &mut Engine) {
        let (number, buffers) = (answer.ticket.number, &mut engine.buffers);
        match answer.segment {
            Some(segment) => {
                self.replies.complete_with_segment(number, answer.reply, segment.clone(), buffers)
            }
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
            Some(Pause::CatchingUp) if let Some(wait) = &mut self.catch_up => {
                self.is_peer_gone || wait.poll(engine).is_some()
            }
            Some(_) => true,
        };
        self.work_left = WORK_PER_TURN;
        self.output_claim.begin_turn();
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
        let mut output = self.replies.take_ready(&mut engine.buffers)?;
        self.begin_send(&mut output, engine);
        Some(output)
    }

    /// Ends a connection's turn.
    #[inline]
    pub fn settle(&mut self, engine: &mut Engine) {
        self.replies.unpin();
        self.settle_input(engine);
        self.settle_output(engine);
    }

    /// Meets the session's [`Need`] of that kind.
    pub fn grant(&mut self, permit: Permit, engine: &mut Engine) {
        match permit.kind {
            GateKind::Replies => self.grant_output(permit, engine),
            _ => self.grant_input(permit, engine),
        }
    }

    /// The gates at which it holds a permit.
    pub fn gates(&self) -> impl Iterator<Item = GateKind> {
        let replies = self.output_claim.has_permit().then_some(GateKind::Replies);
        self.input_claim.gate().into_iter().chain(replies)
    }

    pub fn is_sending(&self) -> bool {
        self.unsent_bytes > 0
    }

    #[inline]
    pub fn output_was_sent(&mut self, delivered: bool) {
        self.unsent_bytes = 0;
        self.is_peer_gone |= !delivered;
    }

    /// Drops its unread input, and has it want no more replies, so that it can end.
    pub fn abandon(&mut self) {
        (self.pause, self.is_peer_gone) = (Some(Pause::Finished), true);
        (self.input, self.input_start) = (Vec::new(), 0);
    }

    /// Gives back the buffers and the budget that it has from its core.
    pub fn end(mut self, dispatch: &mut D, engine: &mut Engine) {
        dispatch.on_end(&mut self, engine);
        engine.guard_budget.misses -= self.unfilled_misses();
        self.release_claims(engine);
        engine.input_buffers.give_back(self.input);
    }

    fn release_claims(&mut self, engine: &mut Engine) {
        self.input_claim.release(&mut engine.budget);
        self.output_claim.release(&mut engine.budget);
    }

    pub fn shed_guards(&mut self, engine: &mut Engine) {
        let (budget, now) = (&mut engine.guard_budget, engine.executor.moment());
        self.guards.iter_mut().for_each(|guards| guards.shed(budget, now));
    }

    fn unfilled_misses(&self) -> usize {
        self.guards.as_ref().map_or(0, |guards| guards.count())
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
            let mut probes = Probes::new();
            if D::READS_STORE {
                let keyed = requests.iter().filter(|request| !request.key.is_empty());
                let hashes = keyed.map(|request| store.key(request.key).hash);
                engine.executor.reader.probe(hashes, &mut probes);
            }
            let served = self.serve(&requests, &probes, turn_end, dispatch, engine);
            if self.pause.is_some() {
                // Wind the parser back to the request that has to wait.
                (self.parser, rest) = window_start;
                for _ in served {
                    self.parser.next_request(&mut rest);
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

    /// Returns the requests that it has finished with. If those are not all, the session is paused.
    #[inline(always)]
    fn serve<'w, 'a>(
        &mut self,
        requests: &'w [Request<'a>],
        mut probes: &[Probe<'static>],
        turn_end: usize,
        dispatch: &mut D,
        engine: &mut Engine,
    ) -> &'w [Request<'a>] {
        let mut done = 0;
        loop {
            done += D::answer_run(self, &requests[done..], &mut probes, turn_end, engine);
            let Some(request) = requests.get(done) else { return requests };
            let probe = if request.key.is_empty() { None } else { probes.split_off_first() };
            let hash = probe.map(|probe| probe.hash).unwrap_or_default();
            if let Err(pause) = self.dispatch(request, hash, turn_end, dispatch, engine) {
                self.pause = Some(pause);
                return &requests[..done];
            }
            done += 1;
        }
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
                Command::EndOfGet | Command::Fail(Failure::GetTooLong) => {
                    dispatch.end_get(self, request, engine)
                }
                Command::FlushAll(_) | Command::DeletePrefix | Command::FlushPool => {
                    dispatch.bulk_delete(self, request, engine)
                }
                _ => self.dispatch_keyless(request, turn_end, engine),
            };
        }
        if request.has_encoded_key() || request.value.len() > FREE_INPUT_BYTES {
            return self.dispatch_unusual(request, hash, dispatch, engine);
        }
        dispatch.keyed(self, request, Key { bytes: request.key, hash }, engine)
    }

    /// For a request with an encoded key or a large value.
    #[inline(never)]
    fn dispatch_unusual(
        &mut self,
        request: &Request,
        hash: KeyHash,
        dispatch: &mut D,
        engine: &mut Engine,
    ) -> Result<(), Pause> {
        let mut room = [0; MAX_KEY_BYTES];
        let (mut request, mut key) = (*request, Key { bytes: request.key, hash });
        if request.has_encoded_key() {
            request = request.decoded(&mut room);
            key = engine.store.key(request.key);
        }
        let number = self.replies.next_number();
        dispatch.keyed(self, &request, key, engine)?;
        let is_held =
            self.replies.next_number() > number && !dispatch.covers_forwarded_value(engine);
        if is_held && request.value.len() > FREE_INPUT_BYTES && self.reply_to.is_connection() {
            self.input_claim.note_forwarded(number, request.value.len());
        }
        Ok(())
    }

    /// Whether the session may start another request now.
    #[inline]
    fn admit(&mut self, turn_end: usize, engine: &mut Engine) -> Result<(), Pause> {
        if self.output_bytes() >= self.max_output_bytes || !self.claim_output(0, engine) {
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
