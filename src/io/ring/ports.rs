//! UDP sockets: one multishot receive each, and any number of sends.

use std::net::SocketAddr;
use std::os::fd::AsRawFd;
use std::{io, mem};

use io_uring::opcode;
use io_uring::types::{Fd, RecvMsgOut};
use socket2::{SockAddr, Socket};

use super::provided::ProvidedBuffers;
use super::queue::{Completion, Kind, Queue};
use crate::io::driver::{DATAGRAM_BYTES, Event, PortId};

const GROUP: u16 = 1;
const MIN_BUFFERS: usize = 8;
const MAX_BUFFERS: usize = 128;
/// What a buffer takes while its datagrams are small.
const RESIDENT_BUFFER_BYTES: usize = 4 << 10;
/// The largest datagram, with the kernel's header and the peer's address.
/// Only the part that a datagram fills becomes resident.
const BUFFER_BYTES: usize = (64 << 10) + 3 * 64;

/// The ring's UDP sockets.
pub struct Ports {
    /// Never closed while the driver lives.
    ports: Vec<Port>,
    receiving: bool,
    buffers: ProvidedBuffers,
    /// Tells the kernel how much of each buffer is for the address.
    message: Box<libc::msghdr>,
    segment_size: Box<SegmentSize>,
    #[expect(clippy::vec_box, reason = "the kernel holds pointers to the addresses")]
    outgoing: Vec<Box<Outgoing>>,
    free_outgoing: Vec<usize>,
}

struct Port {
    socket: Socket,
    armed: bool,
}

/// The control message that has the kernel or the card cut a GSO batch into datagrams.
/// As an option of the socket, it would pass to a successor and be the same for all routes.
#[repr(C)]
struct SegmentSize {
    header: libc::cmsghdr,
    bytes: u16,
}

struct Outgoing {
    port: PortId,
    peer: SockAddr,
    buffer: Vec<u8>,
    /// How many are under way.
    sends: usize,
    /// While it is being sent whole, with a [`SegmentSize`].
    gso_message: Option<(libc::msghdr, libc::iovec)>,
}

impl Ports {
    /// # Safety
    /// The result must not be dropped while `queue` has operations under way.
    pub unsafe fn new(queue: &Queue, receive_bytes: usize) -> io::Result<Self> {
        let count =
            1 << (receive_bytes / RESIDENT_BUFFER_BYTES).clamp(MIN_BUFFERS, MAX_BUFFERS).ilog2();
        // SAFETY: `msghdr` is plain integers and raw pointers.
        let mut message: Box<libc::msghdr> = Box::new(unsafe { mem::zeroed() });
        message.msg_namelen = size_of::<libc::sockaddr_in6>() as libc::socklen_t;
        // SAFETY: it is plain integers.
        let mut header: libc::cmsghdr = unsafe { mem::zeroed() };
        header.cmsg_len = (mem::offset_of!(SegmentSize, bytes) + size_of::<u16>()) as _;
        (header.cmsg_level, header.cmsg_type) = (libc::SOL_UDP, libc::UDP_SEGMENT);
        Ok(Self {
            ports: Vec::new(),
            receiving: true,
            // SAFETY: passed on to the caller.
            buffers: unsafe { ProvidedBuffers::register(&queue.ring, GROUP, count, BUFFER_BYTES)? },
            message,
            segment_size: Box::new(SegmentSize { header, bytes: DATAGRAM_BYTES as u16 }),
            outgoing: Vec::new(),
            free_outgoing: Vec::new(),
        })
    }

    pub fn attach(&mut self, socket: Socket) -> PortId {
        self.ports.push(Port { socket, armed: false });
        PortId(self.ports.len() - 1)
    }

    pub fn set_receiving(&mut self, receiving: bool, queue: &mut Queue) {
        if mem::replace(&mut self.receiving, receiving) {
            self.cancel_unwanted(queue);
        }
    }

    pub fn cancel_unwanted(&self, queue: &mut Queue) {
        for (index, port) in self.ports.iter().enumerate() {
            if port.armed && !self.receiving {
                queue.cancel(Kind::ReceiveDatagram, index);
            }
        }
    }

    pub fn are_still(&self) -> bool {
        self.free_outgoing.len() == self.outgoing.len() && self.ports.iter().all(|port| !port.armed)
    }

    pub fn restart_receives(&mut self, queue: &mut Queue) {
        for (index, port) in self.ports.iter_mut().enumerate() {
            if self.receiving && !mem::replace(&mut port.armed, true) {
                let fd = Fd(port.socket.as_raw_fd());
                let receive = opcode::RecvMsgMulti::new(fd, &raw const *self.message, GROUP);
                // SAFETY: socket and message live as long as `self`.
                unsafe { queue.push(Kind::ReceiveDatagram, index, receive.build()) };
            }
        }
    }

