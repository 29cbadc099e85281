//! The meaning of one command line.

use arrayvec::ArrayVec;

use super::admin;
use crate::protocol::command::{Arithmetic, Command, Direction, Fetch, StoreCommand, StoreMode};
use crate::protocol::meta;
use crate::protocol::origin::Origin;
use crate::protocol::reply::Failure;
use crate::protocol::request::{Form, MAX_KEY_BYTES, Request};
use crate::protocol::tokens::{Line, data_bytes, exptime, first_word, number, split_quiet, words};

/// A get's name and time must lie this near the start of its line.
const GET_PREFIX_BYTES: usize = 128;
/// More than any command has. Later words are ignored, as memcached does.
const MAX_WORDS: usize = 12;

/// What a get does with each of its keys.
#[derive(Clone, Copy, Debug)]
pub struct EachKey {
    pub command: Command,
    pub with_cas: bool,
}

/// If `text` starts like a get: which, and where its keys start.
#[inline]
pub fn get_prefix(text: &[u8]) -> Option<(EachKey, usize)> {
    if text.starts_with(b"get ") {
        return Some((EachKey { command: Command::GET, with_cas: false }, 4));
    }
    if !matches!(text.first(), Some(b'g' | b'l' | b' ')) && !text.starts_with(b"metaget") {
        return None;
    }
    let prefix = &text[..text.len().min(GET_PREFIX_BYTES)];
    let (name, mut rest) = first_word(prefix);
    let command = match name {
        b"get" | b"gets" => Command::GET,
        b"lease-get" => Command::LeaseGet,
        b"metaget" => Command::Inspect,
        b"gat" | b"gats" => {
            let time;
            (time, rest) = first_word(rest);
            let touching = exptime(time).map(Fetch::touching);
            touching.map_or(Command::Fail(Failure::BadExptime), Command::Get)
        }
        _ => return None,
    };
    let each = EachKey { command, with_cas: name.ends_with(b"s") };
    (!rest.is_empty()).then_some((each, prefix.len() - rest.len()))
}

/// Any line but a well-formed get.
#[inline]
pub fn parse(text: &[u8]) -> Line<'_> {
    let (name, rest) = first_word(text);
    if let &[b'm', letter] = name {
        return meta::parse(letter, rest);
    }
    let arguments: &ArrayVec<_, MAX_WORDS> = &words(rest).take(MAX_WORDS).collect();
    Line::Whole(match name {
        b"set" => return store(StoreMode::Set, false, arguments),
        b"add" => return store(StoreMode::Add, false, arguments),
        b"replace" => return store(StoreMode::Replace, false, arguments),
        b"append" => return store(StoreMode::Append, false, arguments),
        b"prepend" => return store(StoreMode::Prepend, false, arguments),
        b"cas" => return store(StoreMode::Set, true, arguments),
        b"lease-set" => return lease_set(arguments),
        b"delete" => with_origin(arguments, 1, |arguments| keyed(name, arguments)),
        b"delete-prefix" => with_origin(arguments, 1, |it| about_a_word(Command::DeletePrefix, it)),
        b"flush-pool" => with_origin(arguments, 1, |it| about_a_word(Command::FlushPool, it)),
        b"flush_all" => with_origin(arguments, 0, |arguments| admin::parse(name, arguments)),
        b"incr" | b"decr" | b"touch" | b"guard" => keyed(name, arguments),
        b"why" => why(arguments),
        b"" | b"get" | b"gets" | b"gat" | b"gats" | b"lease-get" | b"metaget" => {
            Failure::BadFormat.into()
        }
        _ if text.len() == 1 => Failure::BadFormat.into(),
        _ => admin::parse(name, arguments),
    })
}

