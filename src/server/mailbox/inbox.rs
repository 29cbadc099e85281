//! The owner's side of a core's mail: other cores' batches, run in order and a bounded amount in each turn.
//!
//! An operation that cannot finish now is *deferred*: it moves to a late batch, and its own batch goes
//! on and returns without it. Only later operations on its key, and those on all keys, wait for it.

use super::segments::Segments;
use std::collections::VecDeque;
use std::mem;

use super::batch::{Batch, Entry, Op};
use super::call::{Call, Guard, NotYet};
use super::queues::Mailboxes;
use crate::base::time::Moment;
use crate::protocol::Request;
use crate::store::{Key, KeyHash, PREFETCH_KEYS};

/// The work of one turn. It is several times a session's, since batches speak for many clients.
const WORK_PER_TURN: usize = 8 << 10;
/// Past either of these, the next operation that cannot finish stops its batch and all behind it.
const MAX_DEFERRED: usize = 64;
const MAX_DEFERRED_BYTES: usize = 4 << 20;

/// What an [`Inbox`] needs of the core that owns the shard.
pub trait ShardOwner {
    /// Comes before a run of operations that were posted at that time.
    fn begin(&mut self, posted_at: Moment);

    fn moment(&self) -> Moment;

    /// Counts one operation as work, and returns all the work so far.
    fn count_work(&mut self) -> usize;

    fn prefetch(&self, hashes: impl Iterator<Item = KeyHash>);

    /// Appends the reply to `out`. After [`NotYet`], the same call is made again in a later turn.
    fn execute(&mut self, call: &Call, out: &mut Vec<u8>) -> Result<Guard, NotYet>;

    /// Frees the key's item if that is dead.
    fn reap(&mut self, key: Key);
}

/// The batches that one core has yet to answer.
pub struct Inbox {
    /// Bounded by the senders' credits.
    batches: VecDeque<Box<Batch>>,
    /// How many entries of the first batch have been run.
    done: usize,
    /// Late batches of one operation each, oldest first.
    deferred: VecDeque<Box<Batch>>,
    segments: Segments,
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
        !self.deferred.is_empty()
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
                let entry = &batch.entries[self.done];
                let must_wait = self.deferred.iter().any(|earlier| must_follow(entry, earlier));
                if must_wait || run(batch, self.done, owner, &self.segments).is_err() {
                    if !may_defer(&batch.entries[self.done], &self.deferred) {
                        return false;
                    }
                    self.deferred.push_back(batch.defer(self.done));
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

    #[cold]
    fn retry_deferred(&mut self, owner: &mut impl ShardOwner, mailboxes: &Mailboxes) {
        for mut late in mem::take(&mut self.deferred) {
            let must_wait =
                self.deferred.iter().any(|earlier| must_follow(&late.entries[0], earlier));
            if must_wait || run(&mut late, 0, owner, &self.segments).is_err() {
                self.deferred.push_back(late);
            } else {
                post_back(late, owner, mailboxes);
            }
        }
    }
}

fn is_for_all_keys(entry: &Entry) -> bool {
    entry.parts[0].is_empty()
}

fn must_follow(entry: &Entry, earlier: &Batch) -> bool {
    let is_execution = matches!(entry.op, Op::Execute { .. });
    is_execution && (is_for_all_keys(entry) || entry.hash == earlier.entries[0].hash)
}

fn may_defer(entry: &Entry, deferred: &VecDeque<Box<Batch>>) -> bool {
    let entries = deferred.iter().map(|late| &late.entries[0]).chain([entry]);
    let bytes: usize = entries.map(Entry::value_bytes).sum();
    !is_for_all_keys(entry) && deferred.len() < MAX_DEFERRED && bytes <= MAX_DEFERRED_BYTES
}

fn post_back(mut batch: Box<Batch>, owner: &impl ShardOwner, mailboxes: &Mailboxes) {
    batch.now = owner.moment();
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
    match &mut entry.op {
        &mut Op::Execute { command, form, ref mut caller, .. } => {
            let request = &Request { command, form, key: key.bytes, value, meta_flags };
            caller.guard =
                owner.execute(&Call { request, key, caller: *caller }, &mut batch.replies)?;
        }
        Op::Reap => owner.reap(key),
        Op::Deferred => {}
    }
    entry.value = None;
    entry.segment = segments.split_off(&mut batch.replies, start);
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

        fn execute(&mut self, call: &Call, out: &mut Vec<u8>) -> Result<Guard, NotYet> {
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
