//! In a router, requests go to `crate::router` in place of the store.

use std::collections::HashMap;
use std::net::{IpAddr, SocketAddr};
use std::sync::atomic::AtomicUsize;

use super::unread::{Unread, total_room};
use super::{Dispatch, Pause, Session};
use crate::base::output::SharedBuffer;
use crate::protocol::{Command, Failure, Form, Reply, Request, StoreCommand, encode};
use crate::router::{Leases, Order, RoutedAnswer, Router};
use crate::server::engine::context::Engine;
use crate::server::engine::guards::Guards;
use crate::server::engine::replies::{Blocks, Part, RoutedRequest};
use crate::server::engine::snapshot::SessionSnapshot;
use crate::server::mailbox::{ClientId, Ticket};
use crate::store::{Key, KeyHash, Store};
use crate::topology::stable_hash;

const MAX_ROUTED: usize = 16_384;
/// The most that a client has in flight: of its values, and of replies as large as its recent ones.
const MAX_BYTES_IN_FLIGHT: usize = 16 << 20;
/// The same for all clients of a core. Past it, or with a full window, each may have only its reserve.
const MAX_CORE_BYTES_IN_FLIGHT: usize = 64 << 20;
/// A core may have so many pools' worth in flight before large values count as their clients' input.
const POOLS_IN_FLIGHT: usize = 4;
const RESERVED_BYTES: usize = 256 << 10;
/// The replies to datagrams share one bound, and each read counts as this much of it.
const DATAGRAM_REPLY_BYTES: usize = 2 << 10;

/// The [`Dispatch`] that passes requests to one core's router.
pub struct Forwarder {
    pub router: Router<Ticket<ClientId>>,
    /// Tells this host from the others that have the same file.
    host_id: u64,
    /// The process's total of replies that clients have not read.
    pub(super) unread_bytes: &'static AtomicUsize,
    /// The size of a recent read's reply. It stands in for that of a client who has had none.
    recent_reply_bytes: usize,
    /// What all clients of the core have sent and expect. Replies to one client delay all others on
    /// the same connection to a server.
    in_flight_bytes: usize,
}

/// A session's state in a router.
pub struct Forwarding {
    pub(super) client: ClientId,
    /// The same for all connections of one host, so that the host keeps to one replica.
    pub(super) identity: u64,
    /// The size of a recent read's reply.
    reply_bytes: Option<usize>,
    /// These two count what is in flight.
    reads: usize,
    value_bytes: usize,
    /// The keys of the requests that a later one could overtake.
    held_keys: HashMap<KeyHash, HeldKey>,
    pub(super) unread: Unread,
}

/// The requests in flight for one key. Reads may overtake each other.
#[derive(Default, PartialEq, Eq)]
struct HeldKey {
    reads: usize,
    changes: usize,
}

impl Forwarding {
    fn begin(&mut self, routed: RoutedRequest) {
        self.reads += usize::from(routed.is_read);
        self.value_bytes += if routed.is_read { 0 } else { routed.bytes as usize };
        if routed.blocks_key {
            let held = self.held_keys.entry(routed.key).or_default();
            *if routed.is_change { &mut held.changes } else { &mut held.reads } += 1;
        }
    }

    fn end(&mut self, routed: RoutedRequest) {
        self.reads -= usize::from(routed.is_read);
        self.value_bytes -= if routed.is_read { 0 } else { routed.bytes as usize };
        if routed.blocks_key
            && let Some(held) = self.held_keys.get_mut(&routed.key)
        {
            *if routed.is_change { &mut held.changes } else { &mut held.reads } -= 1;
            if *held == HeldKey::default() {
                self.held_keys.remove(&routed.key);
            }
        }
    }
}

impl Forwarder {
    pub fn new(
        router: Router<Ticket<ClientId>>,
        host_id: u64,
        unread_bytes: &'static AtomicUsize,
    ) -> Self {
        Self { router, host_id, unread_bytes, recent_reply_bytes: 0, in_flight_bytes: 0 }
    }

    /// Whether a client that has used its reserve may send more.
    #[inline]
    fn has_room(&self, engine: &Engine) -> bool {
        self.router.has_room()
            && self.in_flight_bytes < MAX_CORE_BYTES_IN_FLIGHT
            && total_room(self.unread_bytes, engine) > 0
    }
}

impl Dispatch for Forwarder {
    type State = Forwarding;
    type Lease = Leases;

    const MAX_PENDING: usize = MAX_ROUTED;
    const READS_STORE: bool = false;

    fn new_state(&self, client: ClientId, peer: Option<SocketAddr>) -> Forwarding {
        let octets = peer.map(|address| match address.ip() {
            IpAddr::V4(ip) => ip.to_ipv6_mapped().octets(),
            IpAddr::V6(ip) => ip.octets(),
        });
        let identity = self.host_id ^ stable_hash(&octets.unwrap_or_default());
        let (reply_bytes, reads, value_bytes, held_keys, unread) = Default::default();
        Forwarding { client, identity, reply_bytes, reads, value_bytes, held_keys, unread }
    }

