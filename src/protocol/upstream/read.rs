//! Cuts a server's stream into replies, and pairs each with its request.

use std::mem;

use memchr::{memchr, memmem};

use super::listing::ListingLine;
use super::placeholder::Placeholder;
use super::{Awaited, Codec, Dialect, Opening, ReplyShape, UnexpectedReply, meta};
use crate::base::output::MIN_SHARED_BYTES;
use crate::protocol::HOT_MISS_TOKEN;
use crate::protocol::reply::{Failure, Hit, Listed, OwnedReply, Reply};
use crate::protocol::tokens::{LINE_END, MAX_DATA_BYTES, first_word, leading_number, number};

const MAX_LINE_BYTES: usize = 8 << 10;
/// mcrouter's `stats` repeat its command line, which may hold a whole configuration, newlines and all.
const COMMAND_LINE_STAT: &[u8] = b"STAT commandargs ";
const MAX_COMMAND_LINE_BYTES: usize = 256 << 10;
const SHOWN_BYTES: usize = 80;
/// A buffer that a large value has grown past this is not kept.
const KEPT_INPUT_BYTES: usize = 1 << 20;

/// A longer reply gets room only as it arrives, in case its line is wrong.
const MAX_TRUSTED_BYTES: usize = 33 << 20;

enum Stop {
    /// So many bytes at least.
    NeedsMore(usize),
    Unexpected,
}

type Sink<'s, T> = &'s mut dyn FnMut(T, &Reply);

impl<T: Copy> Codec<T> {
    /// Gives `sink` each reply that these bytes complete.
    pub fn receive(&mut self, bytes: &[u8], sink: Sink<T>) -> Result<(), UnexpectedReply> {
        if self.input.is_empty() {
            let rest = self.read_all(bytes, sink)?;
            self.input.extend_from_slice(rest);
        } else {
            let mut input = mem::take(&mut self.input);
            input.extend_from_slice(bytes);
            let consumed = input.len() - self.read_all(&input, sink)?.len();
            input.drain(..consumed);
            if !input.is_empty() || input.capacity() <= KEPT_INPUT_BYTES {
                self.input = input;
            }
        }
        if self.keys_start > self.keys.len() / 2 {
            self.keys.drain(..mem::take(&mut self.keys_start));
        }
        Ok(())
    }

    /// The start of a reply with a large value, and the length of the whole. The caller may append to
    /// it. Once it is whole, the caller must take it, and give it to [`Self::receive`].
    pub fn large_reply(&mut self) -> Option<(&mut Vec<u8>, usize)> {
        let is_large = (MIN_SHARED_BYTES..=MAX_TRUSTED_BYTES).contains(&self.reply_bytes)
            && self.input.len() < self.reply_bytes;
        is_large.then_some((&mut self.input, self.reply_bytes))
    }

