//! Lists a server's keys, and removes those that a move concerns.
//!
//! A *purge* deletes the keys that a server is about to gain, since nobody kept its old copies up to
//! date. A *drain* copies the keys that a server has lost to their new homes, and deletes them. A
//! listing cannot be paused, so one that outruns the work is made again.

use std::collections::VecDeque;
use std::time::Duration;

use super::transfer::{Transfer, Treatment};
use crate::base::warnings::Warnings;
use crate::protocol::upstream::RESERVED_PREFIX;
use crate::protocol::{Command, Failure, Invalidation, Reply, Request};
use crate::router::backends::Backends;
use crate::router::layouts::Stage;
use crate::router::limits::REMINDER_INTERVAL;
use crate::router::outcome::Outcome;
use crate::router::requester::{MoverTag, SweepId};
use crate::router::shared::Policy;
use crate::router::tasks::{Parent, Purpose, Tasks};

const MAX_SERVERS_AT_ONCE: usize = 4;
/// These two are for each server.
const MAX_QUEUED_BYTES: usize = 16 << 20;
const MAX_KEYS_IN_FLIGHT: usize = 64;
/// Roughly what a queued key takes besides its bytes.
const OVERHEAD_BYTES: usize = 48;
const RETRY_INTERVAL: Duration = Duration::from_millis(200);
const BLOCKED_BACKOFF: Duration = Duration::from_secs(2);
/// A server is given up when its sweep has made no progress for this long.
const FAILURE_TIME: Duration = Duration::from_secs(3);
/// A server that is up but cannot be drained is read through for this long.
const READ_THROUGH_TIME: Duration = Duration::from_secs(300);
/// There may be thousands of clients, so they leave a router or one of themselves time to do it.
const CLIENT_DELAY: Duration = Duration::from_secs(1);

/// The sweeps of one stage of a move, one for each server concerned.
pub struct Sweeps {
    tag: MoverTag,
    is_purge: bool,
    sweeps: Vec<Sweep>,
    not_done_before: Duration,
    warnings: Warnings,
    /// Some server has not been swept.
    pub has_given_up: bool,
}

struct Sweep {
    transfer: Transfer,
    state: State,
    queue: VecDeque<Box<[u8]>>,
    queued_bytes: usize,
    in_flight: usize,
    /// This listing has not dealt with every key.
    must_repeat: bool,
    /// In this listing, a key has stayed because its new server could not take it.
    is_blocked: bool,
    give_up_at: Option<Duration>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    Pending {
        until: Duration,
    },
    Listing,
    Listed,
    Refused,
    /// The server is a proxy that is about to gain keys, and can be neither purged nor flushed.
    Unpurgeable,
    Done,
}

impl Sweeps {
    pub fn new(
        tag: MoverTag,
        transfers: Vec<Transfer>,
        stage: Stage,
        policy: &Policy,
        now: Duration,
    ) -> Self {
        let mut until = now;
        if policy.is_in_client {
            until += CLIENT_DELAY.mul_f64(1.0 + 2.0 * (policy.process_id as f64 / u64::MAX as f64));
        }
        let sweep = |transfer| Sweep {
            transfer,
            state: State::Pending { until },
            queue: VecDeque::new(),
            queued_bytes: 0,
            in_flight: 0,
            must_repeat: false,
            is_blocked: false,
            give_up_at: None,
        };
        let sweeps = transfers.into_iter().map(sweep).collect();
        Self {
            tag,
            is_purge: stage == Stage::Purging,
            sweeps,
            not_done_before: now,
            warnings: Warnings::default(),
            has_given_up: false,
        }
    }

    pub fn are_done(&self, now: Duration) -> bool {
        self.not_done_before <= now && self.sweeps.iter().all(|sweep| sweep.state == State::Done)
    }

    pub fn on_listed(&mut self, id: SweepId, reply: Reply, now: Duration) {
        let sweep = &mut self.sweeps[id.0];
        match reply {
            Reply::Listed(item) => sweep.enqueue(item.key, now),
            Reply::End => sweep.state = State::Listed,
            // The server's one crawler serves another listing, which will end.
            Reply::Exists => {
                sweep.give_up_at = None;
                (sweep.state, sweep.must_repeat) = (State::Listed, true);
            }
            Reply::Failed(Failure::KeysNotListed) if self.is_purge => {
                sweep.state = State::Unpurgeable
            }
            _ => sweep.state = State::Refused,
        }
    }

    pub fn on_listing_failed(&mut self, id: SweepId, now: Duration) {
        self.sweeps[id.0].state = State::Listed;
        self.sweeps[id.0].note_failure(now);
    }

