//! Requests for another core's shard, and their answers.
//!
//! A core collects them in a [`Batch`] for each owner and posts it once a turn.
//! The owner writes the replies into the same batch and posts it back, so
//! batches between two cores stay in order and their memory is reused.

use std::io;
use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering};

use crossbeam::queue::{ArrayQueue, SegQueue};
use crossbeam::utils::CachePadded;
use socket2::Socket;

use super::doorbell::Doorbell;
use super::executor::{Call, Caller, Guard};
use crate::base::time::Moment;
use crate::io::{StreamId, Waker};
use crate::protocol::{Command, Form};
use crate::store::{Key, KeyHash, ShardId};

/// How many batches one core may have out with another.
const CREDITS: usize = 2;
/// A batch takes no more once it weighs this much.
const FULL_WEIGHT: usize = 256 << 10;
/// A request weighs its bytes, plus this.
const REQUEST_WEIGHT: usize = 512;
/// The reply to a read may be large, so a batch holds few of them.
const READ_WEIGHT: usize = FULL_WEIGHT / 32;
const DATAGRAM_WRITE_SLOTS: usize = 1024;

/// Whose request it is, on the core that sent it.
#[derive(Clone, Copy, Debug)]
pub enum Client {
    Connection(StreamId),
    Datagram(usize),
    /// The core's router, on its way to this process's own store.
    Local(usize),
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
        form: Form,
        /// Its guard is replaced by the outcome.
        caller: Caller,
    },
    /// A reader found the key's item dead. Nobody waits for this.
    Reap,
}

pub struct Entry {
    pub errand: Errand,
    pub hash: KeyHash,
    /// Key, value and meta flags.
    pub parts: [Range<usize>; 3],
    pub reply: Range<usize>,
}

impl Entry {
    fn datagram_write_slot(&self) -> Option<usize> {
        match &self.errand {
            Errand::Execute {
                ticket: Ticket { client: Client::Datagram(_), .. }, command, ..
            } => (!command.returns_value()).then(|| self.hash.side_line(DATAGRAM_WRITE_SLOTS)),
            _ => None,
        }
    }
}

pub struct Answer<'a> {
    pub ticket: Ticket,
    pub reply: &'a [u8],
    pub hash: KeyHash,
    pub guard: Guard,
}

pub struct Batch {
    pub sender: ShardId,
    pub owner: ShardId,
    /// The time of the core that posted it, so that no client sees time go back.
    pub now: Moment,
    pub entries: Vec<Entry>,
    pub requests: Vec<u8>,
    pub replies: Vec<u8>,
    weight: usize,
}

impl Batch {
    pub fn answers(&self) -> impl Iterator<Item = Answer<'_>> {
        self.entries.iter().filter_map(|entry| match entry.errand {
            Errand::Execute { ticket, caller, .. } => {
                let reply = &self.replies[entry.reply.clone()];
                Some(Answer { ticket, reply, hash: entry.hash, guard: caller.guard })
            }
            Errand::Reap => None,
        })
    }

    #[inline]
    fn push(&mut self, errand: Errand, hash: KeyHash, parts: [&[u8]; 3], weight: usize) -> &Entry {
        let start = self.requests.len();
        let parts = parts.map(|bytes| {
            self.requests.extend_from_slice(bytes);
            self.requests.len() - bytes.len()..self.requests.len()
        });
        self.weight += weight + self.requests.len() - start;
        self.entries.push_mut(Entry { errand, hash, parts, reply: 0..0 })
    }
}

pub struct Mailbox {
    batches: ArrayQueue<Box<Batch>>,
    /// Bounded by the limit on connections.
    connections: SegQueue<Socket>,
    is_nudged: AtomicBool,
    pub doorbell: CachePadded<Doorbell>,
    waker: Waker,
}

impl Mailbox {
    pub fn new(cores: usize) -> io::Result<Self> {
        Ok(Self {
            batches: ArrayQueue::new(2 * CREDITS * cores),
            connections: SegQueue::new(),
            is_nudged: false.into(),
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

    /// Makes the core take a turn, and see what was done before this call.
    pub fn nudge(&self) {
        self.is_nudged.swap(true, Ordering::Release);
        self.ring();
    }

    pub fn clear_nudge(&self) {
        self.is_nudged.swap(false, Ordering::Acquire);
    }

    pub fn has_mail(&self) -> bool {
        !(self.batches.is_empty() && self.connections.is_empty())
            || self.is_nudged.load(Ordering::Relaxed)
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
    /// Counts the unanswered writes from datagrams, by hash.
    datagram_writes: Box<[u32]>,
}

impl Outboxes {
    pub fn new(sender: ShardId, cores: usize) -> Self {
        Self {
            sender,
            open: (0..cores).map(|_| None).collect(),
            credits: vec![CREDITS; cores].into(),
            addressed: Vec::new(),
            spare: Vec::new(),
            datagram_writes: vec![0; DATAGRAM_WRITE_SLOTS].into(),
        }
    }

    #[inline]
    pub fn has_room(&self, owner: ShardId) -> bool {
        self.open[owner.0].as_ref().is_none_or(|batch| batch.weight < FULL_WEIGHT)
    }

    #[inline]
    pub fn forward(
        &mut self,
        owner: ShardId,
        ticket: Ticket,
        Call { request, key, caller }: &Call,
    ) {
        let weight = if request.command.returns_value() { READ_WEIGHT } else { REQUEST_WEIGHT };
        let errand = Errand::Execute {
            ticket,
            command: request.command,
            form: request.form,
            caller: *caller,
        };
        let parts = [key.bytes, request.value, request.meta_flags];
        if let Some(slot) =
            self.batch(owner).push(errand, key.hash, parts, weight).datagram_write_slot()
        {
            self.datagram_writes[slot] += 1;
        }
    }

    #[inline]
    pub fn may_carry_datagram_write(&self, hash: KeyHash) -> bool {
        self.datagram_writes[hash.side_line(DATAGRAM_WRITE_SLOTS)] > 0
    }

    pub fn suggest_reaping(&mut self, owner: ShardId, key: Key) {
        if self.has_room(owner) {
            self.batch(owner).push(Errand::Reap, key.hash, [key.bytes, &[], &[]], REQUEST_WEIGHT);
        }
    }

    /// Posts every open batch that has a credit.
    pub fn post<'m>(&mut self, now: Moment, mailbox: impl Fn(ShardId) -> &'m Mailbox) {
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
        for slot in batch.entries.drain(..).filter_map(|entry| entry.datagram_write_slot()) {
            self.datagram_writes[slot] -= 1;
        }
        batch.requests.clear();
        batch.replies.clear();
        self.spare.push(batch);
    }

    /// Whether every batch has come back.
    pub fn are_empty(&self) -> bool {
        self.addressed.is_empty() && self.credits.iter().all(|&credits| credits == CREDITS)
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
                    now: Moment::default(),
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
