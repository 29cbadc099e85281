//! One client's conversation: bytes in, replies out, and no I/O.
//!
//! Give it input with [`Session::receive`] and other cores' answers with
//! [`Session::fill_gap`]. Then call [`Session::resume`], and send what
//! [`Session::take_output`] returns.

use std::mem;

use arrayvec::ArrayVec;

use super::counters::Counter;
use super::executor::{Executor, Read};
use super::mail::{Client, Outboxes, Ticket};
use super::replies::{Holds, Replies};
use crate::io::BufferPool;
use crate::protocol::text::Parser;
use crate::protocol::{Command, Request};
use crate::store::{Key, PREFETCH_KEYS, ShardId};

/// A client gives way to the others after this many requests.
const REQUESTS_PER_TURN: usize = 1024;

/// What the sessions of one core work with.
pub struct Context {
    pub executor: Executor,
    pub outboxes: Outboxes,
    pub buffers: BufferPool,
}

/// Why a session has input that it is not acting on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pause {
    /// The client has too many replies to read.
    OutputFull,
    /// Another core has yet to answer.
    AwaitingOwner,
    /// The batch for this core is full.
    OutboxFull(ShardId),
    TurnUsed,
    /// The client quit or lost step. This one is for good.
    Finished,
}

pub struct Session {
    client: Client,
    parser: Parser,
    /// Input not yet acted on, from `input_start` on. Usually there is none,
    /// because requests run straight from the driver's buffer.
    input: Vec<u8>,
    input_start: usize,
    replies: Replies,
    /// The bytes that were taken and have not been reported sent.
    unsent_bytes: usize,
    max_output_bytes: usize,
    requests_left: usize,
    pause: Option<Pause>,
    /// Nobody reads the replies. Writes that have arrived are still applied.
    unheard: bool,
}

