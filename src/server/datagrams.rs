//! One core's UDP traffic. Each datagram gets a short session, and all its
//! replies leave together as one numbered message.

use std::collections::VecDeque;
use std::net::SocketAddr;

use slab::Slab;

use super::counters::Counter;
use super::mail::Client;
use super::session::{Context, Pause, Session};
use crate::io::{Driver, PortId};
use crate::protocol::udp::{self, Header};
use crate::protocol::{Command, Failure, Reply, text};

const MAX_REPLY_BYTES: usize = 2 << 20;
/// Past either of these, new requests wait, and then so does the kernel's queue.
const MAX_UNSENT_BYTES: usize = 2 << 20;
const MAX_UNFINISHED: usize = 64;

#[derive(Clone, Copy)]
struct Origin {
    port: PortId,
    peer: SocketAddr,
    request_id: u16,
}

#[derive(Default)]
pub struct Datagrams {
    /// Requests that need another core or another turn.
    unfinished: Slab<(Origin, Session)>,
    /// Requests that arrived before the driver could be paused.
    waiting: VecDeque<(Origin, Vec<u8>)>,
    /// Framed, and not yet given to the driver.
    outgoing: Vec<(Origin, Vec<u8>)>,
    unsent_bytes: usize,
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

    pub fn on_answer(&mut self, index: usize, number: u64, reply: &[u8], context: &mut Context) {
        self.unfinished[index].1.fill_gap(number, reply, context);
    }

    /// Ends a turn. Returns whether the core has reason not to sleep.
    pub fn advance(&mut self, driver: &mut dyn Driver, context: &mut Context) -> bool {
        for index in 0..self.unfinished.capacity() {
            if let Some((_, session)) = self.unfinished.get_mut(index) {
                session.resume(context);
                if is_complete(session) {
                    let (origin, session) = self.unfinished.remove(index);
                    self.finish(origin, session, context);
                }
            }
        }
        while self.has_room()
            && let Some((origin, payload)) = self.waiting.pop_front()
        {
            self.start(origin, &payload, context);
        }
        driver.set_receiving_datagrams(self.waiting.is_empty());

        let busy = !self.outgoing.is_empty();
        for (origin, datagram) in self.outgoing.drain(..) {
            driver.send_datagram(origin.port, origin.peer, datagram);
        }
        busy || self
            .unfinished
            .iter()
            .any(|(_, (_, session))| session.pause() == Some(Pause::TurnUsed))
    }

    fn has_room(&self) -> bool {
        self.unsent_bytes < MAX_UNSENT_BYTES && self.unfinished.len() < MAX_UNFINISHED
    }

    fn start(&mut self, origin: Origin, payload: &[u8], context: &mut Context) {
        let client = Client::Datagram(self.unfinished.vacant_key());
        let mut session = Session::new(client, MAX_REPLY_BYTES + 1, context);
        session.receive(payload, context);
        if is_complete(&session) {
            self.finish(origin, session, context);
        } else {
            self.unfinished.insert((origin, session));
        }
    }

    fn finish(&mut self, origin: Origin, mut session: Session, context: &mut Context) {
        let output = session.take_output(context);
        session.end(context);
        let Some(mut message) = output else { return };
        if message.len() > MAX_REPLY_BYTES {
            let failure = Failure::TooLargeForUdp;
            message.clear();
            text::encode(&Command::Fail(failure).into(), Reply::Failed(failure), &mut message);
        }
        for (header, payload) in udp::datagrams(origin.request_id, &message) {
            let mut datagram = context.buffers.take();
            header.write(&mut datagram);
            datagram.extend_from_slice(payload);
            self.unsent_bytes += datagram.len();
            self.outgoing.push((origin, datagram));
        }
        context.executor.counters.add(Counter::BytesWritten, message.len());
        context.buffers.give_back(message);
    }
}

fn is_complete(session: &Session) -> bool {
    matches!(session.pause(), None | Some(Pause::Finished | Pause::OutputFull))
        && !session.awaits_owner()
}
