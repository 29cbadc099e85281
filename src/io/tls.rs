//! TLS, as a layer over either driver. Its user sends and receives plain bytes.

use std::io::{self, BufRead, Read, Write};
use std::mem;
use std::net::SocketAddr;
use std::time::Duration;

use rustls::Connection;
use socket2::Socket;

use super::buffers::BufferPool;
use super::{Driver, Event, Input, PortId, StreamId};

const RECORD_BYTES: usize = 16 << 10;

pub struct TlsDriver {
    below: Box<dyn Driver>,
    /// By stream. It stays empty until TLS is first used.
    tunnels: Vec<Option<Box<TlsStream>>>,
    /// Those that may have something to send, after a drain.
    due: Vec<StreamId>,
    /// These get one turn to send their last words.
    closing: Vec<StreamId>,
    buffers: BufferPool,
}

struct TlsStream {
    tls: Connection,
    /// The user's buffer, from its send until that is reported.
    plain: Option<Vec<u8>>,
    sending: Sending,
    /// The user has been told that nothing more will be received.
    has_ended: bool,
    is_halted: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Sending {
    Nothing,
    /// Only a part of the handshake, or an alert.
    Own,
    Plain,
}

struct NothingYet;

impl Read for NothingYet {
    fn read(&mut self, _: &mut [u8]) -> io::Result<usize> {
        Err(io::ErrorKind::WouldBlock.into())
    }
}

impl TlsDriver {
    pub fn over(below: Box<dyn Driver>) -> Self {
        let (tunnels, due, closing, buffers) = Default::default();
        Self { below, tunnels, due, closing, buffers }
    }

    #[inline]
    fn tunnel(&mut self, stream: StreamId) -> Option<&mut TlsStream> {
        self.tunnels.get_mut(stream.0)?.as_deref_mut()
    }

    fn flush(&mut self, stream: StreamId) {
        let Some(Some(tunnel)) = self.tunnels.get_mut(stream.0) else { return };
        let has_plain = tunnel.plain.is_some() && !tunnel.tls.is_handshaking();
        if tunnel.sending != Sending::Nothing || tunnel.is_halted {
            return;
        }
        if has_plain || tunnel.tls.wants_write() {
            let mut records = self.buffers.take();
            let plain = tunnel.plain.as_deref().filter(|_| has_plain).unwrap_or_default();
            encrypt(&mut tunnel.tls, plain, &mut records);
            tunnel.sending = if has_plain { Sending::Plain } else { Sending::Own };
            self.below.send(stream, records);
        }
    }
}

impl TlsStream {
    fn receive(&mut self, stream: StreamId, mut records: &[u8], on_event: &mut dyn FnMut(Event)) {
        while !records.is_empty() && !self.has_ended {
            let in_handshake = self.tls.is_handshaking();
            let state = self
                .tls
                .read_tls(&mut records)
                .and_then(|_| self.tls.process_new_packets().map_err(io::Error::other));
            // What came before a fault is sound.
            let mut reader = self.tls.reader();
            while let Ok(bytes @ [_, ..]) = reader.fill_buf() {
                let count = bytes.len();
                on_event(Event::Received { stream, bytes });
                reader.consume(count);
            }
            match state {
                Ok(state) if state.peer_has_closed() => on_event(Event::Ended { stream }),
                Ok(_) => continue,
                Err(error) => on_event(Event::TlsFailed { stream, error: &error, in_handshake }),
            }
            self.has_ended = true;
        }
        // rustls gives up the room of a large record only when it is next asked to read.
        let _ = self.tls.read_tls(&mut NothingYet);
    }

    fn on_sent(&mut self, stream: StreamId, delivered: bool, on_event: &mut dyn FnMut(Event)) {
        let was_plain = mem::replace(&mut self.sending, Sending::Nothing) == Sending::Plain;
        if let Some(buffer) = self.plain.take_if(|_| was_plain || !delivered) {
            on_event(Event::Sent { stream, buffer, delivered });
        }
    }
}

/// Also appends whatever else TLS has to say. A record at a time, so that it holds no more.
fn encrypt(tls: &mut Connection, plain: &[u8], records: &mut Vec<u8>) {
    for part in plain.chunks(RECORD_BYTES).chain([&[][..]]) {
        // With no limit on its buffer, neither step can fail.
        let _ = tls.writer().write_all(part);
        while tls.wants_write() && tls.write_tls(records).is_ok() {}
    }
}

impl Driver for TlsDriver {
    fn attach_tls(&mut self, socket: Socket, mut tls: Connection) -> io::Result<StreamId> {
        let stream = self.below.attach(socket)?;
        tls.set_buffer_limit(None);
        if self.tunnels.len() <= stream.0 {
            self.tunnels.resize_with(stream.0 + 1, || None);
        }
        self.tunnels[stream.0] = Some(Box::new(TlsStream {
            tls,
            plain: None,
            sending: Sending::Nothing,
            has_ended: false,
            is_halted: false,
        }));
        self.flush(stream);
        Ok(stream)
    }

