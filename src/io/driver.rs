//! What a core asks of its sockets and files, whichever driver serves them. `tests.rs` holds every driver to it.

use std::fs::File;
use std::io;
use std::net::{Shutdown, SocketAddr};
use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use socket2::Socket;

use super::backlog::{Undelivered, Unread};
use super::buffers::MAX_POOLED_BYTES;
use crate::base::output::Output;
use crate::base::transfer::Transfer;

/// The size of each datagram of a longer message.
pub const DATAGRAM_BYTES: usize = 1400;
/// The largest batch that UDP segmentation offload (GSO) cuts up in one pass through the kernel's stack.
pub const MAX_GSO_BYTES: usize = 46 * DATAGRAM_BYTES;

/// The memory that one core's driver may use.
#[derive(Clone, Copy, Debug)]
pub struct DriverSizes {
    /// About the most that one turn receives from all streams with no limit on their reads.
    pub receive_bytes: usize,
    /// For spare buffers.
    pub pool_bytes: usize,
}

impl DriverSizes {
    /// More would be no faster.
    pub const FULL: Self = Self { receive_bytes: 8 << 20, pool_bytes: MAX_POOLED_BYTES };
}

/// A connected socket. Numbers are small, and are reused after a close.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct StreamId(pub usize);

/// An unconnected UDP socket.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PortId(pub usize);

/// Where a datagram came in, which is where its reply leaves.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ingress {
    Port(PortId),
    /// By AF_XDP.
    Queue(ReturnPath),
}

impl Ingress {
    /// For a driver that has only sockets, and so has reported no other ingress.
    pub(super) fn port(self) -> PortId {
        match self {
            Self::Port(port) => port,
            Self::Queue(_) => unreachable!("the AF_XDP driver sends on its own queues"),
        }
    }
}

/// What the frame of a reply needs, besides the peer's address.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ReturnPath {
    /// Among the driver's own queues.
    pub(super) queue: u16,
    pub local: Endpoint,
    /// That of the peer, or of the gateway by which its request came.
    pub(super) peer_mac: [u8; 6],
}

/// One end of a datagram on Ethernet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Endpoint {
    pub mac: [u8; 6],
    pub address: SocketAddr,
}

/// What [`Driver::drain`] reports.
pub enum Event<'a> {
    Accepted(Socket),
    /// That listener rests until [`StreamDriver::set_accepting`] wakes it.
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
    /// The kernel has taken all of the output, or else the stream is broken. The buffer is for reuse.
    Sent {
        stream: StreamId,
        buffer: Vec<u8>,
        delivered: bool,
    },
    Datagram {
        ingress: Ingress,
        peer: SocketAddr,
        bytes: &'a [u8],
    },
    /// The datagram has left, or has been dropped.
    DatagramSent {
        buffer: Vec<u8>,
    },
    /// A transfer that was cut short has failed.
    Transferred {
        transfer: Transfer,
        outcome: io::Result<()>,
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

/// Bytes that [`Driver::preview`] shows ahead of their event.
pub enum Input<'a> {
    Stream(&'a [u8]),
    Datagram(&'a [u8]),
}

/// One core's listeners and connections.
pub trait StreamDriver {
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

    /// Has each turn receive at most so many bytes, and leave the rest with the kernel, which is slower.
    /// As with a pause, what the kernel had already handed over still arrives.
    fn limit_reads(&mut self, stream: StreamId, max_bytes: Option<usize>);

    /// Also asks the kernel to make room for `wanted_bytes`. The stream must be paused.
    fn unread(&self, stream: StreamId, wanted_bytes: usize) -> Unread;

    fn undelivered(&self, stream: StreamId) -> Undelivered;

    /// Appends up to `max_bytes` of a large value straight from the kernel, and returns how many. Call it
    /// only between a drain and the next wait. The driver may give none, and report them as usual.
    fn read_into(&mut self, stream: StreamId, buffer: &mut Vec<u8>, max_bytes: usize) -> usize;

    /// A stream can have one send under way. The output pins nothing once this has returned.
    fn send(&mut self, stream: StreamId, output: Output);

    /// Gives up any send. There are no more events for this stream.
    fn close(&mut self, stream: StreamId);

    /// Stops receiving and sending for good. What the kernel had done is still
    /// reported. Accepting must be off.
    fn halt(&mut self, stream: StreamId);

    /// Takes a halted stream from a still driver, with the bytes that it has not sent and then
    /// `last`, all as they must go on the wire. A stream in TLS can carry nothing after those.
    fn detach(&mut self, stream: StreamId, last: Output) -> (Socket, Output);
}

/// One core's UDP ports.
pub trait DatagramDriver {
    fn attach_port(&mut self, socket: Socket) -> io::Result<PortId>;

    /// Applies to all ports.
    fn set_receiving_datagrams(&mut self, receiving: bool);

    /// Whether AF_XDP takes datagrams ahead of the ports, if the driver has it. It starts off. Once
    /// it is off again, what it had taken still arrives, even in a pause.
    fn set_redirecting(&mut self, _redirecting: bool) {}

    /// A longer buffer than [`DATAGRAM_BYTES`] leaves as several datagrams of that size, up to
    /// [`MAX_GSO_BYTES`] in all. They leave in order, and so does a longer message that is given as
    /// full buffers and then the rest.
    fn send_datagram(&mut self, ingress: Ingress, peer: SocketAddr, buffer: Vec<u8>);
}

/// All of one core's I/O. Most calls only queue work: [`Driver::wait`] starts it,
/// and [`Driver::drain`] reports what came of it.
pub trait Driver: StreamDriver + DatagramDriver {
    /// A simulated driver keeps virtual time.
    fn now(&self) -> Instant {
        Instant::now()
    }

    /// Whether the kernel has let go of every halted stream, listener and port,
    /// and all that it did has been reported. Accepting and datagrams must be off.
    fn is_still(&self) -> bool;

    /// Returns when there may be events, the waker has rung, or time is up.
    fn wait(&mut self, timeout: Duration) -> io::Result<()>;

    /// Has a wait end whenever more input comes for this descriptor. No event reports that.
    fn watch(&mut self, _descriptor: OwnedFd) -> io::Result<()> {
        Err(io::ErrorKind::Unsupported.into())
    }

    /// Reads or writes a file without blocking. [`Driver::is_still`] does not wait for it.
    fn transfer(&mut self, file: &'static File, transfer: Transfer);

    /// Shows the input that the next [`Driver::drain`] will report, if it is at hand already.
    fn preview(&mut self, _show: &mut dyn FnMut(Input)) {}

    fn drain(&mut self, on_event: &mut dyn FnMut(Event));

    /// Calls `BufferPool::shed` on any pool of its own.
    fn shed_buffers(&mut self) {}
}

/// A process that failed to take over may still hold the socket, which would keep it open.
pub(super) fn hang_up(socket: &Socket) {
    let _ = socket.shutdown(Shutdown::Write);
}

/// The rest of a send that was cut short after so many bytes, and then `last`.
pub(super) fn unsent(sending: Option<(Output, usize)>, last: Output) -> Output {
    let (output, sent) = sending.unwrap_or_default();
    output.rest_and(sent, last)
}
