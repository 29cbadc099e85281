//! Items as the dumps list them. A key may hold any byte, so none is shown raw
//! unless it is a plain word.

use std::borrow::Cow;
use std::fmt::Display;

use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;
use percent_encoding::{AsciiSet, CONTROLS, NON_ALPHANUMERIC, percent_encode};

use crate::protocol::command::Listing;
use crate::protocol::reply::Listed;

const RESERVED_IN_URLS: &AsciiSet =
    &NON_ALPHANUMERIC.remove(b'~').remove(b'-').remove(b'.').remove(b'_');

/// A template's `url` filter makes keys with it, so it must not change.
pub fn url_encoded(key: &[u8]) -> impl Display {
    percent_encode(key, RESERVED_IN_URLS)
}

/// In visible ASCII, whatever it holds. No two keys look alike.
pub fn escaped(key: &[u8]) -> impl Display {
    const UNCLEAR: &AsciiSet = &CONTROLS.add(b' ').add(b'%');
    percent_encode(key, UNCLEAR)
}

/// The key itself if it is a plain word, and otherwise URL-encoded.
pub fn printable(key: &[u8]) -> Cow<'_, str> {
    as_word(key).map_or_else(|| url_encoded(key).to_string().into(), Cow::from)
}

fn as_word(key: &[u8]) -> Option<&str> {
    str::from_utf8(key).ok().filter(|word| !word.contains(|c: char| c == ' ' || c.is_control()))
}

pub fn line(listing: Option<Listing>, item: &Listed) -> String {
    let Listed { key, flags, cas, class, value_bytes, stored_bytes, .. } = *item;
    match listing {
        Some(Listing::Items) => {
            format!(
                "ITEM {} [{value_bytes} b; {} s]\r\n",
                printable(key),
                item.expires.unwrap_or(0)
            )
        }
        Some(Listing::Gets) => match as_word(key) {
            Some(word) => format!("mg {word}\r\n"),
            None => format!("mg {} b\r\n", BASE64.encode(key)),
        },
        _ => format!(
            "key={} exp={} la={} cas={cas} fetch={} cls={class} size={stored_bytes} flags={flags}\n",
            url_encoded(key),
            item.expires.map_or(-1, i64::from),
            item.now.saturating_sub(item.idle_seconds),
            if item.was_fetched { "yes" } else { "no" },
        ),
    }
}