    fn send(&mut self, stream: StreamId, buffer: Vec<u8>) {
        let Some(tunnel) = self.tunnel(stream) else { return self.below.send(stream, buffer) };
        tunnel.plain = Some(buffer);
        self.flush(stream);
    }

    fn close(&mut self, stream: StreamId) {
        match self.tunnel(stream) {
            None => self.below.close(stream),
            // A request must not be delivered after its link is closed.
            Some(tunnel) if matches!(tunnel.tls, Connection::Client(_)) => {
                self.tunnels[stream.0] = None;
                self.below.close(stream);
            }
            Some(tunnel) => {
                (tunnel.plain, tunnel.has_ended) = (None, true);
                tunnel.tls.send_close_notify();
                self.flush(stream);
                self.closing.push(stream);
            }
        }
    }

    fn halt(&mut self, stream: StreamId) {
        self.tunnel(stream).into_iter().for_each(|tunnel| tunnel.is_halted = true);
        self.below.halt(stream);
    }

    fn is_still(&self) -> bool {
        self.closing.is_empty() && self.below.is_still()
    }

    fn detach(&mut self, stream: StreamId, last: &[u8]) -> (Socket, Vec<u8>) {
        let Some(mut tunnel) = self.tunnels.get_mut(stream.0).and_then(Option::take) else {
            return self.below.detach(stream, last);
        };
        let waiting = tunnel.plain.filter(|_| tunnel.sending != Sending::Plain).unwrap_or_default();
        let mut records = Vec::new();
        encrypt(&mut tunnel.tls, &[&waiting, last].concat(), &mut records);
        tunnel.tls.send_close_notify();
        encrypt(&mut tunnel.tls, &[], &mut records);
        self.below.detach(stream, &records)
    }

    fn wait(&mut self, timeout: Duration) -> io::Result<()> {
        self.below.wait(if self.closing.is_empty() { timeout } else { Duration::ZERO })
    }

    fn preview(&mut self, show: &mut dyn FnMut(Input)) {
        self.below.preview(show);
    }

    fn drain(&mut self, on_event: &mut dyn FnMut(Event)) {
        if self.tunnels.is_empty() {
            return self.below.drain(on_event);
        }
        self.below.drain(&mut |event| {
            let found = event
                .stream()
                .and_then(|stream| Some((stream, self.tunnels.get_mut(stream.0)?.as_mut()?)));
            let Some((stream, tunnel)) = found else { return on_event(event) };
            match event {
                Event::Received { bytes, .. } => tunnel.receive(stream, bytes, on_event),
                Event::Sent { buffer, delivered, .. } => {
                    self.buffers.give_back(buffer);
                    tunnel.on_sent(stream, delivered, on_event);
                }
                _ if mem::replace(&mut tunnel.has_ended, true) => {}
                ended => on_event(ended),
            }
            self.due.push(stream);
        });
        while let Some(stream) = self.due.pop() {
            self.flush(stream);
        }
        for stream in self.closing.drain(..) {
            self.tunnels[stream.0] = None;
            self.below.close(stream);
        }
    }

    fn shed_buffers(&mut self) {
        self.buffers.shed();
    }

    fn listen(&mut self, listener: Socket) -> io::Result<()> {
        self.below.listen(listener)
    }

    fn set_accepting(&mut self, accepting: bool) {
        self.below.set_accepting(accepting);
    }

    fn attach(&mut self, socket: Socket) -> io::Result<StreamId> {
        self.below.attach(socket)
    }

    fn set_receiving(&mut self, stream: StreamId, receiving: bool) {
        self.below.set_receiving(stream, receiving);
    }

    fn attach_port(&mut self, socket: Socket) -> io::Result<PortId> {
        self.below.attach_port(socket)
    }

    fn set_receiving_datagrams(&mut self, receiving: bool) {
        self.below.set_receiving_datagrams(receiving);
    }

    fn send_datagram(&mut self, port: PortId, peer: SocketAddr, buffer: Vec<u8>) {
        self.below.send_datagram(port, peer, buffer);
    }
}
