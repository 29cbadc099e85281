//! The fallback driver: edge-triggered epoll and non-blocking calls.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, ErrorKind, Read};
use std::net::{SocketAddr, UdpSocket};
use std::os::fd::{AsRawFd, OwnedFd};
use std::time::Duration;

use mio::unix::SourceFd;
use mio::{Events, Interest, Poll, Token};
use slab::Slab;
use socket2::{Socket, Type};

use super::backlog::{self, Undelivered, Unread};
use super::direct::{self, LargeReads};
use super::driver::{
    DATAGRAM_BYTES, DatagramDriver, Driver, DriverSizes, Event, Ingress, PortId, StreamDriver,
    StreamId, hang_up, unsent,
};
use super::file_threads::FileThreads;
use super::waker::Waker;
use crate::base::output::Output;
use crate::base::transfer::Transfer;

const MAX_EVENTS: usize = 1024;
/// One read a turn for each stream, and room for any datagram.
const READ_BYTES: usize = 64 << 10;
const ACCEPTS_PER_TURN: usize = 64;
const DATAGRAMS_PER_TURN: usize = 64;

const WAKER: usize = 0;
const LISTENER: usize = 1;
const STREAM: usize = 2;
const PORT: usize = 3;
const KINDS: usize = 4;

/// The driver for a kernel or a container that has no io_uring.
pub struct Epoll {
    poll: Poll,
    events: Events,
    listeners: Vec<Listener>,
    streams: Slab<Stream>,
    /// The streams that may be able to make progress.
    active: VecDeque<StreamId>,
    ports: Vec<Port>,
    receiving_datagrams: bool,
    read_buffer: Box<[u8]>,
    /// Once a turn has received this much, the other streams wait for the next.
    receive_bytes: usize,
    /// It keeps the waker open.
    files: FileThreads,
    /// Those of [`Driver::watch`].
    watched: Vec<OwnedFd>,
}

struct Listener {
    socket: Socket,
    ready: bool,
    resting: bool,
}

struct Stream {
    socket: Socket,
    is_active: bool,
    is_halted: bool,
    receiving: bool,
    max_read_bytes: Option<usize>,
    large_reads: LargeReads,
    ended: bool,
    readable: bool,
    /// A short read proves a byte stream empty, which saves a system call.
    /// It proves nothing about datagrams, a waiting close, or what follows an urgent byte.
    trust_short_reads: bool,
    writable: bool,
    sending: Option<(Output, usize)>,
}

struct Port {
    socket: UdpSocket,
    readable: bool,
    writable: bool,
    /// Each with how much of it has left.
    outgoing: VecDeque<(SocketAddr, Vec<u8>, usize)>,
}

impl Epoll {
    pub fn new(waker: Waker, sizes: DriverSizes) -> io::Result<Self> {
        let poll = Poll::new()?;
        let source = &mut SourceFd(&waker.as_raw_fd());
        poll.registry().register(source, Token(WAKER), Interest::READABLE)?;
        Ok(Self {
            poll,
            events: Events::with_capacity(MAX_EVENTS),
            listeners: Vec::new(),
            streams: Slab::new(),
            active: VecDeque::new(),
            ports: Vec::new(),
            receiving_datagrams: true,
            read_buffer: vec![0; READ_BYTES.min(sizes.receive_bytes)].into(),
            receive_bytes: sizes.receive_bytes,
            files: FileThreads::new(waker),
            watched: Vec::new(),
        })
    }

    fn register(&self, socket: &Socket, kind: usize, index: usize) -> io::Result<()> {
        socket.set_nonblocking(true)?;
        let (source, token) = (&mut SourceFd(&socket.as_raw_fd()), Token(index * KINDS + kind));
        let interests = Interest::READABLE | Interest::WRITABLE | Interest::PRIORITY;
        self.poll.registry().register(source, token, interests)
    }

    fn remove(&mut self, id: StreamId) -> Stream {
        let stream = self.streams.remove(id.0);
        // Closing is not enough while another process has the socket too.
        let _ = self.poll.registry().deregister(&mut SourceFd(&stream.socket.as_raw_fd()));
        if stream.is_active {
            self.active.retain(|&active| active != id);
        }
        stream
    }

    fn has_work(&self) -> bool {
        !self.active.is_empty()
            || self.listeners.iter().any(Listener::can_accept)
            || self
                .ports
                .iter()
                .any(|port| port.can_send() || (port.readable && self.receiving_datagrams))
    }
}

impl StreamDriver for Epoll {
    fn listen(&mut self, socket: Socket) -> io::Result<()> {
        self.register(&socket, LISTENER, self.listeners.len())?;
        self.listeners.push(Listener { socket, ready: false, resting: false });
        Ok(())
    }

    fn set_accepting(&mut self, accepting: bool) {
        self.listeners.iter_mut().for_each(|listener| listener.resting = !accepting);
    }

