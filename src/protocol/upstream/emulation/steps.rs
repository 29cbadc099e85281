//! Writes the commands of each step.

use std::mem;

use super::{EarlierReplies, Emulation, Next, Step, creates, first_step, removes};
use crate::protocol::command::{
    Command, Delete, Fetch, MAX_HOLD_OFF_SECONDS, StoreCommand, StoreMode,
};
use crate::protocol::reply::{OwnedReply, Reply};
use crate::protocol::request::Request;
use crate::protocol::upstream::greeting::Dialect;
use crate::protocol::upstream::placeholder::{Kind, LEASE_SECONDS, Look, Placeholder};
use crate::protocol::upstream::{Awaited, Codec, ReplyShape, meta};

/// A request fails if its key keeps changing between its steps.
const MAX_ATTEMPTS: u8 = 200;
const CONTENDED: &[u8] = b"SERVER_ERROR the key changes too often";
const SHARED_LEASE_SECONDS: u32 = 3;

impl<T> Codec<T> {
    #[inline(never)]
    pub(in crate::protocol::upstream) fn emulate(&mut self, request: &Request, tag: T) {
        if let Command::Store(store @ StoreCommand { guard: Some(token), .. }) = request.command {
            let (mode, compare) = (StoreMode::LeaseSet, Some(token.get()));
            let command = Command::Store(StoreCommand { mode, compare, guard: None, ..store });
            let shape = self.write_keyed(&Request { command, ..*request });
            return self.awaited.push_back(Awaited { shape, tag: Some(tag), emulation: None });
        }
        let emulation = Emulation {
            command: request.command,
            form: request.form,
            key: request.key.into(),
            meta_flags: request.meta_flags.into(),
            value: request.value.into(),
            step: first_step(request.command),
            attempts: 0,
            suspicion: None,
            claimed: None,
        };
        self.take_step(Box::new(emulation), &Look::default(), tag);
    }

    /// Takes the reply to the last command of a step. `sink` gets the request's own, once it has one.
    pub(in crate::protocol::upstream) fn continue_emulation(
        &mut self,
        mut emulation: Box<Emulation>,
        last: &Reply,
        tag: T,
        sink: impl FnOnce(T, &Reply),
    ) {
        let (earlier, suspicion) =
            (mem::take(&mut self.earlier_replies), emulation.suspicion.take());
        let (mut look, mut other, mut last) = (earlier.look, earlier.other.as_ref(), *last);
        emulation.claimed = look.item.filter(|it| it.wins).map(|it| it.cas).or(emulation.claimed);
        emulation.attempts += 1;
        let next = match &suspicion {
            None if emulation.is_in_doubt(&look, other) => {
                emulation.suspicion =
                    Some((EarlierReplies { look, other: other.cloned() }, OwnedReply::new(&last)));
                let shape = self.write_exact_look(&emulation.key);
                return self.await_step(shape, emulation, tag);
            }
            None => emulation.judge(&look, other.map(OwnedReply::get), last),
            // The item has changed since, and the command has had no effect on it.
            Some((first, _))
                if first.look.cas() != look.cas()
                    && !emulation.has_appended()
                    && (look.item.is_some() || first.other.is_some()) =>
            {
                Next::Take(first_step(emulation.command))
            }
            Some((first, first_last)) => {
                // The command may have changed the time.
                look.item.iter_mut().for_each(|it| it.ttl = first.look.item.and_then(|it| it.ttl));
                (other, last) = (first.other.as_ref(), first_last.get());
                emulation.judge(&look, other.map(OwnedReply::get), last)
            }
        };
        match next {
            Next::Answer(reply) => {
                self.return_claim(&emulation);
                return sink(tag, &reply);
            }
            _ if emulation.attempts > MAX_ATTEMPTS => return sink(tag, &Reply::Error(CONTENDED)),
            Next::Take(step) => emulation.step = step,
            Next::Void(placeholder) => {
                let shape = self.write_voiding(&emulation, placeholder);
                if !creates(emulation.command) {
                    emulation.step = Step::Voiding { has_appended: emulation.has_appended() };
                    return self.await_step(shape, emulation, tag);
                }
                self.await_untagged(ReplyShape::Ignored);
            }
        }
        self.take_step(emulation, &look, tag);
    }

    fn await_step(&mut self, shape: ReplyShape, emulation: Box<Emulation>, tag: T) {
        self.awaited.push_back(Awaited { shape, tag: Some(tag), emulation: Some(emulation) });
    }

