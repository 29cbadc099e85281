//! The requests that one core sends to another in one turn, and then their replies.

use std::ops::Range;

use bytes::Bytes;

use super::call::{Caller, Guard};
use super::core_id::CoreId;
use crate::base::output::Segment;
use crate::base::time::Moment;
use crate::io::StreamId;
use crate::protocol::{Command, Form};
use crate::store::KeyHash;

/// One of a core's clients.
#[derive(Clone, Copy, Debug)]
pub enum ClientId {
    Connection(StreamId),
    Datagram(usize),
}

/// The session that a reply belongs to, on the core that sent the request.
#[derive(Clone, Copy, Debug)]
pub enum ReplyTo {
    Client(ClientId),
    /// A link from the core's router to this process's own store.
    Local(usize),
}

/// Leads an answer back to its place among one session's replies.
#[derive(Clone, Copy, Debug)]
pub struct Ticket<To = ReplyTo> {
    pub to: To,
    /// The request's place among those that its session awaits.
    pub number: u64,
}

/// What the owner is to do with a key.
#[derive(Clone, Copy)]
pub enum Op {
    Execute {
        ticket: Ticket,
        command: Command,
        form: Form,
        /// Its guard is replaced by the outcome.
        caller: Caller,
    },
    /// A reader found the key's item dead. Nobody waits for this.
    Reap,
    /// The owner has moved the operation to a late batch, which brings the answer.
    Deferred,
}

/// One operation of a batch.
pub struct Entry {
    pub op: Op,
    pub hash: KeyHash,
    /// Its key, value and meta flags, in the batch's `requests`.
    pub parts: [Range<usize>; 3],
    /// A large value, in place of the second part. The owner drops it once it has stored it.
    pub value: Option<Box<Bytes>>,
    /// In the batch's `replies`.
    pub reply: Range<usize>,
    /// A large part of the reply, which goes on to the socket with no further copy.
    pub segment: Option<Box<Segment>>,
}

/// What the owner has made of one request.
pub struct Answer<'a> {
    pub ticket: Ticket,
    pub reply: &'a [u8],
    /// It belongs within `reply`.
    pub segment: Option<&'a Segment>,
    pub hash: KeyHash,
    pub guard: Guard,
}

/// Operations on their way to an owner, or on their way back with their replies.
pub struct Batch {
    pub sender: CoreId,
    pub owner: CoreId,
    /// The time of the core that posted it, so that no client sees time go back.
    pub now: Moment,
    pub entries: Vec<Entry>,
    pub requests: Vec<u8>,
    pub replies: Vec<u8>,
    /// Stands for its bytes and its work, and tells the sender when it is full.
    pub(super) weight: usize,
    /// The owner has made it for one deferred operation, so it took no credit.
    pub is_late: bool,
    /// It is on its way back. A core also posts to itself, so the two numbers do not tell.
    pub is_answered: bool,
}

impl ReplyTo {
    #[inline]
    pub fn is_datagram(self) -> bool {
        matches!(self, Self::Client(ClientId::Datagram(_)))
    }

    #[inline]
    pub fn is_connection(self) -> bool {
        matches!(self, Self::Client(ClientId::Connection(_)))
    }
}

impl Entry {
    pub(super) fn value_bytes(&self) -> usize {
        self.value.as_ref().map_or(self.parts[1].len(), |value| value.len())
    }
}

impl Batch {
    pub(super) fn new(sender: CoreId, owner: CoreId) -> Box<Self> {
        let (now, entries, requests, replies, weight, is_late, is_answered) = Default::default();
        Box::new(Self {
            sender,
            owner,
            now,
            entries,
            requests,
            replies,
            weight,
            is_late,
            is_answered,
        })
    }

    /// The memory that it holds.
    #[inline]
    pub(super) fn capacity(&self) -> usize {
        self.requests.capacity()
            + self.replies.capacity()
            + self.entries.capacity() * size_of::<Entry>()
    }

    pub fn answers(&self) -> impl Iterator<Item = Answer<'_>> {
        self.entries.iter().filter_map(|entry| match entry.op {
            Op::Execute { ticket, caller, .. } => Some(Answer {
                ticket,
                reply: &self.replies[entry.reply.clone()],
                segment: entry.segment.as_deref(),
                hash: entry.hash,
                guard: caller.guard,
            }),
            Op::Reap | Op::Deferred => None,
        })
    }

    #[inline]
    pub(super) fn push(
        &mut self,
        op: Op,
        hash: KeyHash,
        parts: [&[u8]; 3],
        weight: usize,
    ) -> &mut Entry {
        let start = self.requests.len();
        let parts = parts.map(|bytes| {
            self.requests.extend_from_slice(bytes);
            self.requests.len() - bytes.len()..self.requests.len()
        });
        self.weight += weight + self.requests.len() - start;
        self.entries.push_mut(Entry { op, hash, parts, value: None, reply: 0..0, segment: None })
    }

    /// Moves one operation to a late batch of its own.
    pub(super) fn defer(&mut self, index: usize) -> Box<Self> {
        let (mut late, entry) = (Self::new(self.sender, self.owner), &mut self.entries[index]);
        let parts = entry.parts.clone().map(|part| &self.requests[part]);
        let op = std::mem::replace(&mut entry.op, Op::Deferred);
        late.push(op, entry.hash, parts, 0).value = entry.value.take();
        late.is_late = true;
        late
    }
}
