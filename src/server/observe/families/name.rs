//! The name of a key's family: the key, with a `*` for each part that looks like an id.
//!
//! A name has only letters, digits, `_`, `-`, `*` and the delimiters, whatever the key holds.

use std::ops::Range;

use arrayvec::ArrayVec;

const MAX_NAME_BYTES: usize = 96;
/// A longer run of letters is taken for a token.
const MAX_WORD_BYTES: usize = 24;
/// So many letters from `a` to `f` are taken for a number.
const MIN_HEX_BYTES: usize = 8;
pub const ANY: u8 = b'*';

pub type Name = ArrayVec<u8, MAX_NAME_BYTES>;

pub fn is_delimiter(byte: u8) -> bool {
    matches!(byte, b':' | b'/' | b'.' | b'|' | b'#' | b'=' | b',' | b';' | b'?' | b'&')
}

/// Where the parts between the delimiters are. Some may be empty.
pub fn parts(text: &[u8]) -> impl Iterator<Item = Range<usize>> {
    text.split(|&byte| is_delimiter(byte)).scan(0, |start, part| {
        let range = *start..*start + part.len();
        *start = range.end + 1;
        Some(range)
    })
}

pub fn name_of(key: &[u8]) -> Name {
    let mut name = Name::new();
    for range in parts(key) {
        let part = &key[range.clone()];
        // Django starts each key with its version, as in `:1:`.
        let is_version = range.start == 1 && range.end < key.len() && is_small_number(part);
        let kept = if is_version { part } else { &part[..constant_bytes(part)] };
        if name.remaining_capacity() < kept.len() + 3 {
            name.push(ANY);
            break;
        }
        name.extend(kept.iter().copied());
        name.extend((kept.len() < part.len()).then_some(ANY));
        name.extend(key.get(range.end).copied());
    }
    name
}

/// How much of the part comes before any id: `post_` of `post_17`, and `key` of `key17`.
fn constant_bytes(part: &[u8]) -> usize {
    let mut kept = 0;
    for piece in part.split_inclusive(|byte| matches!(byte, b'_' | b'-')) {
        let word = piece.strip_suffix(b"_").or(piece.strip_suffix(b"-")).unwrap_or(piece);
        let letters = word.iter().take_while(|byte| byte.is_ascii_alphabetic()).count();
        let (start, rest) = word.split_at(letters);
        let is_hex = start.iter().all(u8::is_ascii_hexdigit);
        let is_token = letters > MAX_WORD_BYTES || (is_hex && letters >= MIN_HEX_BYTES);
        if !is_token && (rest.is_empty() || (start == b"v" && is_small_number(rest))) {
            kept += piece.len();
        } else {
            let is_numbered = !is_token && !is_hex && rest.iter().all(u8::is_ascii_digit);
            return kept + if is_numbered { letters } else { 0 };
        }
    }
    kept
}

fn is_small_number(text: &[u8]) -> bool {
    (1..=2).contains(&text.len()) && text.iter().all(u8::is_ascii_digit)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ids_become_stars_and_the_rest_of_a_key_stays() {
        for (key, name) in [
            ("user:17", "user:*"),
            ("user:17:profile", "user:*:profile"),
            (":1:post:17", ":1:post:*"),
            (":1:post_count", ":1:post_count"),
            (":1:template.cache.sidebar.0cc175b9c0f1b6a831c399e2", ":1:template.cache.sidebar.*"),
            ("site:1:author_posts_9", "site:*:author_posts_*"),
            ("views/posts/show:ab12cd/posts/1-20261230", "views/posts/show:*/posts/*"),
            ("api:v2:key17", "api:v2:key*"),
            ("s:deadbeef-baba-1026-9564-5b8c656024db", "s:*"),
            ("s:abc123", "s:*"),
            ("email:bob@example.com", "email:*.com"),
            ("a b\r\n\x1b\"é:x", "*:x"),
            ("42", "*"),
        ] {
            assert_eq!(str::from_utf8(&name_of(key.as_bytes())), Ok(name), "{key}");
        }
    }

    #[test]
    fn a_long_name_is_cut() {
        for part in ["a:", "1:", ":", "abcdefghij_", "x1."] {
            for count in 1..=250 / part.len() {
                let name = name_of(part.repeat(count).as_bytes());
                assert!(count * part.len() <= MAX_NAME_BYTES || name.contains(&ANY));
            }
        }
    }
}
