//! A session's buffered input, and its part in the budget: which bytes it takes from the kernel, and when.

use std::collections::VecDeque;
use std::mem;

use bytes::Bytes;
use memchr::memchr;

use super::{Dispatch, Need, Pause, Session};
use crate::base::output::{MIN_SHARED_BYTES, SharedBuffer};
use crate::protocol::MAX_GET_BYTES;
use crate::server::engine::budget::{CoreBudget, GateKind, Permit};
use crate::server::engine::context::Engine;
use crate::server::engine::snapshot::AuthState;

/// A connection may hold this much with no claim, so small requests never wait for the budget.
pub const FREE_INPUT_BYTES: usize = 4 << 10;
/// While input is short, a connection may always read this much in a turn.
const SHORT_READ_BYTES: usize = 1 << 10;
const READ_AHEAD_BYTES: usize = 256 << 10;
/// Past this, a paused connection's input is left to TCP's flow control.
const MAX_PAUSED_BYTES: usize = 64 << 10;
/// A driver delivers only a little after a pause. If a paused connection holds this much more than
/// one request can be, flow control has failed, and the connection is closed.
const MAX_EXCESS_BYTES: usize = 8 << 20;

/// What a session holds of the budget for its input.
#[derive(Default)]
pub struct InputClaim {
    /// Of the share.
    bytes: usize,
    permit: Option<Permit>,
    /// The length of the request that is next in the input, if it is large and has been given room.
    admitted_bytes: Option<usize>,
    /// The same if it has not.
    wanted_bytes: Option<usize>,
    /// The permit lasts until the replies before this number have come.
    permit_until: u64,
    /// The large values that other cores or servers have yet to answer, with the numbers of their replies.
    forwarded: VecDeque<(u64, usize)>,
    /// So many of the buffered bytes are known to hold no end of a line.
    searched_bytes: usize,
    long_get: LongGet,
}

/// The state of a paused get whose end has not arrived.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum LongGet {
    #[default]
    None,
    Waiting,
    /// Its client is not reading, so all of it is being buffered.
    ReadingAhead,
    /// It is refused, and the rest of it is dropped as it comes.
    Discarding,
}

impl InputClaim {
    pub fn note_forwarded(&mut self, number: u64, bytes: usize) {
        self.forwarded.push_back((number, bytes));
    }

    pub fn gate(&self) -> Option<GateKind> {
        self.permit.as_ref().map(|permit| permit.kind)
    }

    pub fn release(&mut self, budget: &mut CoreBudget) {
        budget.input.set(&mut self.bytes, 0);
        self.release_permit(budget);
    }

    fn release_permit(&mut self, budget: &mut CoreBudget) {
        self.permit.take().into_iter().for_each(|permit| budget.release(permit));
    }

    fn forwarded_bytes(&self) -> usize {
        self.forwarded.iter().map(|(_, bytes)| bytes).sum()
    }
}

impl<D: Dispatch> Session<D> {
    pub fn buffered_input_bytes(&self) -> usize {
        self.input.len() - self.input_start
    }

    #[inline]
    pub fn receive(&mut self, mut bytes: &[u8], dispatch: &mut D, engine: &mut Engine) {
        if self.input_claim.long_get == LongGet::Discarding {
            let Some(newline) = memchr(b'\n', bytes) else { return };
            (bytes, self.input_claim.long_get) = (&bytes[newline..], LongGet::None);
        }
        while !self.input.is_empty() {
            // The buffer of an admitted request has room for no more.
            let missing_bytes = self.missing_bytes().unwrap_or(usize::MAX);
            let (first, rest) = bytes.split_at(missing_bytes.min(bytes.len()));
            self.buffer(first, engine);
            self.run_buffered(dispatch, engine);
            if rest.is_empty() {
                return;
            }
            bytes = rest;
        }
        let consumed = self.run(bytes, dispatch, engine);
        self.buffer(&bytes[consumed..], engine);
    }

