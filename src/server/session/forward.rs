//! In a router, requests go to `crate::router` in place of the store.

use std::collections::HashMap;

use super::unread::Unread;
use super::{Context, Pause, Session};
use crate::protocol::{Command, Failure, Form, Reply, Request, StoreCommand, encode};
use crate::router::{Leases, Order, RoutedAnswer};
use crate::server::mail::{Client, Ticket};
use crate::server::replies::{Holds, Part, Routed};
use crate::server::shared::Shared;
use crate::store::KeyHash;

/// The most that a client has in flight: of its values, and of replies as large as its recent ones.
const MAX_BYTES_IN_FLIGHT: usize = 16 << 20;
/// The same for all clients of a core. Past it, or with a full window, each may have only its reserve.
const MAX_CORE_BYTES_IN_FLIGHT: usize = 64 << 20;
const RESERVED_BYTES: usize = 256 << 10;
/// The replies to datagrams share one bound, and each read counts as this much of it.
const DATAGRAM_REPLY_BYTES: usize = 2 << 10;

/// What a core expects of its servers. Replies to one client delay all others on the same connection.
#[derive(Default)]
pub struct ExpectedReplies {
    /// Of a recent read's reply. It stands in for that of a client who has had none.
    recent_bytes: usize,
    in_flight_bytes: usize,
}

/// A session's state in a router.
#[derive(Default)]
pub struct Forwarding {
    /// Picks its replica.
    pub(super) identity: u64,
    /// Of a recent read's reply.
    reply_bytes: Option<usize>,
    /// These two count what is in flight.
    reads: usize,
    value_bytes: usize,
    /// The keys of the requests that a later one could overtake.
    held_keys: HashMap<KeyHash, HeldKey>,
    pub(super) unread: Unread,
}

/// Reads may overtake each other.
#[derive(Default, PartialEq, Eq)]
struct HeldKey {
    reads: usize,
    changes: usize,
}

impl Forwarding {
    pub fn new(identity: u64) -> Box<Self> {
        Box::new(Self { identity, ..Self::default() })
    }

    fn begin(&mut self, routed: Routed) {
        self.reads += usize::from(routed.is_read);
        self.value_bytes += if routed.is_read { 0 } else { routed.bytes as usize };
        if routed.holds_key {
            let held = self.held_keys.entry(routed.key).or_default();
            *if routed.is_change { &mut held.changes } else { &mut held.reads } += 1;
        }
    }

    fn end(&mut self, routed: Routed) {
        self.reads -= usize::from(routed.is_read);
        self.value_bytes -= if routed.is_read { 0 } else { routed.bytes as usize };
        if routed.holds_key
            && let Some(held) = self.held_keys.get_mut(&routed.key)
        {
            *if routed.is_change { &mut held.changes } else { &mut held.reads } -= 1;
            if *held == HeldKey::default() {
                self.held_keys.remove(&routed.key);
            }
        }
    }
}

impl Session {
    #[inline]
    pub fn take_routed_answer(&mut self, mut answer: RoutedAnswer<Ticket>, context: &mut Context) {
        let number = answer.ticket.number;
        if let (Some(forwarding), Holds::Routed(Routed { is_read: true, .. })) =
            (&mut self.forwarding, self.replies.holds_of(number))
        {
            let (bytes, recent) = (answer.reply.len(), &mut context.expected_replies.recent_bytes);
            let earlier = forwarding.reply_bytes.unwrap_or(0);
            forwarding.reply_bytes = Some(bytes.max(earlier - earlier / 8));
            *recent = bytes.max(*recent - *recent / 8);
        }
        match &answer.get {
            _ if self.unheard => answer.reply = &[],
            Some(get) if self.sheds_reply(number, get, answer.reply.len(), context) => return,
            _ => {}
        }
        let part = if answer.ends_get { Part::ErrorOfGet } else { Part::Reply };
        self.fill_routed_gap(number, answer.reply, part, context);
        if let Some(miss) = answer.guarded_miss.filter(|_| self.may_guard) {
            let Context { guard_budget, executor, .. } = context;
            let (guards, hash) = (
                self.routed_guards.get_or_insert_default(),
                executor.shared.store.key(&miss.key).hash,
            );
            guards.insert(hash, miss.leases, guard_budget, executor.moment());
        }
    }

    #[inline]
    pub(super) fn fill_routed_gap(
        &mut self,
        number: u64,
        reply: &[u8],
        part: Part,
        context: &mut Context,
    ) {
        if let (Some(forwarding), Holds::Routed(routed)) =
            (&mut self.forwarding, self.replies.holds_of(number))
        {
            forwarding.end(routed);
            context.expected_replies.in_flight_bytes -= routed.bytes as usize;
        }
        self.replies.fill_gap(number, reply, part, &mut context.buffers);
    }

