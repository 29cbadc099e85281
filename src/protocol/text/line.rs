//! The meaning of one command line.

use super::admin;
use super::tokens::{exptime, number};
use crate::protocol::{Command, Direction, Exptime, Failure, MAX_KEY_BYTES, Request, StoreMode};

/// A get's name and time must lie this near the start of its line.
const GET_PREFIX_BYTES: usize = 128;
const MAX_DATA_BYTES: usize = i32::MAX as usize - 2;

pub enum Line<'a> {
    Whole(Request<'a>),
    /// A data block follows, and is the request's value.
    Store {
        request: Request<'a>,
        data_bytes: usize,
    },
    /// A data block follows, and is to be skipped.
    Refused {
        request: Request<'a>,
        data_bytes: usize,
    },
}

/// If `text` starts like a get: the command for each key, and where keys start.
#[inline]
pub fn get_prefix(text: &[u8]) -> Option<(Command, usize)> {
    if text.starts_with(b"get ") {
        return Some((Command::Get { with_cas: false, touch: None }, 4));
    }
    if !matches!(text.first(), Some(b'g' | b' ')) {
        return None;
    }
    let prefix = &text[..text.len().min(GET_PREFIX_BYTES)];
    let (name, after_name) = word(prefix, 0)?;
    let (with_cas, touches) = match name {
        b"get" => (false, false),
        b"gets" => (true, false),
        b"gat" => (false, true),
        b"gats" => (true, true),
        _ => return None,
    };
    if !touches {
        return Some((Command::Get { with_cas, touch: None }, after_name));
    }
    let (time, after_time) = word(prefix, after_name)?;
    let command = match exptime(time) {
        Some(time) => Command::Get { with_cas, touch: Some(time) },
        None => Command::Fail(Failure::BadExptime),
    };
    Some((command, after_time))
}

/// The next word that a space ends, and the position of that space.
fn word(text: &[u8], from: usize) -> Option<(&[u8], usize)> {
    let start = from + text[from..].iter().position(|&byte| byte != b' ')?;
    let end = start + text[start..].iter().position(|&byte| byte == b' ')?;
    Some((&text[start..end], end))
}

/// Any line but a well-formed get.
#[inline]
pub fn parse<'a>(tokens: &[&'a [u8]], text: &[u8]) -> Line<'a> {
    let Some((&name, arguments)) = tokens.split_first().filter(|_| text.len() > 1) else {
        return Line::Whole(Command::Fail(Failure::BadFormat).into());
    };
    let mode = match name {
        b"set" => StoreMode::Set,
        b"add" => StoreMode::Add,
        b"replace" => StoreMode::Replace,
        b"append" => StoreMode::Append,
        b"prepend" => StoreMode::Prepend,
        b"cas" => StoreMode::Cas(0),
        b"delete" | b"incr" | b"decr" | b"touch" => return Line::Whole(keyed(name, arguments)),
        b"get" | b"gets" | b"gat" | b"gats" => {
            return Line::Whole(Command::Fail(Failure::BadFormat).into());
        }
        _ => return Line::Whole(admin::parse(name, arguments)),
    };
    store(mode, arguments)
}

/// Takes a final `noreply` off the arguments.
#[inline]
pub fn split_quiet<'t, 'a>(arguments: &'t [&'a [u8]]) -> (&'t [&'a [u8]], bool) {
    match arguments {
        [rest @ .., b"noreply"] => (rest, true),
        _ => (arguments, false),
    }
}

#[inline]
fn store<'a>(mode: StoreMode, arguments: &[&'a [u8]]) -> Line<'a> {
    let bad_format = Request::from(Command::Fail(Failure::BadFormat));
    let [key, flags, time, length, rest @ ..] = arguments else {
        return Line::Whole(bad_format);
    };
    let Some(data_bytes) = number(length).filter(|&bytes| bytes <= MAX_DATA_BYTES) else {
        return Line::Whole(bad_format);
    };
    let (rest, quiet) = split_quiet(rest);
    let mode = match mode {
        StoreMode::Cas(_) => rest.first().and_then(|token| number(token)).map(StoreMode::Cas),
        _ => Some(mode),
    };
    match (mode, number::<u64>(flags), exptime(time)) {
        (Some(mode), Some(flags), Some(exptime)) if key.len() <= MAX_KEY_BYTES => {
            // memcached drops the high bits too.
            let command = Command::Store { mode, flags: flags as u32, exptime };
            let request = Request { quiet, ..Request::keyed(command, key) };
            Line::Store { request, data_bytes }
        }
        _ => Line::Refused { request: Request { quiet, ..bad_format }, data_bytes },
    }
}

fn keyed<'a>(name: &[u8], arguments: &[&'a [u8]]) -> Request<'a> {
    let [key, rest @ ..] = arguments else {
        return Command::Fail(Failure::BadFormat).into();
    };
    let (rest, quiet) = split_quiet(rest);
    let adjust = |direction, delta| number(delta).map(|delta| Command::Adjust { direction, delta });
    let command = match (name, rest) {
        _ if key.len() > MAX_KEY_BYTES => Err(Failure::BadFormat),
        (b"delete", []) => Ok(Command::Delete),
        (b"delete", [time]) if exptime(time).is_some_and(|Exptime(seconds)| seconds >= 0) => {
            Ok(Command::Delete)
        }
        (b"delete", _) => Err(Failure::BadDelete),
        (b"incr", [delta, ..]) => adjust(Direction::Increment, delta).ok_or(Failure::BadDelta),
        (b"decr", [delta, ..]) => adjust(Direction::Decrement, delta).ok_or(Failure::BadDelta),
        (b"touch", [time, ..]) => exptime(time).map(Command::Touch).ok_or(Failure::BadExptime),
        _ => Err(Failure::BadFormat),
    };
    let request = match command {
        Ok(command) => Request::keyed(command, key),
        Err(failure) => Command::Fail(failure).into(),
    };
    Request { quiet, ..request }
}
