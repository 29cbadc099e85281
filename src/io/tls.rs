//! TLS, as a layer over either driver. Its user sends and receives plain bytes.

use std::fs::File;
use std::io::{self, BufRead, Read, Write};
use std::mem;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use rustls::Connection;
use socket2::Socket;

use super::backlog::{Undelivered, Unread};
use super::buffers::BufferPool;
use super::driver::{
    DatagramDriver, Driver, DriverSizes, Event, Ingress, Input, PortId, StreamDriver, StreamId,
};
use crate::base::output::Output;
use crate::base::transfer::Transfer;

const RECORD_BYTES: usize = 16 << 10;
/// More than any cipher adds to a record.
const RECORD_OVERHEAD_BYTES: usize = 64;

/// A driver whose streams may be in TLS. The others pass straight to the driver below.
pub struct TlsDriver {
    below: Box<dyn Driver>,
    /// By stream. It stays empty until TLS is first used.
    streams: Vec<Option<Box<TlsStream>>>,
    /// Those that may have something to send, after a drain.
    due: Vec<StreamId>,
    /// These get one turn to send their last words.
    closing: Vec<StreamId>,
    buffers: BufferPool,
}

struct TlsStream {
    tls: Connection,
    /// The user's output, from its send until that is reported.
    plain: Option<Output>,
    sending: Sending,
    /// At least as many bytes as rustls holds of a record that has not all arrived.
    partial_bytes: usize,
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
    pub fn over(below: Box<dyn Driver>, sizes: DriverSizes) -> Self {
        let (streams, due, closing) = Default::default();
        Self { below, streams, due, closing, buffers: BufferPool::new(sizes.pool_bytes) }
    }

    #[inline]
    fn tls_stream(&mut self, stream: StreamId) -> Option<&mut TlsStream> {
        self.streams.get_mut(stream.0)?.as_deref_mut()
    }

    fn flush(&mut self, stream: StreamId) {
        let Some(Some(tls_stream)) = self.streams.get_mut(stream.0) else { return };
        let has_plain = tls_stream.plain.is_some() && !tls_stream.tls.is_handshaking();
        if tls_stream.sending != Sending::Nothing || tls_stream.is_halted {
            return;
        }
        if has_plain || tls_stream.tls.wants_write() {
            let plain_bytes = tls_stream.plain.as_ref().map_or(0, Output::len);
            let overhead = plain_bytes.div_ceil(RECORD_BYTES) * RECORD_OVERHEAD_BYTES;
            let mut records = self.buffers.take();
            records.reserve_exact(plain_bytes + overhead);
            for slice in tls_stream.plain.iter().filter(|_| has_plain).flat_map(Output::slices) {
                encrypt(&mut tls_stream.tls, slice, &mut records);
            }
            encrypt(&mut tls_stream.tls, &[], &mut records);
            tls_stream.plain.iter_mut().filter(|_| has_plain).for_each(Output::clear);
            tls_stream.sending = if has_plain { Sending::Plain } else { Sending::Own };
            self.below.send(stream, records.into());
        }
    }
}

