//! A server that stores nothing. It has lookaside's drivers and parser, and
//! answers each get with the value that the load generator expects, so its
//! cost is that of the kernel and the wire format alone.

use std::net::{SocketAddr, TcpListener, UdpSocket};
use std::time::Duration;
use std::{io, mem, thread};

use anyhow::{Context, Result};
use clap::Args;
use lookaside::io::{
    BufferPool, CoreSpec, DATAGRAM_BYTES, Driver, DriverSizes, Event, Ingress, MAX_GSO_BYTES,
    Service, StreamId, Turn, Waker, launch,
};
use lookaside::protocol::udp::{self, Header};
use lookaside::protocol::{Command, Failure, ItemLimit, Parser, Protocols, Reply, encode};
use nix::sys::resource::{UsageWho, getrusage};
use nix::sys::time::TimeValLike;
use socket2::Socket;

use crate::data::{Data, ID_BYTES, Id, Sizes};

const LIMIT: ItemLimit = ItemLimit { bytes: 1 << 30 };

#[derive(Args)]
pub struct Options {
    /// Where to listen, by TCP and UDP
    #[arg(short, long, value_name = "ADDRESS:PORT", default_value = "127.0.0.1:11211")]
    listen: SocketAddr,
    /// Length of the values to answer with
    #[arg(long, default_value = "32")]
    value_bytes: u32,
}

pub fn serve(options: &Options) -> Result<()> {
    let address = options.listen;
    let listener = Socket::from(
        TcpListener::bind(address).with_context(|| format!("cannot listen on {address}"))?,
    );
    listener.set_tcp_nodelay(true)?;
    let port =
        UdpSocket::bind(address).with_context(|| format!("cannot listen on UDP {address}"))?;
    let sizes = Sizes { least: options.value_bytes, most: options.value_bytes };
    let core = CoreSpec {
        may_use_tls: false,
        xdp_queues: Vec::new(),
        sizes: DriverSizes::FULL,
        cpu: None,
        waker: Waker::new()?,
        make_service: Box::new(move |driver| {
            driver.listen(listener)?;
            driver.attach_port(port.into())?;
            Ok(Box::new(Null::new(sizes)))
        }),
    };
    let launched = launch(vec![core], None)?;
    eprintln!("lookaside-bench: null server on {address}; driver: {}", launched.driver);
    loop {
        thread::park();
    }
}

struct Null {
    data: Data,
    buffers: BufferPool,
    /// By stream.
    connections: Vec<Option<Connection>>,
    accepted: Vec<Socket>,
    touched: Vec<StreamId>,
    datagrams: Vec<(Ingress, SocketAddr, Vec<u8>)>,
}

struct Connection {
    parser: Parser,
    input: Vec<u8>,
    output: Vec<u8>,
    is_sending: bool,
    has_ended: bool,
}

impl Null {
    fn new(sizes: Sizes) -> Self {
        Self {
            data: Data::new(ID_BYTES, sizes),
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
                connection.input.extend_from_slice(bytes);
                let consumed = answer(
                    &mut connection.parser,
                    &connection.input,
                    &self.data,
                    &mut connection.output,
                );
                connection.input.drain(..consumed.unwrap_or(0));
                connection.has_ended |= consumed.is_none();
            }
            Event::Sent { buffer, .. } => {
                connection.is_sending = false;
                self.buffers.give_back(buffer);
            }
            _ => connection.has_ended = true,
        }
    }

    fn on_datagram(&mut self, port: Ingress, peer: SocketAddr, bytes: &[u8]) {
        let Some((request, payload)) = Header::split(bytes) else { return };
        let mut message = self.buffers.take();
        answer(&mut Parser::new(Protocols::Text, LIMIT), payload, &self.data, &mut message);
        let mut datagrams = udp::datagrams(request.request_id, &message).peekable();
        while datagrams.peek().is_some() {
            let mut train = self.buffers.take();
            for (header, payload) in datagrams.by_ref().take(MAX_GSO_BYTES / DATAGRAM_BYTES) {
                header.write(&mut train);
                train.extend_from_slice(payload);
            }
            self.datagrams.push((port, peer, train));
        }
        drop(datagrams);
        self.buffers.give_back(message);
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
        for (port, peer, datagram) in self.datagrams.drain(..) {
            driver.send_datagram(port, peer, datagram);
        }
        for socket in self.accepted.drain(..) {
            let stream = driver.attach(socket)?;
            self.connections.resize_with(self.connections.len().max(stream.0 + 1), || None);
            self.connections[stream.0] = Some(Connection {
                parser: Parser::new(Protocols::Text, LIMIT),
                input: Vec::new(),
                output: Vec::new(),
                is_sending: false,
                has_ended: false,
            });
        }
        Ok(Turn::default())
    }
}

/// Returns how much of the input is used up, or `None` if the conversation is over.
fn answer(parser: &mut Parser, input: &[u8], data: &Data, out: &mut Vec<u8>) -> Option<usize> {
    let mut rest = input;
    while let Some(request) = parser.next_request(&mut rest) {
        match request.command {
            Command::Get { .. } => {
                out.extend_from_slice(b"VALUE ");
                out.extend_from_slice(request.key);
                out.extend_from_slice(b" 0 ");
                data.write_block(request.key.last_chunk().map_or(Id::new(0), |&id| Id(id)), out);
            }
            Command::EndOfGet => encode(&request, &Reply::End, out),
            Command::Store { .. } => {
                encode(&request, &Reply::Stored { cas: 0, value_bytes: 0 }, out)
            }
            Command::Stats(_) => {
                let usage = getrusage(UsageWho::RUSAGE_SELF).ok()?;
                for (name, time) in
                    [("rusage_user", usage.user_time()), ("rusage_system", usage.system_time())]
                {
                    let value = &format!("{:.6}", time.num_microseconds() as f64 / 1e6);
                    encode(&request, &Reply::Stat { name, value }, out);
                }
                encode(&request, &Reply::End, out);
            }
            Command::Quit | Command::Abandon(_) => return None,
            _ => encode(&request, &Reply::Failed(Failure::UnknownCommand), out),
        }
    }
    Some(input.len() - rest.len())
}
