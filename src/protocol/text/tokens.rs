//! The words of a command line.

use std::str::FromStr;

use arrayvec::ArrayVec;

use crate::protocol::Exptime;

/// More than any command has. Later words are ignored, as memcached does.
const MAX_TOKENS: usize = 8;

pub type Tokens<'a> = ArrayVec<&'a [u8], MAX_TOKENS>;

#[inline]
pub fn split(line: &[u8]) -> Tokens<'_> {
    let words = line.split(|&byte| byte == b' ').filter(|word| !word.is_empty());
    words.take(MAX_TOKENS).collect()
}

#[inline]
pub fn number<T: FromStr>(token: &[u8]) -> Option<T> {
    str::from_utf8(token).ok()?.parse().ok()
}

#[inline]
pub fn exptime(token: &[u8]) -> Option<Exptime> {
    number(token).map(Exptime)
}
