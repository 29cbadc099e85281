//! The last step of a request: its outcome, counted and encoded for its client.

use std::mem;
use std::sync::Arc;

use super::guard::Leases;
use super::limits::LASTING_BUFFER_BYTES;
use super::outcome::{Outcome, OwnedOutcome, line_of};
use super::shared::Policy;
use super::stats::{RouterCounter, RouterStats, Verdict};
use crate::base::output::{Segment, SharedBuffer};
use crate::protocol::{Command, Failure, Form, Hit, Reply, Request, encode, encode_around, marker};
use crate::topology::Fault;

/// A buffer that large values have grown past this is not kept.
const KEPT_BYTES: usize = 1 << 20;
/// A smaller reply takes no more room than a note to ask for it again.
const LARGE_HIT_BYTES: usize = 256;

/// The encoded reply to one request, with its ticket.
pub struct RoutedAnswer<'a, T> {
    pub ticket: T,
    pub reply: &'a [u8],
    /// A large value that belongs in the reply.
    pub segment: Option<Segment>,
    /// This is the error of one key of a text get. It belongs in the place of the `END`.
    pub ends_get: bool,
    pub guarded_miss: Option<Box<GuardedMiss>>,
    /// The request, if this is a large hit, which may be dropped and asked for again while its
    /// client is not reading.
    pub get: Option<Request<'a>>,
}

impl<T> RoutedAnswer<'_, T> {
    #[inline]
    pub fn reply_bytes(&self) -> usize {
        self.reply.len() + self.segment.as_ref().map_or(0, |segment| segment.bytes.len())
    }
}

/// A miss of a guarded key. The client's next `set` or `add` of the key is to be submitted with the
/// leases.
pub struct GuardedMiss {
    pub key: Box<[u8]>,
    pub leases: Leases,
}

/// A batch of answers, whose replies share one buffer.
pub struct RoutedAnswers<T> {
    /// Each with the length of its reply.
    tickets: Vec<(T, usize, Kind, Option<Box<GuardedMiss>>)>,
    large_hits: Vec<LargeHit>,
    /// The replies. That of a large hit is followed by its key and its flags.
    bytes: Vec<u8>,
}

/// The request of a large hit, and its value if that has not been copied.
struct LargeHit {
    command: Command,
    form: Form,
    key_bytes: usize,
    flag_bytes: usize,
    segment: Option<Segment>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Kind {
    Plain,
    ErrorOfGet,
    LargeHit,
}

impl<T> Default for RoutedAnswers<T> {
    fn default() -> Self {
        Self { tickets: Vec::new(), large_hits: Vec::new(), bytes: Vec::new() }
    }
}

impl<T> RoutedAnswers<T> {
    #[inline]
    pub fn drain(&mut self, mut take: impl FnMut(RoutedAnswer<T>)) {
        let (mut rest, mut large_hits) = (&self.bytes[..], self.large_hits.drain(..));
        let mut next = |bytes| rest.split_off(..bytes).unwrap_or_default();
        for (ticket, bytes, kind, guarded_miss) in self.tickets.drain(..) {
            let reply = next(bytes);
            let hit = if kind == Kind::LargeHit { large_hits.next() } else { None };
            let get = hit.as_ref().map(|hit| Request {
                command: hit.command,
                form: hit.form,
                key: next(hit.key_bytes),
                meta_flags: next(hit.flag_bytes),
                value: &[],
            });
            take(RoutedAnswer {
                ticket,
                reply,
                segment: hit.and_then(|hit| hit.segment),
                ends_get: kind == Kind::ErrorOfGet,
                guarded_miss,
                get,
            });
        }
        self.bytes.clear();
        self.bytes.shrink_to(KEPT_BYTES);
    }

    pub fn shed_buffer(&mut self) {
        self.bytes.shrink_to(LASTING_BUFFER_BYTES);
    }
}

/// Collects finished requests until the router's host takes them.
pub struct Answers<T> {
    batch: RoutedAnswers<T>,
    /// Used in place of the batch, in a client.
    pub outcomes: Option<Vec<(T, Box<OwnedOutcome>)>>,
    /// The buffer that is being parsed.
    pub shared: SharedBuffer,
    hides_get_errors: bool,
    groups_errors: bool,
    pub stats: Arc<RouterStats>,
}

impl<T> Answers<T> {
    pub fn new(policy: &Policy, stats: Arc<RouterStats>) -> Self {
        let (outcomes, hides_get_errors) =
            (policy.is_in_client.then(Vec::new), policy.hides_get_errors);
        Self {
            batch: RoutedAnswers::default(),
            shared: SharedBuffer::default(),
            outcomes,
            hides_get_errors,
            groups_errors: policy.groups_errors,
            stats,
        }
    }

