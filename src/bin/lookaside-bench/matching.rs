//! What each reply looks like in each protocol, up to its value.

use crate::binary::{self, CAS_BYTES, Header};
use crate::data::{Data, Id};
use crate::workload::Protocol;

const NO_FLAGS: [u8; 4] = [0; 4];

/// The input after a match.
pub type Match<'a> = Result<&'a [u8], Mismatch>;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Mismatch {
    /// The input is right as far as it goes.
    Incomplete,
    Wrong,
}

/// The start of a hit that names its key.
#[inline(always)]
pub fn keyed_hit<'a>(
    protocol: Protocol,
    input: &'a [u8],
    id: Id,
    value_bytes: usize,
    data: &Data,
) -> Match<'a> {
    let (prefix, mut digits) = (data.key_prefix(), itoa::Buffer::new());
    match protocol {
        Protocol::Text => {
            let length = digits.format(value_bytes).as_bytes();
            parts(input, [b"VALUE ", prefix, &id.0, b" 0 ", length, b"\r\n"])
        }
        Protocol::Meta => {
            let length = digits.format(value_bytes).as_bytes();
            parts(input, [b"VA ", length, b" k", prefix, &id.0, b"\r\n"])
        }
        Protocol::Binary => {
            let header = hit_header(binary::GETKQ, data.key_bytes(), value_bytes);
            parts(packet(input, header)?, [&NO_FLAGS, prefix, &id.0])
        }
    }
}

/// The start of a hit for a single meta or binary get.
#[inline]
pub fn hit(protocol: Protocol, input: &[u8], value_bytes: usize) -> Match<'_> {
    match protocol {
        Protocol::Binary => {
            parts(packet(input, hit_header(binary::GET, 0, value_bytes))?, [&NO_FLAGS])
        }
        _ => parts(input, [b"VA ", itoa::Buffer::new().format(value_bytes).as_bytes(), b"\r\n"]),
    }
}

/// A miss for a single meta or binary get.
pub fn miss(protocol: Protocol, input: &[u8]) -> Match<'_> {
    if protocol != Protocol::Binary {
        return parts(input, [b"EN\r\n"]);
    }
    let (status, message) = (binary::NOT_FOUND, b"Not found");
    let header = Header { status, value_bytes: message.len(), ..Header::bare(binary::GET) };
    parts(packet(input, header)?, [message])
}

#[inline(always)]
pub fn end(protocol: Protocol, input: &[u8]) -> Match<'_> {
    match protocol {
        Protocol::Text => parts(input, [b"END\r\n"]),
        Protocol::Meta => parts(input, [b"MN\r\n"]),
        Protocol::Binary => packet(input, Header::bare(binary::NOOP)),
    }
}

#[inline(always)]
pub fn stored(protocol: Protocol, input: &[u8]) -> Match<'_> {
    match protocol {
        Protocol::Text => parts(input, [b"STORED\r\n"]),
        Protocol::Meta => parts(input, [b"HD\r\n"]),
        Protocol::Binary => packet(input, Header::bare(binary::SET)),
    }
}

/// What follows a value.
#[inline(always)]
pub fn trailer(protocol: Protocol) -> &'static [u8] {
    if protocol == Protocol::Binary { b"" } else { b"\r\n" }
}

#[inline(always)]
pub fn parts<'a, const N: usize>(mut input: &'a [u8], parts: [&[u8]; N]) -> Match<'a> {
    for part in parts {
        match input.strip_prefix(part) {
            Some(rest) => input = rest,
            None if part.starts_with(input) => return Err(Mismatch::Incomplete),
            None => return Err(Mismatch::Wrong),
        }
    }
    Ok(input)
}

#[inline]
fn hit_header(opcode: u8, key_bytes: usize, value_bytes: usize) -> Header {
    Header { opcode, status: 0, extras_bytes: NO_FLAGS.len(), key_bytes, value_bytes }
}

#[inline]
fn packet(input: &[u8], header: Header) -> Match<'_> {
    parts(input, [&header.response()])?.get(CAS_BYTES..).ok_or(Mismatch::Incomplete)
}
