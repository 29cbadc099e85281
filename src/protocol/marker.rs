//! Remote markers. One says that the local replica may lack a write of its key.
//!
//! Its value is a list of words: `+ID` for each write that began, and `-ID` for each
//! that has arrived. Both are appended, so neither can undo another, or mind coming twice.

use std::collections::BTreeSet;

use md5::{Digest, Md5};

pub const PREFIX: &str = "__marker__:";
/// How long a marker lasts after its last write. Also the age at which a write that never arrived
/// is forgotten.
pub const LIFETIME_SECONDS: u32 = 3600;
/// What a failed lookup gives.
pub const UNKNOWN: &[u8] = b"+unknown ";
const MAX_ID_BYTES: usize = 64;

/// The key of this key's marker. It has a hash, because the key may be as long as a key can be.
pub fn key_of(key: &[u8]) -> String {
    format!("{PREFIX}{}", hex::encode(Md5::digest(key)))
}

#[inline]
pub fn is_marker(key: &[u8]) -> bool {
    key.starts_with(PREFIX.as_bytes())
}

pub fn is_id(word: &[u8]) -> bool {
    (1..=MAX_ID_BYTES).contains(&word.len()) && word.iter().all(u8::is_ascii_graphic)
}

/// The ids of the writes that have yet to arrive.
pub fn pending(value: &[u8]) -> BTreeSet<&[u8]> {
    let signed = |sign: &'static [u8]| {
        value.split(u8::is_ascii_whitespace).filter_map(move |word| word.strip_prefix(sign))
    };
    &signed(b"+").collect::<BTreeSet<_>>() - &signed(b"-").collect()
}

/// The shortest value that says the same. An id starts with the Unix time of its write, and a dot.
pub fn compacted(value: &[u8], unix_time: u32) -> Vec<u8> {
    let began = |id: &[u8]| str::from_utf8(id).ok()?.split_once('.')?.0.parse::<u32>().ok();
    let is_recent =
        |id: &&[u8]| began(id).is_none_or(|time| unix_time.saturating_sub(time) < LIFETIME_SECONDS);
    pending(value).into_iter().filter(is_recent).flat_map(|id| [b"+", id, b" "].concat()).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_stands_until_each_write_has_arrived_however_often_another_does() {
        assert_eq!(
            compacted(b"-9000.z +9000.a +9000.b -9000.a -9000.a +5.lost ", 9001),
            b"+9000.b "
        );
        assert!(pending(b"+a +b -b -a ").is_empty() && !pending(UNKNOWN).is_empty());
    }
}
