//! The client's side of a connection: requests to bytes, and bytes to replies.
//!
//! A [`Codec`] starts by asking for `stats`, to learn the server's
//! [`Dialect`], and logs in if that is refused. Once it has the dialect,
//! [`Codec::push`] takes requests. Send what
//! [`Codec::take_output`] gives, and hand what comes back to [`Codec::receive`].
//!
//! A request goes as text if that can say it, which is cheapest for the server, and else as a meta
//! command. `emulation/` makes leases and hold-offs for memcached.

mod emulation;
mod greeting;
mod listing;
mod meta;
mod placeholder;
mod read;
mod text;

#[cfg(test)]
mod tests;

use std::collections::VecDeque;
use std::mem;

use super::command::{Command, Delete, Fetch, StoreCommand, StoreMode};
use super::login::Login;
use super::reply::Failure;
use super::request::{Form, Request};
use super::tokens::{LINE_END, is_word};
use crate::base::output::{Output, SharedBuffer};
use emulation::{EarlierReplies, Emulation};
pub use greeting::{Dialect, Greeting, Opening};
pub use listing::{LISTING_REQUEST, ListingLine};
pub use meta::{is_abbreviated, is_sent_whole};

/// The prefix of the keys that routers keep on the servers for themselves. None has a placeholder.
pub const RESERVED_PREFIX: &str = "__lookaside__:";
/// A server guards this key if it guards any other.
pub const ANY_GUARDED_KEY: &[u8] = b"__lookaside__:guarded";

/// The server sent something that answers no request, so the connection is useless.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("it answered {0:?}")]
pub struct UnexpectedReply(String);

impl UnexpectedReply {
    /// Whether the server has refused the connection because of its `-c`.
    pub fn is_connection_limit(&self) -> bool {
        self.0.starts_with(Failure::TooManyConnections.line())
    }
}

/// How to read the reply to a request.
#[derive(Clone, Copy, Debug)]
enum ReplyShape {
    /// One key of a text get.
    Value {
        key_bytes: u8,
        is_last: bool,
    },
    Line,
    /// The same, for a delete that names its origin.
    LineAfterOrigin,
    Meta(meta::Purpose),
    Look,
    /// One line, which nobody waits for.
    Ignored,
    /// Each key is a reply, and `END` is the last.
    Listing,
}

struct Awaited<T> {
    shape: ReplyShape,
    /// Only the last of several commands that stand for one request has it.
    tag: Option<T>,
    emulation: Option<Box<Emulation>>,
}

/// The state of one connection to a server. Each request has a tag, which comes back with its
/// reply.
pub struct Codec<T> {
    dialect: Option<Dialect>,
    greeting: Greeting,
    /// What the server has yet to answer, until there is a dialect.
    opening: Opening,
    /// What to ask on a new connection, if the server closes this one now.
    next_opening: Option<Opening>,
    /// Kept until the server asks for it.
    login: Option<Login>,
    output: Output,
    /// The value of the next request is not copied if it lies here.
    pub shared: SharedBuffer,
    /// The get at the end of `output`, which more keys can join.
    open_get: Option<text::OpenGet>,
    awaited: VecDeque<Awaited<T>>,
    /// The keys of the awaited text gets, from `keys_start` on.
    keys: Vec<u8>,
    keys_start: usize,
    /// All keys of a get were hits, and its `END` is yet to come.
    awaits_end: bool,
    earlier_replies: EarlierReplies,
    /// The start of a reply.
    input: Vec<u8>,
    /// The length of that reply, once its line has told it.
    reply_bytes: usize,
}

impl<T> Default for Codec<T> {
    fn default() -> Self {
        Self {
            dialect: None,
            greeting: Greeting::default(),
            opening: Opening::Stats,
            next_opening: None,
            login: None,
            output: Opening::Stats.request().to_vec().into(),
            shared: SharedBuffer::default(),
            open_get: None,
            awaited: VecDeque::new(),
            keys: Vec::new(),
            keys_start: 0,
            awaits_end: false,
            earlier_replies: EarlierReplies::default(),
            input: Vec::new(),
            reply_bytes: 0,
        }
    }
}

