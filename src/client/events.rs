//! What the tasks of the sockets report to the driver.

use std::net::{IpAddr, SocketAddr};

use tokio::sync::mpsc::UnboundedSender;

use crate::router::LinkId;

/// A report from a socket's task. The router's window bounds how many can wait.
pub enum Event {
    Stream(StreamId, StreamEvent),
    /// A datagram, with the number of its socket and the address of its sender.
    Datagram(u64, SocketAddr, Vec<u8>),
}

/// What has happened on a TCP or unix connection.
pub enum StreamEvent {
    Connected(IpAddr),
    Sent(Vec<u8>),
    Received(Vec<u8>),
    Ended(String),
}

/// A task's end of the channel to the driver.
pub type EventSender = UnboundedSender<Event>;

/// Names one connection. A link's number is used again, and an event may outlive its connection, so
/// each connection has a serial number too.
#[derive(Clone, Copy)]
pub struct StreamId {
    pub link: LinkId,
    pub serial: u64,
}