    /// A request about a key, which must be decoded, or a prefix delete or a flush.
    #[inline(never)]
    pub(super) fn forward(
        &mut self,
        request: &Request,
        context: &mut Context,
    ) -> Result<(), Pause> {
        // A token is good only on the server that gave it.
        if let Command::Guard { .. } | Command::Store(StoreCommand { guard: Some(_), .. }) =
            request.command
        {
            return self.refuse(request, Failure::UnknownCommand, context);
        }
        let (Some(forwarding), Some(router)) = (&mut self.forwarding, &mut context.router) else {
            unreachable!("only the clients of a router forward");
        };
        let (is_change, is_read) = (request.command.is_change(), request.command.returns_value());
        if self.unheard && !is_change {
            return Ok(());
        }
        let shared = context.executor.shared;
        let hash = || key_hash(request.key, shared);
        let is_held = |held: &HeldKey| is_change || held.changes > 0;
        let expected = &mut context.expected_replies;
        let reply_bytes = forwarding.reply_bytes.unwrap_or(expected.recent_bytes);
        let in_flight_bytes = forwarding.value_bytes + forwarding.reads * reply_bytes;
        let is_within_reserve =
            self.replies.gap_count() < router.reserve() && in_flight_bytes < RESERVED_BYTES;
        let has_room = || {
            router.has_room()
                && expected.in_flight_bytes < MAX_CORE_BYTES_IN_FLIGHT
                && Unread::has_room(shared)
        };
        if forwarding.unread.has_shed() {
            return Err(Pause::OutputFull);
        }
        if (!forwarding.held_keys.is_empty()
            && forwarding.held_keys.get(&hash()).is_some_and(is_held))
            || in_flight_bytes >= MAX_BYTES_IN_FLIGHT
            || !(is_within_reserve || has_room())
        {
            return Err(Pause::AwaitingOwner);
        }
        let ticket = Ticket { client: self.client, number: self.replies.next_number() };
        if is_change && forwarding.reads > 0 {
            forwarding.unread.note_change(hash(), ticket.number, self.replies.first_number());
        }
        let leases = match (&mut self.routed_guards, request.command) {
            (Some(guards), Command::Store(store)) if store.may_be_fill() => {
                let is_in_doubt = guards.is_in_doubt(context.executor.moment());
                let hash = shared.store.key(request.key).hash;
                let leases = guards.remove(hash, &mut context.guard_budget);
                leases.or_else(|| (is_in_doubt && router.guards(request.key)).then(Leases::default))
            }
            _ => None,
        };
        let order = match leases {
            Some(leases) => router.submit_fill(ticket, forwarding.identity, request, leases),
            None => router.submit(ticket, forwarding.identity, request),
        };
        let mut holds = Holds::Everything;
        if !request.key.is_empty() {
            let holds_key = order == Order::Unsure;
            let bytes = if is_read { reply_bytes } else { request.value.len() } as u32;
            expected.in_flight_bytes += bytes as usize;
            let key = if holds_key { hash() } else { KeyHash::default() };
            let routed = Routed { key, holds_key, is_change, is_read, bytes };
            forwarding.begin(routed);
            holds = Holds::Routed(routed);
        }
        let is_of_datagram = is_read && matches!(self.client, Client::Datagram(_));
        let expected_bytes = if is_of_datagram {
            DATAGRAM_REPLY_BYTES.max(forwarding.reply_bytes.unwrap_or(0))
        } else {
            0
        };
        self.replies.leave_gap(holds, expected_bytes, &mut context.gap_lists);
        context.executor.charge(request.value.len());
        Ok(())
    }

    /// Whether a key's error may have to take the place of this request's reply.
    #[inline]
    pub(super) fn may_end_in_error(&self, request: &Request, context: &Context) -> bool {
        context.router.as_ref().is_some_and(|router| !router.hides_get_errors())
            && matches!((request.command, request.form), (Command::EndOfGet, Form::Text { .. }))
    }

    #[cold]
    pub(super) fn end_get(&mut self, request: &Request, context: &mut Context) {
        let mut end = context.buffers.take();
        encode(request, &Reply::End, &mut end);
        let number = self.replies.leave_gap(Holds::Nothing, 0, &mut context.gap_lists);
        self.replies.fill_gap(number, &end, Part::EndOfGet, &mut context.buffers);
        context.buffers.give_back(end);
    }
}

/// Keys that may name the same item get the same result.
pub(super) fn key_hash(key: &[u8], shared: &Shared) -> KeyHash {
    shared.store.key(key.rsplit(|&byte| byte == b'/').next().unwrap_or(key)).hash
}
