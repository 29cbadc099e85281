//! Lists the keys of a server, whether it is lookaside or memcached.

use std::io;
use std::ops::ControlFlow;

use percent_encoding::percent_decode;

use crate::wire::{PATIENCE, Wire};

/// Unlike a walk of memcached's LRUs, one of its hash table skips no item that is read meanwhile.
const REQUEST: &[u8] = b"lru_crawler metadump hash\r\n";

/// The error is `ResourceBusy` if it is worth asking again soon.
pub fn list_keys(
    mut wire: Wire,
    mut visit: impl FnMut(&[u8]) -> io::Result<ControlFlow<()>>,
) -> io::Result<()> {
    wire.send(REQUEST)?;
    loop {
        let line = wire.line(PATIENCE)?;
        let first_word = line.split(|&byte| byte == b' ').next().unwrap_or_default();
        match (first_word.strip_prefix(b"key="), first_word) {
            (Some(key), _) if visit(&Vec::from_iter(percent_decode(key)))?.is_continue() => {}
            (Some(_), _) | (None, b"END") => return Ok(()),
            (None, b"OK") => {}
            (None, word) => {
                // memcached has one crawler, which cannot walk a table that is growing.
                let is_busy = word == b"BUSY" || line.ends_with(b"try again later");
                let kind = if is_busy { io::ErrorKind::ResourceBusy } else { io::ErrorKind::Other };
                let cause = format!("it does not list its keys: {}", line.escape_ascii());
                return Err(io::Error::new(kind, cause));
            }
        }
    }
}
