//! The listing of all keys of a server, whether it is lookaside or memcached.

use percent_encoding::percent_decode;

/// Unlike a walk of memcached's LRUs, one of its hash table skips no item that is read meanwhile.
pub const LISTING_REQUEST: &[u8] = b"lru_crawler metadump hash\r\n";

/// One line of the reply to [`LISTING_REQUEST`].
pub enum ListingLine {
    Start,
    Key(Vec<u8>),
    End,
    /// memcached has one crawler, which cannot walk a table that is growing. Ask again soon.
    Busy,
    Refusal,
}

impl ListingLine {
    pub fn of(line: &[u8]) -> Self {
        let first_word = line.split(|&byte| byte == b' ').next().unwrap_or_default();
        match (first_word.strip_prefix(b"key="), first_word) {
            (Some(key), _) => Self::Key(percent_decode(key).collect()),
            (None, b"OK") => Self::Start,
            (None, b"END") => Self::End,
            (None, word) if word == b"BUSY" || line.ends_with(b"try again later") => Self::Busy,
            (None, _) => Self::Refusal,
        }
    }
}
