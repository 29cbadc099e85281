//! The sending side of a core's mail: one open batch for each owner, and the credits to post it.

use bytes::Bytes;

use super::batch::{Batch, Entry, Op, Ticket};
use super::call::Call;
use super::core_id::CoreId;
use super::queues::{CREDITS, Mailboxes};
use crate::base::time::Moment;
use crate::store::{Key, KeyHash};

/// A batch takes no more once it weighs this much.
const FULL_WEIGHT: usize = 256 << 10;
/// A request weighs its bytes, plus this.
const REQUEST_WEIGHT: usize = 512;
/// The reply to a read may be large, so a batch holds few of them.
const READ_WEIGHT: usize = FULL_WEIGHT / 32;
const DATAGRAM_WRITE_SLOTS: usize = 1024;

/// One core's batches to the others.
pub struct Outboxes {
    sender: CoreId,
    open: Box<[Option<Box<Batch>>]>,
    credits: Box<[usize]>,
    /// How many batches are with their owners.
    posted: usize,
    /// The owners with an open batch.
    addressed: Vec<CoreId>,
    #[expect(clippy::vec_box, reason = "batches travel as boxes")]
    spare: Vec<Box<Batch>>,
    spare_bytes: usize,
    max_spare_bytes: usize,
    /// Counts the unanswered writes from datagrams, by hash.
    datagram_writes: Box<[u32]>,
    /// The late batches still to come. One may be seen before the batch that announces it.
    deferred: isize,
}

impl Outboxes {
    /// Its spare batches keep about `pool_bytes` in all.
    pub fn new(sender: CoreId, cores: usize, pool_bytes: usize) -> Self {
        Self {
            sender,
            open: (0..cores).map(|_| None).collect(),
            credits: vec![CREDITS; cores].into(),
            posted: 0,
            addressed: Vec::new(),
            spare: Vec::new(),
            spare_bytes: 0,
            max_spare_bytes: pool_bytes,
            datagram_writes: vec![0; DATAGRAM_WRITE_SLOTS].into(),
            deferred: 0,
        }
    }

    #[inline]
    pub fn has_room(&self, owner: CoreId) -> bool {
        self.open[owner.0].as_ref().is_none_or(|batch| batch.weight < FULL_WEIGHT)
    }

    /// `value` is the request's value, if that need not be copied.
    #[inline]
    pub fn forward(&mut self, owner: CoreId, ticket: Ticket, call: &Call, value: Option<Bytes>) {
        let Call { request, key, caller } = *call;
        let weight = if request.command.is_read() { READ_WEIGHT } else { REQUEST_WEIGHT };
        let op = Op::Execute { ticket, command: request.command, form: request.form, caller };
        let (copied, shared) =
            request.value.split_at(if value.is_some() { 0 } else { request.value.len() });
        let parts = [key.bytes, copied, request.meta_flags];
        let entry = self.batch(owner).push(op, key.hash, parts, weight + shared.len());
        entry.value = value.map(Box::new);
        if let Some(slot) = datagram_write_slot(entry) {
            self.datagram_writes[slot] += 1;
        }
    }

    #[inline]
    pub fn may_carry_datagram_write(&self, hash: KeyHash) -> bool {
        self.datagram_writes[hash.side_line(DATAGRAM_WRITE_SLOTS)] > 0
    }

    pub fn suggest_reaping(&mut self, owner: CoreId, key: Key) {
        if self.has_room(owner) {
            self.batch(owner).push(Op::Reap, key.hash, [key.bytes, &[], &[]], REQUEST_WEIGHT);
        }
    }

    /// Posts every open batch that has a credit.
    pub fn post(&mut self, now: Moment, mailboxes: &Mailboxes) {
        self.addressed.retain(|&owner| {
            let Some(mut batch) = self.open[owner.0].take_if(|_| self.credits[owner.0] > 0) else {
                return true;
            };
            self.credits[owner.0] -= 1;
            self.posted += 1;
            batch.now = now;
            mailboxes[owner].post_batch(batch);
            false
        });
    }

    /// Takes back a batch whose answers have been handed out.
    pub fn recycle(&mut self, mut batch: Box<Batch>) {
        for entry in batch.entries.drain(..) {
            self.deferred += isize::from(matches!(entry.op, Op::Deferred));
            datagram_write_slot(&entry).inspect(|&slot| self.datagram_writes[slot] -= 1);
        }
        if batch.is_late {
            return self.deferred -= 1;
        }
        self.credits[batch.owner.0] += 1;
        self.posted -= 1;
        (batch.weight, batch.is_answered) = (0, false);
        batch.requests.clear();
        batch.replies.clear();
        if self.spare_bytes + batch.capacity() <= self.max_spare_bytes {
            self.spare_bytes += batch.capacity();
            self.spare.push(batch);
        }
    }

    /// Whether every batch has come back.
    pub fn are_empty(&self) -> bool {
        self.addressed.is_empty() && self.deferred == 0 && self.posted == 0
    }

    #[inline]
    pub fn await_answers(&self) -> bool {
        self.posted > 0
    }

    /// Frees the room that large values left behind.
    pub fn trim(&mut self) {
        self.spare
            .retain(|batch| batch.requests.capacity() + batch.replies.capacity() <= FULL_WEIGHT);
        self.spare_bytes = self.spare.iter().map(|batch| batch.capacity()).sum();
    }

    #[inline]
    fn batch(&mut self, owner: CoreId) -> &mut Batch {
        self.open[owner.0].get_or_insert_with(|| {
            self.addressed.push(owner);
            let spare = self.spare.pop().inspect(|batch| self.spare_bytes -= batch.capacity());
            let mut batch = spare.unwrap_or_else(|| Batch::new(self.sender, owner));
            batch.owner = owner;
            batch
        })
    }
}

fn datagram_write_slot(entry: &Entry) -> Option<usize> {
    let Op::Execute { ticket, command, .. } = &entry.op else { return None };
    let is_datagram_write = ticket.to.is_datagram() && !command.is_read();
    is_datagram_write.then(|| entry.hash.side_line(DATAGRAM_WRITE_SLOTS))
}
