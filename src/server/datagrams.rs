//! One core's UDP traffic. Each datagram gets a short session, and all its
//! replies leave together as one numbered message.

use std::collections::VecDeque;
use std::mem;
use std::net::SocketAddr;

use slab::Slab;

use super::counters::Counter;
use super::mail::Client;
use super::session::{Context, Pause, Session};
use crate::io::{DATAGRAM_BYTES, Driver, MAX_GSO_BYTES, PortId};
use crate::protocol::udp::{self, Header};
use crate::protocol::{Failure, replace_by_failure};

const _: () = assert!(udp::HEADER_BYTES + udp::MAX_PAYLOAD_BYTES == DATAGRAM_BYTES);

const MAX_REPLY_BYTES: usize = 2 << 20;
/// Past either of these, new requests wait, and then so does the kernel's queue.
const MAX_HELD_BYTES: usize = 4 << 20;
const MAX_UNFINISHED: usize = 64;

#[derive(Clone, Copy)]
struct Origin {
    port: PortId,
    peer: SocketAddr,
    request_id: u16,
}

struct Exchange {
    origin: Origin,
    session: Session,
    /// The error that has replaced a reply that grew too large.
    refusal: Option<Vec<u8>>,
}

#[derive(Default)]
pub struct Datagrams {
    /// Requests that need another core or another turn.
    unfinished: Slab<Exchange>,
    /// Requests that arrived before the driver could be paused.
    waiting: VecDeque<(Origin, Vec<u8>)>,
    /// Framed, and not yet given to the driver.
    outgoing: Vec<(Origin, Vec<u8>)>,
    unsent_bytes: usize,
    /// It finishes the requests that it has, and asks for no more.
    pub is_halting: bool,
}

impl Datagrams {
    pub fn on_received(
        &mut self,
        port: PortId,
        peer: SocketAddr,
        datagram: &[u8],
        context: &mut Context,
    ) {
        // As in memcached, a request must fit in one datagram.
        let Some((Header { request_id, total: 1, .. }, payload)) = Header::split(datagram) else {
            return;
        };
        let origin = Origin { port, peer, request_id };
        if self.waiting.is_empty() && self.has_room() {
            self.start(origin, payload, context);
        } else {
            self.waiting.push_back((origin, payload.to_vec()));
        }
    }

    pub fn on_sent(&mut self, buffer: Vec<u8>, context: &mut Context) {
        self.unsent_bytes -= buffer.len();
        context.buffers.give_back(buffer);
    }

    /// For an answer that has come.
    pub fn session(&mut self, index: usize) -> &mut Session {
        &mut self.unfinished[index].session
    }

    /// Ends a turn. Returns whether the core has reason not to sleep.
    pub fn advance(&mut self, driver: &mut dyn Driver, context: &mut Context) -> bool {
        // Without room, only the largest reply may grow, so that it ends and frees its share.
        let largest =
            self.unfinished.iter().max_by_key(|(_, exchange)| exchange.session.output_bytes());
        let largest = largest.map(|(index, _)| index);
        let mut busy = false;
        for index in (0..self.unfinished.capacity()).filter(|_| largest.is_some()) {
            if self.unfinished.contains(index)
                && (self.held_bytes() < MAX_HELD_BYTES
                    || (largest == Some(index) && self.unsent_bytes == 0))
            {
                let exchange = &mut self.unfinished[index];
                exchange.session.resume(context);
                if exchange.is_complete(context) {
                    let exchange = self.unfinished.remove(index);
                    self.finish(exchange, context);
                    busy = true;
                }
            }
        }
        while self.has_room()
            && let Some((origin, payload)) = self.waiting.pop_front()
        {
            self.start(origin, &payload, context);
        }
        driver.set_receiving_datagrams(self.waiting.is_empty() && !self.is_halting);

        busy |= !self.outgoing.is_empty();
        for (origin, datagram) in self.outgoing.drain(..) {
            driver.send_datagram(origin.port, origin.peer, datagram);
        }
        busy || self.unfinished.iter().any(|(_, exchange)| {
            let session = &exchange.session;
            session.pause() == Some(Pause::TurnUsed)
                || (session.pause() == Some(Pause::OutputFull) && !session.awaits_owner())
        })
    }

    pub fn are_done(&self) -> bool {
        self.unfinished.is_empty() && self.waiting.is_empty() && self.unsent_bytes == 0
    }

    fn held_bytes(&self) -> usize {
        let unfinished =
            self.unfinished.iter().map(|(_, exchange)| exchange.session.output_bytes());
        self.unsent_bytes + if self.unfinished.is_empty() { 0 } else { unfinished.sum() }
    }

    fn has_room(&self) -> bool {
        self.held_bytes() < MAX_HELD_BYTES && self.unfinished.len() < MAX_UNFINISHED
    }

    fn start(&mut self, origin: Origin, payload: &[u8], context: &mut Context) {
        let client = Client::Datagram(self.unfinished.vacant_key());
        let session = Session::new(client, Some(origin.peer), MAX_REPLY_BYTES + 1, context);
        let mut exchange = Exchange { origin, session, refusal: None };
        context.executor.counters.add(Counter::BytesRead, payload.len());
        exchange.session.receive(payload, context);
        if exchange.is_complete(context) {
            self.finish(exchange, context);
        } else {
            self.unfinished.insert(exchange);
        }
    }

    fn finish(
        &mut self,
        Exchange { origin, mut session, refusal }: Exchange,
        context: &mut Context,
    ) {
        let output = refusal.or_else(|| session.take_output(context));
        session.end(context);
        let Some(message) = output else { return };
        let mut train = context.buffers.take();
        for (header, payload) in udp::datagrams(origin.request_id, &message) {
            if train.len() == MAX_GSO_BYTES {
                self.queue(origin, mem::replace(&mut train, context.buffers.take()));
            }
            header.write(&mut train);
            train.extend_from_slice(payload);
        }
        self.queue(origin, train);
        context.executor.counters.add(Counter::BytesWritten, message.len());
        context.buffers.give_back(message);
    }

    fn queue(&mut self, origin: Origin, train: Vec<u8>) {
        self.unsent_bytes += train.len();
        self.outgoing.push((origin, train));
    }
}

impl Exchange {
    /// A reply past the limit is dropped here, and the writes that follow are still applied.
    fn is_complete(&mut self, context: &mut Context) -> bool {
        let session = &mut self.session;
        if session.awaits_owner() {
            return false;
        }
        if session.output_bytes() > MAX_REPLY_BYTES {
            let mut reply = session.take_output(context).unwrap_or_default();
            session.output_was_sent(false);
            replace_by_failure(&mut reply, Failure::TooLargeForUdp);
            reply.shrink_to_fit();
            self.refusal.get_or_insert(reply);
        }
        matches!(session.pause(), None | Some(Pause::Finished))
    }
}