impl TlsStream {
    fn receive(&mut self, stream: StreamId, mut records: &[u8], on_event: &mut dyn FnMut(Event)) {
        while !records.is_empty() && !self.has_ended {
            let in_handshake = self.tls.is_handshaking();
            let before = records.len();
            let state = self
                .tls
                .read_tls(&mut records)
                .and_then(|_| self.tls.process_new_packets().map_err(io::Error::other));
            let taken = before - records.len();
            self.partial_bytes += taken;
            // What came before a fault is sound.
            let mut reader = self.tls.reader();
            while let Ok(bytes @ [_, ..]) = reader.fill_buf() {
                let count = bytes.len();
                on_event(Event::Received { stream, bytes });
                reader.consume(count);
                self.partial_bytes = self.partial_bytes.saturating_sub(count).min(taken);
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
        if let Some(Output { buffer, .. }) = self.plain.take_if(|_| was_plain || !delivered) {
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

impl StreamDriver for TlsDriver {
    fn listen(&mut self, listener: Socket) -> io::Result<()> {
        self.below.listen(listener)
    }

    fn set_accepting(&mut self, accepting: bool) {
        self.below.set_accepting(accepting);
    }

    fn attach(&mut self, socket: Socket) -> io::Result<StreamId> {
        self.below.attach(socket)
    }

    fn attach_tls(&mut self, socket: Socket, mut tls: Connection) -> io::Result<StreamId> {
        let stream = self.below.attach(socket)?;
        tls.set_buffer_limit(None);
        if self.streams.len() <= stream.0 {
            self.streams.resize_with(stream.0 + 1, || None);
        }
        self.streams[stream.0] = Some(Box::new(TlsStream {
            tls,
            plain: None,
            sending: Sending::Nothing,
            partial_bytes: 0,
            has_ended: false,
            is_halted: false,
        }));
        self.flush(stream);
        Ok(stream)
    }

    fn set_receiving(&mut self, stream: StreamId, receiving: bool) {
        self.below.set_receiving(stream, receiving);
    }

    fn limit_reads(&mut self, stream: StreamId, max_bytes: Option<usize>) {
        self.below.limit_reads(stream, max_bytes);
    }

    /// Records are a little longer than what they carry, so this may count a little too much.
    fn unread(&self, stream: StreamId, wanted_bytes: usize) -> Unread {
        let tls_stream = self.streams.get(stream.0).and_then(Option::as_ref);
        let partial_bytes = tls_stream.map_or(0, |tls_stream| tls_stream.partial_bytes);
        let below = self.below.unread(stream, wanted_bytes.saturating_sub(partial_bytes));
        Unread { bytes: below.bytes + partial_bytes, ..below }
    }

    fn undelivered(&self, stream: StreamId) -> Undelivered {
        self.below.undelivered(stream)
    }

    fn read_into(&mut self, stream: StreamId, buffer: &mut Vec<u8>, max_bytes: usize) -> usize {
        match self.tls_stream(stream) {
            Some(_) => 0,
            None => self.below.read_into(stream, buffer, max_bytes),
        }
    }

    fn send(&mut self, stream: StreamId, output: Output) {
        let Some(tls_stream) = self.tls_stream(stream) else {
            return self.below.send(stream, output);
        };
        tls_stream.plain = Some(output);
        self.flush(stream);
        if let Some(TlsStream { plain: Some(plain), .. }) = self.tls_stream(stream) {
            plain.unpin(0);
        }
    }

    fn close(&mut self, stream: StreamId) {
        match self.tls_stream(stream) {
            None => self.below.close(stream),
            // A request must not be delivered after its link is closed.
            Some(tls_stream) if matches!(tls_stream.tls, Connection::Client(_)) => {
                self.streams[stream.0] = None;
                self.below.close(stream);
            }
            Some(tls_stream) => {
                (tls_stream.plain, tls_stream.has_ended) = (None, true);
                tls_stream.tls.send_close_notify();
                self.flush(stream);
                self.closing.push(stream);
            }
        }
    }

    fn halt(&mut self, stream: StreamId) {
        self.tls_stream(stream).into_iter().for_each(|tls_stream| tls_stream.is_halted = true);
        self.below.halt(stream);
    }

    fn detach(&mut self, stream: StreamId, last: Output) -> (Socket, Output) {
        let Some(mut tls_stream) = self.streams.get_mut(stream.0).and_then(Option::take) else {
            return self.below.detach(stream, last);
        };
        let waiting =
            tls_stream.plain.filter(|_| tls_stream.sending != Sending::Plain).unwrap_or_default();
        let mut records = Vec::new();
        for slice in waiting.slices().chain(last.slices()) {
            encrypt(&mut tls_stream.tls, slice, &mut records);
        }
        tls_stream.tls.send_close_notify();
        encrypt(&mut tls_stream.tls, &[], &mut records);
        self.below.detach(stream, records.into())
    }
}

impl DatagramDriver for TlsDriver {
    fn attach_port(&mut self, socket: Socket) -> io::Result<PortId> {
        self.below.attach_port(socket)
    }

    fn set_receiving_datagrams(&mut self, receiving: bool) {
        self.below.set_receiving_datagrams(receiving);
    }

    fn set_redirecting(&mut self, redirecting: bool) {
        self.below.set_redirecting(redirecting);
    }

    fn send_datagram(&mut self, ingress: Ingress, peer: SocketAddr, buffer: Vec<u8>) {
        self.below.send_datagram(ingress, peer, buffer);
    }
}

impl Driver for TlsDriver {
    fn now(&self) -> Instant {
        self.below.now()
    }

    fn is_still(&self) -> bool {
        self.closing.is_empty() && self.below.is_still()
    }

    fn wait(&mut self, timeout: Duration) -> io::Result<()> {
        self.below.wait(if self.closing.is_empty() { timeout } else { Duration::ZERO })
    }

    fn transfer(&mut self, file: &'static File, transfer: Transfer) {
        self.below.transfer(file, transfer);
    }

    fn preview(&mut self, show: &mut dyn FnMut(Input)) {
        self.below.preview(show);
    }

    fn drain(&mut self, on_event: &mut dyn FnMut(Event)) {
        if self.streams.is_empty() {
            return self.below.drain(on_event);
        }
        self.below.drain(&mut |event| {
            let found = event
                .stream()
                .and_then(|stream| Some((stream, self.streams.get_mut(stream.0)?.as_mut()?)));
            let Some((stream, tls_stream)) = found else { return on_event(event) };
            match event {
                Event::Received { bytes, .. } => tls_stream.receive(stream, bytes, on_event),
                Event::Sent { buffer, delivered, .. } => {
                    self.buffers.give_back(buffer);
                    tls_stream.on_sent(stream, delivered, on_event);
                }
                _ if mem::replace(&mut tls_stream.has_ended, true) => {}
                ended => on_event(ended),
            }
            self.due.push(stream);
        });
        while let Some(stream) = self.due.pop() {
            self.flush(stream);
        }
        for stream in self.closing.drain(..) {
            self.streams[stream.0] = None;
            self.below.close(stream);
        }
    }

    fn shed_buffers(&mut self) {
        self.buffers.shed();
    }
}
