//! A client's UDP sockets, and the replies that are being put together.
//!
//! A request's id has only 16 bits. So that no late reply is taken for another's, a socket
//! uses each id once, and is then replaced by one with another port.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::io;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Arc;

use socket2::SockRef;
use tokio::net::UdpSocket;
use tokio::task::AbortHandle;

use super::events::{Event, EventSender};
use crate::protocol::Failure;
use crate::protocol::udp::{HEADER_BYTES, Header, MAX_PAYLOAD_BYTES};
use crate::router::LinkId;

const BUFFER_BYTES: usize = 4 << 20;
/// A reply of more datagrams than this is given up for TCP, since its end could overrun the socket.
const MAX_DATAGRAMS: u16 = 64;

/// What a datagram has done to its reply: nothing final yet, completed it, or shown it to be lost.
pub enum Reassembly {
    None,
    Whole(LinkId, Vec<u8>),
    Lost(LinkId, Failure),
}

/// The number of a socket, and a request id on it.
type RequestKey = (u64, u16);

/// The router's UDP links. Each carries one request and its reply.
pub struct Datagrams {
    /// For IPv4 and IPv6.
    sockets: [Option<Arc<Socket>>; 2],
    next_ids: [u16; 2],
    opened: u64,
    exchanges: HashMap<usize, Exchange>,
    awaited: HashMap<RequestKey, PartialReply>,
    events: EventSender,
}

struct Exchange {
    server: SocketAddr,
    /// Set once the request is sent. It keeps a replaced socket open for the reply.
    sent: Option<(RequestKey, Arc<Socket>)>,
}

struct PartialReply {
    link: LinkId,
    server: SocketAddr,
    next_sequence: u16,
    message: Vec<u8>,
}

struct Socket {
    number: u64,
    socket: Arc<UdpSocket>,
    reader: AbortHandle,
}

impl Datagrams {
    pub fn new(events: EventSender) -> Self {
        let (sockets, exchanges, awaited) = Default::default();
        Self { sockets, next_ids: [0; 2], opened: 0, exchanges, awaited, events }
    }

    pub fn open(&mut self, link: LinkId, server: SocketAddr) {
        self.exchanges.insert(link.0, Exchange { server, sent: None });
    }

    pub fn has(&self, link: LinkId) -> bool {
        self.exchanges.contains_key(&link.0)
    }

    pub fn send(&mut self, link: LinkId, request: &[u8]) -> io::Result<()> {
        let exchange = self.exchanges.get_mut(&link.0).ok_or(io::ErrorKind::NotConnected)?;
        let family = usize::from(exchange.server.is_ipv6());
        let request_id = self.next_ids[family];
        let socket = match &mut self.sockets[family] {
            Some(socket) if request_id > 0 => Arc::clone(socket),
            slot => {
                self.opened += 1;
                Arc::clone(slot.insert(Arc::new(Socket::open(
                    self.opened,
                    exchange.server,
                    self.events.clone(),
                )?)))
            }
        };
        self.next_ids[family] = request_id.wrapping_add(1);
        let mut datagram = Vec::with_capacity(HEADER_BYTES + request.len());
        Header { request_id, sequence: 0, total: 1 }.write(&mut datagram);
        datagram.extend_from_slice(request);
        SockRef::from(&*socket.socket).send_to(&datagram, &exchange.server.into())?;
        self.awaited.insert(
            (socket.number, request_id),
            PartialReply { link, server: exchange.server, next_sequence: 0, message: Vec::new() },
        );
        exchange.sent = Some(((socket.number, request_id), socket));
        Ok(())
    }

    pub fn on_received(&mut self, socket: u64, sender: SocketAddr, datagram: &[u8]) -> Reassembly {
        let Some((header, payload)) = Header::split(datagram) else { return Reassembly::None };
        let request_key = (socket, header.request_id);
        let mut reply = match self.awaited.entry(request_key) {
            Entry::Occupied(awaited) if awaited.get().server == sender => awaited.remove(),
            _ => return Reassembly::None,
        };
        if header.total > MAX_DATAGRAMS
            || (header.total == 1 && payload.starts_with(Failure::TooLargeForUdp.line().as_bytes()))
        {
            return Reassembly::Lost(reply.link, Failure::TooLargeForUdp);
        }
        if header.sequence != reply.next_sequence || header.sequence >= header.total {
            return Reassembly::Lost(reply.link, Failure::DatagramLost);
        }
        reply.message.extend_from_slice(payload);
        reply.next_sequence += 1;
        if reply.next_sequence == header.total {
            return Reassembly::Whole(reply.link, reply.message);
        }
        self.awaited.insert(request_key, reply);
        Reassembly::None
    }

    pub fn close(&mut self, link: LinkId) {
        if let Some((request_key, _)) =
            self.exchanges.remove(&link.0).and_then(|exchange| exchange.sent)
        {
            self.awaited.remove(&request_key);
        }
    }
}

impl Socket {
    fn open(number: u64, server: SocketAddr, events: EventSender) -> io::Result<Self> {
        let any: SocketAddr = if server.is_ipv6() {
            (Ipv6Addr::UNSPECIFIED, 0).into()
        } else {
            (Ipv4Addr::UNSPECIFIED, 0).into()
        };
        let socket = std::net::UdpSocket::bind(any)?;
        socket.set_nonblocking(true)?;
        SockRef::from(&socket).set_recv_buffer_size(BUFFER_BYTES)?;
        let socket = Arc::new(UdpSocket::from_std(socket)?);
        let own = Arc::clone(&socket);
        let reader = tokio::spawn(async move {
            let mut buffer = [0; HEADER_BYTES + MAX_PAYLOAD_BYTES];
            while let Ok((count, sender)) = own.recv_from(&mut buffer).await {
                let _ = events.send(Event::Datagram(number, sender, buffer[..count].into()));
            }
        });
        Ok(Self { number, socket, reader: reader.abort_handle() })
    }
}

impl Drop for Socket {
    fn drop(&mut self) {
        self.reader.abort();
    }
}
