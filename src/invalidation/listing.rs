//! Lists the keys of a server, whether it is lookaside or memcached.

use std::io;
use std::ops::ControlFlow;

use crate::net::blocking::{BlockingConnection, IO_TIMEOUT};
use crate::protocol::upstream::{LISTING_REQUEST, ListingLine};

/// Visits keys until `visit` breaks. The error is `ResourceBusy` if it is worth asking again soon.
pub fn list_keys(
    mut connection: BlockingConnection,
    mut visit: impl FnMut(&[u8]) -> io::Result<ControlFlow<()>>,
) -> io::Result<()> {
    connection.send(LISTING_REQUEST)?;
    loop {
        let line = connection.line(IO_TIMEOUT)?;
        let kind = match ListingLine::of(&line) {
            ListingLine::Key(key) if visit(&key)?.is_break() => return Ok(()),
            ListingLine::Start | ListingLine::Key(_) => continue,
            ListingLine::End => return Ok(()),
            ListingLine::Busy => io::ErrorKind::ResourceBusy,
            ListingLine::Refusal => io::ErrorKind::Other,
        };
        let cause = format!("it does not list its keys: {}", line.escape_ascii());
        return Err(io::Error::new(kind, cause));
    }
}