    /// Returns what is left.
    fn read_all<'a>(
        &mut self,
        mut input: &'a [u8],
        sink: Sink<T>,
    ) -> Result<&'a [u8], UnexpectedReply> {
        loop {
            match self.read_one(input, sink) {
                Ok(rest) => input = rest,
                Err(Stop::NeedsMore(bytes)) => {
                    self.reply_bytes = input.len() + bytes;
                    return Ok(input);
                }
                Err(Stop::Unexpected) => {
                    let shown = &input[..input.len().min(SHOWN_BYTES)];
                    return Err(UnexpectedReply(String::from_utf8_lossy(shown).into()));
                }
            }
        }
    }

    #[inline]
    fn read_one<'a>(&mut self, input: &'a [u8], sink: Sink<T>) -> Result<&'a [u8], Stop> {
        if let Some(rest) = self.read_plain_hit(input, sink) {
            return Ok(rest);
        }
        if self.dialect.is_none() && input.starts_with(COMMAND_LINE_STAT) {
            return skip_command_line(input);
        }
        let (line, mut rest) = match memchr(b'\n', input) {
            Some(end) => match input[..end].strip_suffix(b"\r") {
                Some(line) => (line, &input[end + 1..]),
                None if self.is_listing() => (&input[..end], &input[end + 1..]),
                None => return Err(Stop::Unexpected),
            },
            None if input.len() > MAX_LINE_BYTES => return Err(Stop::Unexpected),
            None => return Err(Stop::NeedsMore(0)),
        };
        if self.dialect.is_none() {
            return self.read_greeting(line).map(|()| rest);
        }
        if mem::take(&mut self.awaits_end) {
            return if line == b"END" || error(line).is_some() {
                Ok(rest)
            } else {
                Err(Stop::Unexpected)
            };
        }
        let reply = match self.awaited.front().ok_or(Stop::Unexpected)?.shape {
            ReplyShape::Value { key_bytes, is_last } => {
                return self.read_value(key_bytes.into(), is_last, [input, line, rest], sink);
            }
            // An older release has taken the connection over. A new one will send it no origin.
            ReplyShape::LineAfterOrigin if is_syntax_error(line) => return Err(Stop::Unexpected),
            ReplyShape::Line | ReplyShape::LineAfterOrigin => plain_line(line),
            ReplyShape::Ignored => Some(Reply::Ok),
            ReplyShape::Look => {
                let (code, flags) = first_word(line);
                meta::look(code, flags).map(|look| {
                    self.earlier_replies.look = look;
                    Reply::Ok
                })
            }
            ReplyShape::Listing => {
                self.read_listing(line, sink);
                return Ok(rest);
            }
            ReplyShape::Meta(purpose) => match first_word(line) {
                (b"VA", flags) => {
                    let mut flags = flags.trim_ascii_start();
                    let length = next_number(&mut flags)?;
                    meta::reply(purpose, b"VA", flags, take_data(length, &mut rest)?)
                }
                (code, flags) => meta::reply(purpose, code, flags, &[]),
            },
        };
        self.answer(&reply.or_else(|| error(line)).ok_or(Stop::Unexpected)?, sink);
        Ok(rest)
    }

    /// A short cut for the commonest reply: a whole hit, with no CAS value, of the key that is next.
    #[inline(always)]
    fn read_plain_hit<'a>(&mut self, input: &'a [u8], sink: Sink<T>) -> Option<&'a [u8]> {
        let ReplyShape::Value { key_bytes, is_last } = self.awaited.front()?.shape else {
            return None;
        };
        let key = &self.keys[self.keys_start..][..key_bytes.into()];
        let rest = input.strip_prefix(b"VALUE ").filter(|_| !self.awaits_end)?.strip_prefix(key)?;
        let (flags, rest) = leading_number(rest.strip_prefix(b" ")?)?;
        let (length, rest) = leading_number(rest.strip_prefix(b" ")?)?;
        let (value, rest) = rest.strip_prefix(b"\r\n")?.split_at_checked(length as usize)?;
        let rest = rest.strip_prefix(b"\r\n")?;
        (self.keys_start, self.awaits_end) = (self.keys_start + key.len(), is_last);
        self.answer(&Reply::Hit(Hit { value, flags, ..Hit::default() }), sink);
        Some(rest)
    }

    fn read_greeting(&mut self, line: &[u8]) -> Result<(), Stop> {
        // A proxy gives an error if the key's server is down.
        let answers_get = line == b"END" || line.starts_with(b"SERVER_ERROR");
        let (kind, rest) = first_word(line);
        self.next_opening = None;
        match (self.opening, kind) {
            (Opening::Stats, b"END") => self.dialect = Some(self.greeting.dialect),
            (Opening::Stats, b"STAT") => {
                let (name, rest) = first_word(rest);
                self.greeting.note(name, rest);
            }
            (Opening::Stats, b"STORED") => {}
            (Opening::GetThenStats, _) if answers_get => {
                (self.opening, self.next_opening) = (Opening::Stats, Some(Opening::Get));
                self.output.buffer.extend(Opening::Stats.request());
            }
            (Opening::Get, _) if answers_get => self.dialect = Some(Dialect::Twemproxy),
            // It is not offered sooner, since a server that wants none would store it.
            _ if line == Failure::Unauthenticated.line().as_bytes() => {
                self.opening = Opening::Stats;
                self.output.buffer.extend(self.login.take().ok_or(Stop::Unexpected)?.request());
                self.output.buffer.extend(Opening::Stats.request());
            }
            _ => return Err(Stop::Unexpected),
        }
        Ok(())
    }

    /// A miss has no line of its own, so it consumes none unless it ends the get.
    #[inline]
    fn read_value<'a>(
        &mut self,
        key_bytes: usize,
        is_last: bool,
        [input, line, mut rest]: [&'a [u8]; 3],
        sink: Sink<T>,
    ) -> Result<&'a [u8], Stop> {
        let key = &self.keys[self.keys_start..][..key_bytes];
        let after_key =
            |start: &[u8]| line.strip_prefix(start)?.strip_prefix(key)?.strip_prefix(b" ");
        let reply = if let Some(mut numbers) = after_key(b"VALUE ") {
            let flags = next_number(&mut numbers)?;
            let value = take_data(next_number(&mut numbers)?, &mut rest)?;
            let cas = if numbers.is_empty() { 0 } else { next_number(&mut numbers)? };
            self.awaits_end = is_last;
            Reply::Hit(Hit { value, flags, cas, ..Hit::default() })
        } else if let Some(mut numbers) = after_key(b"LVALUE ") {
            let (token, flags) = (next_number(&mut numbers)?, next_number(&mut numbers)?);
            let stale_value = take_data(next_number(&mut numbers)?, &mut rest)?;
            self.awaits_end = is_last;
            Reply::LeaseMiss {
                token: Some(token).filter(|&token| token != HOT_MISS_TOKEN),
                stale_value,
                flags,
            }
        } else {
            let is_about_later_key = !is_last && line.starts_with(b"VALUE ");
            rest = if is_last { rest } else { input };
            if line == b"END" || is_about_later_key {
                Reply::Miss
            } else {
                error(line).ok_or(Stop::Unexpected)?
            }
        };
        self.keys_start += key_bytes;
        self.answer(&reply, sink);
        Ok(rest)
    }

    /// The lines of a listing have no carriage return.
    #[cold]
    fn is_listing(&self) -> bool {
        self.awaited.front().is_some_and(|awaited| matches!(awaited.shape, ReplyShape::Listing))
    }

    /// A server that is busy is answered as `Reply::Exists`.
    #[cold]
    fn read_listing(&mut self, line: &[u8], sink: Sink<T>) {
        match (ListingLine::of(line), self.awaited.front().and_then(|awaited| awaited.tag)) {
            (ListingLine::Key(key), Some(tag)) => {
                sink(tag, &Reply::Listed(Listed { key: &key, ..Listed::default() }))
            }
            (ListingLine::Start | ListingLine::Key(_), _) => {}
            (ListingLine::End, _) => self.answer(&Reply::End, sink),
            (ListingLine::Busy, _) => self.answer(&Reply::Exists, sink),
            (ListingLine::Refusal, _) => self.answer(&Reply::Error(line), sink),
        }
    }

    #[inline]
    fn answer(&mut self, reply: &Reply, sink: Sink<T>) {
        let Some(Awaited { shape, tag, emulation }) = self.awaited.pop_front() else { return };
        match (tag, emulation) {
            (Some(tag), None) if self.earlier_replies.other.is_none() => {
                sink(tag, hide_placeholder(reply))
            }
            // Without meta commands: a delete and its hold-off's placeholder, or a get and a touch.
            (Some(tag), None) => match (self.earlier_replies.other.take(), reply) {
                (Some(first), Reply::Stored { .. } | Reply::Touched(_) | Reply::NotFound) => {
                    sink(tag, hide_placeholder(&first.get()))
                }
                _ => sink(tag, reply),
            },
            (Some(tag), Some(emulation)) => {
                self.continue_emulation(emulation, reply, tag, |tag, reply| {
                    sink(tag, hide_placeholder(reply))
                })
            }
            (None, _) if matches!(shape, ReplyShape::Look | ReplyShape::Ignored) => {}
            (None, _) => self.earlier_replies.other = Some(OwnedReply::new(reply)),
        }
    }
}

