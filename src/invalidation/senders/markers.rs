//! Tells each marker of a write that the write has reached this region's replica.

use std::io::{self, ErrorKind};

use crate::base::time::unix_time;
use crate::net::blocking::BlockingConnection;
use crate::net::exchange::exchange;
use crate::protocol::upstream::Codec;
use crate::protocol::{
    Command, Delete, Exptime, Form, Reply, Request, StoreCommand, StoreMode, marker,
};

/// Appends each write's arrival to its marker, which is the step that counts. Then shortens or
/// deletes the marker, unless a writer has changed it in between.
pub fn clear_markers(
    arrivals: &[Vec<u8>],
    connection: &mut BlockingConnection,
    codec: &mut Codec<usize>,
) -> io::Result<()> {
    let parts = |index: usize| {
        arrivals[index].split_at(memchr::memchr(b' ', &arrivals[index]).unwrap_or(0))
    };
    let refused = |line: &str| io::Error::new(ErrorKind::ConnectionRefused, line);
    let store = |mode, compare| {
        Command::Store(StoreCommand::new(
            mode,
            0,
            Exptime::new(marker::LIFETIME_SECONDS.into()),
            compare,
        ))
    };
    for index in 0..arrivals.len() {
        let (key, id) = parts(index);
        let append = Request {
            value: &[b"-", id.trim_ascii(), b" "].concat(),
            ..Request::keyed(store(StoreMode::Append, None), key)
        };
        let read =
            Request::keyed(Command::GET, key).in_form(Form::Text { quiet: false, with_cas: true });
        [append, read]
            .iter()
            .try_for_each(|request| codec.push(request, index))
            .map_err(|failure| refused(failure.line()))?;
    }
    let (now, mut refusal, mut shorter) = (unix_time(), None, Vec::new());
    exchange(connection, codec, &mut |index, reply| match reply {
        // If the pool is too full for the append, the shorter value has to do without it.
        Reply::Hit(hit) => {
            let (key, id) = parts(index);
            shorter.push((
                key,
                hit.cas,
                marker::compacted(&[hit.value, b" -", id.trim_ascii()].concat(), now),
            ));
        }
        Reply::Error(line) => refusal = Some(line.escape_ascii().to_string()),
        _ => {}
    })?;
    refusal.map_or(Ok(()), |line| Err(refused(&line)))?;
    for (key, cas, value) in shorter {
        let delete = Command::Delete(Delete { compare: Some(cas), ..Delete::default() });
        let command = if value.is_empty() { delete } else { store(StoreMode::Set, Some(cas)) };
        codec
            .push(&Request { value: &value, ..Request::keyed(command, key) }, 0)
            .map_err(|failure| refused(failure.line()))?;
    }
    exchange(connection, codec, &mut |_, _| {}).map(drop)
}
