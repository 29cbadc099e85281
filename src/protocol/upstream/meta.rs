//! Requests as meta commands, and the meaning of their replies.

use std::num::NonZeroU64;

use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;
use md5::{Digest, Md5};

use super::placeholder::Look;
use crate::protocol::command::{
    Arithmetic, Command, Delete, Direction, Exptime, Fetch, StoreCommand, StoreMode,
};
use crate::protocol::reply::{Hit, Listed, Reply};
use crate::protocol::request::{MAX_KEY_BYTES, Request};
use crate::protocol::tokens::{LINE_END, is_word, number, words, write_number};

/// CAS values start at 1, and tokens at 2.
pub const TOKEN_OFFSET: u64 = 1;
/// The longest key that is no longer than a key may be once it is encoded.
pub const MAX_ENCODABLE_BYTES: usize = MAX_KEY_BYTES / 4 * 3;
/// Between the start of a longer key and its hash.
const ABBREVIATION: &[u8] = b" ... ";
const KEPT_KEY_BYTES: usize = MAX_ENCODABLE_BYTES - ABBREVIATION.len() - 32;

/// What a meta command stands for.
#[derive(Clone, Copy, Debug)]
pub enum Purpose {
    Get,
    Touch,
    Store {
        value_bytes: u32,
    },
    LeaseSet,
    Delete,
    Arithmetic,
    Inspect,
    /// Not a meta command, but it writes its key as they do.
    Explain,
}

/// A command line in the making.
struct Line<'a>(&'a mut Vec<u8>);

impl Line<'_> {
    fn text(&mut self, is_wanted: bool, text: &[u8]) -> &mut Self {
        if is_wanted {
            self.0.extend_from_slice(text);
        }
        self
    }

    fn number(&mut self, flag: &[u8], number: Option<impl itoa::Integer>) -> &mut Self {
        if let Some(number) = number {
            write_number(flag, number, self.0);
        }
        self
    }

    fn time(&mut self, flag: &[u8], exptime: Option<Exptime>) -> &mut Self {
        self.number(flag, exptime.map(Exptime::number))
    }

    fn new_cas(&mut self, cas: Option<NonZeroU64>) -> &mut Self {
        self.number(b" E", cas.map(u64::from))
    }
}

/// Whether a server's key stands for a longer one, which cannot be told from it.
pub fn is_abbreviated(key: &[u8]) -> bool {
    key.len() == MAX_ENCODABLE_BYTES && key[KEPT_KEY_BYTES..].starts_with(ABBREVIATION)
}

/// Whether a server gets the key as it is, and not abbreviated.
pub fn is_sent_whole(key: &[u8]) -> bool {
    is_word(key) || key.len() <= MAX_ENCODABLE_BYTES
}

fn encoded(key: &[u8]) -> String {
    if key.len() <= MAX_ENCODABLE_BYTES {
        return BASE64.encode(key);
    }
    let hash = hex::encode(Md5::digest(key));
    BASE64.encode([&key[..KEPT_KEY_BYTES], ABBREVIATION, hash.as_bytes()].concat())
}

fn begin<'a>(verb: &[u8], key: &[u8], length: Option<usize>, out: &'a mut Vec<u8>) -> Line<'a> {
    let (encoded, mut line) = ((!is_word(key)).then(|| encoded(key)), Line(out));
    let key = encoded.as_ref().map_or(key, String::as_bytes);
    line.text(true, verb).text(true, key).number(b" ", length).text(encoded.is_some(), b" b");
    line
}

pub fn write_look(key: &[u8], out: &mut Vec<u8>) {
    begin(b"mg ", key, None, out).text(true, b" f c t s u").text(true, LINE_END);
}

pub fn write_why(key: &[u8], out: &mut Vec<u8>) {
    begin(b"why ", key, None, out).text(true, LINE_END);
}

