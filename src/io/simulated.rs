//! A driver with no kernel behind it, for tests in virtual time.
//!
//! A seed decides when input arrives, where it is cut, and how much of a send is taken. Sockets are
//! only handles here: they are never connected, and name a pipe or a port of the [`Network`].

use std::cell::RefCell;
use std::collections::{HashMap, VecDeque};
use std::fs::File;
use std::io::{self, ErrorKind, Read, Write};
use std::net::SocketAddr;
use std::os::fd::{AsRawFd, RawFd};
use std::rc::Rc;
use std::time::{Duration, Instant};

use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};
use slab::Slab;
use socket2::{Domain, Socket, Type};

use super::backlog::{Undelivered, Unread};
use super::driver::{
    DATAGRAM_BYTES, DatagramDriver, Driver, Event, Ingress, PortId, StreamDriver, StreamId, unsent,
};
use super::simulated_disk::SimulatedDisk;
use crate::base::output::Output;
use crate::base::transfer::Transfer;

/// What each direction of a connection holds before its writer has to wait.
const WINDOW_BYTES: usize = 128 << 10;

/// What the simulated drivers and their peers share, across takeovers too.
#[derive(Clone)]
pub struct Network(Rc<RefCell<State>>);

struct State {
    random: SmallRng,
    now: Instant,
    pipes: HashMap<RawFd, Rc<RefCell<Pipe>>>,
    backlog: VecDeque<Socket>,
    /// To any port, each with its sender.
    inbound: VecDeque<(SocketAddr, Vec<u8>)>,
    outbound: VecDeque<Vec<u8>>,
}

#[derive(Default)]
struct Pipe {
    inbound: VecDeque<u8>,
    outbound: VecDeque<u8>,
    is_peer_gone: bool,
    is_closed: bool,
}

/// The far end of a connection. It never blocks, and dropping it closes it.
pub struct Peer(Rc<RefCell<Pipe>>);

/// One core's driver on a [`Network`].
pub struct Simulated {
    pub disk: SimulatedDisk,
    network: Network,
    streams: Slab<Stream>,
    is_listening: bool,
    is_accepting: bool,
    has_port: bool,
    receives_datagrams: bool,
    datagrams: Vec<Vec<u8>>,
}

struct Stream {
    socket: Socket,
    pipe: Rc<RefCell<Pipe>>,
    wants_input: bool,
    max_read_bytes: usize,
    /// As with a ring, one more piece of input may come after a pause or a halt.
    is_armed: bool,
    is_halted: bool,
    has_ended: bool,
    sending: Option<(Output, usize)>,
}

impl Network {
    pub fn new(seed: u64) -> Self {
        let (pipes, backlog, inbound, outbound) = Default::default();
        let (random, now) = (SmallRng::seed_from_u64(seed), Instant::now());
        Self(Rc::new(RefCell::new(State { random, now, pipes, backlog, inbound, outbound })))
    }

    /// Stands for a listener or a port.
    pub fn handle() -> Socket {
        Socket::new(Domain::UNIX, Type::STREAM, None).unwrap()
    }

    pub fn driver(&self) -> Simulated {
        Simulated {
            disk: SimulatedDisk::default(),
            network: self.clone(),
            streams: Slab::new(),
            is_listening: false,
            is_accepting: true,
            has_port: false,
            receives_datagrams: true,
            datagrams: Vec::new(),
        }
    }

    pub fn pass(&self, time: Duration) {
        self.0.borrow_mut().now += time;
    }

    /// Any driver that listens may accept the connection.
    pub fn connect(&self) -> Peer {
        let (socket, pipe, mut state) = (Self::handle(), Rc::default(), self.0.borrow_mut());
        state.pipes.insert(socket.as_raw_fd(), Rc::clone(&pipe));
        state.backlog.push_back(socket);
        Peer(pipe)
    }