impl<T> Codec<T> {
    pub fn new(opening: Opening, login: Option<Login>) -> Self {
        let next_opening = (opening == Opening::Stats).then_some(Opening::GetThenStats);
        let output = opening.request().to_vec().into();
        Self { opening, next_opening, login, output, ..Self::default() }
    }

    /// For a server that knows the command `guard`, though its `stats` do not say so.
    pub fn assume_leases(&mut self) {
        self.greeting.guards_keys = Some(false);
    }

    /// If the server has closed the connection, another with this opening may fare better.
    pub fn next_opening(&self) -> Option<Opening> {
        self.next_opening
    }

    /// For a server whose dialect is known already.
    pub fn greeted(dialect: Dialect) -> Self {
        Self { dialect: Some(dialect), output: Output::default(), ..Self::default() }
    }

    /// The greeting is complete once there is a dialect.
    pub fn greeting(&self) -> &Greeting {
        &self.greeting
    }

    /// Whether the server gives leases for a guarded fill of this key.
    pub fn gives_leases(&self, key: &[u8]) -> bool {
        self.greeting.guards_keys.is_some() && is_word(key)
    }

    /// Whether a request that is pushed after this one could take effect before it.
    #[inline]
    pub fn may_reorder(&self, request: &Request) -> bool {
        self.emulates(request) && emulation::takes_steps(request.command)
    }

    pub fn output_bytes(&self) -> usize {
        self.output.len()
    }

    /// `None` until the server has answered the greeting.
    #[inline]
    pub fn dialect(&self) -> Option<Dialect> {
        self.dialect
    }

    /// The key must be decoded. After an error, nothing has been written.
    #[inline(always)]
    pub fn push(&mut self, request: &Request, tag: T) -> Result<(), Failure> {
        if matches!(request.command, Command::Explain) {
            return self.push_why(request.key, tag);
        }
        if self.emulates(request) {
            self.emulate(request, tag);
            return Ok(());
        }
        let shape = match (request.command, self.dialect) {
            // The placeholder comes second, since the delete's reply tells what there was.
            (Command::Delete(delete), Some(dialect))
                if delete.hold_off_seconds > 0 && dialect.lacks_meta() =>
            {
                let shape = self.write(&Request::keyed(Command::delete(0), request.key))?;
                self.await_untagged(shape);
                self.write(&emulation::hold_off(request.key, delete.hold_off_seconds))?
            }
            // The touch comes second, since it may expire the item.
            (Command::Get(fetch @ Fetch { touch: Some(exptime), .. }), Some(dialect))
                if dialect.is_proxy() =>
            {
                let command = Command::Get(Fetch { touch: None, ..fetch });
                let shape = self.write(&Request { command, ..*request })?;
                self.await_untagged(shape);
                self.write(&Request::keyed(Command::Touch(exptime), request.key))?
            }
            _ => self.write(request)?,
        };
        self.awaited.push_back(Awaited { shape, tag: Some(tag), emulation: None });
        Ok(())
    }

    /// A server without `why` is asked what `me` can tell.
    #[cold]
    #[inline(never)]
    fn push_why(&mut self, key: &[u8], tag: T) -> Result<(), Failure> {
        // Its `me` misses such a key even if it is there, and `mg` could change the item.
        if self.dialect == Some(Dialect::Memcached) && !is_word(key) {
            return Err(Failure::KeyNotDescribed);
        }
        if !self.greeting.explains {
            return self.push(&Request::keyed(Command::Inspect, key), tag);
        }
        self.open_get = None;
        meta::write_why(key, &mut self.output.buffer);
        let shape = ReplyShape::Meta(meta::Purpose::Explain);
        self.awaited.push_back(Awaited { shape, tag: Some(tag), emulation: None });
        Ok(())
    }

    /// Asks for all keys. Each comes as `Reply::Listed`, and then `Reply::End` or an error.
    /// Nothing else may be on the connection.
    pub fn push_listing(&mut self, tag: T) {
        self.output.buffer.extend_from_slice(LISTING_REQUEST);
        self.awaited.push_back(Awaited {
            shape: ReplyShape::Listing,
            tag: Some(tag),
            emulation: None,
        });
    }