    /// Takes the outcome of the delete of one key, or of a copy that needs none.
    pub fn on_outcome(&mut self, index: usize, outcome: &Outcome, now: Duration) {
        let sweep = &mut self.sweeps[index];
        sweep.in_flight -= 1;
        match (outcome.reply, outcome.fault) {
            (Reply::Deleted | Reply::NotFound | Reply::Miss, None) => sweep.give_up_at = None,
            (Reply::Exists, None) => (sweep.give_up_at, sweep.is_blocked) = (None, true),
            _ => sweep.note_failure(now),
        }
    }

    pub fn advance<T>(&mut self, tasks: &mut Tasks<T>, backends: &mut Backends) {
        let (now, mut active) = (tasks.now, 0);
        for index in 0..self.sweeps.len() {
            let sweep = &mut self.sweeps[index];
            sweep.send_queued(tasks, Parent::Mover(self.tag.with_index(index)));
            let is_late = sweep.give_up_at.is_some_and(|time| time <= now);
            match sweep.state {
                State::Pending { until } if until <= now && active < MAX_SERVERS_AT_ONCE => {
                    (sweep.state, sweep.must_repeat) = (State::Listing, false);
                    backends.start_listing(sweep.transfer.server.backend(), SweepId(index));
                }
                State::Pending { .. } | State::Done => continue,
                _ if sweep.state == State::Listing || sweep.in_flight > 0 => {}
                State::Listed if sweep.is_blocked => {
                    let address = &sweep.transfer.server.server().address;
                    self.warnings.warn(format!("the move waits, and {address} keeps its keys, until their new servers can take them"));
                    (sweep.state, sweep.is_blocked) =
                        (State::Pending { until: now + BLOCKED_BACKOFF }, false);
                }
                State::Listed if !sweep.must_repeat => sweep.state = State::Done,
                State::Listed if !is_late => {
                    sweep.state = State::Pending { until: now + RETRY_INTERVAL }
                }
                _ => self.give_up(index, backends),
            }
            active += 1;
        }
    }

    fn give_up(&mut self, index: usize, backends: &mut Backends) {
        let sweep = &mut self.sweeps[index];
        let address = &sweep.transfer.server.server().address;
        if sweep.state == State::Unpurgeable {
            tracing::warn!(
                "the move waits, because {address} is a proxy, whose old copies of the keys that it \
                 would gain cannot be found. Roll back, or empty its servers and restart all \
                 routers without pools.json in their --async-dir"
            );
            return sweep.state = State::Pending { until: backends.now + REMINDER_INTERVAL };
        }
        // The server's address may be a mistake, and the old servers still have the keys.
        if self.is_purge && sweep.state != State::Refused && sweep.transfer.is_of_new_server() {
            tracing::warn!("the move waits for {address}, which is new and does not answer");
            sweep.give_up_at = Some(backends.now + REMINDER_INTERVAL);
            return sweep.state = State::Pending { until: backends.now };
        }
        let cause = if sweep.state == State::Refused {
            "does not list its keys"
        } else {
            "does not answer"
        };
        if self.is_purge {
            tracing::warn!("{address} {cause}, so it will be flushed before it gains keys");
            backends.enqueue(sweep.transfer.server.backend(), Invalidation::Flush);
        } else if sweep.transfer.is_drain() && sweep.state == State::Refused {
            tracing::warn!(
                "{address} {cause}, so only those read in {READ_THROUGH_TIME:?} are copied"
            );
            self.not_done_before = backends.now + READ_THROUGH_TIME;
        }
        (sweep.state, self.has_given_up) = (State::Done, true);
    }
}

impl Sweep {
    fn enqueue(&mut self, key: &[u8], now: Duration) {
        if key.starts_with(RESERVED_PREFIX.as_bytes())
            || self.transfer.treatment(key, now).is_none()
        {
            return;
        }
        if self.queued_bytes >= MAX_QUEUED_BYTES {
            return self.must_repeat = true;
        }
        self.queued_bytes += key.len() + OVERHEAD_BYTES;
        self.queue.push_back(key.into());
    }

    fn note_failure(&mut self, now: Duration) {
        self.give_up_at.get_or_insert(now + FAILURE_TIME);
        (self.queue, self.queued_bytes, self.must_repeat) = (VecDeque::new(), 0, true);
    }

    fn send_queued<T>(&mut self, tasks: &mut Tasks<T>, parent: Parent) {
        while let Some(key) = self.queue.pop_front_if(|_| self.in_flight < MAX_KEYS_IN_FLIGHT) {
            self.queued_bytes -= key.len() + OVERHEAD_BYTES;
            self.in_flight += 1;
            match self.transfer.treatment(&key, tasks.now) {
                Some(Treatment::Copy(copy)) => tasks.start_copy(&key, 0, copy, parent),
                _ => {
                    let delete = Request::keyed(Command::delete(0), &key);
                    tasks.send(&self.transfer.server, &delete, 0, Purpose::Internal, parent);
                }
            }
        }
    }
}