    pub fn is_empty(&self) -> bool {
        self.batch.tickets.is_empty() && self.outcomes.as_ref().is_none_or(Vec::is_empty)
    }

    pub fn shed_buffer(&mut self) {
        self.batch.shed_buffer();
    }

    pub fn swap(&mut self, batch: &mut RoutedAnswers<T>) {
        mem::swap(&mut self.batch, batch);
    }

    #[inline]
    pub fn conclude(&mut self, ticket: T, request: &Request, outcome: &Outcome) {
        if let Some(outcomes) = &mut self.outcomes {
            return outcomes.push((ticket, outcome.to_boxed()));
        }
        let (mut reply, substitute);
        reply = &outcome.reply;
        let verdict = Verdict::of(reply);
        if verdict == Verdict::Failure && request.command != Command::Explain {
            // A meta command can be at fault itself, and should hear so.
            let is_failed_read = (request.command.is_read() || !request.command.is_change())
                && (outcome.fault.is_some() || !matches!(request.form, Form::Meta { .. }));
            self.stats.count(if is_failed_read {
                RouterCounter::FailedGets
            } else {
                RouterCounter::FailedUpdates
            });
            if is_failed_read && marker::is_marker(request.key) {
                substitute = Reply::Hit(Hit { value: marker::UNKNOWN, ..Hit::default() });
                reply = &substitute;
            } else if is_failed_read && self.hides_get_errors {
                reply = &Reply::Miss;
            } else if self.groups_errors && outcome.fault.is_some() {
                substitute = Reply::Error(line_of(Fault::Remote));
                reply = &substitute;
            }
        }
        let reply = match (request.command, reply) {
            (Command::StoreTooLarge { .. }, _) => &Reply::Failed(Failure::TooLarge),
            (Command::LeaseGet, Reply::Miss) => {
                &Reply::LeaseMiss { token: Some(0), stale_value: &[], flags: 0 }
            }
            _ => reply,
        };
        self.stats.count_answer(request, verdict);
        self.give(ticket, request, reply);
    }

    /// Concludes a get of a guarded key, and attaches the leases for its fill.
    pub fn conclude_miss(&mut self, ticket: T, get: &Request, outcome: &Outcome, leases: Leases) {
        self.conclude(ticket, get, outcome);
        self.stats.count(RouterCounter::GuardedMisses);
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
            return outcomes.push((ticket, Outcome { reply: *reply, fault: None }.to_boxed()));
        }
        let RoutedAnswers { tickets, bytes, .. } = &mut self.batch;
        let start = bytes.len();
        match *reply {
            Reply::Hit(hit) if hit.value.len() >= LARGE_HIT_BYTES && !hit.wins => {
                return self.give_large_hit(ticket, request, hit);
            }
            _ => encode(request, reply, bytes),
        }
        let is_error_of_get = matches!(reply, Reply::Error(_) | Reply::Failed(_))
            && matches!(request.form, Form::Text { .. })
            && (request.command.is_read() || request.command == Command::Inspect);
        let kind = if is_error_of_get { Kind::ErrorOfGet } else { Kind::Plain };
        tickets.push((ticket, bytes.len() - start, kind, None));
    }

    #[inline(never)]
    fn give_large_hit(&mut self, ticket: T, request: &Request, hit: Hit) {
        let RoutedAnswers { tickets, large_hits, bytes } = &mut self.batch;
        let (start, mut segment) = (bytes.len(), None);
        if let Some(value) = self.shared.share(hit.value) {
            let hit = Hit { value: &[], omitted_bytes: value.len(), ..hit };
            let position = encode_around(request, hit, bytes);
            segment = position.map(|position| Segment { position: position - start, bytes: value });
        } else {
            encode(request, &Reply::Hit(hit), bytes);
        }
        tickets.push((ticket, bytes.len() - start, Kind::LargeHit, None));
        let Request { command, form, key, meta_flags, .. } = *request;
        bytes.extend_from_slice(key);
        bytes.extend_from_slice(meta_flags);
        let (key_bytes, flag_bytes) = (key.len(), meta_flags.len());
        large_hits.push(LargeHit { command, form, key_bytes, flag_bytes, segment });
    }
}