    #[inline]
    pub fn has_output(&self) -> bool {
        !self.output.is_empty()
    }

    /// `spare` is an empty buffer to go on with.
    pub fn take_output(&mut self, spare: Vec<u8>) -> Output {
        self.open_get = None;
        mem::replace(&mut self.output, spare.into())
    }

    /// Gives up each buffer's empty room past `bytes`.
    pub fn shrink_to(&mut self, bytes: usize) {
        self.input.shrink_to(bytes);
        self.output.buffer.shrink_to(bytes);
    }

    /// How many commands the server has yet to answer.
    #[inline]
    pub fn in_flight(&self) -> usize {
        self.awaited.len()
    }

    /// The tags of the unanswered requests, oldest first.
    pub fn tags(&self) -> impl Iterator<Item = &T> {
        self.awaited.iter().filter_map(|awaited| awaited.tag.as_ref())
    }

    /// lookaside's own commands take only keys that are words.
    #[inline]
    fn emulates(&self, request: &Request) -> bool {
        !emulation::is_plain(&request.command)
            && !request.key.is_empty()
            && match self.dialect {
                Some(Dialect::Lookaside) => !is_word(request.key),
                Some(Dialect::Memcached) => {
                    !matches!(
                        request.command,
                        Command::Touch(_)
                            | Command::Store(StoreCommand {
                                mode: StoreMode::Add,
                                guard: None,
                                ..
                            })
                            | Command::Arithmetic(_)
                            | Command::Delete(Delete { hold_off_seconds: 0, .. })
                    ) || !request.key.starts_with(RESERVED_PREFIX.as_bytes())
                }
                _ => false,
            }
    }

    #[inline]
    fn write(&mut self, request: &Request) -> Result<ReplyShape, Failure> {
        let is_guard = matches!(request.command, Command::Guard { .. });
        if is_guard && self.greeting.guards_keys.is_none() {
            return Err(Failure::UnknownCommand);
        }
        if let Some(shape) = self.try_text(request) {
            return Ok(shape);
        }
        match request.command {
            Command::DeletePrefix => Err(Failure::PrefixNeedsFlush),
            Command::FlushAll(_) => Err(Failure::FlushUnsupported),
            _ if self.dialect.is_some_and(Dialect::lacks_meta) => Err(Failure::NeedsMeta),
            _ if request.key.is_empty() => Err(Failure::UnknownCommand),
            _ => Ok(self.write_meta(request)),
        }
    }

    /// For a server with meta commands.
    fn write_keyed(&mut self, request: &Request) -> ReplyShape {
        self.try_text(request).unwrap_or_else(|| self.write_meta(request))
    }

    #[inline]
    fn try_text(&mut self, request: &Request) -> Option<ReplyShape> {
        // Text replies lack the CAS value, which the other protocols show.
        let suits_text = matches!(request.form, Form::Text { .. })
            || self.dialect.is_some_and(Dialect::lacks_meta)
            || matches!(
                request.command,
                Command::Get(_) | Command::LeaseGet | Command::Delete(_) | Command::Guard { .. }
            )
            || request.key.is_empty();
        if suits_text && is_word(request.key) { self.write_text(request) } else { None }
    }

    fn write_meta(&mut self, request: &Request) -> ReplyShape {
        self.open_get = None;
        let purpose = meta::write(request, &mut self.output.buffer);
        self.end_request(request);
        ReplyShape::Meta(purpose)
    }

    /// Ends the line, and adds any value.
    fn end_request(&mut self, request: &Request) {
        self.output.buffer.extend_from_slice(LINE_END);
        if let Command::Store(_) = request.command {
            match self.shared.share(request.value) {
                Some(value) => self.output.push_segment(value),
                None => self.output.buffer.extend_from_slice(request.value),
            }
            self.output.buffer.extend_from_slice(LINE_END);
        }
    }
}
