//! Replies as text.

use crate::protocol::{Command, Hit, MEMCACHED_VERSION, Reply, Request};

/// `VALUE`, three numbers, and the spaces and line ends.
const HIT_FRAMING_BYTES: usize = 64;

/// Appends the reply to `request`.
#[inline]
pub fn encode(request: &Request, reply: Reply, out: &mut Vec<u8>) {
    if request.quiet {
        return;
    }
    match reply {
        Reply::Hit(hit) => encode_hit(request, hit, out),
        Reply::Miss => {}
        Reply::End => out.extend_from_slice(b"END\r\n"),
        Reply::Stored => out.extend_from_slice(b"STORED\r\n"),
        Reply::NotStored => line(&["NOT_STORED"], out),
        Reply::Exists => line(&["EXISTS"], out),
        Reply::NotFound => line(&["NOT_FOUND"], out),
        Reply::Deleted => line(&["DELETED"], out),
        Reply::Touched => line(&["TOUCHED"], out),
        Reply::Number(number) => line(&[itoa::Buffer::new().format(number)], out),
        Reply::Ok => line(&["OK"], out),
        Reply::Reset => line(&["RESET"], out),
        Reply::Version => line(&["VERSION ", MEMCACHED_VERSION], out),
        Reply::Stat { name, value } => line(&["STAT ", name, " ", value], out),
        Reply::Failed(failure) => line(&[failure.line()], out),
    }
}

#[inline]
fn encode_hit(request: &Request, hit: Hit, out: &mut Vec<u8>) {
    out.reserve(HIT_FRAMING_BYTES + request.key.len() + hit.value.len());
    out.extend_from_slice(b"VALUE ");
    out.extend_from_slice(request.key);
    spaced_number(hit.flags.into(), out);
    spaced_number(hit.value.len() as u64, out);
    if matches!(request.command, Command::Get { with_cas: true, .. }) {
        spaced_number(hit.cas, out);
    }
    out.extend_from_slice(b"\r\n");
    out.extend_from_slice(hit.value);
    out.extend_from_slice(b"\r\n");
}

#[inline]
fn spaced_number(number: u64, out: &mut Vec<u8>) {
    out.push(b' ');
    out.extend_from_slice(itoa::Buffer::new().format(number).as_bytes());
}

fn line(parts: &[&str], out: &mut Vec<u8>) {
    for part in parts {
        out.extend_from_slice(part.as_bytes());
    }
    out.extend_from_slice(b"\r\n");
}
