//! The words of a text or meta line, read and written.

use std::str::FromStr;

use super::command::Exptime;
use super::request::{Form, Request};

/// The largest data block whose length memcached accepts, if only to skip it.
pub const MAX_DATA_BYTES: usize = i32::MAX as usize - 2;
pub const LINE_END: &[u8] = b"\r\n";

/// What a command line means.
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

#[inline]
pub fn words(line: &[u8]) -> impl Iterator<Item = &[u8]> + Clone {
    line.split(|&byte| byte == b' ').filter(|word| !word.is_empty())
}

/// The first word, and all that follows it.
#[inline]
pub fn first_word(line: &[u8]) -> (&[u8], &[u8]) {
    let line = &line[line.iter().take_while(|&&byte| byte == b' ').count()..];
    line.split_at(memchr::memchr(b' ', line).unwrap_or(line.len()))
}

/// Where the first space or control character is. Keys are short, so this looks at eight bytes at a
/// time and makes no call.
#[inline(always)]
pub fn find_separator(bytes: &[u8]) -> Option<usize> {
    const ONES: u64 = u64::MAX / 255;
    let (words, rest) = bytes.as_chunks();
    for (index, &word) in words.iter().enumerate() {
        let word = u64::from_le_bytes(word);
        // Only bytes after the first one that is marked can be marked wrongly.
        let marks = word.wrapping_sub(ONES * u64::from(b' ' + 1)) & !word & (ONES << 7);
        if marks != 0 {
            return Some(8 * index + marks.trailing_zeros() as usize / 8);
        }
    }
    rest.iter().position(|&byte| byte <= b' ').map(|position| 8 * words.len() + position)
}

/// A number of at most nine digits, and what follows them.
#[inline(always)]
pub fn leading_number(bytes: &[u8]) -> Option<(u32, &[u8])> {
    let (mut number, mut digits) = (0, 0);
    while let Some(digit @ b'0'..=b'9') = bytes.get(digits).filter(|_| digits < 9) {
        (number, digits) = (10 * number + u32::from(digit - b'0'), digits + 1);
    }
    (digits > 0).then(|| (number, &bytes[digits..]))
}

#[inline]
pub fn number<T: FromStr>(word: &[u8]) -> Option<T> {
    str::from_utf8(word).ok()?.parse().ok()
}

#[inline]
pub fn exptime(word: &[u8]) -> Option<Exptime> {
    number(word).map(Exptime::new)
}

#[inline]
pub fn data_bytes(word: &[u8]) -> Option<usize> {
    number(word).filter(|&bytes| bytes <= MAX_DATA_BYTES)
}

#[inline]
pub fn write_number(prefix: &[u8], number: impl itoa::Integer, out: &mut Vec<u8>) {
    out.extend_from_slice(prefix);
    out.extend_from_slice(itoa::Buffer::new().format(number).as_bytes());
}

/// Ends the line, and adds the data block that it announced.
#[inline]
pub fn write_data(value: &[u8], out: &mut Vec<u8>) {
    // With room for the end of a get, which would otherwise double a large buffer.
    out.reserve(value.len() + 2 * LINE_END.len() + b"END\r\n".len());
    out.extend_from_slice(LINE_END);
    out.extend_from_slice(value);
    out.extend_from_slice(LINE_END);
}

pub fn write_line(parts: &[&str], out: &mut Vec<u8>) {
    parts.iter().for_each(|part| out.extend_from_slice(part.as_bytes()));
    out.extend_from_slice(LINE_END);
}

/// Takes a final `noreply` off the arguments.
#[inline]
pub fn split_quiet<'t, 'a>(arguments: &'t [&'a [u8]]) -> (&'t [&'a [u8]], Form) {
    match arguments {
        [rest @ .., b"noreply"] => (rest, Form::UNANSWERED),
        _ => (arguments, Form::TEXT),
    }
}

/// Whether a key can stand in a line as it is. memcached takes a last word of
/// `noreply` at its word, wherever it stands.
#[inline]
pub fn is_word(key: &[u8]) -> bool {
    let is_odd = |byte: u8| matches!(byte, b' ' | b'\r' | b'\n' | 0);
    // With no early exit, it is checked many bytes at a time.
    !key.iter().fold(false, |found, &byte| found | is_odd(byte)) && key != b"noreply"
}
