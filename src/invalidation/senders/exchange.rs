//! One round trip to a cache or a router.

use std::io;

use crate::net::blocking::{BlockingConnection, IO_TIMEOUT};
use crate::protocol::Reply;
use crate::protocol::upstream::Codec;

/// Sends the codec's pending requests, and waits for all replies. Returns how many bytes it sent.
pub fn exchange(
    connection: &mut BlockingConnection,
    codec: &mut Codec<usize>,
    on_reply: &mut dyn FnMut(usize, &Reply),
) -> io::Result<usize> {
    let output = codec.take_output(Vec::new()).into_vec();
    connection.send(&output)?;
    while codec.dialect().is_none() || codec.tags().next().is_some() {
        connection.await_input(IO_TIMEOUT)?;
        codec.receive(&connection.input, on_reply).map_err(io::Error::other)?;
        connection.input.clear();
    }
    Ok(output.len())
}
