//! The client's side of a connection: requests to bytes, and bytes to replies.
//!
//! A [`Pipeline`] starts by asking for `stats`, to learn the server's
//! [`Dialect`], and logs in if that is refused. Once it has the dialect,
//! [`Pipeline::push`] takes requests. Send what
//! [`Pipeline::take_output`] gives, and hand what comes back to [`Pipeline::receive`].
//!
//! A request goes as text if that can say it, which is cheapest for the server,
//! and else as a meta command. What memcached lacks is made of what it has: a
//! lease is a placeholder's CAS value, and a hold-off is a tombstone.

mod meta;
mod read;
mod text;

#[cfg(test)]
mod tests;

use std::collections::VecDeque;
use std::mem;

use super::login::Login;
use super::{
    Command, Exptime, Failure, Form, MAX_HOLD_OFF_SECONDS, Reply, Request, Store, StoreMode,
};

const GREETING: &[u8] = b"stats\r\n";
/// The client flags of an item that only stands in the way of `add`. It reads as a miss.
const TOMBSTONE_FLAGS: u32 = 0xffff_dead;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Dialect {
    Lookaside,
    Memcached,
    /// Has no meta commands, or their early syntax.
    Classic,
}

/// The server sent something that answers no request, so the connection is useless.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("it answered {0:?}")]
pub struct OutOfStep(String);

/// How to read the reply to a request.
#[derive(Clone, Copy, Debug)]
enum Shape {
    /// One key of a text get.
    Value {
        key_bytes: u8,
        is_last: bool,
    },
    Line,
    Meta(meta::Purpose),
}

struct Awaited<T> {
    shape: Shape,
    /// `None` for the first of two requests that stand for one. Its reply is
    /// the one that counts, once the second has been answered too.
    tag: Option<T>,
}

/// Each request has a tag, which comes back with its reply.
pub struct Pipeline<T> {
    dialect: Option<Dialect>,
    /// What the greeting has shown so far.
    apparent_dialect: Dialect,
    udp_ports: Vec<u16>,
    /// `None` unless the server knows the command `guard`.
    guards_keys: Option<bool>,
    /// Until the server asks for it.
    login: Option<Login>,
    output: Vec<u8>,
    /// The get at the end of `output`, which more keys can join.
    open_get: Option<text::OpenGet>,
    awaited: VecDeque<Awaited<T>>,
    /// Those of the awaited text gets, from `keys_start` on.
    keys: Vec<u8>,
    keys_start: usize,
    /// All keys of a get were hits, and its `END` is yet to come.
    awaits_end: bool,
    first_of_two: Option<Reply<'static>>,
    /// The start of a reply.
    input: Vec<u8>,
}

impl<T> Default for Pipeline<T> {
    fn default() -> Self {
        Self {
            dialect: None,
            apparent_dialect: Dialect::Classic,
            udp_ports: Vec::new(),
            guards_keys: None,
            login: None,
            output: GREETING.into(),
            open_get: None,
            awaited: VecDeque::new(),
            keys: Vec::new(),
            keys_start: 0,
            awaits_end: false,
            first_of_two: None,
            input: Vec::new(),
        }
    }
}

impl<T> Pipeline<T> {
    pub fn with_login(login: Option<Login>) -> Self {
        Self { login, ..Self::default() }
    }

    /// For a server whose dialect is known already.
    pub fn greeted(dialect: Dialect) -> Self {
        Self { dialect: Some(dialect), output: Vec::new(), ..Self::default() }
    }

    /// As the greeting has shown them.
    pub fn udp_ports(&self) -> &[u16] {
        &self.udp_ports
    }

    /// For a guarded fill of this key.
    pub fn gives_leases(&self, key: &[u8]) -> bool {
        self.guards_keys.is_some() && is_word(key)
    }

    /// Whether the server guards any keys of its own accord.
    pub fn guards_keys(&self) -> bool {
        self.guards_keys == Some(true)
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
        let shape = match request.command {
            Command::Delete(delete) if delete.hold_off_seconds > 0 && !self.is_native(request) => {
                return self.push_with_tombstone(request, delete.hold_off_seconds, tag);
            }
            _ => self.write(request)?,
        };
        self.awaited.push_back(Awaited { shape, tag: Some(tag) });
        Ok(())
    }

    #[inline]
    pub fn has_output(&self) -> bool {
        !self.output.is_empty()
    }

    /// `spare` is an empty buffer to go on with.
    pub fn take_output(&mut self, spare: Vec<u8>) -> Vec<u8> {
        self.open_get = None;
        mem::replace(&mut self.output, spare)
    }

    /// Gives up each buffer's empty room past `bytes`.
    pub fn shrink_to(&mut self, bytes: usize) {
        self.input.shrink_to(bytes);
        self.output.shrink_to(bytes);
    }

    /// Of the unanswered requests, oldest first.
    pub fn tags(&self) -> impl Iterator<Item = &T> {
        self.awaited.iter().filter_map(|awaited| awaited.tag.as_ref())
    }

    /// Whether the server has lookaside's own commands for this key.
    #[inline]
    fn is_native(&self, request: &Request) -> bool {
        self.dialect == Some(Dialect::Lookaside) && is_word(request.key)
    }

    #[inline]
    fn write(&mut self, request: &Request) -> Result<Shape, Failure> {
        let is_classic = self.dialect == Some(Dialect::Classic);
        // Text replies lack the CAS value, which the other protocols show.
        let suits_text = is_classic
            || matches!(request.form, Form::Text { .. })
            || matches!(
                request.command,
                Command::Get(_) | Command::Delete(_) | Command::Guard { .. }
            )
            || request.key.is_empty();
        if suits_text
            && is_word(request.key)
            && let Some(shape) = self.write_text(request)
        {
            return Ok(shape);
        }
        match request.command {
            Command::DeletePrefix => Err(Failure::PrefixNeedsFlush),
            _ if is_classic => Err(Failure::NeedsMeta),
            _ => {
                self.open_get = None;
                meta::write(request, &mut self.output).map(Shape::Meta)
            }
        }
    }

    /// The tombstone comes second, since the delete's reply tells what there was.
    #[cold]
    fn push_with_tombstone(
        &mut self,
        request: &Request,
        seconds: u32,
        tag: T,
    ) -> Result<(), Failure> {
        // memcached's clock may tick at once.
        let exptime = Exptime::new(i64::from(seconds.min(MAX_HOLD_OFF_SECONDS)) + 1);
        let tombstone = Store::new(StoreMode::Set, TOMBSTONE_FLAGS, exptime, None);
        for (command, tag) in [(Command::delete(0), None), (Command::Store(tombstone), Some(tag))] {
            let shape = self.write(&Request::keyed(command, request.key))?;
            self.awaited.push_back(Awaited { shape, tag });
        }
        Ok(())
    }
}

/// Whether a key can stand in a line as it is. memcached takes a last word of
/// `noreply` at its word, wherever it stands.
#[inline]
fn is_word(key: &[u8]) -> bool {
    let is_odd = |byte: u8| matches!(byte, b' ' | b'\r' | b'\n' | 0);
    // With no early exit, it is checked many bytes at a time.
    !key.iter().fold(false, |found, &byte| found | is_odd(byte)) && key != b"noreply"
}
