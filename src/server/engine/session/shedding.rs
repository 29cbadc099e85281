//! Bounds the replies that a router holds for clients that do not read.
//!
//! A server's connection is shared, so the router cannot stop reading one client's replies. A large
//! hit for which there is no room is therefore *shed*: dropped, and asked for again once the client
//! has caught up.

use std::mem;

use super::Session;
use super::forward::{Forwarder, key_hash};
use super::unread::{ShedGet, total_room};
use crate::protocol::{Command, Exptime, Fetch, Reply, Request, encode};
use crate::server::engine::context::Engine;
use crate::server::engine::replies::Part;
use crate::server::mailbox::Ticket;

/// What one client may have unread.
const MAX_CLIENT_BYTES: usize = 16 << 20;
/// Roughly what a shed get takes.
const SHED_GET_BYTES: usize = 256;
const MIN_LASTING_SECONDS: u32 = 60;
/// The room that the table of changes keeps once it is empty.
const IDLE_CHANGES: usize = 256;

/// The get to repeat for a shed reply. The first get has already made any touch, so the repeat makes
/// none. `None` if that touch may have expired the item, so that a repeat would miss.
fn without_touch(command: Command) -> Option<Command> {
    let Command::Get(fetch @ Fetch { touch: Some(exptime), .. }) = command else {
        return Some(command);
    };
    let lasts = exptime == Exptime::NEVER
        || (MIN_LASTING_SECONDS..=Exptime::MAX_RELATIVE_SECONDS).contains(&exptime.number());
    lasts.then_some(Command::Get(Fetch { touch: None, ..fetch }))
}

impl Session<Forwarder> {
    /// Returns whether this has dealt with the hit, which must otherwise be kept.
    #[inline]
    pub(super) fn sheds_reply(
        &mut self,
        number: u64,
        get: &Request,
        reply_bytes: usize,
        forwarder: &mut Forwarder,
        engine: &mut Engine,
    ) -> bool {
        let held_bytes = self.output_bytes();
        let is_next = number == self.replies.first_number() && self.is_keeping_up();
        let follows_shed =
            self.state.unread.shed.first_key_value().is_some_and(|(&first, _)| first < number);
        let is_small = held_bytes + reply_bytes <= self.max_output_bytes && !follows_shed;
        if !self.reply_to.is_connection()
            || self.output_claim.kept_for == Some(number)
            || ((is_small || is_next) && self.claim_output(reply_bytes, engine))
        {
            return false;
        }
        let unread = &mut self.state.unread;
        let command = without_touch(get.command);
        let is_changed = command.is_none()
            || unread.changes.get(&key_hash(get.key, engine.store)).is_some_and(|&it| it > number);
        // Half of the total is kept for replies that cannot be fetched again.
        let reserved_bytes = if is_changed { 0 } else { engine.budget.sizes.unread_bytes / 2 };
        if reserved_bytes + reply_bytes <= total_room(forwarder.unread_bytes, engine)
            && (is_changed || (held_bytes + reply_bytes <= MAX_CLIENT_BYTES && !follows_shed))
        {
            unread.charge(unread.charged_bytes + reply_bytes, forwarder.unread_bytes);
            return false;
        }
        match command.filter(|_| !is_changed) {
            Some(command) => {
                let (form, key, meta_flags) = (get.form, get.key.into(), get.meta_flags.into());
                unread.shed.insert(number, ShedGet { command, form, key, meta_flags, reply_bytes });
            }
            None => self.answer_as_miss(number, get, forwarder, engine),
        }
        true
    }

    /// Settles the session's part of the total, and asks again for what now has room.
    #[inline]
    pub(super) fn tend_unread(&mut self, forwarder: &mut Forwarder, engine: &mut Engine) {
        let over_bytes = self.output_bytes().saturating_sub(self.output_claim.allowance());
        let unread = &mut self.state.unread;
        unread.charge(over_bytes + unread.shed.len() * SHED_GET_BYTES, forwarder.unread_bytes);
        if !unread.changes.is_empty() && !self.replies.has_pending() {
            unread.changes.clear();
            unread.changes.shrink_to(IDLE_CHANGES);
        }
        let is_waited_for = unread.shed.contains_key(&self.replies.first_number());
        if self.is_peer_gone {
            self.give_up_unread(forwarder, engine);
        } else if is_waited_for && self.is_keeping_up() {
            self.ask_again(forwarder, engine);
        }
    }

    /// What was shed is answered as misses.
    pub(super) fn give_up_unread(&mut self, forwarder: &mut Forwarder, engine: &mut Engine) {
        let unread = &mut self.state.unread;
        unread.charge(0, forwarder.unread_bytes);
        for (number, get) in mem::take(&mut unread.shed) {
            self.answer_as_miss(number, &get.request(), forwarder, engine);
        }
    }

    #[cold]
    fn ask_again(&mut self, forwarder: &mut Forwarder, engine: &mut Engine) {
        let Some((&first, get)) = self.state.unread.shed.first_key_value() else { return };
        // The first has room kept for it, so that it is not shed again.
        let first_bytes = get.reply_bytes;
        if self.claim_reply(first_bytes, engine).is_err() {
            return;
        }
        self.output_claim.kept_for = Some(first);
        let reserved_bytes = engine.budget.sizes.unread_bytes / 2;
        let spare_bytes = total_room(forwarder.unread_bytes, engine).saturating_sub(reserved_bytes);
        let mut room = first_bytes + spare_bytes.min(MAX_CLIENT_BYTES / 4);
        let (forwarding, router) = (&mut self.state, &mut forwarder.router);
        while let Some((number, get)) = forwarding.unread.shed.pop_first() {
            router.submit(
                Ticket { to: forwarding.client, number },
                forwarding.identity,
                &get.request(),
            );
            room = room.saturating_sub(get.reply_bytes);
            if forwarding
                .unread
                .shed
                .first_key_value()
                .is_none_or(|(_, next)| next.reply_bytes > room)
            {
                return;
            }
        }
    }

    fn is_keeping_up(&self) -> bool {
        self.unsent_bytes + self.replies.ready_bytes() < self.max_output_bytes
    }

    fn answer_as_miss(
        &mut self,
        number: u64,
        get: &Request,
        forwarder: &mut Forwarder,
        engine: &mut Engine,
    ) {
        let mut reply = Vec::new();
        match get.command {
            Command::LeaseGet => encode(
                get,
                &Reply::LeaseMiss { token: Some(0), stale_value: &[], flags: 0 },
                &mut reply,
            ),
            _ => encode(get, &Reply::Miss, &mut reply),
        }
        self.end_routed(number, forwarder);
        self.replies.complete(number, &reply, Part::Reply, &mut engine.buffers);
    }
}
