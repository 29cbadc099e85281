//! A client's gets by UDP. Each datagram is a link of its own, which lasts for one reply.
//!
//! A loss says little of the server, so only its TCP connection decides whether that is down.

use std::time::Duration;

use super::{Action, Backends, LinkId, Role, SendFailure};
use crate::protocol::upstream::{Codec, Dialect};
use crate::protocol::{Command, Failure, Request, udp};
use crate::topology::stable_hash;

/// Room for a verb and the end of its line.
const FRAMING_BYTES: usize = 12;
/// A value of more than a datagram costs both sides less by TCP.
const LARGE_BYTES: usize = udp::MAX_PAYLOAD_BYTES;
const LARGE_KEY_SLOTS: usize = 1 << 14;
/// After as many timeouts in a row as would make it down, a server is asked by TCP for this long.
const UDP_BACKOFF: Duration = Duration::from_secs(10);

/// The state of one server's gets by UDP.
#[derive(Default)]
pub struct Datagrams {
    /// The last datagram, which more keys can join until it leaves.
    open: Option<LinkId>,
    sent: usize,
    timeouts_in_a_row: u32,
    backoff_until: Duration,
}

/// The hashes of some keys with large values. A key that is forgotten costs one more large datagram
/// reply.
#[derive(Default)]
pub struct LargeKeys(Vec<u64>);

impl Datagrams {
    pub fn note_reply(&mut self) {
        self.timeouts_in_a_row = 0;
    }

    pub fn forget(&mut self, link: LinkId) {
        self.open.take_if(|open| *open == link);
    }
}

impl LargeKeys {
    pub fn note(&mut self, key: &[u8], bytes: usize) {
        if bytes > LARGE_BYTES || self.has(key) {
            let hash = stable_hash(key);
            self.0.resize(LARGE_KEY_SLOTS, 0);
            self.0[hash as usize % LARGE_KEY_SLOTS] = if bytes > LARGE_BYTES { hash } else { 0 };
        }
    }

    fn has(&self, key: &[u8]) -> bool {
        !self.0.is_empty() && {
            let hash = stable_hash(key);
            self.0[hash as usize % LARGE_KEY_SLOTS] == hash
        }
    }
}

impl Backends {
    /// `stream` is the server's greeted connection, and is returned for what cannot go by UDP.
    pub(super) fn choose_link(&mut self, stream: LinkId, request: &Request) -> LinkId {
        let (backend, ports) =
            (self.links[stream.0].backend, &self.links[stream.0].codec.greeting().udp_ports);
        let datagrams = &mut self.backends[backend.0].datagrams;
        let is_plain_read = request.command == Command::GET || request.command == Command::LeaseGet;
        if !is_plain_read
            || ports.is_empty()
            || self.now < datagrams.backoff_until
            || self.large_keys.has(request.key)
        {
            return stream;
        }
        let has_room = |open: &LinkId| {
            let bytes = self.links[open.0].codec.output_bytes();
            bytes > 0 && bytes + FRAMING_BYTES + request.key.len() <= udp::MAX_PAYLOAD_BYTES
        };
        if let Some(open) = datagrams.open.filter(has_room) {
            return open;
        }
        datagrams.sent += 1;
        let port = ports[datagrams.sent % ports.len()];
        let link =
            self.add_link(backend, Role::Exchanging, Codec::greeted(Dialect::Lookaside), self.now);
        self.backends[backend.0].datagrams.open = Some(link);
        self.actions.push_back(Action::Exchange { link, beside: stream, port });
        link
    }

    /// Fails the gets of a datagram. They get no fault, so that no gutter is filled in place of a
    /// server that is well.
    pub fn fail_exchange(&mut self, id: LinkId, failure: Failure) {
        if self.links[id.0].role == Role::Exchanging {
            let requesters = self.links[id.0].codec.tags().filter_map(|sent| sent.requester);
            self.failures
                .extend(requesters.map(|requester| (requester, SendFailure::Refused(failure))));
            self.close(id);
        }
    }

    pub(super) fn time_out_exchange(&mut self, id: LinkId) {
        let datagrams = &mut self.backends[self.links[id.0].backend.0].datagrams;
        datagrams.timeouts_in_a_row += 1;
        if datagrams.timeouts_in_a_row >= self.policy.timeouts_until_down {
            datagrams.backoff_until = self.now + UDP_BACKOFF;
        }
        self.fail_exchange(id, Failure::DatagramLost);
    }
}