    fn attach(&mut self, socket: Socket) -> io::Result<StreamId> {
        self.register(&socket, STREAM, self.streams.vacant_key())?;
        Ok(StreamId(self.streams.insert(Stream {
            trust_short_reads: socket.r#type()? == Type::STREAM,
            socket,
            is_active: false,
            is_halted: false,
            receiving: true,
            max_read_bytes: None,
            large_reads: LargeReads::default(),
            ended: false,
            readable: false,
            writable: true,
            sending: None,
        })))
    }

    fn set_receiving(&mut self, id: StreamId, receiving: bool) {
        let stream = &mut self.streams[id.0];
        stream.receiving = receiving;
        stream.activate(id, &mut self.active);
    }

    fn limit_reads(&mut self, id: StreamId, max_bytes: Option<usize>) {
        self.streams[id.0].max_read_bytes = max_bytes;
    }

    fn unread(&self, id: StreamId, wanted_bytes: usize) -> Unread {
        backlog::unread(&self.streams[id.0].socket, wanted_bytes)
    }

    fn undelivered(&self, id: StreamId) -> Undelivered {
        let stream = &self.streams[id.0];
        backlog::undelivered(&stream.socket, &stream.sending)
    }

    fn read_into(&mut self, id: StreamId, buffer: &mut Vec<u8>, max_bytes: usize) -> usize {
        let stream = &mut self.streams[id.0];
        stream.large_reads.expect();
        let count = direct::read_into(&stream.socket, buffer, max_bytes);
        stream.readable &= !(stream.trust_short_reads && (1..max_bytes).contains(&count));
        count
    }

    fn send(&mut self, id: StreamId, output: Output) {
        let stream = &mut self.streams[id.0];
        stream.keep_sending(output, 0);
        stream.activate(id, &mut self.active);
    }

    fn close(&mut self, id: StreamId) {
        hang_up(&self.remove(id).socket);
    }

    fn halt(&mut self, id: StreamId) {
        self.streams[id.0].is_halted = true;
    }

    fn detach(&mut self, id: StreamId, last: Output) -> (Socket, Output) {
        let stream = self.remove(id);
        (stream.socket, unsent(stream.sending, last))
    }
}

impl DatagramDriver for Epoll {
    fn attach_port(&mut self, socket: Socket) -> io::Result<PortId> {
        let id = PortId(self.ports.len());
        self.register(&socket, PORT, id.0)?;
        let socket = socket.into();
        self.read_buffer = vec![0; READ_BYTES].into();
        self.ports.push(Port {
            socket,
            readable: false,
            writable: true,
            outgoing: VecDeque::new(),
        });
        Ok(id)
    }

    fn set_receiving_datagrams(&mut self, receiving: bool) {
        self.receiving_datagrams = receiving;
    }

    fn send_datagram(&mut self, ingress: Ingress, peer: SocketAddr, buffer: Vec<u8>) {
        self.ports[ingress.port().0].outgoing.push_back((peer, buffer, 0));
    }
}

impl Driver for Epoll {
    fn is_still(&self) -> bool {
        self.ports.iter().all(|port| port.outgoing.is_empty())
    }

    fn wait(&mut self, timeout: Duration) -> io::Result<()> {
        let timeout = if self.has_work() { Duration::ZERO } else { timeout };
        match self.poll.poll(&mut self.events, Some(timeout)) {
            Err(error) if error.kind() == ErrorKind::Interrupted => return Ok(()),
            result => result?,
        }
        for event in &self.events {
            let (index, kind) = (event.token().0 / KINDS, event.token().0 % KINDS);
            let closing = event.is_read_closed() || event.is_error();
            let readable = event.is_readable() || closing;
            let writable = event.is_writable() || event.is_write_closed() || event.is_error();
            match kind {
                LISTENER => self.listeners[index].ready = true,
                STREAM => {
                    let stream = &mut self.streams[index];
                    stream.readable |= readable;
                    stream.writable |= writable;
                    stream.trust_short_reads &= !closing && !event.is_priority();
                    stream.activate(StreamId(index), &mut self.active);
                }
                PORT => {
                    self.ports[index].readable |= readable;
                    self.ports[index].writable |= writable;
                }
                _ => {}
            }
        }
        Ok(())
    }

    fn watch(&mut self, descriptor: OwnedFd) -> io::Result<()> {
        let source = &mut SourceFd(&descriptor.as_raw_fd());
        self.poll.registry().register(source, Token(WAKER), Interest::READABLE)?;
        self.watched.push(descriptor);
        Ok(())
    }

    fn transfer(&mut self, file: &'static File, transfer: Transfer) {
        self.files.start(file, transfer);
    }

