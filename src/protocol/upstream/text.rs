//! Requests as text. Gets that follow each other become one multiget.

use super::greeting::Dialect;
use super::{Codec, ReplyShape};
use crate::protocol::command::{
    Arithmetic, Command, Delete, Direction, Fetch, StoreCommand, StoreMode,
};
use crate::protocol::origin::Origin;
use crate::protocol::request::{Form, Request};
use crate::protocol::tokens::{LINE_END, write_number};

const MAX_KEYS_PER_GET: usize = 128;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Verb {
    Get,
    Gets,
    LeaseGet,
}

/// The multiget at the end of the output, which more keys can join.
pub(super) struct OpenGet {
    verb: Verb,
    keys: usize,
}

impl<T> Codec<T> {
    /// `None` if this server has no text command for it.
    #[inline]
    pub(super) fn write_text(&mut self, request: &Request) -> Option<ReplyShape> {
        let dialect = self.dialect.unwrap_or_default();
        let is_native = dialect == Dialect::Lookaside;
        let with_cas = !matches!(request.form, Form::Text { with_cas: false, .. });
        let verb = match request.command {
            Command::Get(Fetch { can_win: false, touch: None, .. }) if with_cas => Verb::Gets,
            Command::Get(Fetch { can_win: false, touch: None, .. }) => Verb::Get,
            Command::LeaseGet if is_native => Verb::LeaseGet,
            // memcached takes long lines only for the plain gets.
            Command::Get(Fetch { can_win: false, touch: Some(exptime), .. }) => {
                write_number(b"gats ", exptime.number(), &mut self.output.buffer);
                self.open_get = None;
                return Some(self.end_get_with(request.key));
            }
            _ => {
                write_line(request, dialect, &mut self.output.buffer)?;
                let names_origin = self.greeting.explains && has_origin(request);
                if names_origin {
                    self.output.buffer.push(b' ');
                    self.output.buffer.extend_from_slice(request.meta_flags);
                }
                self.end_request(request);
                self.open_get = None;
                return Some(if names_origin {
                    ReplyShape::LineAfterOrigin
                } else {
                    ReplyShape::Line
                });
            }
        };
        match (&mut self.open_get, self.awaited.back_mut().map(|awaited| &mut awaited.shape)) {
            (Some(open), Some(ReplyShape::Value { is_last, .. }))
                if open.verb == verb && open.keys < MAX_KEYS_PER_GET =>
            {
                (open.keys, *is_last) = (open.keys + 1, false);
                self.output.buffer.truncate(self.output.buffer.len() - LINE_END.len());
            }
            _ => {
                // A proxy fails a whole multiget if one of its own servers is down.
                self.open_get = (!dialect.is_proxy()).then_some(OpenGet { verb, keys: 1 });
                self.output.buffer.extend_from_slice(match verb {
                    Verb::Get => b"get",
                    Verb::Gets => b"gets",
                    Verb::LeaseGet => b"lease-get",
                });
            }
        }
        Some(self.end_get_with(request.key))
    }

    #[inline]
    fn end_get_with(&mut self, key: &[u8]) -> ReplyShape {
        self.output.buffer.push(b' ');
        self.output.buffer.extend_from_slice(key);
        self.output.buffer.extend_from_slice(LINE_END);
        self.keys.extend_from_slice(key);
        ReplyShape::Value { key_bytes: key.len() as u8, is_last: true }
    }
}

/// A router's other steps for a delete have its flags too.
#[inline]
fn has_origin(request: &Request) -> bool {
    use Command::{Delete, DeletePrefix, FlushAll, FlushPool};
    matches!(request.command, Delete(_) | DeletePrefix | FlushAll(_) | FlushPool)
        && Origin::of(request).is_some()
}

/// The line, without its end, of a command that is answered in one line.
fn write_line(request: &Request, dialect: Dialect, out: &mut Vec<u8>) -> Option<()> {
    let is_native = dialect == Dialect::Lookaside;
    let mut start = |verb: &[u8], word: &[u8]| {
        out.extend_from_slice(verb);
        out.extend_from_slice(word);
    };
    match request.command {
        Command::Store(store) => return write_store(request, &store, is_native, out),
        Command::Delete(Delete {
            hold_off_seconds,
            compare: None,
            invalidates: false,
            empties: None,
            ..
        }) => {
            start(b"delete ", request.key);
            if hold_off_seconds > 0 {
                write_number(b" ", hold_off_seconds, out);
            }
        }
        Command::Arithmetic(arithmetic)
            if arithmetic == Arithmetic::new(arithmetic.direction, arithmetic.delta) =>
        {
            let increments = arithmetic.direction == Direction::Increment;
            start(if increments { b"incr " } else { b"decr " }, request.key);
            write_number(b" ", arithmetic.delta, out);
        }
        Command::Touch(exptime) => {
            start(b"touch ", request.key);
            write_number(b" ", exptime.number(), out);
        }
        Command::Guard { is_forced, .. } => {
            start(b"guard ", request.key);
            start(if is_forced { b" always" } else { b"" }, b"");
        }
        Command::FlushAll(_) if dialect == Dialect::Twemproxy => return None,
        Command::FlushAll(None) => start(b"flush_all", b""),
        Command::FlushAll(Some(delay)) => write_number(b"flush_all ", delay.number(), out),
        Command::FlushPool if !dialect.is_proxy() => start(b"flush-pool ", request.value),
        Command::DeletePrefix if is_native => start(b"delete-prefix ", request.value),
        _ => return None,
    }
    Some(())
}

fn write_store(
    request: &Request,
    store: &StoreCommand,
    is_native: bool,
    out: &mut Vec<u8>,
) -> Option<()> {
    if store.new_cas.is_some() || store.accepts_outdated || store.creates || store.guard.is_some() {
        return None;
    }
    let (verb, token, cas): (&[u8], _, _) = match (store.mode, store.compare) {
        (StoreMode::Set, None) => (b"set ", None, None),
        (StoreMode::Add, None) => (b"add ", None, None),
        (StoreMode::Replace, None) => (b"replace ", None, None),
        (StoreMode::Append, None) => (b"append ", None, None),
        (StoreMode::Prepend, None) => (b"prepend ", None, None),
        (StoreMode::Set, cas) => (b"cas ", None, cas),
        (StoreMode::LeaseSet, token) if is_native => (b"lease-set ", token, None),
        _ => return None,
    };
    out.extend_from_slice(verb);
    out.extend_from_slice(request.key);
    if let Some(token) = token {
        write_number(b" ", token, out);
    }
    write_number(b" ", store.flags, out);
    write_number(b" ", store.exptime.number(), out);
    write_number(b" ", request.value.len(), out);
    if let Some(cas) = cas {
        write_number(b" ", cas, out);
    }
    Some(())
}
