//! The owner's side of a core's mail: other cores' batches, run in order and a bounded amount in each turn.
//!
//! An operation that cannot finish now is *deferred*: it moves to a late batch, and its own batch goes
//! on and returns without it. Only later operations on its key, and those on all keys, wait for it.

use super::segments::Segments;
use std::collections::VecDeque;

use super::batch::{Batch, Entry, Op};
use super::call::{Call, Guard, NotYet};
use super::queues::Mailboxes;
use crate::base::output::Segment;
use crate::base::time::Moment;
use crate::protocol::Request;
use crate::store::{Key, KeyHash, PREFETCH_KEYS};

/// The work of one turn. It is several times a session's, since batches speak for many clients.
const WORK_PER_TURN: usize = 8 << 10;
/// Past either of these, the next operation that cannot finish stops its batch and all behind it.
const MAX_DEFERRED: usize = 256;
const MAX_DEFERRED_BYTES: usize = 4 << 20;

/// What an [`Inbox`] needs of the core that owns the shard.
pub trait ShardOwner {
    /// Comes before a run of operations that were posted at that time.
    fn begin(&mut self, posted_at: Moment);

    fn moment(&self) -> Moment;

    /// Counts one operation as work, and returns all the work so far.
    fn count_work(&mut self) -> usize;

    fn prefetch(&self, hashes: impl Iterator<Item = KeyHash>);

    /// Appends the reply to `out`, but for any part that it puts in `segment`. After [`NotYet`], the
    /// same call is made again in a later turn.
    fn execute(
        &mut self,
        call: &Call,
        out: &mut Vec<u8>,
        segment: &mut Option<Segment>,
    ) -> Result<Guard, NotYet>;

    /// Whether the key's value is being read from flash, so that its deferred operations cannot finish.
    fn is_fetching(&self, hash: KeyHash) -> bool;

    /// Frees the key's item if that is dead.
    fn reap(&mut self, key: Key);
}

/// The batches that one core has yet to answer.
pub struct Inbox {
    /// Bounded by the senders' credits.
    batches: VecDeque<Box<Batch>>,
    /// How many entries of the first batch have been run.
    done: usize,
    deferred: Deferred,
    segments: Segments,
}

/// The operations that could not finish.
#[derive(Default)]
struct Deferred {
    /// Late batches of one operation each, oldest first.
    batches: VecDeque<Box<Batch>>,
    /// Their keys, in the same order. Every other operation searches them.
    hashes: VecDeque<KeyHash>,
    value_bytes: usize,
}

impl Inbox {
    /// It keeps the buffer of a large reply for reuse only if that is within `spare_bytes`.
    pub fn new(spare_bytes: usize) -> Self {
        let (batches, done, deferred) = Default::default();
        Self { batches, done, deferred, segments: Segments::new(spare_bytes) }
    }

    pub fn push(&mut self, batch: Box<Batch>) {
        self.batches.push_back(batch);
    }

    pub fn shed_buffers(&self) {
        self.segments.shed();
    }

    pub fn has_deferred(&self) -> bool {
        !self.deferred.batches.is_empty()
    }

    pub fn defers(&self, hash: KeyHash) -> bool {
        self.deferred.hashes.contains(&hash)
    }

    /// Posts each batch back once it is answered. Returns whether more could be done at once.
    pub fn advance(&mut self, owner: &mut impl ShardOwner, mailboxes: &Mailboxes) -> bool {
        let turn_end = owner.count_work() + WORK_PER_TURN;
        if self.has_deferred() {
            self.retry_deferred(owner, mailboxes);
        }
        while let Some(batch) = self.batches.front_mut() {
            owner.begin(batch.now);
            while self.done < batch.entries.len() {
                if owner.count_work() >= turn_end {
                    return true;
                }
                if self.done.is_multiple_of(PREFETCH_KEYS) {
                    owner.prefetch(batch.entries[self.done..].iter().map(|entry| entry.hash));
                }
                let must_wait = self.deferred.blocks(&batch.entries[self.done]);
                if must_wait || run(batch, self.done, owner, &self.segments).is_err() {
                    if !self.deferred.has_room_for(&batch.entries[self.done]) {
                        return false;
                    }
                    self.deferred.push(batch.defer(self.done));
                }
                self.done += 1;
            }
            self.done = 0;
            self.batches
                .pop_front()
                .into_iter()
                .for_each(|batch| post_back(batch, owner, mailboxes));
        }
        false
    }

    fn retry_deferred(&mut self, owner: &mut impl ShardOwner, mailboxes: &Mailboxes) {
        // Those that stay go to the back, so each is compared only with the earlier ones.
        for unseen in (0..self.deferred.batches.len()).rev() {
            let Some((hash, mut late)) = self.deferred.pop() else { break };
            let must_wait = owner.is_fetching(hash)
                || self.deferred.hashes.range(unseen..).any(|&earlier| earlier == hash);
            if must_wait || run(&mut late, 0, owner, &self.segments).is_err() {
                self.deferred.push(late);
            } else {
                post_back(late, owner, mailboxes);
            }
        }
    }
}

impl Deferred {
    #[inline]
    fn blocks(&self, entry: &Entry) -> bool {
        !self.hashes.is_empty()
            && matches!(entry.op, Op::Execute { .. })
            && (is_for_all_keys(entry) || self.hashes.contains(&entry.hash))
    }

