//! Cuts a stream into packets, and finds what each asks for.

use std::num::NonZeroU64;

use arrayvec::ArrayVec;

use super::header::{HEADER_BYTES, Header, Operation, REQUEST_MAGIC, field};
use crate::protocol::command::{
    Arithmetic, Command, Delete, Direction, Dump, Exptime, Fetch, Listing, StoreCommand, StoreMode,
};
use crate::protocol::parser_state::ParserState;
use crate::protocol::reply::Failure;
use crate::protocol::request::{Form, ItemLimit, MAX_KEY_BYTES, Request};
use crate::protocol::text;
use crate::protocol::tokens::words;

/// The most that `-I` can be. A longer body is taken for garbage.
const MAX_BODY_BYTES: usize = 1 << 30;
/// As an increment's expiry time, this says that a miss must create no item.
const DO_NOT_CREATE: u32 = u32::MAX;

/// The parser of one connection's binary requests.
#[derive(Clone, Copy, Debug)]
pub struct Parser {
    limit: ItemLimit,
    /// What is left of a refused packet.
    skipping_bytes: usize,
    /// Set after an error that leaves no way to find the next packet.
    is_lost: bool,
}

impl Parser {
    pub fn new(limit: ItemLimit) -> Self {
        Self::skipping(0, limit)
    }

    pub fn skipping(skipping_bytes: usize, limit: ItemLimit) -> Self {
        Self { limit, skipping_bytes, is_lost: false }
    }

    pub fn state(&self) -> ParserState {
        let skipping_bytes = self.skipping_bytes;
        if self.is_lost { ParserState::Lost } else { ParserState::Binary { skipping_bytes } }
    }

    #[inline]
    pub fn next_request<'a>(&mut self, input: &mut &'a [u8]) -> Option<Request<'a>> {
        let skipped = self.skipping_bytes.min(input.len());
        (*input, self.skipping_bytes) = (&input[skipped..], self.skipping_bytes - skipped);
        if self.is_lost || *input.first()? != REQUEST_MAGIC {
            return Some(Command::Abandon("a binary packet is malformed").into());
        }
        let header = Header::read(input)?;
        let form = Form::Binary { opcode: header.opcode, opaque: header.opaque };
        let (extras_bytes, key_bytes) = (header.extras_bytes.into(), usize::from(header.key_bytes));
        let body_bytes = header.body_bytes as usize;
        let Some(value_bytes) = body_bytes.checked_sub(extras_bytes + key_bytes) else {
            return self.lose_sync(Failure::UnknownCommand, form);
        };
        if body_bytes > MAX_BODY_BYTES || key_bytes > MAX_KEY_BYTES {
            return self.lose_sync(Failure::BadFormat, form);
        }
        let (extras, rest) = input[HEADER_BYTES..].split_at_checked(extras_bytes)?;
        let (key, rest) = rest.split_at_checked(key_bytes)?;
        let Some(request) = request(&header, extras, key, value_bytes) else {
            return self.lose_sync(Failure::BadFormat, form);
        };
        let mut request = request.in_form(form);
        if !matches!(request.command, Command::Store(_))
            || self.limit.refuses(&mut request, value_bytes)
        {
            (*input, self.skipping_bytes) = (rest, value_bytes);
        } else {
            (request.value, *input) = rest.split_at_checked(value_bytes)?;
        }
        Some(request)
    }

    /// The whole length of the packet at the start of `input`, once its header has arrived.
    pub fn packet_bytes(&self, input: &[u8]) -> Option<usize> {
        Header::read(input).map(|header| HEADER_BYTES + header.body_bytes as usize)
    }

    fn lose_sync(&mut self, failure: Failure, form: Form) -> Option<Request<'static>> {
        self.is_lost = true;
        Some(Request::from(failure).in_form(form))
    }
}

/// `None` if the packet has the wrong parts for its opcode.
#[inline]
fn request<'a>(
    header: &Header,
    extras: &[u8],
    key: &'a [u8],
    value_bytes: usize,
) -> Option<Request<'a>> {
    let word = |at| field(extras, at).map(u32::from_be_bytes);
    let long = |at| field(extras, at).map(u64::from_be_bytes);
    let time = |at| word(at).map(|time| Exptime::new(time.into()));
    let compare = Some(header.cas).filter(|&cas| cas != 0);
    let store = |mode| {
        // With a CAS value, all three are `cas`.
        let effective = if compare.is_some() { StoreMode::Set } else { mode };
        let store = StoreCommand::new(effective, word(0)?, time(4)?, compare);
        Some(Command::Store(StoreCommand { outdates: mode == StoreMode::Set, ..store }))
    };
    let extend = |mode| Command::Store(StoreCommand::new(mode, 0, Exptime::NEVER, compare));
    let arithmetic = |direction| {
        Some(Command::Arithmetic(Arithmetic {
            compare: NonZeroU64::new(header.cas),
            create: time(16).filter(|_| word(16) != Some(DO_NOT_CREATE)),
            initial: long(8)?,
            ..Arithmetic::new(direction, long(0)?)
        }))
    };
    let (has_key, has_value) = (!key.is_empty(), value_bytes > 0);
    let command = match (Operation::of(header.opcode), extras.len(), has_key, has_value) {
        (Operation::Get { touches: false, .. }, 0, true, false) => Command::GET,
        (Operation::Get { touches: true, .. }, 4, true, false) => {
            Command::Get(Fetch::touching(time(0)?))
        }
        (Operation::Set, 8, true, _) => store(StoreMode::Set)?,
        (Operation::Add, 8, true, _) => store(StoreMode::Add)?,
        (Operation::Replace, 8, true, _) => store(StoreMode::Replace)?,
        (Operation::Append, 0, true, _) => extend(StoreMode::Append),
        (Operation::Prepend, 0, true, _) => extend(StoreMode::Prepend),
        (Operation::Delete, 0, true, false) => {
            Command::Delete(Delete { compare, ..Delete::default() })
        }
        (Operation::Increment, 20, true, false) => arithmetic(Direction::Increment)?,
        (Operation::Decrement, 20, true, false) => arithmetic(Direction::Decrement)?,
        (Operation::Touch, 4, true, false) => Command::Touch(time(0)?),
        (Operation::Flush, 0 | 4, false, false) => {
            Command::FlushAll(time(0).filter(|_| word(0) != Some(0)))
        }
        (Operation::Quit, 0, false, false) => Command::Quit,
        (Operation::Noop, 0, false, false) => Command::Noop,
        (Operation::Version, 0, false, false) => Command::Version,
        (Operation::Stat, 0, _, false) => return Some(stats(key).into()),
        (Operation::Unknown, ..) => return Some(Failure::UnknownCommand.into()),
        _ => return None,
    };
    Some(Request::keyed(command, key))
}

/// The key holds the arguments of the text command.
fn stats(key: &[u8]) -> Command {
    match text::stats(&words(key).take(2).collect::<ArrayVec<_, 2>>()) {
        Ok(Command::Dump(Dump { listing: Listing::Items, .. })) | Err(_) => {
            Command::Fail(Failure::UnknownStats)
        }
        Ok(command) => command,
    }
}