    pub fn send_datagram(&self, sender: SocketAddr, bytes: &[u8]) {
        self.0.borrow_mut().inbound.push_back((sender, bytes.into()));
    }

    pub fn receive_datagram(&self) -> Option<Vec<u8>> {
        self.0.borrow_mut().outbound.pop_front()
    }
}

impl Read for Peer {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let mut pipe = self.0.borrow_mut();
        match pipe.outbound.read(buffer)? {
            0 if !pipe.is_closed => Err(ErrorKind::WouldBlock.into()),
            count => Ok(count),
        }
    }
}

impl Write for Peer {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let inbound = &mut self.0.borrow_mut().inbound;
        match WINDOW_BYTES - inbound.len() {
            0 => Err(ErrorKind::WouldBlock.into()),
            room => inbound.write(&bytes[..room.min(bytes.len())]),
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Drop for Peer {
    fn drop(&mut self) {
        self.0.borrow_mut().is_peer_gone = true;
    }
}

/// From none to a whole window. Tiny pieces are as likely as large ones.
fn piece_bytes(random: &mut SmallRng) -> usize {
    let most = WINDOW_BYTES >> (3 * random.random_range(0..6));
    random.random_range(0..=most)
}

impl Stream {
    fn receive(&mut self, stream: StreamId, most: usize, on_event: &mut dyn FnMut(Event)) {
        if !self.is_armed || self.has_ended {
            return;
        }
        self.is_armed = self.wants_input;
        let mut pipe = self.pipe.borrow_mut();
        let mut bytes = vec![0; most.min(self.max_read_bytes).min(pipe.inbound.len())];
        pipe.inbound.read_exact(&mut bytes).unwrap();
        if !bytes.is_empty() {
            on_event(Event::Received { stream, bytes: &bytes });
        } else if pipe.is_peer_gone && pipe.inbound.is_empty() {
            self.has_ended = true;
            on_event(Event::Ended { stream });
        }
    }

    fn send(&mut self, stream: StreamId, most: usize, on_event: &mut dyn FnMut(Event)) {
        let Some((output, sent)) = self.sending.take_if(|_| !self.is_halted) else { return };
        let (mut pipe, rest) = (self.pipe.borrow_mut(), output.slice_at(sent));
        let count = rest.len().min(most).min(WINDOW_BYTES - pipe.outbound.len());
        pipe.outbound.extend(&rest[..count]);
        if pipe.is_peer_gone || sent + count == output.len() {
            on_event(Event::Sent { stream, buffer: output.buffer, delivered: !pipe.is_peer_gone });
        } else {
            self.sending = Some((output, sent + count));
        }
    }
}

impl StreamDriver for Simulated {
    fn listen(&mut self, _: Socket) -> io::Result<()> {
        self.is_listening = true;
        Ok(())
    }

    fn set_accepting(&mut self, accepting: bool) {
        self.is_accepting = accepting;
    }

    fn attach(&mut self, socket: Socket) -> io::Result<StreamId> {
        Ok(StreamId(self.streams.insert(Stream {
            pipe: Rc::clone(&self.network.0.borrow().pipes[&socket.as_raw_fd()]),
            socket,
            wants_input: true,
            max_read_bytes: usize::MAX,
            is_armed: true,
            is_halted: false,
            has_ended: false,
            sending: None,
        })))
    }

    fn set_receiving(&mut self, id: StreamId, receiving: bool) {
        let stream = &mut self.streams[id.0];
        stream.wants_input = receiving;
        stream.is_armed |= receiving;
    }

    fn limit_reads(&mut self, id: StreamId, max_bytes: Option<usize>) {
        self.streams[id.0].max_read_bytes = max_bytes.unwrap_or(usize::MAX);
    }

    fn unread(&self, id: StreamId, _: usize) -> Unread {
        let pipe = self.streams[id.0].pipe.borrow();
        let bytes = pipe.inbound.len();
        Unread { bytes, is_full: bytes == WINDOW_BYTES || pipe.is_peer_gone }
    }

    fn undelivered(&self, id: StreamId) -> Undelivered {
        let Stream { pipe, sending, .. } = &self.streams[id.0];
        let unsent = sending.as_ref().map_or(0, |(output, sent)| output.len() - sent);
        let pipe = pipe.borrow();
        let bytes = if pipe.is_peer_gone { 0 } else { pipe.outbound.len() + unsent };
        Undelivered { bytes, room: WINDOW_BYTES.saturating_sub(bytes) }
    }

    fn read_into(&mut self, id: StreamId, buffer: &mut Vec<u8>, max_bytes: usize) -> usize {
        let most = piece_bytes(&mut self.network.0.borrow_mut().random).min(max_bytes);
        let inbound = &mut self.streams[id.0].pipe.borrow_mut().inbound;
        inbound.take(most as u64).read_to_end(buffer).unwrap()
    }

    fn send(&mut self, id: StreamId, mut output: Output) {
        output.unpin(0);
        assert!(self.streams[id.0].sending.replace((output, 0)).is_none(), "one send at a time");
    }

    fn close(&mut self, id: StreamId) {
        self.streams.remove(id.0).pipe.borrow_mut().is_closed = true;
    }

    fn halt(&mut self, id: StreamId) {
        let stream = &mut self.streams[id.0];
        (stream.is_halted, stream.wants_input) = (true, false);
    }

    fn detach(&mut self, id: StreamId, last: Output) -> (Socket, Output) {
        assert!(self.is_still());
        let stream = self.streams.remove(id.0);
        (stream.socket, unsent(stream.sending, last))
    }
}

impl DatagramDriver for Simulated {
    fn attach_port(&mut self, _: Socket) -> io::Result<PortId> {
        self.has_port = true;
        Ok(PortId(0))
    }

    fn set_receiving_datagrams(&mut self, receiving: bool) {
        self.receives_datagrams = receiving;
    }

    fn send_datagram(&mut self, _: Ingress, _: SocketAddr, buffer: Vec<u8>) {
        self.datagrams.push(buffer);
    }
}

impl Driver for Simulated {
    fn now(&self) -> Instant {
        self.network.0.borrow().now
    }

    fn is_still(&self) -> bool {
        let is_still = |stream: &Stream| !stream.is_halted || !stream.is_armed || stream.has_ended;
        self.datagrams.is_empty() && self.streams.iter().all(|(_, stream)| is_still(stream))
    }

    /// Only [`Network::pass`] moves the time.
    fn wait(&mut self, _: Duration) -> io::Result<()> {
        Ok(())
    }

    fn transfer(&mut self, file: &'static File, transfer: Transfer) {
        let state = &mut *self.network.0.borrow_mut();
        self.disk.start((file, transfer), state.now, &mut state.random);
    }

    fn drain(&mut self, on_event: &mut dyn FnMut(Event)) {
        let state = &mut *self.network.0.borrow_mut();
        self.disk.drain(state.now, &mut state.random, on_event);
        if let Some(socket) = state.backlog.pop_front_if(|_| self.is_listening && self.is_accepting)
        {
            on_event(Event::Accepted(socket));
        }
        for (index, stream) in &mut self.streams {
            stream.send(StreamId(index), piece_bytes(&mut state.random), on_event);
            stream.receive(StreamId(index), piece_bytes(&mut state.random), on_event);
        }
        if let Some((peer, bytes)) =
            state.inbound.pop_front_if(|_| self.has_port && self.receives_datagrams)
        {
            on_event(Event::Datagram { ingress: Ingress::Port(PortId(0)), peer, bytes: &bytes });
        }
        for buffer in self.datagrams.drain(..) {
            state.outbound.extend(buffer.chunks(DATAGRAM_BYTES).map(Vec::from));
            on_event(Event::DatagramSent { buffer });
        }
    }
}