#[cold]
fn skip_command_line(input: &[u8]) -> Result<&[u8], Stop> {
    match memmem::find(input, b"\r\nSTAT ") {
        Some(end) => Ok(&input[end + LINE_END.len()..]),
        None if input.len() > MAX_COMMAND_LINE_BYTES => Err(Stop::Unexpected),
        None => Err(Stop::NeedsMore(0)),
    }
}

#[inline]
fn hide_placeholder<'r, 'a>(reply: &'r Reply<'a>) -> &'r Reply<'a> {
    match reply {
        Reply::Hit(hit) if Placeholder::in_hit(hit).is_some() => &Reply::Miss,
        _ => reply,
    }
}

/// Each key of a multiget has two numbers, so they are not taken through UTF-8 and `parse`.
#[inline]
fn next_number<N: TryFrom<u64>>(words: &mut &[u8]) -> Result<N, Stop> {
    let (mut number, mut is_empty) = (0_u64, true);
    while let Some(&byte) = words.split_off_first().filter(|&&byte| byte != b' ') {
        let digit = char::from(byte).to_digit(10).ok_or(Stop::Unexpected)?;
        number = number
            .checked_mul(10)
            .and_then(|tens| tens.checked_add(digit.into()))
            .ok_or(Stop::Unexpected)?;
        is_empty = false;
    }
    N::try_from(number).ok().filter(|_| !is_empty).ok_or(Stop::Unexpected)
}