    #[inline]
    fn keyed(
        &mut self,
        session: &mut Session<Self>,
        request: &Request,
        _: Key,
        engine: &mut Engine,
    ) -> Result<(), Pause> {
        match request.command {
            // A token is good only on the server that gave it.
            Command::Guard { .. } | Command::Store(StoreCommand { guard: Some(_), .. }) => {
                session.refuse(request, Failure::UnknownCommand, engine)
            }
            Command::Explain if let Some(failure) = session.forbidden_by_flag(request, engine) => {
                session.refuse(request, failure, engine)
            }
            _ => session.forward(request, self, engine),
        }
    }

    #[inline(never)]
    fn bulk_delete(
        &mut self,
        session: &mut Session<Self>,
        request: &Request,
        engine: &mut Engine,
    ) -> Result<(), Pause> {
        let may_flush = self.router.allows_flush() || session.is_pipeline;
        match (request.command, session.forbidden_by_flag(request, engine)) {
            (Command::FlushAll(_), _) if !may_flush => {
                session.refuse(request, Failure::FlushNotRouted, engine)
            }
            (_, Some(failure)) => session.refuse(request, failure, engine),
            // Earlier requests may still be on their way to a second server.
            _ if session.replies.has_pending() => Err(Pause::AwaitingOwner),
            _ => session.forward(request, self, engine),
        }
    }

    #[inline]
    fn end_get(
        &mut self,
        session: &mut Session<Self>,
        request: &Request,
        engine: &mut Engine,
    ) -> Result<(), Pause> {
        if self.router.hides_get_errors() || !matches!(request.form, Form::Text { .. }) {
            return session.answer_here(request, engine);
        }
        // The error of one key may have to take the place of the end.
        let mut end = engine.buffers.take();
        match request.command {
            Command::Fail(failure) => encode(request, &Reply::Failed(failure), &mut end),
            _ => encode(request, &Reply::End, &mut end),
        }
        let number = session.replies.reserve(Blocks::Nothing, 0, &mut engine.pending_lists);
        session.replies.complete(number, &end, Part::EndOfGet, &mut engine.buffers);
        engine.buffers.give_back(end);
        Ok(())
    }

    /// A server takes far longer than a core, and a slow one should not use up the input share.
    fn covers_forwarded_value(&self, engine: &Engine) -> bool {
        self.in_flight_bytes < POOLS_IN_FLIGHT * engine.budget.sizes.pool_bytes
    }

    #[inline]
    fn on_resume(&mut self, session: &mut Session<Self>, engine: &mut Engine) {
        session.tend_unread(self, engine);
    }

    fn on_end(&mut self, session: &mut Session<Self>, engine: &mut Engine) {
        session.give_up_unread(self, engine);
    }

    fn guards_in(snapshot: &mut SessionSnapshot) -> &mut Option<Box<Guards<Leases>>> {
        &mut snapshot.routed_guards
    }
}

impl Session<Forwarder> {
    #[inline]
    pub fn take_routed_answer(
        &mut self,
        mut answer: RoutedAnswer<Ticket<ClientId>>,
        forwarder: &mut Forwarder,
        engine: &mut Engine,
    ) {
        let (number, reply_bytes) = (answer.ticket.number, answer.reply_bytes());
        if let Blocks::Routed(RoutedRequest { is_read: true, .. }) = self.replies.blocks_of(number)
        {
            let faded = |earlier: usize| reply_bytes.max(earlier - earlier / 8);
            self.state.reply_bytes = Some(faded(self.state.reply_bytes.unwrap_or(0)));
            forwarder.recent_reply_bytes = faded(forwarder.recent_reply_bytes);
        }
        match &answer.get {
            _ if self.is_peer_gone => (answer.reply, answer.segment) = (&[], None),
            Some(get) if self.sheds_reply(number, get, reply_bytes, forwarder, engine) => {
                return;
            }
            _ => {}
        }
        let part = if answer.ends_get { Part::ErrorOfGet } else { Part::Reply };
        self.end_routed(number, forwarder);
        let (replies, buffers) = (&mut self.replies, &mut engine.buffers);
        match answer.segment {
            Some(segment) => replies.complete_with_segment(number, answer.reply, segment, buffers),
            None => replies.complete(number, answer.reply, part, buffers),
        }
        if let Some(miss) = answer.guarded_miss.filter(|_| self.may_guard) {
            let (guards, hash) =
                (self.guards.get_or_insert_default(), engine.store.key(&miss.key).hash);
            guards.insert(hash, miss.leases, &mut engine.guard_budget, engine.executor.moment());
        }
    }