/// Writes the request's line, without its end. The request must be about a key.
pub fn write(request: &Request, out: &mut Vec<u8>) -> Purpose {
    let (verb, length) = match request.command {
        Command::Get(_) | Command::Touch(_) => (b"mg ", None),
        Command::Store(_) => (b"ms ", Some(request.value.len())),
        Command::Delete(_) => (b"md ", None),
        Command::Arithmetic(_) => (b"ma ", None),
        _ => (b"me ", None),
    };
    let line = &mut begin(verb, request.key, length, out);
    match request.command {
        Command::Get(fetch) => get(&fetch, request, line),
        Command::Store(store) => self::store(&store, request, line),
        Command::Delete(delete) => self::delete(&delete, line),
        Command::Arithmetic(arithmetic) => self::arithmetic(&arithmetic, request, line),
        Command::Touch(exptime) => {
            line.text(true, b" f c").time(b" T", Some(exptime));
            Purpose::Touch
        }
        _ => Purpose::Inspect,
    }
}

/// Flags apply in order, so a `t` before any new time shows the old one.
fn shows_earlier_ttl(request: &Request) -> bool {
    let mut letters = words(request.meta_flags).map(|word| word[0]);
    letters.find(|letter| b"tTN".contains(letter)) == Some(b't')
}

fn get(fetch: &Fetch, request: &Request, line: &mut Line) -> Purpose {
    let is_early = shows_earlier_ttl(request);
    line.text(true, b" v f c l h")
        .text(is_early, b" t")
        .time(b" R", fetch.recache.filter(|_| !fetch.recache_sees_touch))
        .time(b" T", fetch.touch)
        .time(b" N", fetch.create)
        .time(b" R", fetch.recache.filter(|_| fetch.recache_sees_touch))
        .text(!is_early, b" t")
        .text(!fetch.counts_as_use, b" u")
        .new_cas(fetch.new_cas);
    Purpose::Get
}

fn store(store: &StoreCommand, request: &Request, line: &mut Line) -> Purpose {
    let fills = store.mode == StoreMode::LeaseSet;
    let mode: &[u8] = match store.mode {
        StoreMode::Set | StoreMode::LeaseSet => b" c",
        StoreMode::Add => b" c ME",
        StoreMode::Replace => b" c MR",
        StoreMode::Append => b" c s MA",
        StoreMode::Prepend => b" c s MP",
    };
    // To memcached, comparing with 0 may mean not comparing.
    let of_token =
        |token: u64| token.checked_sub(TOKEN_OFFSET).filter(|&cas| cas > 0).unwrap_or(u64::MAX);
    line.text(true, mode)
        .number(b" F", Some(store.flags))
        .time(if store.creates { b" N" } else { b" T" }, Some(store.exptime))
        .number(b" C", if fills { store.compare.map(of_token) } else { store.compare })
        .number(b" G", store.guard.map(u64::from))
        .text(store.accepts_outdated, b" I")
        .new_cas(store.new_cas);
    if fills {
        Purpose::LeaseSet
    } else {
        Purpose::Store { value_bytes: request.value.len() as u32 }
    }
}

fn delete(delete: &Delete, line: &mut Line) -> Purpose {
    line.number(b" C", delete.compare)
        .text(delete.invalidates, b" I")
        .number(b" x F", delete.empties)
        .time(b" T", delete.exptime)
        .new_cas(delete.new_cas);
    Purpose::Delete
}

fn arithmetic(arithmetic: &Arithmetic, request: &Request, line: &mut Line) -> Purpose {
    let is_early = shows_earlier_ttl(request);
    line.text(true, b" v c")
        .text(is_early, b" t")
        .text(arithmetic.direction == Direction::Decrement, b" MD")
        .number(b" D", Some(arithmetic.delta))
        .number(b" C", arithmetic.compare.map(u64::from))
        .time(b" T", arithmetic.touch)
        .time(b" N", arithmetic.create)
        .number(b" J", arithmetic.create.map(|_| arithmetic.initial))
        .text(!is_early, b" t")
        .new_cas(arithmetic.new_cas);
    Purpose::Arithmetic
}

