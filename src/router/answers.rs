//! The last step of a request: its outcome, counted and encoded for its client.

use std::mem;
use std::sync::Arc;

use super::LASTING_BUFFER_BYTES;
use super::fleet::Policy;
use super::guard::Leases;
use super::outcome::{KeptOutcome, Outcome};
use super::tally::{Count, Tally};
use crate::marker;
use crate::protocol::{Command, Failure, Form, Hit, Reply, Request, encode};

/// A buffer that large values have grown past this is not kept.
const KEPT_BYTES: usize = 1 << 20;

pub struct Answer<'a, T> {
    pub ticket: T,
    pub reply: &'a [u8],
    /// This is the error of one key of a text get. It belongs in the place of the `END`.
    pub ends_get: bool,
    pub guarded_miss: Option<Box<GuardedMiss>>,
}

/// The client's next `set` or `add` of the key is to be submitted with the leases.
pub struct GuardedMiss {
    pub key: Box<[u8]>,
    pub leases: Leases,
}

pub struct Batch<T> {
    /// Each with the length of its reply, and whether that ends a get.
    tickets: Vec<(T, usize, bool, Option<Box<GuardedMiss>>)>,
    bytes: Vec<u8>,
}

impl<T> Default for Batch<T> {
    fn default() -> Self {
        Self { tickets: Vec::new(), bytes: Vec::new() }
    }
}

impl<T> Batch<T> {
    #[inline]
    pub fn drain(&mut self, mut take: impl FnMut(Answer<T>)) {
        let mut rest = &self.bytes[..];
        for (ticket, bytes, ends_get, guarded_miss) in self.tickets.drain(..) {
            let reply;
            (reply, rest) = rest.split_at(bytes);
            take(Answer { ticket, reply, ends_get, guarded_miss });
        }
        self.bytes.clear();
        self.bytes.shrink_to(KEPT_BYTES);
    }

    pub fn shed_buffer(&mut self) {
        self.bytes.shrink_to(LASTING_BUFFER_BYTES);
    }
}

pub struct Answers<T> {
    batch: Batch<T>,
    /// In place of the batch, in a client.
    pub outcomes: Option<Vec<(T, Box<KeptOutcome>)>>,
    hides_get_errors: bool,
    pub tally: Arc<Tally>,
}

impl<T> Answers<T> {
    pub fn new(policy: &Policy, tally: Arc<Tally>) -> Self {
        let (outcomes, hides_get_errors) =
            (policy.is_in_client.then(Vec::new), policy.hides_get_errors);
        Self { batch: Batch::default(), outcomes, hides_get_errors, tally }
    }

    pub fn is_empty(&self) -> bool {
        self.batch.tickets.is_empty() && self.outcomes.as_ref().is_none_or(Vec::is_empty)
    }

    pub fn shed_buffer(&mut self) {
        self.batch.shed_buffer();
    }

    pub fn swap(&mut self, batch: &mut Batch<T>) {
        mem::swap(&mut self.batch, batch);
    }

    #[inline]
    pub fn conclude(&mut self, ticket: T, request: &Request, outcome: &Outcome) {
        if let Some(outcomes) = &mut self.outcomes {
            return outcomes.push((ticket, outcome.keep()));
        }
        let (mut reply, unknown_marker);
        reply = &outcome.reply;
        if matches!(reply, Reply::Error(_) | Reply::Failed(_)) {
            // A meta command can be at fault itself, and should hear so.
            let is_failed_read = !request.command.is_change()
                && (outcome.fault.is_some() || !matches!(request.form, Form::Meta { .. }));
            self.tally.count(if is_failed_read { Count::FailedGets } else { Count::FailedUpdates });
            if is_failed_read && marker::is_marker(request.key) {
                unknown_marker = Reply::Hit(Hit { value: marker::UNKNOWN, ..Hit::default() });
                reply = &unknown_marker;
            } else if is_failed_read && self.hides_get_errors {
                reply = &Reply::Miss;
            }
        }
        let reply = match (request.command, reply) {
            (Command::StoreTooLarge { .. }, _) => &Reply::Failed(Failure::TooLarge),
            (Command::LeaseGet, Reply::Miss) => {
                &Reply::LeaseMiss { token: Some(0), stale_value: &[], flags: 0 }
            }
            _ => reply,
        };
        self.tally.count_answer(&request.command, reply);
        self.give(ticket, request, reply);
    }

    /// For a get of a guarded key.
    pub fn conclude_miss(&mut self, ticket: T, get: &Request, outcome: &Outcome, leases: Leases) {
        self.conclude(ticket, get, outcome);
        self.tally.count(Count::GuardedMisses);
        if let Some((.., guarded_miss)) = self.batch.tickets.last_mut() {
            *guarded_miss = Some(Box::new(GuardedMiss { key: get.key.into(), leases }));
        }
    }

    pub fn give_value(&mut self, ticket: T, request: &Request, value: &[u8]) {
        self.give(ticket, request, &Reply::Hit(Hit { value, ..Hit::default() }));
    }

    #[inline]
    pub fn give(&mut self, ticket: T, request: &Request, reply: &Reply) {
        if let Some(outcomes) = &mut self.outcomes {
            return outcomes.push((ticket, Outcome { reply: *reply, fault: None }.keep()));
        }
        let Batch { tickets, bytes } = &mut self.batch;
        let start = bytes.len();
        encode(request, reply, bytes);
        let ends_get = matches!(reply, Reply::Error(_) | Reply::Failed(_))
            && request.command.returns_value()
            && matches!(request.form, Form::Text { .. });
        tickets.push((ticket, bytes.len() - start, ends_get, None));
    }
}
