//! One AF_XDP socket, with its frames' memory (the UMEM) and its four rings.
//!
//! A chunk of the UMEM holds one frame. Those for receiving go round the fill and receive rings, and
//! those for sending go round the send and completion rings. Each ring has room for all its chunks.

#![allow(unsafe_code)]

use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::sync::Arc;
use std::{io, mem, ptr, slice};

use libc::{c_int, xdp_desc};
use socket2::{Domain, Socket, Type};

use super::ring::{Mapping, Ring};

/// A full frame at the usual MTU. It fits a chunk with the room that the kernel keeps around it.
pub const MAX_FRAME_BYTES: usize = 1536;
const CHUNK_BYTES: usize = 2048;
pub const RECEIVE_CHUNKS: u32 = 2048;
const SEND_CHUNKS: u32 = 1024;
/// In copy mode, one system call sends at most so many frames.
const FRAMES_PER_CALL: usize = 32;

/// The descriptor, which any thread may use.
pub struct SocketHandle(Socket);

/// The rings and the frames, which one core uses.
pub struct XdpSocket {
    pub handle: Arc<SocketHandle>,
    umem: Mapping,
    fill: Ring<u64, RECEIVE_CHUNKS>,
    receive: Ring<xdp_desc, RECEIVE_CHUNKS>,
    send: Ring<xdp_desc, SEND_CHUNKS>,
    completion: Ring<u64, SEND_CHUNKS>,
    /// The chunks for sending that the kernel does not have.
    free_chunks: Vec<u64>,
}

impl SocketHandle {
    /// The kernel uses zero-copy if the card's driver can. Returns whether it does.
    pub fn bind(&self, interface: u32, queue: u32) -> io::Result<bool> {
        let address = libc::sockaddr_xdp {
            sxdp_family: libc::AF_XDP as u16,
            sxdp_flags: libc::XDP_USE_NEED_WAKEUP,
            sxdp_ifindex: interface,
            sxdp_queue_id: queue,
            sxdp_shared_umem_fd: 0,
        };
        let bytes = size_of_val(&address) as libc::socklen_t;
        // SAFETY: the kernel reads so many bytes of the address.
        check(unsafe { libc::bind(self.0.as_raw_fd(), (&raw const address).cast(), bytes) })?;
        // SAFETY: it is plain integers.
        let options: libc::xdp_options = unsafe { self.option(libc::XDP_OPTIONS)? };
        Ok(options.flags & libc::XDP_OPTIONS_ZEROCOPY != 0)
    }

    /// The frames that the kernel could not put in the receive ring.
    pub fn overflows(&self) -> u64 {
        // SAFETY: it is plain integers.
        let counts = unsafe { self.option::<libc::xdp_statistics>(libc::XDP_STATISTICS) };
        counts.map_or(0, |counts| counts.rx_dropped + counts.rx_ring_full)
    }

    /// # Safety
    /// Any bytes must make a valid `T`.
    unsafe fn option<T>(&self, name: c_int) -> io::Result<T> {
        let (socket, mut bytes) = (self.0.as_raw_fd(), size_of::<T>() as libc::socklen_t);
        // SAFETY: the caller vouches for `T`, and the kernel writes no more than `bytes`.
        unsafe {
            let mut value: T = mem::zeroed();
            let pointer = (&raw mut value).cast();
            check(libc::getsockopt(socket, libc::SOL_XDP, name, pointer, &raw mut bytes))?;
            Ok(value)
        }
    }

    /// # Safety
    /// Any memory that `value` points to must be for the kernel to write.
    unsafe fn set_option<T>(&self, name: c_int, value: &T) -> io::Result<()> {
        let (pointer, bytes) = (ptr::from_ref(value).cast(), size_of::<T>() as libc::socklen_t);
        // SAFETY: the kernel reads so many bytes of the value.
        check(unsafe { libc::setsockopt(self.0.as_raw_fd(), libc::SOL_XDP, name, pointer, bytes) })
    }
}