    /// Comes just before the reply is put in its place.
    #[inline]
    pub(super) fn end_routed(&mut self, number: u64, forwarder: &mut Forwarder) {
        if let Blocks::Routed(routed) = self.replies.blocks_of(number) {
            self.state.end(routed);
            forwarder.in_flight_bytes -= routed.bytes as usize;
        }
    }

    /// Submits a request about a key, which must be decoded, or a prefix delete or a flush.
    #[inline(never)]
    fn forward(
        &mut self,
        request: &Request,
        forwarder: &mut Forwarder,
        engine: &mut Engine,
    ) -> Result<(), Pause> {
        let (is_change, is_read) = (request.command.is_change(), request.command.is_read());
        if self.is_peer_gone && !is_change {
            return Ok(());
        }
        let store = engine.store;
        let hash = || key_hash(request.key, store);
        let reply_bytes = self.state.reply_bytes.unwrap_or(forwarder.recent_reply_bytes);
        self.admit_routed(is_change, hash, reply_bytes, forwarder, engine)?;

        let ticket = Ticket { to: self.state.client, number: self.replies.next_number() };
        if is_change && self.state.reads > 0 {
            self.state.unread.note_change(hash(), ticket.number, self.replies.first_number());
        }
        let is_shared = engine.shared_input.0.is_some();
        if is_shared {
            forwarder.router.share_from(engine.shared_input.clone());
        }
        let order = match self.take_leases_of_fill(request, forwarder, engine) {
            Some(leases) => {
                forwarder.router.submit_fill(ticket, self.state.identity, request, leases)
            }
            None => forwarder.router.submit(ticket, self.state.identity, request),
        };
        if is_shared {
            forwarder.router.share_from(SharedBuffer::default());
        }
        let mut blocks = Blocks::Everything;
        if !request.key.is_empty() {
            let blocks_key = order == Order::Unsure;
            let bytes = if is_read { reply_bytes } else { request.value.len() } as u32;
            forwarder.in_flight_bytes += bytes as usize;
            let key = if blocks_key { hash() } else { KeyHash::default() };
            let routed = RoutedRequest { key, blocks_key, is_change, is_read, bytes };
            self.state.begin(routed);
            blocks = Blocks::Routed(routed);
        }
        let expected_bytes = if is_read && self.reply_to.is_datagram() {
            DATAGRAM_REPLY_BYTES.max(self.state.reply_bytes.unwrap_or(0))
        } else {
            0
        };
        self.replies.reserve(blocks, expected_bytes, &mut engine.pending_lists);
        engine.executor.charge(request.value.len());
        Ok(())
    }

    /// Whether the order of the key's requests, and the limits on what is in flight, allow another.
    #[inline]
    fn admit_routed(
        &self,
        is_change: bool,
        hash: impl Fn() -> KeyHash,
        reply_bytes: usize,
        forwarder: &Forwarder,
        engine: &Engine,
    ) -> Result<(), Pause> {
        let Forwarding { value_bytes, reads, held_keys, unread, .. } = &self.state;
        if unread.has_shed() {
            return Err(Pause::OutputFull);
        }
        let could_overtake = !held_keys.is_empty()
            && held_keys.get(&hash()).is_some_and(|held| is_change || held.changes > 0);
        let in_flight_bytes = value_bytes + reads * reply_bytes;
        let is_within_reserve = self.replies.pending_count() < forwarder.router.reserve()
            && in_flight_bytes < RESERVED_BYTES;
        let has_room = is_within_reserve
            || (in_flight_bytes < MAX_BYTES_IN_FLIGHT
                && self.replies.pending_count() < forwarder.router.client_limit()
                && forwarder.has_room(engine));
        if has_room && !could_overtake { Ok(()) } else { Err(Pause::AwaitingOwner) }
    }

    /// `None` unless the request is the fill of a guarded miss.
    #[inline]
    fn take_leases_of_fill(
        &mut self,
        request: &Request,
        forwarder: &Forwarder,
        engine: &mut Engine,
    ) -> Option<Leases> {
        let guards = self.guards.as_mut()?;
        if !matches!(request.command, Command::Store(store) if store.may_be_fill()) {
            return None;
        }
        let is_in_doubt = guards.is_in_doubt(engine.executor.moment());
        let leases = guards.remove(engine.store.key(request.key).hash, &mut engine.guard_budget);
        leases
            .or_else(|| (is_in_doubt && forwarder.router.guards(request.key)).then(Leases::default))
    }
}

/// Keys that may name the same item get the same result, whatever their routing prefixes.
pub(super) fn key_hash(key: &[u8], store: &Store) -> KeyHash {
    store.key(key.rsplit(|&byte| byte == b'/').next().unwrap_or(key)).hash
}
