//! One core's UDP traffic. Each datagram gets a short session, and all its
//! replies leave together as one numbered message.

use std::collections::VecDeque;
use std::mem;
use std::net::SocketAddr;

use slab::Slab;

use crate::io::{DATAGRAM_BYTES, DatagramDriver, Ingress, MAX_GSO_BYTES, Output};
use crate::protocol::udp::{self, Header};
use crate::protocol::{Failure, replace_by_failure};
use crate::server::engine::{Dispatch, Engine, Pause, Session};
use crate::server::mailbox::{ClientId, ReplyTo};
use crate::server::observe::Counter;

const _: () = assert!(udp::HEADER_BYTES + udp::MAX_PAYLOAD_BYTES == DATAGRAM_BYTES);

const MAX_REPLY_BYTES: usize = 2 << 20;
/// Past this many, or a pool's worth of replies, new requests wait, and then so does the kernel's queue.
const MAX_UNFINISHED: usize = 64;

#[derive(Clone, Copy)]
struct Origin {
    ingress: Ingress,
    peer: SocketAddr,
    request_id: u16,
}

/// One request datagram, until its reply is complete.
struct Exchange<D: Dispatch> {
    origin: Origin,
    session: Session<D>,
    /// The error that has replaced a reply that grew too large.
    refusal: Option<Vec<u8>>,
}

/// The UDP requests and replies that one core has under way.
pub struct Datagrams<D: Dispatch> {
    /// Requests that need another core or another turn.
    unfinished: Slab<Exchange<D>>,
    /// Requests that arrived before the driver could be paused.
    waiting: VecDeque<(Origin, Vec<u8>)>,
    /// Framed, and not yet given to the driver.
    outgoing: Vec<(Origin, Vec<u8>)>,
    unsent_bytes: usize,
    max_held_bytes: usize,
    /// The core finishes the requests that it has, and asks for no more.
    pub is_halting: bool,
}

impl<D: Dispatch> Datagrams<D> {
    pub fn new(max_held_bytes: usize) -> Self {
        let (unfinished, waiting, outgoing) = Default::default();
        Self { unfinished, waiting, outgoing, unsent_bytes: 0, max_held_bytes, is_halting: false }
    }

    pub fn on_received(
        &mut self,
        ingress: Ingress,
        peer: SocketAddr,
        datagram: &[u8],
        dispatch: &mut D,
        engine: &mut Engine,
    ) {
        // As in memcached, a request must fit in one datagram.
        let Some((Header { request_id, total: 1, .. }, payload)) = Header::split(datagram) else {
            return;
        };
        let origin = Origin { ingress, peer, request_id };
        if self.waiting.is_empty() && self.has_room() {
            self.start(origin, payload, dispatch, engine);
        } else {
            self.waiting.push_back((origin, payload.to_vec()));
        }
    }

    pub fn on_sent(&mut self, buffer: Vec<u8>, engine: &mut Engine) {
        self.unsent_bytes -= buffer.len();
        engine.buffers.give_back(buffer);
    }

    /// The session that an answer has come for.
    pub fn session(&mut self, index: usize) -> &mut Session<D> {
        &mut self.unfinished[index].session
    }

    /// Ends a turn. Returns whether the core has reason not to sleep.
    pub fn advance(
        &mut self,
        driver: &mut dyn DatagramDriver,
        dispatch: &mut D,
        engine: &mut Engine,
    ) -> bool {
        // Without room, only the largest reply may grow, so that it ends and frees its share.
        let largest =
            self.unfinished.iter().max_by_key(|(_, exchange)| exchange.session.output_bytes());
        let largest = largest.map(|(index, _)| index);
        let mut busy = false;
        for index in (0..self.unfinished.capacity()).filter(|_| largest.is_some()) {
            if self.unfinished.contains(index)
                && (self.held_bytes() < self.max_held_bytes
                    || (largest == Some(index) && self.unsent_bytes == 0))
            {
                let exchange = &mut self.unfinished[index];
                exchange.session.resume(dispatch, engine);
                if exchange.is_complete(engine) {
                    let exchange = self.unfinished.remove(index);
                    self.finish(exchange, dispatch, engine);
                    busy = true;
                }
            }
        }
        while self.has_room()
            && let Some((origin, payload)) = self.waiting.pop_front()
        {
            self.start(origin, &payload, dispatch, engine);
        }
        driver.set_receiving_datagrams(self.waiting.is_empty() && !self.is_halting);

        busy |= !self.outgoing.is_empty();
        for (origin, datagram) in self.outgoing.drain(..) {
            driver.send_datagram(origin.ingress, origin.peer, datagram);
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
        self.held_bytes() < self.max_held_bytes && self.unfinished.len() < MAX_UNFINISHED
    }

    fn start(&mut self, origin: Origin, payload: &[u8], dispatch: &mut D, engine: &mut Engine) {
        let client = ClientId::Datagram(self.unfinished.vacant_key());
        let state = dispatch.new_state(client, Some(origin.peer));
        let session = Session::new(ReplyTo::Client(client), state, MAX_REPLY_BYTES + 1, engine);
        let mut exchange = Exchange { origin, session, refusal: None };
        engine.counters.add(Counter::BytesRead, payload.len());
        exchange.session.receive(payload, dispatch, engine);
        if exchange.is_complete(engine) {
            self.finish(exchange, dispatch, engine);
        } else {
            self.unfinished.insert(exchange);
        }
    }

    fn finish(
        &mut self,
        Exchange { origin, mut session, refusal }: Exchange<D>,
        dispatch: &mut D,
        engine: &mut Engine,
    ) {
        let output = refusal.or_else(|| session.take_output(engine).map(Output::into_vec));
        session.end(dispatch, engine);
        let Some(message) = output else { return };
        let mut gso_batch = engine.buffers.take();
        for (header, payload) in udp::datagrams(origin.request_id, &message) {
            if gso_batch.len() == MAX_GSO_BYTES {
                self.queue(origin, mem::replace(&mut gso_batch, engine.buffers.take()));
            }
            header.write(&mut gso_batch);
            gso_batch.extend_from_slice(payload);
        }
        self.queue(origin, gso_batch);
        engine.counters.add(Counter::BytesWritten, message.len());
        engine.buffers.give_back(message);
    }

    fn queue(&mut self, origin: Origin, gso_batch: Vec<u8>) {
        self.unsent_bytes += gso_batch.len();
        self.outgoing.push((origin, gso_batch));
    }
}

impl<D: Dispatch> Exchange<D> {
    /// A reply past the limit is dropped here, and the writes that follow are still applied.
    fn is_complete(&mut self, engine: &mut Engine) -> bool {
        let session = &mut self.session;
        if session.awaits_owner() {
            return false;
        }
        if session.output_bytes() > MAX_REPLY_BYTES {
            let mut reply = session.take_output(engine).unwrap_or_default().into_vec();
            session.output_was_sent(false);
            replace_by_failure(&mut reply, Failure::TooLargeForUdp);
            reply.shrink_to_fit();
            self.refusal.get_or_insert(reply);
        }
        matches!(session.pause(), None | Some(Pause::Finished))
    }
}
