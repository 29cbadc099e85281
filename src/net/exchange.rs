//! One round trip to a cache or a router.

use std::io;

use super::blocking::{BlockingConnection, IO_TIMEOUT};
use crate::protocol::Reply;
use crate::protocol::upstream::Codec;

/// Sends the codec's pending requests, and waits for all replies. Returns how many bytes it sent.
pub fn exchange(
    connection: &mut BlockingConnection,
    codec: &mut Codec<usize>,
    on_reply: &mut dyn FnMut(usize, &Reply),
) -> io::Result<usize> {
    let mut sent_bytes = 0;
    loop {
        // For memcached, a reply may lead to another step of the same request.
        let output = codec.take_output(Vec::new()).into_vec();
        if !output.is_empty() {
            connection.send(&output)?;
            sent_bytes += output.len();
        }
        if codec.dialect().is_some() && codec.tags().next().is_none() {
            return Ok(sent_bytes);
        }
        connection.await_input(IO_TIMEOUT)?;
        codec.receive(&connection.input, on_reply).map_err(io::Error::other)?;
        connection.input.clear();
    }
}