/// `None` if it is no reply to such a command.
pub fn reply<'a>(
    purpose: Purpose,
    code: &[u8],
    flags: &'a [u8],
    value: &'a [u8],
) -> Option<Reply<'a>> {
    if let Purpose::Explain = purpose {
        return (code == b"WHY").then(|| Reply::Explained(flags.trim_ascii_start()));
    }
    if let (Purpose::Inspect, b"ME") = (purpose, code) {
        return Some(Reply::Listed(listed(flags)));
    }
    let (hit, size) = hit(flags, value);
    Some(match (purpose, code) {
        (Purpose::Get, b"VA") => Reply::Hit(hit),
        (Purpose::Get | Purpose::Inspect, b"EN") => Reply::Miss,
        (Purpose::Touch, b"HD") => Reply::Touched(hit),
        (Purpose::Touch, b"EN") => Reply::NotFound,
        (Purpose::Store { value_bytes }, b"HD") => {
            Reply::Stored { cas: hit.cas, value_bytes: size.unwrap_or(value_bytes as usize) }
        }
        (Purpose::LeaseSet, b"HD") => Reply::Stored { cas: hit.cas, value_bytes: 0 },
        (Purpose::LeaseSet, b"EX" | b"NF") | (_, b"NS") => Reply::NotStored,
        (Purpose::Delete, b"HD") => Reply::Deleted,
        (Purpose::Arithmetic, b"VA") => Reply::Number(number(value.trim_ascii_end())?, hit),
        (_, b"EX") => Reply::Exists,
        (_, b"NF") => Reply::NotFound,
        _ => return None,
    })
}

/// `None` if it is no reply to a look.
pub fn look(code: &[u8], flags: &[u8]) -> Option<Look> {
    let (hit, size) = hit(flags, &[]);
    match code {
        b"HD" => Some(Look { item: Some(hit), bytes: size.unwrap_or(0), is_from_me: false }),
        b"ME" => {
            let Listed { cas, stored_bytes: bytes, .. } = listed(flags);
            // Older memcached negates it, so -1 may be a second as well as for ever.
            let ttl = words(flags).skip(1).find_map(|word| word.strip_prefix(b"exp="));
            let ttl = ttl.and_then(|it| number(it.strip_prefix(b"-").unwrap_or(it)));
            Some(Look { item: Some(Hit { cas, ttl, ..Hit::default() }), bytes, is_from_me: true })
        }
        b"EN" => Some(Look::default()),
        _ => None,
    }
}

/// Also the size, if that was asked for.
fn hit<'a>(flags: &[u8], value: &'a [u8]) -> (Hit<'a>, Option<usize>) {
    let (mut hit, mut size) = (Hit { value, ..Hit::default() }, None);
    for word in words(flags) {
        let rest = &word[1..];
        match word[0] {
            b'f' => hit.flags = number(rest).unwrap_or(0),
            b'c' => hit.cas = number(rest).unwrap_or(0),
            b't' => (hit.ttl, hit.earlier_ttl) = (number(rest), number(rest)),
            b'l' => hit.idle_seconds = number(rest).unwrap_or(0),
            b'h' => hit.was_fetched = rest == b"1",
            b's' => size = number(rest),
            b'W' => hit.wins = true,
            b'X' => hit.is_outdated = true,
            b'Z' => hit.was_won = true,
            _ => {}
        }
    }
    (hit, size)
}

fn listed(line: &[u8]) -> Listed<'static> {
    let field = |name: &[u8]| words(line).skip(1).find_map(|word| word.strip_prefix(name));
    Listed {
        key: &[],
        flags: 0,
        cas: field(b"cas=").and_then(number).unwrap_or(0),
        now: 0,
        expires: field(b"exp=").and_then(number),
        idle_seconds: field(b"la=").and_then(number).unwrap_or(0),
        was_fetched: field(b"fetch=") == Some(b"yes"),
        class: field(b"cls=").and_then(number).unwrap_or(0),
        value_bytes: 0,
        stored_bytes: field(b"size=").and_then(number).unwrap_or(0),
    }
}