impl AsFd for SocketHandle {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl XdpSocket {
    /// This needs privileges, and binding it later does not.
    pub fn new() -> io::Result<Self> {
        let handle = SocketHandle(Socket::new(Domain::from(libc::AF_XDP), Type::RAW, None)?);
        // In copy mode, this limits the frames that wait in the card.
        handle.0.set_send_buffer_size(SEND_CHUNKS as usize * CHUNK_BYTES)?;
        let umem = Mapping::new((RECEIVE_CHUNKS + SEND_CHUNKS) as usize * CHUNK_BYTES, None)?;
        let chunk = |index: u32| u64::from(index) * CHUNK_BYTES as u64;
        // SAFETY: the structures are plain integers. The UMEM is new, and is used only as the rings
        // allow. Each ring is mapped with the size that it is given here, and its own offsets.
        let mut socket = unsafe {
            let mut region: libc::xdp_umem_reg = mem::zeroed();
            (region.addr, region.len) = (umem.start.expose_provenance() as u64, umem.bytes as u64);
            region.chunk_size = CHUNK_BYTES as u32;
            handle.set_option(libc::XDP_UMEM_REG, &region)?;
            handle.set_option(libc::XDP_UMEM_FILL_RING, &RECEIVE_CHUNKS)?;
            handle.set_option(libc::XDP_RX_RING, &RECEIVE_CHUNKS)?;
            handle.set_option(libc::XDP_TX_RING, &SEND_CHUNKS)?;
            handle.set_option(libc::XDP_UMEM_COMPLETION_RING, &SEND_CHUNKS)?;
            let offsets: libc::xdp_mmap_offsets = handle.option(libc::XDP_MMAP_OFFSETS)?;
            let fd = handle.as_fd();
            Self {
                fill: Ring::map(fd, libc::XDP_UMEM_PGOFF_FILL_RING, offsets.fr)?,
                receive: Ring::map(fd, libc::XDP_PGOFF_RX_RING as u64, offsets.rx)?,
                send: Ring::map(fd, libc::XDP_PGOFF_TX_RING as u64, offsets.tx)?,
                completion: Ring::map(fd, libc::XDP_UMEM_PGOFF_COMPLETION_RING, offsets.cr)?,
                free_chunks: (RECEIVE_CHUNKS..RECEIVE_CHUNKS + SEND_CHUNKS).map(chunk).collect(),
                handle: Arc::new(handle),
                umem,
            }
        };
        (0..RECEIVE_CHUNKS).for_each(|index| socket.fill.push(chunk(index)));
        socket.fill.publish();
        Ok(socket)
    }

    /// The frames that have been received and not yet released.
    #[inline]
    pub fn frames(&self) -> impl ExactSizeIterator<Item = &[u8]> {
        self.receive.entries().map(|xdp_desc { addr, len, .. }| {
            // SAFETY: the kernel has put a frame there, in the UMEM, and does not touch its chunk
            // until `release`, which ends this borrow.
            unsafe { slice::from_raw_parts(self.umem.start.add(addr as usize), len as usize) }
        })
    }

    /// Lets the kernel reuse the chunks of the first so many frames.
    #[inline]
    pub fn release(&mut self, count: usize) {
        let frames = self.receive.entries().take(count);
        let count = frames.len();
        frames.for_each(|frame| self.fill.push(frame.addr - frame.addr % CHUNK_BYTES as u64));
        self.receive.skip(count);
        self.fill.publish();
    }

    /// In zero-copy mode, a card that has run out of chunks waits to be told of more.
    #[inline]
    pub fn resume_receiving(&self) {
        if self.fill.needs_wakeup() {
            let _ = self.handle.0.recv_with_flags(&mut [], libc::MSG_DONTWAIT);
        }
    }

    #[inline]
    pub fn has_room(&self) -> bool {
        !self.free_chunks.is_empty()
    }

    /// Queues the frame whose length `write` returns. Returns whether there was room and a frame.
    #[inline]
    pub fn push(&mut self, write: impl FnOnce(&mut [u8]) -> Option<usize>) -> bool {
        let Some(&addr) = self.free_chunks.last() else { return false };
        // SAFETY: a free chunk is in the UMEM, and neither the kernel nor a borrow has it.
        let chunk =
            unsafe { slice::from_raw_parts_mut(self.umem.start.add(addr as usize), CHUNK_BYTES) };
        let Some(bytes) = write(chunk) else { return false };
        self.free_chunks.pop();
        self.send.push(xdp_desc { addr, len: bytes as u32, options: 0 });
        true
    }

    /// Whether the kernel has yet to take a frame that was pushed.
    #[inline]
    pub fn has_unsent(&self) -> bool {
        self.send.untaken() > 0
    }

    /// Has the kernel send what it can without waiting. Returns how many frames the device dropped.
    pub fn transmit(&mut self) -> usize {
        self.send.publish();
        let mut dropped = 0;
        for _ in 0..self.send.untaken().div_ceil(FRAMES_PER_CALL) {
            if !self.send.needs_wakeup() {
                break;
            }
            let sent = self.handle.0.send_with_flags(&[], libc::MSG_DONTWAIT);
            match sent.map_err(|error| error.raw_os_error()) {
                Err(Some(libc::EAGAIN)) => {}
                Err(Some(libc::EBUSY)) => dropped += 1,
                _ => break,
            }
        }
        dropped
    }

    /// Frees the chunks of the frames that the kernel has finished with, and returns their number.
    pub fn reclaim(&mut self) -> usize {
        let chunks = self.completion.entries();
        let count = chunks.len();
        self.free_chunks.extend(chunks);
        self.completion.skip(count);
        count
    }
}

fn check(result: c_int) -> io::Result<()> {
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
}
