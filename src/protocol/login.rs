//! What a client says before it is let in: memcached's token, which has the form of a `set`, or
//! SASL PLAIN in the binary protocol. Only the binary `version` is understood besides, and little is
//! ever held.

use std::fmt;

use arrayvec::ArrayVec;
use memchr::memchr;

use super::binary::{self, HEADER_BYTES, Header};
use super::command::Command;
use super::encode;
use super::parser::Protocols;
use super::reply::{Failure, Reply};
use super::request::{Form, Request};
use super::tokens::{LINE_END, number, words, write_data, write_number};

/// The limit on a user's name and password together.
pub const MAX_LOGIN_BYTES: usize = 1024;
const MAX_LINE_BYTES: usize = 2048;
/// SASL adds its mechanism, and may name the user twice.
const MAX_BODY_BYTES: usize = 3 * MAX_LOGIN_BYTES;

/// A user's name and password.
#[derive(Clone, PartialEq, Eq)]
pub struct Login {
    user: Vec<u8>,
    password: Vec<u8>,
}

/// One message of a client that has not logged in.
#[derive(Debug, PartialEq, Eq)]
pub enum Step<'a> {
    Login {
        user: &'a [u8],
        password: &'a [u8],
    },
    ListMechanisms,
    /// Some binary clients ask for it before they log in.
    Version,
    Refused(Failure),
    /// The stream cannot be followed any further, or the client has quit.
    Over(Option<Failure>),
}

impl Login {
    pub fn new(user: &[u8], password: &[u8]) -> Result<Self, String> {
        if user.is_empty() || password.is_empty() {
            Err("a login needs both a user and a password".into())
        } else if user.contains(&b' ') {
            Err("a user's name cannot have a space".into())
        } else if user.len() + password.len() > MAX_LOGIN_BYTES {
            Err(format!("a user and a password may have {MAX_LOGIN_BYTES} bytes together"))
        } else {
            Ok(Self { user: user.into(), password: password.into() })
        }
    }

    pub fn user(&self) -> &[u8] {
        &self.user
    }

    pub fn password(&self) -> &[u8] {
        &self.password
    }

    /// The request that logs in to a server, which answers `STORED`.
    pub fn request(&self) -> Vec<u8> {
        let (token, mut request) = ([self.user(), self.password()].join(&b' '), Vec::new());
        write_number(b"set login 0 -1 ", token.len(), &mut request);
        write_data(&token, &mut request);
        request
    }
}

impl fmt::Debug for Login {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "Login({})", self.user.escape_ascii())
    }
}

/// Advances `input` past the next step, if that is all there. The form is that of its reply.
pub fn next_step<'a>(input: &mut &'a [u8], protocols: Protocols) -> Option<(Step<'a>, Form)> {
    let is_binary = *input.first()? == binary::REQUEST_MAGIC;
    match (protocols, is_binary) {
        (Protocols::Any | Protocols::Binary, true) => binary_step(input),
        (Protocols::Binary, false) => Some((Step::Over(None), Form::TEXT)),
        _ => Some((text_step(input)?, Form::TEXT)),
    }
}

/// Appends the reply to a step. Even `noreply` gets one, or a delete could be ignored in silence.
pub fn answer(form: Form, outcome: Result<(), Failure>, out: &mut Vec<u8>) {
    let reply = match (outcome, form) {
        (Err(failure), _) => Reply::Failed(failure),
        (Ok(()), Form::Binary { opcode: binary::VERSION, .. }) => Reply::Version,
        (Ok(()), Form::Binary { .. }) => Reply::Ok,
        (Ok(()), _) => Reply::Stored { cas: 0, value_bytes: 0 },
    };
    encode(&Request::from(Command::Noop).in_form(form), &reply, out);
}

fn text_step<'a>(input: &mut &'a [u8]) -> Option<Step<'a>> {
    let Some(end) = memchr(b'\n', &input[..input.len().min(MAX_LINE_BYTES + 1)]) else {
        return (input.len() > MAX_LINE_BYTES)
            .then_some(Step::Over(Some(Failure::Unauthenticated)));
    };
    let (line, mut rest) = input.split_at(end + 1);
    let step = match words(line.trim_ascii_end()).take(5).collect::<ArrayVec<_, 5>>()[..] {
        [b"quit", ..] => Step::Over(None),
        [b"set", _, _, _, length] => match number::<usize>(length) {
            Some(bytes) if bytes <= MAX_LOGIN_BYTES + 1 => {
                token(rest.split_off(..bytes + LINE_END.len())?)
            }
            Some(_) => Step::Refused(Failure::LoginTooLong),
            None => Step::Refused(Failure::Unauthenticated),
        },
        _ => Step::Refused(Failure::Unauthenticated),
    };
    *input = rest;
    Some(step)
}

fn token(block: &[u8]) -> Step<'_> {
    let Some(token) = block.strip_suffix(LINE_END) else {
        return Step::Refused(Failure::BadDataChunk);
    };
    match memchr(b' ', token) {
        Some(space) => Step::Login { user: &token[..space], password: &token[space + 1..] },
        None => Step::Refused(Failure::BadLogin),
    }
}

fn binary_step<'a>(input: &mut &'a [u8]) -> Option<(Step<'a>, Form)> {
    let header = Header::read(input)?;
    let form = Form::Binary { opcode: header.opcode, opaque: header.opaque };
    let is_bare = (header.key_bytes, header.extras_bytes, header.body_bytes) == (0, 0, 0);
    if header.opcode == binary::VERSION && is_bare {
        *input = &input[HEADER_BYTES..];
        return Some((Step::Version, form));
    }
    let is_sasl = matches!(header.opcode, binary::LIST_MECHANISMS | binary::AUTHENTICATE);
    if !is_sasl || header.extras_bytes > 0 || header.body_bytes as usize > MAX_BODY_BYTES {
        return Some((Step::Over(Some(Failure::Unauthenticated)), form));
    }
    let body = &input.split_off(..HEADER_BYTES + header.body_bytes as usize)?[HEADER_BYTES..];
    let step = match body.split_at_checked(header.key_bytes.into()) {
        _ if header.opcode == binary::LIST_MECHANISMS => Step::ListMechanisms,
        Some((b"PLAIN", message)) => {
            // The first part is whom to act as, which means nothing where all users are alike.
            match message.splitn(3, |&byte| byte == 0).collect::<ArrayVec<_, 3>>()[..] {
                [_, user, password] => Step::Login { user, password },
                _ => Step::Refused(Failure::BadLogin),
            }
        }
        _ => Step::Refused(Failure::BadLogin),
    };
    Some((step, form))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_login_is_found_only_once_it_is_whole() {
        let login = Login::new(b"ada", b"two words").unwrap();
        let header = [&b"\x80\x21\0\x05\0\0\0\0\0\0\0\x13"[..], &[0; 12]].concat();
        for bytes in [login.request(), [&header[..], b"PLAIN\0ada\0two words"].concat()] {
            for cut in 0..bytes.len() {
                let mut part = &bytes[..cut];
                assert_eq!((next_step(&mut part, Protocols::Any), part.len()), (None, cut));
            }
            let mut whole = &bytes[..];
            let (step, _) = next_step(&mut whole, Protocols::Any).unwrap();
            assert_eq!(step, Step::Login { user: b"ada", password: b"two words" });
            assert!(whole.is_empty());
        }
    }
}