    fn take_step(&mut self, emulation: Box<Emulation>, look: &Look, tag: T) {
        let (request, key) = (emulation.request(), &emulation.key[..]);
        let shape = match (emulation.step, request.command) {
            (Step::Reading, Command::LeaseGet) => self.write_read(key),
            (Step::Claiming, command) => {
                let (kind, seconds) = match command {
                    Command::LeaseGet => (Kind::Lease, LEASE_SECONDS),
                    _ => (Kind::SharedLease, SHARED_LEASE_SECONDS),
                };
                let claim = self.write_meta(&kind.request(key, StoreMode::Add, seconds, None));
                self.await_untagged(claim);
                self.write_read(key)
            }
            (Step::LookThenCommand, command) => {
                let look = if removes(command) {
                    self.write_exact_look(key)
                } else {
                    self.write_look(key)
                };
                self.await_untagged(look);
                match command {
                    Command::Delete(Delete { hold_off_seconds: seconds @ 1.., .. }) => {
                        self.write_keyed(&hold_off(key, seconds))
                    }
                    _ => self.write_keyed(&request),
                }
            }
            (Step::CommandThenLook, _) => {
                let command = self.write_keyed(&request);
                self.await_untagged(command);
                self.write_look(key)
            }
            (Step::Looking, _) => self.write_look(key),
            // It must replace the item that the look found, and no placeholder that came since.
            (Step::Finishing, Command::Store(store @ StoreCommand { compare: None, .. })) => {
                let compare = look.item.map(|item| item.cas).filter(|&cas| cas > 0);
                let mode = if compare.is_some() { StoreMode::Set } else { store.mode };
                let command = Command::Store(StoreCommand { mode, compare, ..store });
                self.write_keyed(&Request { command, ..request })
            }
            _ => self.write_keyed(&request),
        };
        self.await_step(shape, emulation, tag);
    }

    /// The right to refresh an item belongs to the next meta get. Outdating the item again frees it.
    fn return_claim(&mut self, emulation: &Emulation) {
        let is_passed_on = matches!(emulation.command, Command::Get(Fetch { can_win: true, .. }));
        if let Some(cas) = emulation.claimed.filter(|_| !is_passed_on) {
            let again = Delete { invalidates: true, compare: Some(cas), ..Delete::default() };
            self.write_meta(&Request::keyed(Command::Delete(again), &emulation.key));
            self.await_untagged(ReplyShape::Ignored);
        }
    }

    /// A hold-off stays, with the time that it had and another CAS value.
    fn write_voiding(&mut self, emulation: &Emulation, placeholder: Placeholder) -> ReplyShape {
        let (key, Placeholder { kind, cas, ttl }) = (&emulation.key[..], placeholder);
        let seconds = ttl.unwrap_or(0).min(MAX_HOLD_OFF_SECONDS);
        let renewal = kind.request(key, StoreMode::Set, seconds, Some(cas));
        let request = match (kind, emulation.command, emulation.step) {
            (Kind::HoldOff, command, Step::LookThenCommand) if removes(command) => {
                // A touch with a future date has left it there.
                self.write_meta(&renewal);
                self.await_untagged(ReplyShape::Ignored);
                kind.request(key, StoreMode::Add, seconds, None)
            }
            (Kind::HoldOff, command, _) if !creates(command) => renewal,
            _ => Request::keyed(
                Command::Delete(Delete { compare: Some(cas), ..Delete::default() }),
                key,
            ),
        };
        self.write_meta(&request)
    }

    fn write_read(&mut self, key: &[u8]) -> ReplyShape {
        self.write_meta(&Request::keyed(Command::GET, key))
    }

    fn write_look(&mut self, key: &[u8]) -> ReplyShape {
        // lookaside's items have another size.
        if self.dialect == Some(Dialect::Lookaside) {
            return self.write_exact_look(key);
        }
        self.write_meta(&Request::keyed(Command::Inspect, key));
        ReplyShape::Look
    }

    fn write_exact_look(&mut self, key: &[u8]) -> ReplyShape {
        self.open_get = None;
        meta::write_look(key, &mut self.output.buffer);
        ReplyShape::Look
    }

    pub(in crate::protocol::upstream) fn await_untagged(&mut self, shape: ReplyShape) {
        self.awaited.push_back(Awaited { shape, tag: None, emulation: None });
    }
}

/// The request that stores a hold-off's placeholder.
pub fn hold_off(key: &[u8], seconds: u32) -> Request<'_> {
    // memcached's clock may tick at once.
    Kind::HoldOff.request(key, StoreMode::Set, seconds.min(MAX_HOLD_OFF_SECONDS) + 1, None)
}
