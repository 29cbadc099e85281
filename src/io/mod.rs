//! Moving bytes: the io_uring driver, the epoll driver, and the threads that
//! run them. Nothing here knows what the bytes mean.

mod buffers;
mod epoll;
mod launch;
mod ring;
mod schedule;
mod tls;
mod waker;

use std::io;
use std::net::{Shutdown, SocketAddr};
use std::time::Duration;

use socket2::Socket;

pub use buffers::BufferPool;
pub use launch::{CoreSpec, DriverKind, LaunchError, Launched, launch, open_driver};
pub use waker::Waker;

pub const DATAGRAM_BYTES: usize = 1400;
/// What the kernel will cut up in one pass through its stack: as much as one datagram could hold.
pub const MAX_GSO_BYTES: usize = 46 * DATAGRAM_BYTES;

/// A connected socket. Numbers are small, and are reused after a close.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct StreamId(pub usize);

/// An unconnected UDP socket.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PortId(pub usize);

pub enum Event<'a> {
    Accepted(Socket),
    /// That listener rests until [`Driver::set_accepting`] wakes it.
    AcceptFailed(io::Error),
    Received {
        stream: StreamId,
        bytes: &'a [u8],
    },
    /// Nothing more will be received, because of an orderly close or an error.
    Ended {
        stream: StreamId,
    },
    /// In place of `Ended`.
    TlsFailed {
        stream: StreamId,
        error: &'a io::Error,
        in_handshake: bool,
    },
    /// The kernel has taken all of the buffer, or else the stream is broken.
    Sent {
        stream: StreamId,
        buffer: Vec<u8>,
        delivered: bool,
    },
    Datagram {
        port: PortId,
        peer: SocketAddr,
        bytes: &'a [u8],
    },
    /// The datagram has left, or has been dropped.
    DatagramSent {
        buffer: Vec<u8>,
    },
}

impl Event<'_> {
    #[inline]
    pub fn stream(&self) -> Option<StreamId> {
        match *self {
            Self::Received { stream, .. }
            | Self::Ended { stream }
            | Self::TlsFailed { stream, .. }
            | Self::Sent { stream, .. } => Some(stream),
            _ => None,
        }
    }
}

pub enum Input<'a> {
    Stream(&'a [u8]),
    Datagram(&'a [u8]),
}

/// One core's sockets. Most calls only queue work: [`Driver::wait`] starts it,
/// and [`Driver::drain`] reports what came of it.
pub trait Driver {
    fn listen(&mut self, listener: Socket) -> io::Result<()>;

    /// Applies to all listeners. Connections that the kernel has accepted still arrive.
    fn set_accepting(&mut self, accepting: bool);

    /// Starts receiving. On a connected UDP socket, each receive and each
    /// send is one datagram.
    fn attach(&mut self, socket: Socket) -> io::Result<StreamId>;

    /// The same for a stream in TLS, on a core that was launched for it.
    fn attach_tls(&mut self, _socket: Socket, _tls: rustls::Connection) -> io::Result<StreamId> {
        Err(io::ErrorKind::Unsupported.into())
    }

    /// After a pause, what the kernel had already handed over still arrives.
    fn set_receiving(&mut self, stream: StreamId, receiving: bool);

    /// A stream can have one send under way.
    fn send(&mut self, stream: StreamId, buffer: Vec<u8>);

    /// Gives up any send. There are no more events for this stream.
    fn close(&mut self, stream: StreamId);

    /// Stops receiving and sending for good. What the kernel had done is still
    /// reported. Accepting must be off.
    fn halt(&mut self, stream: StreamId);

    /// Whether the kernel has let go of every halted stream, listener and port,
    /// and all that it did has been reported. Accepting and datagrams must be off.
    fn is_still(&self) -> bool;

    /// Takes a halted stream from a still driver, with the bytes that it has not sent and then
    /// `last`, all as they must go on the wire. A stream in TLS can carry nothing after those.
    fn detach(&mut self, stream: StreamId, last: &[u8]) -> (Socket, Vec<u8>);

    fn attach_port(&mut self, socket: Socket) -> io::Result<PortId>;

    /// Applies to all ports.
    fn set_receiving_datagrams(&mut self, receiving: bool);

    /// A longer buffer than [`DATAGRAM_BYTES`] leaves as several datagrams of that size, up to
    /// [`MAX_GSO_BYTES`] in all.
    fn send_datagram(&mut self, port: PortId, peer: SocketAddr, buffer: Vec<u8>);

    /// Returns when there may be events, the waker has rung, or time is up.
    fn wait(&mut self, timeout: Duration) -> io::Result<()>;

    /// Shows the input that the next [`Driver::drain`] will report, if it is at hand already.
    fn preview(&mut self, _show: &mut dyn FnMut(Input)) {}

    fn drain(&mut self, on_event: &mut dyn FnMut(Event));

    /// Calls [`BufferPool::shed`] on any pool of its own.
    fn shed_buffers(&mut self) {}
}

/// A process that failed to take over may still hold the socket, which would keep it open.
fn hang_up(socket: &Socket) {
    let _ = socket.shutdown(Shutdown::Write);
}

fn unsent(sending: Option<(Vec<u8>, usize)>, last: &[u8]) -> Vec<u8> {
    let (buffer, sent) = sending.unwrap_or_default();
    [&buffer[sent..], last].concat()
}

/// What a core runs.
pub trait Service {
    /// Waits on the driver once, and handles what happened.
    fn turn(&mut self, driver: &mut dyn Driver) -> io::Result<Turn>;

    /// One bounded step of background work.
    fn maintain(&mut self) {}
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Turn {
    pub served: bool,
    pub needs_maintenance: bool,
}
