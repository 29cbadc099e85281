//! UDP sockets: one multishot receive each, and any number of sends.
//!
//! The ring keeps no order among sends that fail or wait for room. So a message has one send under
//! way at a time, and its datagrams leave in order.

use std::collections::HashSet;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::AsRawFd;
use std::{io, mem};

use io_uring::opcode;
use io_uring::types::{Fd, RecvMsgOut};
use socket2::{SockAddr, Socket};

use super::provided::ProvidedBuffers;
use super::queue::{Completion, Kind, Queue};
use crate::io::driver::{DATAGRAM_BYTES, Event, Ingress, MAX_GSO_BYTES, PortId};

const GROUP: u16 = 1;
const MIN_BUFFERS: usize = 8;
const MAX_BUFFERS: usize = 128;
/// What a buffer takes while its datagrams are small.
const RESIDENT_BUFFER_BYTES: usize = 4 << 10;
/// The largest datagram, with the kernel's header and the peer's address.
/// Only the part that a datagram fills becomes resident.
const BUFFER_BYTES: usize = (64 << 10) + 3 * 64;
/// After this many batches without GSO, it is tried again, since routes change.
const GSO_RETRY_BATCHES: usize = 4096;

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
    /// The latest batch, if it is full and has not left yet. Its message may go on in the next.
    last_full_batch: Option<usize>,
    without_gso: PeersWithoutGso,
}

/// The peers whose route has refused a GSO batch, so that the next does not cost a failed call too.
#[derive(Default)]
struct PeersWithoutGso {
    peers: HashSet<IpAddr>,
    batches: usize,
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
    /// How much of the buffer has been sent, or is in the send under way.
    sent_bytes: usize,
    /// The batch that waits for this one.
    next: Option<usize>,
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
            last_full_batch: None,
            without_gso: PeersWithoutGso::default(),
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
        let (peer, is_full) = (SockAddr::from(peer), buffer.len() == MAX_GSO_BYTES);
        let previous = self.last_full_batch.filter(|&previous| {
            self.outgoing[previous].port == port && self.outgoing[previous].peer == peer
        });
        let datagram =
            Outgoing { port, peer, buffer, sent_bytes: 0, next: None, gso_message: None };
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
        self.last_full_batch = is_full.then_some(index);
        match previous {
            Some(previous) => self.outgoing[previous].next = Some(index),
            None => self.start(index, queue),
        }
    }

    fn start(&mut self, index: usize, queue: &mut Queue) {
        let Outgoing { peer, buffer, .. } = &*self.outgoing[index];
        if buffer.len() > DATAGRAM_BYTES && !self.without_gso.contains(peer) {
            self.send_whole(index, queue);
        } else {
            self.send_each(index, queue);
        }
    }

    fn send_whole(&mut self, index: usize, queue: &mut Queue) {
        let Outgoing { port, peer, buffer, sent_bytes, gso_message, .. } =
            &mut *self.outgoing[index];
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
        *sent_bytes = buffer.len();
    }

    /// Sends datagrams directly while the socket has room. The ring gets the first that must wait, or
    /// else the last, so that there is always a completion.
    fn send_each(&mut self, index: usize, queue: &mut Queue) {
        let Outgoing { port, peer, buffer, sent_bytes, .. } = &mut *self.outgoing[index];
        let socket = &self.ports[port.0].socket;
        let must_wait = |datagram| {
            let sent = socket.send_to_with_flags(datagram, peer, libc::MSG_DONTWAIT);
            sent.is_err_and(|error| error.kind() == io::ErrorKind::WouldBlock)
        };
        let datagram = loop {
            let datagram = &buffer[*sent_bytes..buffer.len().min(*sent_bytes + DATAGRAM_BYTES)];
            *sent_bytes += datagram.len();
            if *sent_bytes == buffer.len() || must_wait(datagram) {
                break datagram;
            }
        };
        let send =
            opcode::Send::new(Fd(socket.as_raw_fd()), datagram.as_ptr(), datagram.len() as u32)
                .dest_addr(peer.as_ptr().cast())
                .dest_addr_len(peer.len());
        // SAFETY: the box is neither freed nor reused before the completion.
        unsafe { queue.push(Kind::SendDatagram, index, send.build()) };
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
                let ingress = Ingress::Port(port);
                on_event(Event::Datagram { ingress, peer, bytes: datagram.payload_data() });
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
        let index = completion.index;
        let outgoing = &mut self.outgoing[index];
        // The route's MTU is too small, or its device cannot do it.
        if let Err(libc::EINVAL | libc::EMSGSIZE | libc::EIO) = completion.result()
            && outgoing.gso_message.take().is_some()
        {
            outgoing.sent_bytes = 0;
            self.without_gso.insert(&outgoing.peer);
        }
        if outgoing.sent_bytes < outgoing.buffer.len() {
            return self.send_each(index, queue);
        }
        on_event(Event::DatagramSent { buffer: mem::take(&mut outgoing.buffer) });
        if let Some(next) = outgoing.next {
            self.start(next, queue);
        }
        self.last_full_batch.take_if(|last| *last == index);
        self.free_outgoing.push(index);
    }
}

impl PeersWithoutGso {
    fn insert(&mut self, peer: &SockAddr) {
        self.count_batch();
        self.peers.extend(peer.as_socket().map(|peer| peer.ip()));
    }

    fn contains(&mut self, peer: &SockAddr) -> bool {
        let is_known = peer.as_socket().is_some_and(|peer| self.peers.contains(&peer.ip()));
        if is_known {
            self.count_batch();
        }
        is_known
    }

    /// This also bounds the set.
    fn count_batch(&mut self) {
        self.batches += 1;
        if self.batches == GSO_RETRY_BATCHES {
            *self = Self::default();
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