/// Takes an [`Origin`] off the end of the arguments, of which the first `required` are never one.
#[inline]
fn with_origin<'a>(
    arguments: &[&'a [u8]],
    required: usize,
    parse: impl FnOnce(&[&'a [u8]]) -> Request<'a>,
) -> Request<'a> {
    match arguments {
        [rest @ .., word] if rest.len() >= required && Origin::parse(word).is_some() => {
            Request { meta_flags: word, ..parse(rest) }
        }
        _ => parse(arguments),
    }
}

/// As in a meta command, a `b` says that the key is in base64.
fn why<'a>(arguments: &[&'a [u8]]) -> Request<'a> {
    match arguments {
        [key, ..] if key.len() > MAX_KEY_BYTES => Failure::BadFormat.into(),
        [key] => Request::keyed(Command::Explain, key),
        [key, b"b"] => {
            let form = Form::Meta { quiet: false, base64: true };
            let request = Request::keyed(Command::Explain, key).in_form(form);
            match request.decoded(&mut [0; MAX_KEY_BYTES]).command {
                Command::Fail(failure) => failure.into(),
                _ => request,
            }
        }
        _ => Failure::BadFormat.into(),
    }
}

/// It is `cas` with the token moved to the front.
fn lease_set<'a>(arguments: &[&'a [u8]]) -> Line<'a> {
    let mut moved: ArrayVec<_, MAX_WORDS> = arguments.iter().copied().collect();
    let Some(token_to_length) = moved.get_mut(1..5) else {
        return Line::Whole(Failure::BadFormat.into());
    };
    token_to_length.rotate_left(1);
    store(StoreMode::LeaseSet, true, &moved)
}

#[inline]
fn store<'a>(mode: StoreMode, compares: bool, arguments: &[&'a [u8]]) -> Line<'a> {
    let [key, flags, time, length, rest @ ..] = arguments else {
        return Line::Whole(Failure::BadFormat.into());
    };
    let Some(data_bytes) = data_bytes(length) else {
        return Line::Whole(Failure::BadFormat.into());
    };
    let (rest, form) = split_quiet(rest);
    let compare = rest.first().filter(|_| compares).and_then(|word| number(word));
    match (number::<u64>(flags), exptime(time)) {
        (Some(flags), Some(exptime))
            if key.len() <= MAX_KEY_BYTES && compare.is_some() == compares =>
        {
            // memcached drops the high bits too.
            let command = Command::Store(StoreCommand::new(mode, flags as u32, exptime, compare));
            Line::Store { request: Request::keyed(command, key).in_form(form), data_bytes }
        }
        _ => Line::Refused { request: Request::from(Failure::BadFormat).in_form(form), data_bytes },
    }
}

/// A further word is refused: the client meant a prefix with a space, or two prefixes.
fn about_a_word<'a>(command: Command, arguments: &[&'a [u8]]) -> Request<'a> {
    match arguments.split_first().map(|(prefix, rest)| (prefix, split_quiet(rest))) {
        Some((value, ([], form))) if value.len() <= MAX_KEY_BYTES => {
            Request { value, ..command.into() }.in_form(form)
        }
        Some((_, (_, form))) => Request::from(Failure::BadFormat).in_form(form),
        None => Failure::BadFormat.into(),
    }
}

fn keyed<'a>(name: &[u8], arguments: &[&'a [u8]]) -> Request<'a> {
    let [key, rest @ ..] = arguments else {
        return Failure::BadFormat.into();
    };
    let (rest, form) = split_quiet(rest);
    let arithmetic = |direction, delta| {
        let delta = number(delta).ok_or(Failure::BadDelta)?;
        Ok(Command::Arithmetic(Arithmetic::new(direction, delta)))
    };
    let delete = |seconds: i64| Command::delete(seconds.clamp(0, u32::MAX.into()) as u32);
    let command = match (name, rest) {
        _ if key.len() > MAX_KEY_BYTES => Err(Failure::BadFormat),
        (b"delete", []) => Ok(delete(0)),
        (b"delete", [seconds]) => number(seconds).map(delete).ok_or(Failure::BadDelete),
        (b"delete", _) => Err(Failure::BadDelete),
        (b"incr", [delta, ..]) => arithmetic(Direction::Increment, delta),
        (b"decr", [delta, ..]) => arithmetic(Direction::Decrement, delta),
        (b"guard", []) => Ok(Command::Guard { is_forced: false, is_for_add: false }),
        (b"guard", [b"always"]) => Ok(Command::Guard { is_forced: true, is_for_add: false }),
        (b"touch", [time, ..]) => exptime(time).map(Command::Touch).ok_or(Failure::BadExptime),
        _ => Err(Failure::BadFormat),
    };
    command.map_or_else(Request::from, |command| Request::keyed(command, key)).in_form(form)
}
