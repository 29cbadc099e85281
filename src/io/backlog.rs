//! Asks the kernel what a socket holds, so that a core can leave bytes there until it has room for them.

use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd};

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use socket2::Socket;

use crate::base::output::Output;

/// Several of the largest segments.
const MIN_LOW_WATER_MARK: usize = 256 << 10;

/// The bytes that have arrived on a stream and have not been received.
#[derive(Clone, Copy, Debug, Default)]
pub struct Unread {
    pub bytes: usize,
    /// The kernel will take no more until some are received, or the stream has ended.
    pub is_full: bool,
}

/// The bytes that were given to a stream and have not reached its peer.
#[derive(Clone, Copy, Debug, Default)]
pub struct Undelivered {
    pub bytes: usize,
    /// About how many more the kernel would take at once.
    pub room: usize,
}

pub fn unread(socket: &Socket, wanted_bytes: usize) -> Unread {
    let bytes = rustix::io::ioctl_fionread(socket).unwrap_or(0) as usize;
    if bytes >= wanted_bytes {
        return Unread { bytes, is_full: false };
    }
    // TCP enlarges its buffer to the low-water mark if it can, and polls as readable if it cannot.
    // The mark is higher than what is wanted, because a buffer that is nearly full polls so too.
    set_low_water_mark(socket, wanted_bytes.saturating_mul(2).max(MIN_LOW_WATER_MARK));
    // A peek has it tell the peer of the larger window.
    let _ =
        socket.recv_with_flags(&mut [MaybeUninit::uninit()], libc::MSG_PEEK | libc::MSG_DONTWAIT);
    let is_full = polls_as(socket, PollFlags::POLLIN);
    set_low_water_mark(socket, 1);
    Unread { bytes, is_full }
}

/// `sending` is the send under way, with how much of it the kernel has taken.
#[allow(unsafe_code)]
pub fn undelivered(socket: &Socket, sending: &Option<(Output, usize)>) -> Undelivered {
    // A broken stream never drains, and any send on it ends at once.
    if polls_as(socket, PollFlags::empty()) {
        return Undelivered { bytes: 0, room: usize::MAX };
    }
    let mut queued: libc::c_int = 0;
    // SAFETY: this request, which sockets know as `SIOCOUTQ`, writes one `int`.
    unsafe { libc::ioctl(socket.as_raw_fd(), libc::TIOCOUTQ, &raw mut queued) };
    let bytes = queued as usize + sending.as_ref().map_or(0, |(output, sent)| output.len() - sent);
    // The size also has to cover the kernel's own bookkeeping.
    let room = (socket.send_buffer_size().unwrap_or(0) / 2).saturating_sub(bytes);
    Undelivered { bytes, room }
}

/// Also true after an error or a hang-up.
fn polls_as(socket: &Socket, flags: PollFlags) -> bool {
    poll(&mut [PollFd::new(socket.as_fd(), flags)], PollTimeout::ZERO).is_ok_and(|count| count > 0)
}

#[allow(unsafe_code)]
fn set_low_water_mark(socket: &Socket, bytes: usize) {
    let mark = libc::c_int::try_from(bytes).unwrap_or(libc::c_int::MAX);
    let (value, length) = ((&raw const mark).cast(), size_of_val(&mark) as libc::socklen_t);
    // SAFETY: the kernel only reads the one `int`.
    unsafe {
        libc::setsockopt(socket.as_raw_fd(), libc::SOL_SOCKET, libc::SO_RCVLOWAT, value, length)
    };
}
