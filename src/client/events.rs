//! What the tasks of the sockets report to the driver.

use std::net::{IpAddr, SocketAddr};

use tokio::sync::mpsc::UnboundedSender;

use crate::router::LinkId;

/// From the tasks of the sockets. The router's window bounds them.
pub enum Event {
    Stream(StreamId, StreamEvent),
    /// With the number of its socket, and its sender.
    Datagram(u64, SocketAddr, Vec<u8>),
}

pub enum StreamEvent {
    Connected(IpAddr),
    Sent(Vec<u8>),
    Received(Vec<u8>),
    Ended(String),
}

pub type EventSender = UnboundedSender<Event>;

/// A link's number is used again, and its news may outlive it.
#[derive(Clone, Copy)]
pub struct StreamId {
    pub link: LinkId,
    pub serial: u64,
}