    /// Has `read` append the rest of a large value to the buffer that the value will be stored from, and
    /// runs its request once it is whole. `read` is told how many bytes are missing.
    #[inline]
    pub fn receive_large_value(
        &mut self,
        read: impl FnOnce(&mut Vec<u8>, usize) -> usize,
        dispatch: &mut D,
        engine: &mut Engine,
    ) -> usize {
        if self.input.is_empty() || self.pause.is_some() {
            return 0;
        }
        self.settle_held_input(engine);
        let (Some(MIN_SHARED_BYTES..), Some(missing_bytes)) =
            (self.input_claim.admitted_bytes, self.missing_bytes())
        else {
            return 0;
        };
        let count = read(&mut self.input, missing_bytes);
        if count == missing_bytes {
            self.run_buffered(dispatch, engine);
        }
        count
    }

    /// Whether it has room for a request that has not all arrived.
    pub fn awaits_value(&self) -> bool {
        self.missing_bytes().is_some()
    }

    /// Whether the driver should go on receiving.
    #[inline]
    pub fn wants_input(&self, engine: &Engine) -> bool {
        let max_bytes =
            if engine.budget.is_input_short { SHORT_READ_BYTES } else { MAX_PAUSED_BYTES };
        match self.pause {
            None => self.input_claim.wanted_bytes.is_none(),
            Some(_) if self.input_claim.long_get == LongGet::ReadingAhead => true,
            Some(_) => self.buffered_input_bytes() < max_bytes,
        }
    }

    /// The most that it should receive in a turn. Beyond any value that it has been admitted for,
    /// the core's `connections` together get a pool's worth.
    #[inline]
    pub fn read_limit(&self, connections: usize, engine: &Engine) -> Option<usize> {
        let budget = &engine.budget;
        let part_bytes = || (budget.sizes.pool_bytes / connections.max(1)).max(SHORT_READ_BYTES);
        budget.is_input_short.then(|| match self.input_claim.long_get {
            LongGet::ReadingAhead | LongGet::Discarding => READ_AHEAD_BYTES,
            LongGet::None | LongGet::Waiting => self.missing_bytes().unwrap_or(0) + part_bytes(),
        })
    }

    /// What its input waits for, as of the last [`Self::settle`].
    #[inline]
    pub fn input_need(&self) -> Option<Need> {
        let claim = &self.input_claim;
        match claim.wanted_bytes {
            // Its last value is still on its way to the owner.
            _ if claim.permit.is_some() => None,
            Some(bytes) => Some(Need::Value {
                bytes,
                missing_bytes: bytes.saturating_sub(self.buffered_input_bytes()),
            }),
            None => (claim.long_get == LongGet::Waiting).then_some(Need::LongGet),
        }
    }

    pub(super) fn grant_input(&mut self, permit: Permit, engine: &mut Engine) {
        self.input_claim.release_permit(&mut engine.budget);
        match (permit.kind, self.input_claim.wanted_bytes) {
            (GateKind::LongGets, _) if self.input_claim.long_get == LongGet::Waiting => {
                self.input_claim.long_get = LongGet::ReadingAhead;
            }
            (GateKind::WholeValues | GateKind::PartialValues, Some(bytes)) => {
                self.admit_value(bytes, engine)
            }
            _ => return engine.budget.release(permit),
        }
        self.input_claim.permit = Some(permit);
    }

    /// Makes the claim match what is held, and asks for room for an unfinished request.
    #[inline]
    pub(super) fn settle_input(&mut self, engine: &mut Engine) {
        let claim = &self.input_claim;
        if self.input.capacity() + claim.bytes + claim.forwarded.capacity() > 0
            || claim.permit.is_some()
        {
            self.settle_held_input(engine);
        }
    }

    #[inline(never)]
    fn settle_held_input(&mut self, engine: &mut Engine) {
        let (claim, first_number) = (&mut self.input_claim, self.replies.first_number());
        while claim.forwarded.pop_front_if(|(number, _)| *number < first_number).is_some() {}
        if claim.forwarded.is_empty() {
            claim.forwarded = VecDeque::new();
        }
        let is_done = claim.admitted_bytes.is_none() && claim.permit_until <= first_number;
        if is_done && claim.gate() != Some(GateKind::LongGets) {
            claim.release_permit(&mut engine.budget);
        }
        self.tend_long_get(&mut engine.budget);
        self.ask_for_room(engine);
        self.shrink_input(engine);

        let claim = &mut self.input_claim;
        // Most of a long get's buffer is never touched.
        let is_long_get = claim.gate() == Some(GateKind::LongGets);
        let buffer_bytes = if is_long_get { 0 } else { self.input.capacity() };
        let covered_bytes =
            FREE_INPUT_BYTES + claim.permit.as_ref().map_or(0, |it| it.bytes + it.bytes / 64);
        let held_bytes = buffer_bytes + claim.forwarded_bytes();
        engine.budget.input.set(&mut claim.bytes, held_bytes.saturating_sub(covered_bytes));
    }

