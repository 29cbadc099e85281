//! System calls that move large values between a socket and the place where they lie, for both drivers.

use std::io::IoSlice;

use arrayvec::ArrayVec;
use rustix::net::{RecvFlags, recv};
use socket2::Socket;

use crate::base::output::Output;

const SLICES_PER_CALL: usize = 256;
/// What a driver reads by itself in a turn while it expects a large value. That much is copied.
const FIRST_READ_BYTES: usize = 2 << 10;
/// It stops expecting one after this many bytes, of which each read counts for a minimum.
const EXPECTING_BYTES: usize = 4 * FIRST_READ_BYTES;
const MIN_COUNTED_BYTES: usize = EXPECTING_BYTES / 32;

/// Whether a stream has had a large value lately. If so, the next is left in the kernel for
/// [`StreamDriver::read_into`](super::StreamDriver::read_into).
#[derive(Default)]
pub struct LargeReads {
    expecting_bytes: usize,
}

impl LargeReads {
    pub fn expect(&mut self) {
        self.expecting_bytes = EXPECTING_BYTES;
    }

    /// The driver has read this much by itself.
    #[inline]
    pub fn count(&mut self, bytes: usize) {
        self.expecting_bytes = self.expecting_bytes.saturating_sub(bytes.max(MIN_COUNTED_BYTES));
    }

    /// The limit on the driver's own reads, given the one that its user has set.
    #[inline]
    pub fn limit(&self, max_bytes: Option<usize>) -> Option<usize> {
        match self.expecting_bytes {
            0 => max_bytes,
            _ => Some(max_bytes.unwrap_or(usize::MAX).min(FIRST_READ_BYTES)),
        }
    }
}

/// Appends what has arrived. An error or the stream's end is left for the driver's next read.
#[allow(unsafe_code)]
pub fn read_into(socket: &Socket, buffer: &mut Vec<u8>, max_bytes: usize) -> usize {
    buffer.reserve_exact(max_bytes);
    let room = &mut buffer.spare_capacity_mut()[..max_bytes];
    let count = recv(socket, room, RecvFlags::DONTWAIT).map_or(0, |((bytes, _), _)| bytes.len());
    // SAFETY: the kernel has filled that many bytes of the spare room.
    unsafe { buffer.set_len(buffer.len() + count) };
    count
}

/// Gives the kernel all that it takes at once of an output with segments, of which `sent` bytes have
/// gone. Returns what is left as an output that pins nothing, and how much of that has been sent.
/// An error is left for the driver's next send.
pub fn send_segments(socket: &Socket, mut output: Output, mut sent: usize) -> (Output, usize) {
    while sent < output.len() {
        // It is filled in place, since moving it would cost as much as copying a value.
        let mut slices = ArrayVec::<_, SLICES_PER_CALL>::new();
        slices.extend(output.slices_from(sent).take(SLICES_PER_CALL).map(IoSlice::new));
        let flags = libc::MSG_DONTWAIT | libc::MSG_NOSIGNAL;
        let count = socket.send_vectored_with_flags(&slices, flags).unwrap_or(0);
        sent += count;
        if count < slices.iter().map(|slice| slice.len()).sum() {
            drop(slices);
            let sent = output.unpin(sent);
            return (output, sent);
        }
    }
    output.clear();
    (output, 0)
}
