//! Bounds the replies that a router holds for clients that do not read.
//!
//! A server's connection is shared, so the router cannot stop reading one client's replies. A large
//! hit for which there is no room is therefore *shed*: dropped, and asked for again once the client
//! has caught up.

use std::collections::{BTreeMap, HashMap};
use std::mem;
use std::sync::atomic::Ordering::Relaxed;

use super::forward::key_hash;
use super::{Context, MAX_ROUTED, Session};
use crate::protocol::{Command, Exptime, Fetch, Form, Reply, Request, encode};
use crate::server::mail::{Client, Ticket};
use crate::server::replies::Part;
use crate::server::shared::Shared;
use crate::store::KeyHash;

/// What all clients of the process may have unread, beyond the `max_output_bytes` of each.
const MAX_TOTAL_BYTES: usize = 64 << 20;
/// One client's share of that.
const MAX_CLIENT_BYTES: usize = 16 << 20;
/// Roughly what a shed get takes.
const SHED_GET_BYTES: usize = 256;
const MIN_LASTING_SECONDS: u32 = 60;

#[derive(Default)]
pub struct Unread {
    /// Its part of the process's total.
    charged_bytes: usize,
    /// By the numbers of their gaps.
    shed: BTreeMap<u64, ShedGet>,
    /// The number of each key's latest change that was sent while reads were in flight.
    changes: HashMap<KeyHash, u64>,
}

struct ShedGet {
    command: Command,
    form: Form,
    key: Box<[u8]>,
    meta_flags: Box<[u8]>,
    reply_bytes: usize,
}

impl ShedGet {
    fn request(&self) -> Request<'_> {
        let Self { command, form, key, meta_flags, .. } = self;
        Request { command: *command, form: *form, key, meta_flags, value: &[] }
    }
}

/// What to ask again, since a touch has been made already. `None` if that may have ended the item.
fn without_touch(command: Command) -> Option<Command> {
    let Command::Get(fetch @ Fetch { touch: Some(exptime), .. }) = command else {
        return Some(command);
    };
    let lasts = exptime == Exptime::NEVER
        || (MIN_LASTING_SECONDS..=Exptime::MAX_RELATIVE_SECONDS).contains(&exptime.number());
    lasts.then_some(Command::Get(Fetch { touch: None, ..fetch }))
}

fn total_room(shared: &Shared) -> usize {
    let used = shared.routing.as_ref().map_or(0, |routing| routing.unread_bytes.load(Relaxed));
    MAX_TOTAL_BYTES.saturating_sub(used)
}

impl Unread {
    #[inline]
    pub fn has_room(shared: &Shared) -> bool {
        total_room(shared) > 0
    }

    #[inline]
    pub fn has_shed(&self) -> bool {
        !self.shed.is_empty()
    }

    /// An earlier get of the key cannot be asked for again, since it would see the change.
    pub fn note_change(&mut self, key: KeyHash, number: u64, first_unanswered: u64) {
        if self.changes.len() > 2 * MAX_ROUTED {
            self.changes.retain(|_, number| *number >= first_unanswered);
        }
        self.changes.insert(key, number);
    }

    fn charge(&mut self, bytes: usize, shared: &Shared) {
        let earlier = mem::replace(&mut self.charged_bytes, bytes);
        if let Some(routing) = shared.routing.as_ref().filter(|_| earlier != bytes) {
            routing.unread_bytes.fetch_add(bytes.wrapping_sub(earlier), Relaxed);
        }
    }
}

impl Session {
    /// Returns whether it has dealt with the hit, which must otherwise be kept.
    #[inline]
    pub(super) fn sheds_reply(
        &mut self,
        number: u64,
        get: &Request,
        reply_bytes: usize,
        context: &mut Context,
    ) -> bool {
        let (held_bytes, shared) = (self.output_bytes(), context.executor.shared);
        let is_next = number == self.replies.first_number() && self.is_keeping_up();
        let Some(unread) = self.forwarding.as_mut().map(|it| &mut it.unread) else { return false };
        let follows_shed = unread.shed.first_key_value().is_some_and(|(&first, _)| first < number);
        let is_small = held_bytes + reply_bytes <= self.max_output_bytes && !follows_shed;
        if is_small || is_next || !matches!(self.client, Client::Connection(_)) {
            return false;
        }
        let fits_total = reply_bytes <= total_room(shared);
        let command = without_touch(get.command);
        let is_changed = command.is_none()
            || unread.changes.get(&key_hash(get.key, shared)).is_some_and(|&it| it > number);
        if fits_total
            && (is_changed || (held_bytes + reply_bytes <= MAX_CLIENT_BYTES && !follows_shed))
        {
            unread.charge(unread.charged_bytes + reply_bytes, shared);
            return false;
        }
        match command.filter(|_| !is_changed) {
            Some(command) => {
                let (form, key, meta_flags) = (get.form, get.key.into(), get.meta_flags.into());
                unread.shed.insert(number, ShedGet { command, form, key, meta_flags, reply_bytes });
            }
            None => self.answer_as_miss(number, get, context),
        }
        true
    }

    /// In each turn of the session. It settles its part of the total, and asks again for what now has room.
    #[inline]
    pub(super) fn tend_unread(&mut self, context: &mut Context) {
        let (over_bytes, shared) =
            (self.output_bytes().saturating_sub(self.max_output_bytes), context.executor.shared);
        let Some(unread) = self.forwarding.as_mut().map(|it| &mut it.unread) else { return };
        unread.charge(over_bytes + unread.shed.len() * SHED_GET_BYTES, shared);
        if !unread.changes.is_empty() && !self.replies.has_gaps() {
            unread.changes.clear();
            unread.changes.shrink_to(MAX_ROUTED / 64);
        }
        let is_waited_for = unread.shed.contains_key(&self.replies.first_number());
        if self.unheard {
            self.give_up_unread(context);
        } else if is_waited_for && self.is_keeping_up() {
            self.ask_again(context);
        }
    }

    /// What was shed is answered as misses.
    pub(super) fn give_up_unread(&mut self, context: &mut Context) {
        let Some(unread) = self.forwarding.as_mut().map(|it| &mut it.unread) else { return };
        unread.charge(0, context.executor.shared);
        for (number, get) in mem::take(&mut unread.shed) {
            self.answer_as_miss(number, &get.request(), context);
        }
    }

    #[cold]
    fn ask_again(&mut self, context: &mut Context) {
        let room = total_room(context.executor.shared).min(MAX_CLIENT_BYTES / 4);
        let mut room = room + self.max_output_bytes;
        let (Some(forwarding), Some(router)) = (&mut self.forwarding, &mut context.router) else {
            return;
        };
        while let Some((number, get)) = forwarding.unread.shed.pop_first() {
            router.submit(
                Ticket { client: self.client, number },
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

    fn answer_as_miss(&mut self, number: u64, get: &Request, context: &mut Context) {
        let mut reply = Vec::new();
        match get.command {
            Command::LeaseGet => encode(
                get,
                &Reply::LeaseMiss { token: Some(0), stale_value: &[], flags: 0 },
                &mut reply,
            ),
            _ => encode(get, &Reply::Miss, &mut reply),
        }
        self.fill_routed_gap(number, &reply, Part::Reply, context);
    }
}
