//! The null server's event loop, for any driver.

use std::net::SocketAddr;
use std::time::Duration;
use std::{io, mem};

use lookaside::io::{
    BufferPool, DATAGRAM_BYTES, Driver, Event, Ingress, MAX_GSO_BYTES, Service, StreamId, Turn,
};
use lookaside::protocol::udp::{self, Header};
use socket2::Socket;

use super::responder::{Responder, Session};

/// Serves whatever listeners and ports its driver has been given.
pub struct Null {
    responder: Responder,
    /// For the reply to a datagram.
    scratch: Vec<u8>,
    buffers: BufferPool,
    /// By stream.
    connections: Vec<Option<Connection>>,
    accepted: Vec<Socket>,
    touched: Vec<StreamId>,
    datagrams: Vec<(Ingress, SocketAddr, Vec<u8>)>,
}

#[derive(Default)]
struct Connection {
    session: Session,
    output: Vec<u8>,
    is_sending: bool,
    has_ended: bool,
}

impl Null {
    pub fn new(responder: Responder) -> Self {
        Self {
            responder,
            scratch: Vec::new(),
            buffers: BufferPool::default(),
            connections: Vec::new(),
            accepted: Vec::new(),
            touched: Vec::new(),
            datagrams: Vec::new(),
        }
    }

    fn on_event(&mut self, event: Event) {
        match event {
            Event::Accepted(socket) => self.accepted.push(socket),
            Event::AcceptFailed(error) => {
                eprintln!("lookaside-bench: no longer accepting: {error}")
            }
            Event::Datagram { ingress, peer, bytes } => self.on_datagram(ingress, peer, bytes),
            Event::DatagramSent { buffer } => self.buffers.give_back(buffer),
            Event::Transferred { .. } => {}
            Event::Received { stream, .. }
            | Event::Sent { stream, .. }
            | Event::TlsFailed { stream, .. }
            | Event::Ended { stream } => {
                self.on_stream_event(stream, event);
            }
        }
    }

    fn on_stream_event(&mut self, stream: StreamId, event: Event) {
        let Some(connection) = &mut self.connections[stream.0] else { return };
        self.touched.push(stream);
        match event {
            Event::Received { bytes, .. } => {
                self.buffers.ensure_allocated(&mut connection.output);
                let Connection { session, output, has_ended, .. } = connection;
                *has_ended |= !self.responder.on_stream(session, bytes, output);
            }
            Event::Sent { buffer, .. } => {
                connection.is_sending = false;
                self.buffers.give_back(buffer);
            }
            _ => connection.has_ended = true,
        }
    }

    fn on_datagram(&mut self, ingress: Ingress, peer: SocketAddr, bytes: &[u8]) {
        let Some((request, payload)) = Header::split(bytes) else { return };
        let message = self.responder.on_datagram(payload, &mut self.scratch);
        let mut datagrams = udp::datagrams(request.request_id, message).peekable();
        while datagrams.peek().is_some() {
            let mut batch = self.buffers.take();
            for (header, payload) in datagrams.by_ref().take(MAX_GSO_BYTES / DATAGRAM_BYTES) {
                header.write(&mut batch);
                batch.extend_from_slice(payload);
            }
            self.datagrams.push((ingress, peer, batch));
        }
    }
}

impl Service for Null {
    fn turn(&mut self, driver: &mut dyn Driver) -> io::Result<Turn> {
        driver.wait(Duration::from_secs(1))?;
        driver.drain(&mut |event| self.on_event(event));
        for stream in self.touched.drain(..) {
            let slot = &mut self.connections[stream.0];
            let Some(connection) = slot.as_mut().filter(|connection| !connection.is_sending) else {
                continue;
            };
            if !connection.output.is_empty() {
                connection.is_sending = true;
                driver.send(stream, mem::take(&mut connection.output).into());
            } else if connection.has_ended {
                *slot = None;
                driver.close(stream);
            }
        }
        for (ingress, peer, datagram) in self.datagrams.drain(..) {
            driver.send_datagram(ingress, peer, datagram);
        }
        for socket in self.accepted.drain(..) {
            let stream = driver.attach(socket)?;
            self.connections.resize_with(self.connections.len().max(stream.0 + 1), || None);
            self.connections[stream.0] = Some(Connection::default());
        }
        Ok(Turn::default())
    }
}
