//! Other cores' batches, run in order and a bounded amount in each turn.

use std::collections::VecDeque;

use super::executor::{Call, Executor, NotYet};
use super::mail::{Batch, Errand};
use super::session::WORK_PER_TURN;
use crate::protocol::Request;
use crate::store::{Key, PREFETCH_KEYS};

/// Batches speak for many clients.
const WORK: usize = 8 * WORK_PER_TURN;

#[derive(Default)]
pub struct Inbox {
    /// Bounded by the senders' credits.
    batches: VecDeque<Box<Batch>>,
    /// How many entries of the first have been run.
    done: usize,
}

impl Inbox {
    pub fn push(&mut self, batch: Box<Batch>) {
        self.batches.push_back(batch);
    }

    /// Posts each batch back once it is answered. Returns whether more could be done at once.
    pub fn advance(&mut self, executor: &mut Executor) -> bool {
        let turn_end = executor.work() + WORK;
        while let Some(batch) = self.batches.front_mut() {
            executor.advance_to(batch.now);
            executor.notice_observers();
            while self.done < batch.entries.len() {
                if executor.work() >= turn_end {
                    return true;
                }
                if self.done.is_multiple_of(PREFETCH_KEYS) {
                    executor
                        .reader
                        .prefetch(batch.entries[self.done..].iter().map(|entry| entry.hash));
                }
                if run(batch, self.done, executor).is_err() {
                    return false;
                }
                self.done += 1;
            }
            batch.now = executor.moment();
            self.done = 0;
            if let Some(batch) = self.batches.pop_front() {
                executor.shared.mailbox(batch.sender).post_batch(batch);
            }
        }
        false
    }
}

#[inline]
fn run(batch: &mut Batch, index: usize, executor: &mut Executor) -> Result<(), NotYet> {
    let entry = &mut batch.entries[index];
    let [key, value, meta_flags] = entry.parts.clone().map(|part| &batch.requests[part]);
    let (key, start) = (Key { bytes: key, hash: entry.hash }, batch.replies.len());
    executor.charge(0);
    match &mut entry.errand {
        &mut Errand::Execute { command, form, ref mut caller, .. } => {
            let request = &Request { command, form, key: key.bytes, value, meta_flags };
            caller.guard =
                executor.execute(&Call { request, key, caller: *caller }, &mut batch.replies)?;
        }
        Errand::Reap => drop(executor.shard.peek(key, executor.now())),
    }
    entry.reply = start..batch.replies.len();
    Ok(())
}