    fn drain(&mut self, on_event: &mut dyn FnMut(Event)) {
        self.files.drain(on_event);
        for listener in &mut self.listeners {
            listener.accept(on_event);
        }
        let mut received_bytes = 0;
        for _ in 0..self.active.len() {
            let has_room = received_bytes < self.receive_bytes;
            let Some(id) = self.active.pop_front_if(|_| has_room) else { break };
            let stream = &mut self.streams[id.0];
            stream.is_active = false;
            if stream.is_halted {
                continue;
            }
            stream.write(id, on_event);
            received_bytes += stream.read(id, &mut self.read_buffer, on_event);
            stream.activate(id, &mut self.active);
        }
        for (index, port) in self.ports.iter_mut().enumerate() {
            port.write(on_event);
            if self.receiving_datagrams {
                port.read(PortId(index), &mut self.read_buffer, on_event);
            }
        }
    }
}

impl Listener {
    fn can_accept(&self) -> bool {
        self.ready && !self.resting
    }

    fn accept(&mut self, on_event: &mut dyn FnMut(Event)) {
        for _ in 0..ACCEPTS_PER_TURN {
            if !self.can_accept() {
                break;
            }
            match self.socket.accept() {
                Ok((socket, _)) => on_event(Event::Accepted(socket)),
                Err(error) if error.kind() == ErrorKind::WouldBlock => self.ready = false,
                Err(error) => {
                    self.resting = true;
                    on_event(Event::AcceptFailed(error));
                }
            }
        }
    }
}

impl Stream {
    fn can_read(&self) -> bool {
        self.readable && self.receiving && !self.ended
    }

    fn activate(&mut self, id: StreamId, active: &mut VecDeque<StreamId>) {
        let can_write = self.writable && self.sending.is_some();
        if !self.is_active && (can_write || self.can_read()) {
            self.is_active = true;
            active.push_back(id);
        }
    }

    /// Returns how many bytes it has received.
    fn read(
        &mut self,
        stream: StreamId,
        buffer: &mut [u8],
        on_event: &mut dyn FnMut(Event),
    ) -> usize {
        if !self.can_read() {
            return 0;
        }
        let limit = self.large_reads.limit(self.max_read_bytes);
        let room = limit.unwrap_or(usize::MAX).clamp(1, buffer.len());
        let buffer = &mut buffer[..room];
        match self.socket.read(buffer) {
            Ok(count @ 1..) => {
                self.readable = count == buffer.len() || !self.trust_short_reads;
                self.large_reads.count(count);
                on_event(Event::Received { stream, bytes: &buffer[..count] });
                return count;
            }
            Err(error) if error.kind() == ErrorKind::WouldBlock => self.readable = false,
            Ok(0) | Err(_) => {
                self.ended = true;
                on_event(Event::Ended { stream });
            }
        }
        0
    }

    fn keep_sending(&mut self, output: Output, sent: usize) {
        let (output, _) = self.sending.insert(match output.has_segments() {
            true => direct::send_segments(&self.socket, output, sent),
            false => (output, sent),
        });
        self.writable |= output.is_empty();
    }

    fn write(&mut self, stream: StreamId, on_event: &mut dyn FnMut(Event)) {
        let Some((output, sent)) = self.sending.take_if(|_| self.writable) else {
            return;
        };
        let result = match output.slice_at(sent) {
            [] => Ok(0),
            rest => self.socket.send_with_flags(rest, libc::MSG_NOSIGNAL),
        };
        match result {
            Ok(count) if sent + count < output.len() => self.keep_sending(output, sent + count),
            Err(error) if error.kind() == ErrorKind::WouldBlock => {
                self.writable = false;
                self.sending = Some((output, sent));
            }
            result => {
                on_event(Event::Sent { stream, buffer: output.buffer, delivered: result.is_ok() })
            }
        }
    }
}

impl Port {
    fn can_send(&self) -> bool {
        self.writable && !self.outgoing.is_empty()
    }

    fn read(&mut self, port: PortId, buffer: &mut [u8], on_event: &mut dyn FnMut(Event)) {
        for _ in 0..DATAGRAMS_PER_TURN {
            if !self.readable {
                break;
            }
            match self.socket.recv_from(buffer) {
                Ok((count, peer)) => {
                    let ingress = Ingress::Port(port);
                    on_event(Event::Datagram { ingress, peer, bytes: &buffer[..count] })
                }
                Err(error) => self.readable = error.kind() != ErrorKind::WouldBlock,
            }
        }
    }

    fn write(&mut self, on_event: &mut dyn FnMut(Event)) {
        while self.writable
            && let Some((peer, buffer, sent)) = self.outgoing.pop_front()
        {
            let end = buffer.len().min(sent + DATAGRAM_BYTES);
            match self.socket.send_to(&buffer[sent..end], peer) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => {
                    self.writable = false;
                    self.outgoing.push_front((peer, buffer, sent));
                }
                _ if end < buffer.len() => self.outgoing.push_front((peer, buffer, end)),
                _ => on_event(Event::DatagramSent { buffer }),
            }
        }
    }
}