#[inline]
fn take_data<'a>(bytes: usize, input: &mut &'a [u8]) -> Result<&'a [u8], Stop> {
    if bytes > MAX_DATA_BYTES {
        return Err(Stop::Unexpected);
    }
    let block_bytes = bytes + LINE_END.len();
    let Some((block, rest)) = input.split_at_checked(block_bytes) else {
        return Err(Stop::NeedsMore(block_bytes - input.len()));
    };
    *input = rest;
    block.strip_suffix(LINE_END).ok_or(Stop::Unexpected)
}

fn is_syntax_error(line: &[u8]) -> bool {
    [Failure::BadFormat, Failure::BadDelete, Failure::BadExptime]
        .iter()
        .any(|failure| failure.line().as_bytes() == line)
}

fn plain_line(line: &[u8]) -> Option<Reply<'_>> {
    Some(match line {
        b"STORED" => Reply::Stored { cas: 0, value_bytes: 0 },
        b"NOT_STORED" | b"STALE_STORED" => Reply::NotStored,
        b"EXISTS" => Reply::Exists,
        b"NOT_FOUND" => Reply::NotFound,
        b"DELETED" => Reply::Deleted,
        b"TOUCHED" => Reply::Touched(Hit::default()),
        b"OK" => Reply::Ok,
        _ => {
            let value = line.trim_ascii_end();
            Reply::Number(number(value)?, Hit { value, ..Hit::default() })
        }
    })
}

/// Not a bare `ERROR`: a server that does not know a command takes its data for the next. Nor a
/// call to log in, after which the server has still not acted on the request.
fn error(line: &[u8]) -> Option<Reply<'_>> {
    let is_error = line.starts_with(b"SERVER_ERROR") || line.starts_with(b"CLIENT_ERROR");
    let reply = is_error.then(|| Failure::of_line(line).map_or(Reply::Error(line), Reply::Failed));
    reply.filter(|reply| *reply != Reply::Failed(Failure::Unauthenticated))
}