    fn ask_for_room(&mut self, engine: &mut Engine) {
        let (claim, input) = (&mut self.input_claim, &self.input[self.input_start..]);
        claim.wanted_bytes = None;
        let is_outside = matches!(self.auth, AuthState::Outside { .. });
        if self.pause.is_some() || claim.admitted_bytes.is_some() || is_outside {
            return;
        }
        let max_bytes = engine.settings.item_limit.bytes as usize + FREE_INPUT_BYTES;
        match self.parser.request_bytes(input) {
            // A longer one is about to be refused.
            Some(bytes) if (FREE_INPUT_BYTES.max(input.len() + 1)..=max_bytes).contains(&bytes) => {
                let all_bytes = bytes + claim.forwarded_bytes();
                if claim.permit.is_none()
                    && engine.budget.input.try_raise(&mut claim.bytes, all_bytes)
                {
                    self.admit_value(bytes, engine);
                } else {
                    claim.wanted_bytes = Some(bytes);
                }
            }
            None if engine.budget.is_input_short && input.len() > FREE_INPUT_BYTES => {
                if let Some(consumed) = self.parser.stream_get(input) {
                    (self.input_start, self.pause) =
                        (self.input_start + consumed, Some(Pause::TurnUsed));
                }
            }
            _ => {}
        }
    }

    fn admit_value(&mut self, bytes: usize, engine: &mut Engine) {
        (self.input_claim.admitted_bytes, self.input_claim.wanted_bytes) = (Some(bytes), None);
        if !(bytes..=2 * bytes).contains(&(self.input.capacity() - self.input_start)) {
            let buffer = engine.input_buffers.take_fitting(bytes);
            self.move_input(buffer, engine);
        }
    }

    fn tend_long_get(&mut self, budget: &mut CoreBudget) {
        let (claim, input) = (&mut self.input_claim, &self.input[self.input_start..]);
        let room = self.parser.room_in_get().filter(|_| self.pause.is_some()).filter(|_| {
            let unsearched = input.get(claim.searched_bytes..).unwrap_or_default();
            let newline = memchr(b'\n', unsearched);
            claim.searched_bytes += newline.unwrap_or(unsearched.len());
            newline.is_none()
        });
        let earlier = claim.long_get;
        claim.long_get = match (room, earlier) {
            (_, LongGet::Discarding) => LongGet::Discarding,
            (None, _) => LongGet::None,
            (Some(room), _) if input.len() > room => LongGet::Discarding,
            (Some(_), LongGet::ReadingAhead) => LongGet::ReadingAhead,
            (Some(_), _) => LongGet::Waiting,
        };
        if let Some(permit) = claim.permit.as_mut().filter(|it| it.kind == GateKind::LongGets) {
            match claim.long_get {
                LongGet::ReadingAhead => {}
                LongGet::None if self.pause.is_some() && input.len() > MAX_PAUSED_BYTES => {
                    budget.shrink(permit, input.len())
                }
                _ => claim.release_permit(budget),
            }
        }
        if claim.long_get == LongGet::Discarding && earlier != LongGet::Discarding {
            self.parser.refuse_get();
            (self.input, self.input_start, claim.searched_bytes) = (Vec::new(), 0, 0);
        }
    }

