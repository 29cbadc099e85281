//! The messages between a running process and its successor.
//!
//! ```text
//! successor          predecessor
//!   Hello      -->
//!              <--   Welcome, with the listeners, UDP sockets and any XDP link
//!   Ready      -->   halts, and writes an offer into the header
//!              <--   Offer, with the connections
//! swaps the offer    at the close or the deadline, tries to swap it back
//! for its own id,
//! and closes
//! ```
//!
//! Connections that hold many bytes may follow the swap, while the others are served: see `late.rs`.
//!
//! A message is two lengths, a body in CBOR, and descriptors in batches of one byte each.

use std::io::{self, ErrorKind, IoSlice, IoSliceMut, Read, Write};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, recvmsg, sendmsg,
};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use socket2::Socket;

use crate::server::engine::SessionSnapshot;

/// Changes only if an older program would misunderstand a message. Unknown fields are ignored.
pub const VERSION: u32 = 1;
/// `SCM_MAX_FD`
const BATCH: usize = 253;
const BATCH_BYTES: usize = rustix::cmsg_space!(ScmRights(BATCH));

/// A successor's first message.
#[derive(Serialize, Deserialize)]
pub struct Hello {
    pub version: u32,
    pub pid: u32,
    /// Whether it understands [`Offer::late`].
    #[serde(default)]
    pub takes_late: bool,
}

/// The answer to [`Hello`]. Its first descriptor is the handoff socket.
#[derive(Serialize, Deserialize)]
pub struct Welcome {
    pub refusal: Option<String>,
    pub pid: u32,
    /// Whether it understands [`Ready::is_behind`].
    #[serde(default)]
    pub can_throttle: bool,
}

/// The successor has done all else that can fail.
#[derive(Serialize, Deserialize)]
pub struct Ready {
    /// It is not ready after all: its copy cannot keep up with the writes, so the predecessor is to
    /// serve more slowly until the next of these.
    #[serde(default)]
    pub is_behind: bool,
}

/// The predecessor's connections, and the word in the header that the successor must swap.
#[derive(Serialize, Deserialize)]
pub struct Offer {
    pub owner: u64,
    /// One for each descriptor.
    pub by_core: Vec<Vec<Option<SessionSnapshot>>>,
    /// How many more connections come after the swap, each in a [`Late`].
    #[serde(default)]
    pub late: usize,
}

/// One connection that was left out of the offer.
#[derive(Serialize, Deserialize)]
pub struct Late {
    pub core: usize,
    pub snapshot: Option<SessionSnapshot>,
}

/// One end of a connection to the handoff socket, with a deadline.
pub struct HandoffChannel {
    stream: UnixStream,
    deadline: Instant,
}

impl HandoffChannel {
    pub fn new(stream: UnixStream, timeout: Duration) -> Self {
        Self { stream, deadline: Instant::now() + timeout }
    }

    /// Sets the deadline, for all the following messages together.
    pub fn allow(&mut self, time: Duration) {
        self.deadline = Instant::now() + time;
    }

    pub fn send<'s>(
        &mut self,
        message: &impl Serialize,
        sockets: impl IntoIterator<Item = &'s Socket>,
    ) -> io::Result<()> {
        let descriptors: Vec<BorrowedFd> = sockets.into_iter().map(AsFd::as_fd).collect();
        let mut body = Vec::new();
        ciborium::into_writer(message, &mut body).map_err(io::Error::other)?;
        let lengths = [body.len(), descriptors.len()].map(|length| (length as u64).to_le_bytes());
        self.write_all(lengths.as_flattened())?;
        self.write_all(&body)?;
        for batch in descriptors.chunks(BATCH) {
            let mut room = [MaybeUninit::uninit(); BATCH_BYTES];
            let mut rights = SendAncillaryBuffer::new(&mut room);
            rights.push(SendAncillaryMessage::ScmRights(batch));
            self.in_time(|stream| {
                Ok(sendmsg(stream, &[IoSlice::new(&[0])], &mut rights, SendFlags::NOSIGNAL)?)
            })?;
        }
        Ok(())
    }

    pub fn receive<T: DeserializeOwned>(&mut self) -> io::Result<(T, Vec<Socket>)> {
        let mut lengths = [[0; 8]; 2];
        self.read_exact(lengths.as_flattened_mut())?;
        let [body_bytes, count] = lengths.map(u64::from_le_bytes);
        let mut body = Vec::new();
        Read::take(&mut *self, body_bytes).read_to_end(&mut body)?;
        let message = ciborium::from_reader(&body[..]).map_err(io::Error::other)?;
        let mut sockets = Vec::new();
        while (sockets.len() as u64) < count {
            self.receive_batch(&mut sockets)?;
        }
        Ok((message, sockets))
    }

    fn receive_batch(&mut self, sockets: &mut Vec<Socket>) -> io::Result<()> {
        let mut room = [MaybeUninit::uninit(); BATCH_BYTES];
        let mut rights = RecvAncillaryBuffer::new(&mut room);
        let received = self.in_time(|stream| {
            let byte = &mut [0];
            Ok(recvmsg(stream, &mut [IoSliceMut::new(byte)], &mut rights, RecvFlags::CMSG_CLOEXEC)?)
        })?;
        if received.flags.contains(ReturnFlags::CTRUNC) {
            return Err(io::Error::other("its connections exceed -c and ulimit -n"));
        }
        let Some(RecvAncillaryMessage::ScmRights(batch)) = rights.drain().next() else {
            return Err(closed());
        };
        sockets.extend(batch.map(Socket::from));
        Ok(())
    }

    fn in_time<T>(&self, mut call: impl FnMut(&UnixStream) -> io::Result<T>) -> io::Result<T> {
        loop {
            let left = self.deadline.saturating_duration_since(Instant::now());
            if left.is_zero() {
                return Err(io::Error::new(ErrorKind::TimedOut, "the other process took too long"));
            }
            self.stream.set_read_timeout(Some(left))?;
            self.stream.set_write_timeout(Some(left))?;
            match call(&self.stream) {
                Err(error)
                    if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => {}
                result => return result,
            }
        }
    }
}

fn closed() -> io::Error {
    io::Error::new(ErrorKind::UnexpectedEof, "the other process hung up")
}

/// A close is an error.
impl Read for HandoffChannel {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        match self.in_time(|mut stream| stream.read(buffer))? {
            0 if !buffer.is_empty() => Err(closed()),
            bytes => Ok(bytes),
        }
    }
}

impl Write for HandoffChannel {
    fn write(&mut self, buffer: &[u8]) -> io::Result<usize> {
        self.in_time(|mut stream| stream.write(buffer))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;

    #[test]
    fn the_first_release_neither_takes_nor_sends_late_connections() {
        let hello: Hello = from_value(json!({ "version": 1, "pid": 2 })).unwrap();
        let offer: Offer = from_value(json!({ "owner": 3, "by_core": [[null]] })).unwrap();
        assert!(!hello.takes_late && offer.late == 0);
    }
}
