//! Replies as binary packets.

use super::header::{AUTHENTICATE, Header, LIST_MECHANISMS, Operation, REPLY_MAGIC, is_quiet};
use crate::protocol::MEMCACHED_VERSION;
use crate::protocol::reply::{Failure, Reply};
use crate::protocol::request::{Form, Request};

/// A status, and the text that comes with it.
type Error = (u16, &'static str);

const NOT_FOUND: Error = (0x01, "Not found");
const EXISTS: Error = (0x02, "Data exists for key.");
const TOO_LARGE: Error = (0x03, "Too large.");
const INVALID: Error = (0x04, "Invalid arguments");
const NOT_STORED: Error = (0x05, "Not stored.");
const NOT_A_NUMBER: Error = (0x06, "Non-numeric server-side value for incr or decr");
const FORBIDDEN: Error = (0x20, "Auth failure.");
const UNKNOWN: Error = (0x81, "Unknown command");
const OUT_OF_MEMORY: Error = (0x82, "Out of memory");
const INTERNAL_ERROR: u16 = 0x84;

pub fn encode(request: &Request, opcode: u8, opaque: u32, reply: &Reply, out: &mut Vec<u8>) {
    let omitted_bytes = if let Reply::Hit(hit) = reply { hit.omitted_bytes } else { 0 };
    let mut packet = |status, cas, [extras, key, value]: [&[u8]; 3]| {
        let (extras_bytes, key_bytes) = (extras.len() as u8, key.len() as u16);
        let body_bytes = (extras.len() + key.len() + omitted_bytes + value.len()) as u32;
        let magic = REPLY_MAGIC;
        Header { magic, opcode, key_bytes, extras_bytes, status, body_bytes, opaque, cas }
            .write(out);
        [extras, key, value].iter().for_each(|part| out.extend_from_slice(part));
    };
    let operation = Operation::of(opcode);
    let with_key = matches!(operation, Operation::Get { with_key: true, .. });
    let key = if with_key { request.key } else { &[] };
    let (status, text) = match *reply {
        Reply::Hit(ref hit) => {
            return packet(0, hit.cas, [&hit.flags.to_be_bytes(), key, hit.value]);
        }
        Reply::Miss if is_quiet(opcode) => return,
        Reply::Miss if with_key => return packet(NOT_FOUND.0, 0, [&[], key, &[]]),
        Reply::Miss | Reply::NotFound => NOT_FOUND,
        Reply::Exists => EXISTS,
        Reply::NotStored => match operation {
            Operation::Add => EXISTS,
            Operation::Replace => NOT_FOUND,
            _ => NOT_STORED,
        },
        Reply::Failed(failure) => error(failure),
        Reply::Error(line) => return packet(INTERNAL_ERROR, 0, [&[], &[], line]),
        _ if is_quiet(opcode) => return,
        Reply::Stored { cas, .. } => return packet(0, cas, [&[]; 3]),
        Reply::Touched(hit) => return packet(0, hit.cas, [&hit.flags.to_be_bytes(), &[], &[]]),
        Reply::Number(number, hit) => return packet(0, hit.cas, [&[], &[], &number.to_be_bytes()]),
        Reply::Stat { name, value } => {
            return packet(0, 0, [&[], name.as_bytes(), value.as_bytes()]);
        }
        Reply::Detail(lines) => {
            packet(0, 0, [&[], b"detailed", [lines, "END\r\n"].concat().as_bytes()]);
            (0, "")
        }
        Reply::Version => (0, MEMCACHED_VERSION),
        _ if opcode == LIST_MECHANISMS => (0, "PLAIN"),
        _ if opcode == AUTHENTICATE => (0, "Authenticated"),
        _ => (0, ""),
    };
    packet(status, 0, [&[], &[], text.as_bytes()]);
}

fn error(failure: Failure) -> Error {
    match failure {
        Failure::UnknownCommand => UNKNOWN,
        Failure::UnknownStats | Failure::DetailDisabled | Failure::HotKeysDisabled => NOT_FOUND,
        Failure::NotANumber => NOT_A_NUMBER,
        Failure::TooLarge | Failure::TooLargeForUdp => TOO_LARGE,
        Failure::OutOfMemory => OUT_OF_MEMORY,
        Failure::FlushDisabled
        | Failure::FlushNotRouted
        | Failure::Unauthenticated
        | Failure::BadLogin
        | Failure::LoginFailed => FORBIDDEN,
        Failure::NoRoute
        | Failure::NeedsMeta
        | Failure::FlushUnsupported
        | Failure::CurveWithFlash
        | Failure::KeysNotListed => (INTERNAL_ERROR, failure.line()),
        _ => INVALID,
    }
}

/// The form of the request that `reply` answers, if it is binary.
pub fn form_of_reply(reply: &[u8]) -> Option<Form> {
    let header = Header::read(reply).filter(|header| header.magic == REPLY_MAGIC)?;
    Some(Form::Binary { opcode: header.opcode, opaque: header.opaque })
}