    /// A pooled buffer may be far larger than what it holds, and this one may be held for long.
    fn shrink_input(&mut self, engine: &mut Engine) {
        let (claim, bytes) = (&self.input_claim, self.buffered_input_bytes());
        let is_tight = engine.budget.is_input_short || claim.wanted_bytes.is_some();
        let max_bytes = if is_tight {
            bytes + bytes / 4 + SHORT_READ_BYTES
        } else {
            2 * bytes + MAX_PAUSED_BYTES
        };
        if self.input.capacity() <= max_bytes
            || claim.admitted_bytes.is_some()
            || claim.long_get == LongGet::ReadingAhead
        {
            return;
        }
        if bytes <= MAX_PAUSED_BYTES {
            self.move_input(Vec::with_capacity(bytes), engine);
        } else {
            self.input.drain(..mem::take(&mut self.input_start));
            self.input.shrink_to_fit();
        }
    }

    fn move_input(&mut self, mut buffer: Vec<u8>, engine: &mut Engine) {
        buffer.extend_from_slice(&self.input[mem::take(&mut self.input_start)..]);
        engine.input_buffers.give_back(mem::replace(&mut self.input, buffer));
    }

    /// What has yet to arrive of an admitted request.
    #[inline]
    fn missing_bytes(&self) -> Option<usize> {
        let missing = self.input_claim.admitted_bytes?.saturating_sub(self.buffered_input_bytes());
        (missing > 0).then_some(missing)
    }

    #[inline]
    fn buffer(&mut self, bytes: &[u8], engine: &mut Engine) {
        if bytes.is_empty() || matches!(self.pause, Some(Pause::Finished | Pause::Watching)) {
            return;
        }
        if self.pause.is_some() && self.reply_to.is_connection() {
            let item_bytes = engine.settings.item_limit.bytes as usize;
            let request_bytes =
                self.parser.room_in_get().map_or(item_bytes, |_| MAX_GET_BYTES.max(item_bytes));
            if self.buffered_input_bytes() > request_bytes + MAX_EXCESS_BYTES {
                tracing::debug!("closing a connection: its input does not stop when it is paused");
                return (self.pause, self.input, self.input_start) =
                    (Some(Pause::Finished), Vec::new(), 0);
            }
        }
        engine.input_buffers.ensure_allocated(&mut self.input);
        if self.input_start > self.input.len() / 2 {
            self.input.drain(..mem::take(&mut self.input_start));
        }
        self.input.extend_from_slice(bytes);
    }

    pub(super) fn run_buffered(&mut self, dispatch: &mut D, engine: &mut Engine) {
        let is_one_large_request = self.buffered_input_bytes() >= MIN_SHARED_BYTES
            && self.input_claim.admitted_bytes == Some(self.buffered_input_bytes());
        let mut input = mem::take(&mut self.input);
        let consumed = match is_one_large_request {
            true => self.run_shared(&mut input, dispatch, engine),
            false => self.run(&input[self.input_start..], dispatch, engine),
        };
        self.input_start += consumed;
        let claim = &mut self.input_claim;
        claim.searched_bytes = claim.searched_bytes.saturating_sub(consumed);
        if consumed > 0 {
            claim.wanted_bytes = None;
            if claim.admitted_bytes.take().is_some() {
                claim.permit_until = claim.forwarded.back().map_or(0, |(number, _)| number + 1);
            }
        }
        if self.input_start >= input.len()
            || matches!(self.pause, Some(Pause::Finished | Pause::Watching))
        {
            self.input_start = 0;
            claim.long_get = if claim.long_get == LongGet::Discarding {
                LongGet::Discarding
            } else {
                LongGet::None
            };
            engine.input_buffers.give_back(input);
        } else {
            self.input = input;
        }
    }

    /// Lets the request's value go on to its owner or its server without a copy. If all of `input` is
    /// consumed, its buffer is taken.
    #[inline(never)]
    fn run_shared(&mut self, input: &mut Vec<u8>, dispatch: &mut D, engine: &mut Engine) -> usize {
        let (room, shared) = (input.capacity(), Bytes::from(mem::take(input)));
        engine.shared_input = SharedBuffer(Some(shared.clone()));
        let consumed = self.run(&shared[self.input_start..], dispatch, engine);
        engine.shared_input = SharedBuffer::default();
        if self.input_start + consumed == shared.len() {
            engine.input_buffers.give_back_shared(shared, room);
        } else {
            *input = shared.into();
        }
        consumed
    }
}
