//! Tells the protocols apart. The first byte decides for the whole stream.

use super::{ItemLimit, Request, binary, text};

/// Which of them are allowed. Meta commands belong to the text protocol.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Protocols {
    Any,
    Text,
    Binary,
}

/// The requests that it finds do not depend on how the input was cut.
#[derive(Clone, Copy, Debug)]
pub struct Parser(State);

#[derive(Clone, Copy, Debug)]
enum State {
    Undecided(ItemLimit),
    Text(text::Parser),
    Binary(binary::Parser),
}

impl Parser {
    pub fn new(protocols: Protocols, limit: ItemLimit) -> Self {
        Self(match protocols {
            Protocols::Any => State::Undecided(limit),
            Protocols::Text => State::Text(text::Parser::new(limit)),
            Protocols::Binary => State::Binary(binary::Parser::new(limit)),
        })
    }

    /// Advances `input` past the next request. After `None`, call it again with
    /// what is left and what has arrived since.
    #[inline]
    pub fn next_request<'a>(&mut self, input: &mut &'a [u8]) -> Option<Request<'a>> {
        loop {
            match &mut self.0 {
                State::Text(parser) => return parser.next_request(input),
                State::Binary(parser) => return parser.next_request(input),
                &mut State::Undecided(limit) => {
                    let is_binary = *input.first()? == binary::REQUEST_MAGIC;
                    *self = Self::new(
                        if is_binary { Protocols::Binary } else { Protocols::Text },
                        limit,
                    );
                }
            }
        }
    }
}