    fn has_room_for(&self, entry: &Entry) -> bool {
        !is_for_all_keys(entry)
            && self.batches.len() < MAX_DEFERRED
            && self.value_bytes + entry.value_bytes() <= MAX_DEFERRED_BYTES
    }

    fn push(&mut self, late: Box<Batch>) {
        self.value_bytes += late.entries[0].value_bytes();
        self.hashes.push_back(late.entries[0].hash);
        self.batches.push_back(late);
    }

    fn pop(&mut self) -> Option<(KeyHash, Box<Batch>)> {
        let (hash, late) = self.hashes.pop_front().zip(self.batches.pop_front())?;
        self.value_bytes -= late.entries[0].value_bytes();
        Some((hash, late))
    }
}

fn is_for_all_keys(entry: &Entry) -> bool {
    entry.parts[0].is_empty()
}

fn post_back(mut batch: Box<Batch>, owner: &impl ShardOwner, mailboxes: &Mailboxes) {
    (batch.now, batch.is_answered) = (owner.moment(), true);
    mailboxes[batch.sender].post_batch(batch);
}

#[inline]
fn run(
    batch: &mut Batch,
    index: usize,
    owner: &mut impl ShardOwner,
    segments: &Segments,
) -> Result<(), NotYet> {
    let entry = &mut batch.entries[index];
    let [key, value, meta_flags] = entry.parts.clone().map(|part| &batch.requests[part]);
    let value = entry.value.as_deref().map_or(value, |shared| &shared[..]);
    let (key, start) = (Key { bytes: key, hash: entry.hash }, batch.replies.len());
    let mut segment = None;
    match &mut entry.op {
        &mut Op::Execute { command, form, ref mut caller, .. } => {
            let request = &Request { command, form, key: key.bytes, value, meta_flags };
            let call = &Call { request, key, caller: *caller };
            caller.guard = owner.execute(call, &mut batch.replies, &mut segment)?;
        }
        Op::Reap => owner.reap(key),
        Op::Deferred => {}
    }
    entry.value = None;
    let within_reply = |it: Segment| Segment { position: it.position - start, ..it };
    let segment =
        segment.map(within_reply).or_else(|| segments.split_off(&mut batch.replies, start));
    entry.segment = segment.map(Box::new);
    entry.reply = start..batch.replies.len();
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::io::Waker;
    use crate::protocol::Command;
    use crate::server::mailbox::CoreId;
    use crate::server::mailbox::batch::{ReplyTo, Ticket};
    use crate::server::mailbox::call::Caller;
    use crate::server::mailbox::outboxes::Outboxes;
    use crate::store::{Config, Store};

    /// Echoes each value, except that it cannot finish the one that is `slow`.
    struct Echo {
        slow: &'static [u8],
    }

    impl ShardOwner for Echo {
        fn begin(&mut self, _: Moment) {}

        fn moment(&self) -> Moment {
            Moment(0)
        }

        fn count_work(&mut self) -> usize {
            0
        }

        fn prefetch(&self, _: impl Iterator<Item = KeyHash>) {}

        fn is_fetching(&self, _: KeyHash) -> bool {
            false
        }

        fn execute(
            &mut self,
            call: &Call,
            out: &mut Vec<u8>,
            _: &mut Option<Segment>,
        ) -> Result<Guard, NotYet> {
            if call.request.value == self.slow {
                return Err(NotYet);
            }
            out.extend(call.request.value);
            Ok(Guard::Off)
        }

        fn reap(&mut self, _: Key) {}
    }

    #[test]
    fn an_operation_that_finishes_later_delays_only_its_key_and_those_for_all_keys() {
        let (sender, owner) = (CoreId(0), CoreId(1));
        let store = Store::create(Config { memory_bytes: 4 << 20, ..Config::default() }).unwrap();
        let mailboxes = Mailboxes::new(&[Waker::new().unwrap(), Waker::new().unwrap()]);
        let (mut outboxes, mut inbox) = (Outboxes::new(sender, 2, 1 << 20), Inbox::new(0));
        let mut exchange = |requests: &[(&str, &str)], slow| {
            for (key, value) in requests {
                let request = &Request {
                    value: value.as_bytes(),
                    ..Request::keyed(Command::GET, key.as_bytes())
                };
                let caller = Caller { descriptor: 0, guard: Guard::Off };
                let call = Call { request, key: store.key(request.key), caller };
                outboxes.forward(owner, Ticket { to: ReplyTo::Local(0), number: 0 }, &call, None);
            }
            outboxes.post(Moment(0), &mailboxes);
            mailboxes[owner].batches().for_each(|batch| inbox.push(batch));
            inbox.advance(&mut Echo { slow }, &mailboxes);
            let mut replies = String::new();
            for batch in mailboxes[sender].batches() {
                replies.extend(batch.answers().map(|answer| str::from_utf8(answer.reply).unwrap()));
                outboxes.recycle(batch);
            }
            (replies, outboxes.are_empty())
        };
        assert_eq!(exchange(&[("a", "1"), ("b", "2"), ("a", "3")], b"1"), ("2".into(), false));
        for _ in 0..5 {
            assert_eq!(exchange(&[("c", "4")], b"1"), ("4".into(), false));
        }
        assert_eq!(exchange(&[("", "5"), ("c", "6")], b"1"), ("".into(), false));
        assert_eq!(exchange(&[], b""), ("1356".into(), true));
    }
}
