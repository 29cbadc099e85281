//! In a router, requests go to `crate::router` in place of the store.

use super::{Context, Pause, Session};
use crate::protocol::{Command, Failure, Form, Reply, Request, Store, encode};
use crate::router::{Answer, Leases, Order};
use crate::server::mail::{Client, Ticket};
use crate::server::replies::{Holds, Part};

/// However small its replies have been, the next may be large.
const MIN_EXPECTED_BYTES: usize = 2 << 10;
/// Nothing is known of a new connection's replies, so it starts with few reads in flight.
const FIRST_EXPECTED_BYTES: usize = 32 << 10;

#[derive(Clone, Copy)]
pub struct Forwarding {
    /// Picks its replica.
    identity: u64,
    /// Of a read's reply. It keeps a client that does not read from having many large ones sent.
    expected_bytes: usize,
}

impl Forwarding {
    pub fn new(identity: u64, client: Client) -> Self {
        // Datagrams share one bound, which a high guess would use up.
        let is_connection = matches!(client, Client::Connection(_));
        let expected_bytes = if is_connection { FIRST_EXPECTED_BYTES } else { MIN_EXPECTED_BYTES };
        Self { identity, expected_bytes }
    }
}

impl Session {
    #[inline]
    pub fn take_routed_answer(&mut self, answer: Answer<Ticket>, context: &mut Context) {
        let is_of_read = self.replies.expects_bytes_in(answer.ticket.number);
        if is_of_read && let Some(Forwarding { expected_bytes, .. }) = &mut self.forwarding {
            *expected_bytes = answer
                .reply
                .len()
                .max(*expected_bytes - *expected_bytes / 8)
                .max(MIN_EXPECTED_BYTES);
        }
        let part = if answer.ends_get { Part::ErrorOfGet } else { Part::Reply };
        self.replies.fill_gap(answer.ticket.number, answer.reply, part, &mut context.buffers);
        if let Some(miss) = answer.guarded_miss.filter(|_| self.may_guard) {
            let Context { guard_budget, executor, .. } = context;
            let (guards, hash) = (
                self.routed_guards.get_or_insert_default(),
                executor.shared.store.key(&miss.key).hash,
            );
            guards.insert(hash, miss.leases, guard_budget, executor.moment());
        }
    }

    /// A request about a key, which must be decoded, or a prefix delete or a flush.
    #[inline(never)]
    pub(super) fn forward(
        &mut self,
        request: &Request,
        context: &mut Context,
    ) -> Result<(), Pause> {
        // A token is good only on the server that gave it.
        if let Command::Guard { .. } | Command::Store(Store { guard: Some(_), .. }) =
            request.command
        {
            return self.refuse(request, Failure::UnknownCommand, context);
        }
        let (Some(forwarding), Some(router)) = (self.forwarding, &mut context.router) else {
            unreachable!("only the clients of a router forward");
        };
        let is_change = request.command.is_change();
        if self.unheard && !is_change {
            return Ok(());
        }
        let hash = || context.executor.shared.store.key(without_routing_prefix(request.key)).hash;
        if self.replies.holds_keys() && self.replies.holds_key(hash()) {
            return Err(Pause::AwaitingOwner);
        }
        if !router.has_room() {
            return Err(Pause::WindowFull);
        }
        let ticket = Ticket { client: self.client, number: self.replies.next_number() };
        let leases = match (&mut self.routed_guards, request.command) {
            (Some(guards), Command::Store(store)) if store.may_be_fill() => {
                let is_in_doubt = guards.is_in_doubt(context.executor.moment());
                let hash = context.executor.shared.store.key(request.key).hash;
                let leases = guards.remove(hash, &mut context.guard_budget);
                leases.or_else(|| (is_in_doubt && router.guards(request.key)).then(Leases::default))
            }
            _ => None,
        };
        let order = match leases {
            Some(leases) => router.submit_fill(ticket, forwarding.identity, request, leases),
            None => router.submit(ticket, forwarding.identity, request),
        };
        let holds = match order {
            _ if request.key.is_empty() => Holds::Everything,
            Order::Unsure => Holds::Key(hash()),
            Order::Kept => Holds::Nothing,
        };
        let expected_bytes =
            if request.command.returns_value() { forwarding.expected_bytes } else { 0 };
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
fn without_routing_prefix(key: &[u8]) -> &[u8] {
    key.rsplit(|&byte| byte == b'/').next().unwrap_or(key)
}
