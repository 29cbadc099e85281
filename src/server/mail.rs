//! Requests for another core's shard, and their answers.
//!
//! A core collects them in a [`Batch`] for each owner and posts it once a turn.
//! The owner writes the replies into the same batch and posts it back, so
//! batches between two cores stay in order and their memory is reused.

use std::io;
use std::ops::Range;

use crossbeam::queue::{ArrayQueue, SegQueue};
use crossbeam::utils::CachePadded;
use socket2::Socket;

use super::doorbell::Doorbell;
use crate::io::{StreamId, Waker};
use crate::protocol::{Command, Request};
use crate::store::{Key, KeyHash, ShardId, UnixTime};

/// How many batches one core may have out with another.
const CREDITS: usize = 2;
/// A batch takes no more once it weighs this much.
const FULL_WEIGHT: usize = 256 << 10;
/// A request weighs its bytes, plus this.
const REQUEST_WEIGHT: usize = 512;
/// The reply to a read may be large, so a batch holds few of them.
const READ_WEIGHT: usize = FULL_WEIGHT / 16;

/// Whose request it is, on the core that sent it.
#[derive(Clone, Copy, Debug)]
pub enum Client {
    Connection(StreamId),
    Datagram(usize),
}

#[derive(Clone, Copy, Debug)]
pub struct Ticket {
    pub client: Client,
    /// The request's place among those that its client awaits.
    pub number: u64,
}

#[derive(Clone, Copy)]
pub enum Errand {
    Execute {
        ticket: Ticket,
        command: Command,
        quiet: bool,
    },
    /// A reader found the key's item dead. Nobody waits for this.
    Reap,
}

pub struct Entry {
    pub errand: Errand,
    pub hash: KeyHash,
    pub key: Range<usize>,
    pub value: Range<usize>,
    pub reply: Range<usize>,
}

pub struct Batch {
    pub sender: ShardId,
    pub owner: ShardId,
    /// The time of the core that posted it, so that no client sees time go back.
    pub now: UnixTime,
    pub entries: Vec<Entry>,
    pub requests: Vec<u8>,
    pub replies: Vec<u8>,
    weight: usize,
}

impl Batch {
    pub fn answers(&self) -> impl Iterator<Item = (Ticket, &[u8])> {
        self.entries.iter().filter_map(|entry| match entry.errand {
            Errand::Execute { ticket, .. } => Some((ticket, &self.replies[entry.reply.clone()])),
            Errand::Reap => None,
        })
    }

    fn push(&mut self, errand: Errand, key: Key, value: &[u8], weight: usize) {
        let mut append = |bytes: &[u8]| {
            self.requests.extend_from_slice(bytes);
            self.requests.len() - bytes.len()..self.requests.len()
        };
        let (hash, key, value) = (key.hash, append(key.bytes), append(value));
        self.weight += weight + key.len() + value.len();
        self.entries.push(Entry { errand, hash, key, value, reply: 0..0 });
    }
}

pub struct Mailbox {
    batches: ArrayQueue<Box<Batch>>,
    /// Bounded by the limit on connections.
    connections: SegQueue<Socket>,
    pub doorbell: CachePadded<Doorbell>,
    waker: Waker,
}

impl Mailbox {
    pub fn new(cores: usize) -> io::Result<Self> {
        Ok(Self {
            batches: ArrayQueue::new(2 * CREDITS * cores),
            connections: SegQueue::new(),
            doorbell: CachePadded::default(),
            waker: Waker::new()?,
        })
    }

    pub fn waker(&self) -> Waker {
        self.waker.clone()
    }

    pub fn post_batch(&self, batch: Box<Batch>) {
        let posted = self.batches.push(batch).is_ok();
        assert!(posted, "there is room for every core's credits, in both directions");
        self.ring();
    }

    pub fn post_connection(&self, socket: Socket) {
        self.connections.push(socket);
        self.ring();
    }

    pub fn has_mail(&self) -> bool {
        !(self.batches.is_empty() && self.connections.is_empty())
    }

    /// Those that are here now, so that a busy sender cannot prolong a turn.
    pub fn batches(&self) -> impl Iterator<Item = Box<Batch>> {
        (0..self.batches.len()).map_while(|_| self.batches.pop())
    }

    pub fn connections(&self) -> impl Iterator<Item = Socket> {
        (0..self.connections.len()).map_while(|_| self.connections.pop())
    }

    fn ring(&self) {
        if self.doorbell.must_ring() {
            self.waker.wake();
        }
    }
}

/// One core's batches to the others.
pub struct Outboxes {
    sender: ShardId,
    open: Box<[Option<Box<Batch>>]>,
    credits: Box<[usize]>,
    /// The owners with an open batch.
    addressed: Vec<ShardId>,
    #[expect(clippy::vec_box, reason = "batches travel as boxes")]
    spare: Vec<Box<Batch>>,
}

impl Outboxes {
    pub fn new(sender: ShardId, cores: usize) -> Self {
        Self {
            sender,
            open: (0..cores).map(|_| None).collect(),
            credits: vec![CREDITS; cores].into(),
            addressed: Vec::new(),
            spare: Vec::new(),
        }
    }

    #[inline]
    pub fn has_room(&self, owner: ShardId) -> bool {
        self.open[owner.0].as_ref().is_none_or(|batch| batch.weight < FULL_WEIGHT)
    }

    #[inline]
    pub fn forward(&mut self, owner: ShardId, ticket: Ticket, request: &Request, key: Key) {
        let Request { command, quiet, value, .. } = *request;
        let weight = if command.returns_value() { READ_WEIGHT } else { REQUEST_WEIGHT };
        self.batch(owner).push(Errand::Execute { ticket, command, quiet }, key, value, weight);
    }

    pub fn suggest_reaping(&mut self, owner: ShardId, key: Key) {
        if self.has_room(owner) {
            self.batch(owner).push(Errand::Reap, key, &[], REQUEST_WEIGHT);
        }
    }

    /// Posts every open batch that has a credit.
    pub fn post<'m>(&mut self, now: UnixTime, mailbox: impl Fn(ShardId) -> &'m Mailbox) {
        self.addressed.retain(|&owner| {
            let Some(mut batch) = self.open[owner.0].take_if(|_| self.credits[owner.0] > 0) else {
                return true;
            };
            self.credits[owner.0] -= 1;
            batch.now = now;
            mailbox(owner).post_batch(batch);
            false
        });
    }

    /// Takes back a batch whose answers have been handed out.
    pub fn recycle(&mut self, mut batch: Box<Batch>) {
        self.credits[batch.owner.0] += 1;
        batch.weight = 0;
        batch.entries.clear();
        batch.requests.clear();
        batch.replies.clear();
        self.spare.push(batch);
    }

    /// Frees the room that large values left behind.
    pub fn trim(&mut self) {
        self.spare
            .retain(|batch| batch.requests.capacity() + batch.replies.capacity() <= FULL_WEIGHT);
    }

    #[inline]
    fn batch(&mut self, owner: ShardId) -> &mut Batch {
        self.open[owner.0].get_or_insert_with(|| {
            self.addressed.push(owner);
            let mut batch = self.spare.pop().unwrap_or_else(|| {
                Box::new(Batch {
                    sender: self.sender,
                    owner,
                    now: UnixTime::LONG_AGO,
                    entries: Vec::new(),
                    requests: Vec::new(),
                    replies: Vec::new(),
                    weight: 0,
                })
            });
            batch.owner = owner;
            batch
        })
    }
}
