//! Tells the protocols apart. The first byte decides for the whole stream.

use arrayvec::ArrayVec;
use memchr::{memchr, memchr2};

use super::parser_state::ParserState;
use super::request::{ItemLimit, MAX_KEY_BYTES, Request};
use super::{binary, text};

/// Which protocols a listener allows. Meta commands belong to the text protocol.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Protocols {
    Any,
    Text,
    Binary,
}

/// The parser of one connection's requests, in any protocol. The requests that it finds do not
/// depend on how the input was cut.
#[derive(Clone, Copy, Debug)]
pub struct Parser(State);

#[derive(Clone, Copy, Debug)]
enum State {
    Undecided(ItemLimit),
    Text(text::Parser),
    Binary(binary::Parser),
}

impl Parser {
    pub fn state(&self) -> ParserState {
        match &self.0 {
            State::Undecided(_) => ParserState::Start,
            State::Text(parser) => parser.state(),
            State::Binary(parser) => parser.state(),
        }
    }

    pub fn at(saved: ParserState, protocols: Protocols, limit: ItemLimit) -> Self {
        match saved {
            ParserState::Start => Self::new(protocols, limit),
            ParserState::Binary { skipping_bytes } => {
                Self(State::Binary(binary::Parser::skipping(skipping_bytes, limit)))
            }
            _ => Self(State::Text(text::Parser::at(saved, limit))),
        }
    }

    pub fn new(protocols: Protocols, limit: ItemLimit) -> Self {
        Self(match protocols {
            Protocols::Any => State::Undecided(limit),
            Protocols::Text => State::Text(text::Parser::new(limit)),
            Protocols::Binary => State::Binary(binary::Parser::new(limit)),
        })
    }

    /// The whole length of the unfinished request that `input` holds, if that can be told yet.
    pub fn request_bytes(&self, input: &[u8]) -> Option<usize> {
        match &self.0 {
            State::Undecided(_) => None,
            State::Text(parser) => parser.store_bytes(input),
            State::Binary(parser) => parser.packet_bytes(input),
        }
    }

    /// Within a text get, how many more bytes its keys may take.
    pub fn room_in_get(&self) -> Option<usize> {
        if let State::Text(parser) = &self.0 { parser.room_in_get() } else { None }
    }

    /// Has the current get refused next, in place of its remaining keys.
    pub fn refuse_get(&mut self) {
        if let State::Text(parser) = &mut self.0 {
            parser.refuse_get();
        }
    }

    /// Has the unfinished get that `input` holds answered as it arrives. Returns how many bytes
    /// that consumes.
    pub fn stream_get(&mut self, input: &[u8]) -> Option<usize> {
        if let State::Text(parser) = &mut self.0 { parser.stream_get(input) } else { None }
    }

    /// Calls [`Self::next_request`] until that gives `None` or the window is full.
    #[inline]
    pub fn fill<'a, const SIZE: usize>(
        &mut self,
        window: &mut ArrayVec<Request<'a>, SIZE>,
        input: &mut &'a [u8],
    ) {
        self.decide(input);
        while !window.is_full() && (!input.is_empty() || self.is_within_request()) {
            if let State::Text(parser) = &self.0 {
                if parser.take_plain_get(window, input) {
                    continue;
                }
                if let Some(set) = parser.take_plain_set(input) {
                    window.push(set);
                    continue;
                }
            }
            let Some(request) = self.next_request(input) else { return };
            window.push(request);
        }
    }

    /// Advances `input` past the next request. After `None`, call it again with
    /// what is left and what has arrived since.
    #[inline]
    pub fn next_request<'a>(&mut self, input: &mut &'a [u8]) -> Option<Request<'a>> {
        self.decide(input);
        match &mut self.0 {
            State::Text(parser) => parser.next_request(input),
            State::Binary(parser) => parser.next_request(input),
            State::Undecided(_) => None,
        }
    }

    /// Otherwise it finds no request without more input.
    #[inline]
    fn is_within_request(&self) -> bool {
        !matches!(&self.0, State::Text(parser) if parser.is_at_line_start())
    }

    #[inline]
    fn decide(&mut self, input: &[u8]) {
        if let (State::Undecided(limit), Some(&first)) = (self.0, input.first()) {
            let is_binary = first == binary::REQUEST_MAGIC;
            *self = Self::new(if is_binary { Protocols::Binary } else { Protocols::Text }, limit);
        }
    }
}

/// A cheap guess at the key of the first request in `input`, good for a prefetch.
#[inline]
pub fn guess_key(input: &[u8]) -> Option<&[u8]> {
    if let Some(key) = binary::key_of(input) {
        return Some(key);
    }
    let line = &input[..input.len().min(MAX_KEY_BYTES)];
    let rest = &line[memchr(b' ', line)? + 1..];
    Some(&rest[..memchr2(b' ', b'\r', rest)?])
}
