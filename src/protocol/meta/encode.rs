//! Replies to meta commands: a code, and then what the request's flags ask for.

use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;

use crate::protocol::command::Command;
use crate::protocol::reply::{Hit, Listed, Reply};
use crate::protocol::request::Request;
use crate::protocol::tokens::{LINE_END, number, words, write_data, write_line, write_number};

pub fn encode(request: &Request, quiet: bool, reply: &Reply, out: &mut Vec<u8>) {
    let (code, cas, size) = match *reply {
        Reply::Hit(ref hit) => return encode_hit(request, hit, true, out),
        Reply::Miss | Reply::Stored { .. } | Reply::Deleted | Reply::Number(..) if quiet => return,
        Reply::Number(_, ref hit) => return encode_hit(request, hit, false, out),
        Reply::Listed(ref item) => return encode_listed(request, item, out),
        Reply::Explained(json) => return out.extend([b"WHY ", json, LINE_END].concat()),
        Reply::Failed(failure) => return write_line(&[failure.line()], out),
        Reply::Error(line) => return out.extend([line, LINE_END].concat()),
        Reply::Stored { cas, value_bytes } => ("HD", cas, value_bytes),
        Reply::Deleted => ("HD", 0, 0),
        Reply::Miss => ("EN", 0, 0),
        Reply::NotStored => ("NS", 0, request.value.len()),
        Reply::Exists => ("EX", 0, request.value.len()),
        Reply::NotFound => ("NF", 0, request.value.len()),
        _ => ("MN", 0, 0),
    };
    let is_store = matches!(request.command, Command::Store(_));
    out.extend_from_slice(code.as_bytes());
    for word in words(request.meta_flags) {
        match word[0] {
            b'c' if is_store => write_number(b" c", cas, out),
            b's' if is_store => write_number(b" s", size, out),
            _ => echo(request, word, out),
        }
    }
    out.extend_from_slice(LINE_END);
}

/// A get leaves the value out if its client has that version already.
#[inline]
pub fn shows_value(request: &Request, hit: &Hit, is_get: bool) -> bool {
    let (mut wants_value, mut has_value) = (false, false);
    for word in words(request.meta_flags) {
        wants_value |= word[0] == b'v';
        has_value |= is_get && word[0] == b'C' && number(&word[1..]) == Some(hit.cas);
    }
    wants_value && !has_value
}

#[inline]
fn encode_hit(request: &Request, hit: &Hit, is_get: bool, out: &mut Vec<u8>) {
    let with_value = shows_value(request, hit, is_get);
    if with_value {
        write_number(b"VA ", hit.value_bytes(), out);
    } else {
        out.extend_from_slice(b"HD");
    }
    // Flags apply in order, so a `t` before a new time shows the old one.
    let mut ttl = hit.earlier_ttl;
    for word in words(request.meta_flags) {
        match word[0] {
            b'T' => ttl = hit.ttl,
            b'N' if hit.is_new => ttl = hit.ttl,
            b't' => write_number(b" t", ttl.map_or(-1, i64::from), out),
            b'c' => write_number(b" c", hit.cas, out),
            b's' if is_get => write_number(b" s", hit.value_bytes(), out),
            b'f' if is_get => write_number(b" f", hit.flags, out),
            b'l' if is_get => write_number(b" l", hit.idle_seconds, out),
            b'h' if is_get => write_number(b" h", u8::from(hit.was_fetched), out),
            _ => echo(request, word, out),
        }
    }
    for (applies, letter) in [(hit.was_won, b" Z"), (hit.is_outdated, b" X"), (hit.wins, b" W")] {
        if applies && is_get {
            out.extend_from_slice(letter);
        }
    }
    if with_value { write_data(hit.value, out) } else { out.extend_from_slice(LINE_END) }
}

fn encode_listed(request: &Request, item: &Listed, out: &mut Vec<u8>) {
    out.extend_from_slice(b"ME ");
    write_key(request, out);
    let ttl = item.expires.map_or(-1, |expires| i64::from(expires) - i64::from(item.now));
    write_number(b" exp=", ttl, out);
    write_number(b" la=", item.idle_seconds, out);
    write_number(b" cas=", item.cas, out);
    out.extend_from_slice(if item.was_fetched { b" fetch=yes" } else { b" fetch=no" });
    write_number(b" cls=", item.class, out);
    write_number(b" size=", item.stored_bytes, out);
    out.extend_from_slice(LINE_END);
}

/// The flags that every reply repeats.
#[inline]
fn echo(request: &Request, word: &[u8], out: &mut Vec<u8>) {
    match word[0] {
        b'O' => {
            out.push(b' ');
            out.extend_from_slice(word);
        }
        b'k' => {
            out.extend_from_slice(b" k");
            write_key(request, out);
            if request.has_encoded_key() {
                out.extend_from_slice(b" b");
            }
        }
        _ => {}
    }
}

fn write_key(request: &Request, out: &mut Vec<u8>) {
    if request.has_encoded_key() {
        out.extend_from_slice(BASE64.encode(request.key).as_bytes());
    } else {
        out.extend_from_slice(request.key);
    }
}