impl Session {
    /// It pauses once it holds `max_output_bytes`, which one reply may exceed.
    pub fn new(client: Client, max_output_bytes: usize, context: &Context) -> Self {
        Self {
            client,
            parser: Parser::new(context.executor.shared.settings.item_limit),
            input: Vec::new(),
            input_start: 0,
            replies: Replies::default(),
            unsent_bytes: 0,
            max_output_bytes,
            requests_left: REQUESTS_PER_TURN,
            pause: None,
            unheard: false,
        }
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

    #[inline]
    pub fn receive(&mut self, bytes: &[u8], context: &mut Context) {
        context.executor.counters.add(Counter::BytesRead, bytes.len());
        if !self.input.is_empty() {
            self.buffer(bytes, context);
            return self.run_buffered(context);
        }
        let consumed = self.run(bytes, context);
        self.buffer(&bytes[consumed..], context);
    }

    pub fn fill_gap(&mut self, number: u64, reply: &[u8], context: &mut Context) {
        self.replies.fill_gap(number, reply, &mut context.buffers);
    }

    /// Starts a new turn, and tries again what had to pause.
    #[inline]
    pub fn resume(&mut self, context: &mut Context) {
        let may_go_on = match self.pause {
            None | Some(Pause::Finished) => false,
            Some(Pause::OutboxFull(owner)) => context.outboxes.has_room(owner),
            Some(_) => true,
        };
        self.requests_left = REQUESTS_PER_TURN;
        if may_go_on {
            self.pause = None;
            self.run_buffered(context);
        }
    }

    /// Nothing while earlier output is unsent.
    #[inline]
    pub fn take_output(&mut self, context: &mut Context) -> Option<Vec<u8>> {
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

    /// Returns its buffer to the pool.
    pub fn end(self, context: &mut Context) {
        context.buffers.give_back(self.input);
    }

    #[inline]
    fn buffer(&mut self, bytes: &[u8], context: &mut Context) {
        if bytes.is_empty() || self.pause == Some(Pause::Finished) {
            return;
        }
        context.buffers.furnish(&mut self.input);
        if self.input_start > self.input.len() / 2 {
            self.input.drain(..mem::take(&mut self.input_start));
        }
        self.input.extend_from_slice(bytes);
    }

    fn run_buffered(&mut self, context: &mut Context) {
        let input = mem::take(&mut self.input);
        self.input_start += self.run(&input[self.input_start..], context);
        if self.input_start == input.len() {
            self.input_start = 0;
            context.buffers.give_back(input);
        } else {
            self.input = input;
        }
    }

    /// Parses a window of requests, so that their cache misses overlap, and
    /// then acts on them in order. Returns how many bytes it has finished with.
    fn run(&mut self, input: &[u8], context: &mut Context) -> usize {
        let store = &context.executor.shared.store;
        let mut rest = input;
        while self.pause.is_none() {
            let window_start = (self.parser, rest);
            let mut window = ArrayVec::<(Request, Key), PREFETCH_KEYS>::new();
            while !window.is_full()
                && let Some(request) = self.parser.next_request(&mut rest)
            {
                window.push((request, store.key(request.key)));
            }
            let keys = window.iter().map(|(_, key)| key).filter(|key| !key.bytes.is_empty());
            context.executor.reader.prefetch(keys.map(|key| key.hash));
            for (done, (request, key)) in window.iter().enumerate() {
                if let Err(pause) = self.dispatch(request, *key, context) {
                    self.pause = Some(pause);
                    // Wind the parser back to the request that has to wait.
                    (self.parser, rest) = window_start;
                    for _ in 0..done {
                        self.parser.next_request(&mut rest);
                    }
                    break;
                }
            }
            if !window.is_full() {
                break;
            }
        }
        input.len() - rest.len()
    }

    /// Acts on a request or forwards it. After a pause it has done nothing.
    #[inline]
    fn dispatch(
        &mut self,
        request: &Request,
        key: Key,
        context: &mut Context,
    ) -> Result<(), Pause> {
        self.admit(context)?;
        match request.command {
            Command::Get { touch: None, .. } if self.unheard => {}
            Command::Get { touch: None, .. } => self.read(request, key, context)?,
            Command::FlushAll(_) | Command::Crawl => self.broadcast(request, key, context),
            Command::Stats(_) if self.replies.has_gaps() => return Err(Pause::AwaitingOwner),
            Command::Quit => return Err(Pause::Finished),
            Command::Abandon(reason) => {
                tracing::debug!("closing a connection: {reason}");
                return Err(Pause::Finished);
            }
            _ if key.bytes.is_empty() => self.execute(request, key, context),
            _ => self.hand_to_owner(request, key, context)?,
        }
        self.requests_left -= 1;
        Ok(())
    }

    #[inline]
    fn admit(&self, context: &Context) -> Result<(), Pause> {
        if self.replies.bytes() + self.unsent_bytes >= self.max_output_bytes {
            Err(Pause::OutputFull)
        } else if self.replies.is_held_up() {
            Err(Pause::AwaitingOwner)
        } else if self.requests_left == 0 {
            context.executor.counters.count(Counter::Yields);
            Err(Pause::TurnUsed)
        } else {
            Ok(())
        }
    }

    #[inline]
    fn read(&mut self, request: &Request, key: Key, context: &mut Context) -> Result<(), Pause> {
        if self.replies.awaits_write_of(key.hash) {
            return Err(Pause::AwaitingOwner);
        }
        let executor = &mut context.executor;
        match executor.read(request, key, self.replies.tail(&mut context.buffers)) {
            Read::Answered => {}
            Read::Dead => match executor.shared.store.shard_of(key.hash) {
                owner if owner == executor.id => executor.shard.reap(key, executor.now()),
                owner => context.outboxes.suggest_reaping(owner, key),
            },
            Read::NeedsOwner => {
                self.hand_to_owner(request, key, context)?;
                context.executor.counters.count(Counter::GetsByOwner);
            }
        }
        Ok(())
    }

    #[inline]
    fn hand_to_owner(
        &mut self,
        request: &Request,
        key: Key,
        context: &mut Context,
    ) -> Result<(), Pause> {
        let owner = context.executor.shared.store.shard_of(key.hash);
        if owner == context.executor.id {
            self.execute(request, key, context);
        } else if context.outboxes.has_room(owner) {
            // The size of a value is unknown until it comes, so only one may be on its way.
            let holds = if request.command.returns_value() {
                Holds::Everything
            } else {
                Holds::ReadsOf(key.hash)
            };
            context.outboxes.forward(owner, self.ticket(holds), request, key);
        } else {
            return Err(Pause::OutboxFull(owner));
        }
        Ok(())
    }

    /// Runs on every shard, and is answered once all have done it. It may
    /// overfill a batch, but only by one request for each client.
    fn broadcast(&mut self, request: &Request, key: Key, context: &mut Context) {
        let executor = &context.executor;
        if matches!(request.command, Command::FlushAll(_)) {
            executor.counters.count(Counter::Flushes);
        }
        let unanswered = Request { quiet: true, ..*request };
        for owner in executor.shared.store.shard_ids().filter(|&owner| owner != executor.id) {
            context.outboxes.forward(owner, self.ticket(Holds::Everything), &unanswered, key);
        }
        self.execute(request, key, context);
    }

    #[inline]
    fn execute(&mut self, request: &Request, key: Key, context: &mut Context) {
        context.executor.execute(request, key, self.replies.tail(&mut context.buffers));
    }

    fn ticket(&mut self, holds: Holds) -> Ticket {
        Ticket { client: self.client, number: self.replies.leave_gap(holds) }
    }
}
