//! The meaning of a meta command line.

use std::num::NonZeroU64;

use super::flags::Flags;
use crate::protocol::command::{
    Arithmetic, Command, Delete, Direction, Exptime, Fetch, StoreCommand, StoreMode,
};
use crate::protocol::reply::Failure;
use crate::protocol::request::{Form, MAX_KEY_BYTES, Request};
use crate::protocol::tokens::{Line, data_bytes, first_word};

/// memcached allows 20 words in all.
const MAX_FLAGS: usize = 18;

/// `letter` follows the `m` of the command's name, and `rest` follows the name.
#[inline]
pub fn parse(letter: u8, rest: &[u8]) -> Line<'_> {
    let (key, rest) = first_word(rest);
    let whole = |command: fn(&Flags) -> Result<Command, Failure>| {
        Line::Whole(request(key, rest, MAX_FLAGS, command).unwrap_or_else(Request::from))
    };
    match letter {
        b'g' => whole(get),
        b'd' => whole(delete),
        b'e' => whole(|_| Ok(Command::Inspect)),
        b'n' => Line::Whole(
            Request::from(Command::Noop).in_form(Form::Meta { quiet: false, base64: false }),
        ),
        b'a' => Line::Whole(request(key, rest, MAX_FLAGS, arithmetic).unwrap_or_else(|failure| {
            let is_told = matches!(failure, Failure::BadArithmeticMode | Failure::OpaqueTooLong);
            if is_told || key.is_empty() { failure } else { Failure::BadArithmeticFlag }.into()
        })),
        b's' => {
            let (length, rest) = first_word(rest);
            match (data_bytes(length), request(key, rest, MAX_FLAGS - 1, store)) {
                (None, _) => Line::Whole(Failure::BadFormat.into()),
                (Some(data_bytes), Ok(request)) => Line::Store { request, data_bytes },
                (Some(data_bytes), Err(failure)) => {
                    Line::Refused { request: failure.into(), data_bytes }
                }
            }
        }
        _ => Line::Whole(Failure::UnknownCommand.into()),
    }
}

#[inline]
fn request<'a>(
    key: &'a [u8],
    meta_flags: &'a [u8],
    max_flags: usize,
    command: fn(&Flags) -> Result<Command, Failure>,
) -> Result<Request<'a>, Failure> {
    if !(1..=MAX_KEY_BYTES).contains(&key.len()) {
        return Err(Failure::BadFormat);
    }
    let flags = Flags::parse(meta_flags, max_flags)?;
    let form = Form::Meta { quiet: flags.has(b'q'), base64: flags.has(b'b') };
    let request = Request { command: command(&flags)?, form, key, value: &[], meta_flags };
    if request.has_encoded_key()
        && let Command::Fail(failure) = request.decoded(&mut [0; MAX_KEY_BYTES]).command
    {
        return Err(failure);
    }
    if flags.has_long_opaque { Err(Failure::OpaqueTooLong) } else { Ok(request) }
}

#[inline]
fn get(flags: &Flags) -> Result<Command, Failure> {
    Ok(Command::Get(Fetch {
        touch: flags.touch,
        create: flags.created_until(),
        recache: flags.recache,
        recache_sees_touch: flags.recache_sees_touch,
        counts_as_use: !flags.has(b'u'),
        can_win: true,
        new_cas: flags.new_cas,
    }))
}

fn store(flags: &Flags) -> Result<Command, Failure> {
    let mode = match flags.mode {
        None | Some(b'S') => StoreMode::Set,
        Some(b'E') => StoreMode::Add,
        Some(b'R') => StoreMode::Replace,
        Some(b'A') => StoreMode::Append,
        Some(b'P') => StoreMode::Prepend,
        Some(_) => return Err(Failure::BadStoreMode),
    };
    let create = flags.create.filter(|_| matches!(mode, StoreMode::Append | StoreMode::Prepend));
    let exptime = create.or(flags.touch).unwrap_or(Exptime::NEVER);
    Ok(Command::Store(StoreCommand {
        new_cas: flags.new_cas,
        outdates: true,
        accepts_outdated: flags.has(b'I'),
        creates: create.is_some(),
        guard: flags.guard,
        ..StoreCommand::new(mode, flags.client_flags, exptime, flags.compare)
    }))
}

fn delete(flags: &Flags) -> Result<Command, Failure> {
    Ok(Command::Delete(Delete {
        hold_off_seconds: 0,
        compare: flags.compare,
        invalidates: flags.has(b'I'),
        empties: flags.has(b'x').then_some(flags.client_flags),
        exptime: flags.touch,
        new_cas: flags.new_cas,
    }))
}

fn arithmetic(flags: &Flags) -> Result<Command, Failure> {
    let direction = match flags.mode {
        None | Some(b'I' | b'+') => Direction::Increment,
        Some(b'D' | b'-') => Direction::Decrement,
        Some(_) => return Err(Failure::BadArithmeticMode),
    };
    Ok(Command::Arithmetic(Arithmetic {
        direction,
        delta: flags.delta.unwrap_or(1),
        compare: flags.compare.and_then(NonZeroU64::new),
        new_cas: flags.new_cas,
        touch: flags.touch,
        create: flags.created_until(),
        initial: flags.initial,
    }))
}