    pub fn send(&mut self, port: PortId, peer: SocketAddr, buffer: Vec<u8>, queue: &mut Queue) {
        let datagram = Outgoing { port, peer: peer.into(), buffer, sends: 0, gso_message: None };
        let index = match self.free_outgoing.pop() {
            Some(index) => {
                *self.outgoing[index] = datagram;
                index
            }
            None => {
                self.outgoing.push(Box::new(datagram));
                self.outgoing.len() - 1
            }
        };
        if self.outgoing[index].buffer.len() > DATAGRAM_BYTES {
            self.send_whole(index, queue);
        } else {
            self.send_each(index, queue);
        }
    }

    fn send_whole(&mut self, index: usize, queue: &mut Queue) {
        let Outgoing { port, peer, buffer, sends, gso_message } = &mut *self.outgoing[index];
        let bytes = libc::iovec { iov_base: buffer.as_mut_ptr().cast(), iov_len: buffer.len() };
        // SAFETY: `msghdr` is plain integers and raw pointers.
        let (message, bytes) = gso_message.insert((unsafe { mem::zeroed() }, bytes));
        (message.msg_name, message.msg_namelen) = (peer.as_ptr().cast_mut().cast(), peer.len());
        (message.msg_iov, message.msg_iovlen) = (bytes, 1);
        message.msg_control = (&raw const *self.segment_size).cast_mut().cast();
        message.msg_controllen = size_of::<SegmentSize>() as _;
        let send = opcode::SendMsg::new(Fd(self.ports[port.0].socket.as_raw_fd()), message);
        // SAFETY: all that it points to is boxed, and is not freed or reused before the completion.
        unsafe { queue.push(Kind::SendDatagram, index, send.build()) };
        *sends += 1;
    }

    fn send_each(&mut self, index: usize, queue: &mut Queue) {
        let Outgoing { port, peer, buffer, sends, .. } = &mut *self.outgoing[index];
        let socket = &self.ports[port.0].socket;
        for part in buffer.chunks(DATAGRAM_BYTES) {
            let send = opcode::Send::new(Fd(socket.as_raw_fd()), part.as_ptr(), part.len() as u32)
                .dest_addr(peer.as_ptr().cast())
                .dest_addr_len(peer.len());
            // SAFETY: the box is neither freed nor reused before the last of its completions.
            unsafe { queue.push(Kind::SendDatagram, index, send.build()) };
            *sends += 1;
        }
    }

    /// # Safety
    /// `completion` must be of a receive here, and not yet given to [`Self::on_receive`].
    pub unsafe fn peek(&self, completion: &Completion) -> Option<&[u8]> {
        // SAFETY: passed on to the caller.
        let bytes = unsafe { self.buffers.peek(completion.buffer()?, completion.result().ok()?) };
        let payload_bytes = RecvMsgOut::parse(bytes, &self.message).ok()?.payload_data().len();
        Some(&bytes[bytes.len() - payload_bytes..])
    }

    pub fn on_receive(&mut self, completion: &Completion, on_event: &mut dyn FnMut(Event)) {
        let port = PortId(completion.index);
        self.ports[port.0].armed = !completion.is_last();
        let Some(buffer) = completion.buffer() else {
            return;
        };
        let deliver = |bytes: &[u8]| {
            if let Ok(datagram) = RecvMsgOut::parse(bytes, &self.message)
                && let Some(peer) = parse_address(datagram.name_data())
            {
                on_event(Event::Datagram { port, peer, bytes: datagram.payload_data() });
            }
        };
        // SAFETY: this is the completion that reported them.
        unsafe { self.buffers.consume(buffer, completion.result().unwrap_or(0), deliver) };
    }

    pub fn on_send(
        &mut self,
        completion: &Completion,
        queue: &mut Queue,
        on_event: &mut dyn FnMut(Event),
    ) {
        let outgoing = &mut self.outgoing[completion.index];
        outgoing.sends -= 1;
        match completion.result() {
            // The route's MTU is too small, or its device cannot do it.
            Err(libc::EINVAL | libc::EMSGSIZE | libc::EIO)
                if outgoing.gso_message.take().is_some() =>
            {
                self.send_each(completion.index, queue)
            }
            _ if outgoing.sends > 0 => {}
            _ => {
                self.free_outgoing.push(completion.index);
                on_event(Event::DatagramSent { buffer: mem::take(&mut outgoing.buffer) });
            }
        }
    }
}

fn parse_address(name: &[u8]) -> Option<SocketAddr> {
    // SAFETY: the name is an address from the kernel, of at most the
    // `msg_namelen` that was asked for, which the zeroed storage exceeds.
    let ((), address) = unsafe {
        SockAddr::try_init(|storage, length| {
            storage.cast::<u8>().copy_from(name.as_ptr(), name.len());
            length.write(name.len() as libc::socklen_t);
            Ok(())
        })
    }
    .ok()?;
    address.as_socket()
}
