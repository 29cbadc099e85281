//! A pool in which every server keeps every key.
//!
//! Each key has a *primary*, chosen by its hash, which decides its writes, CAS values and leases.
//! The other replicas are its *followers*. A write goes to the primary, and then has each follower
//! delete its item and copy the primary's. A client reads from its own replica, and after a miss from
//! the others, which refill the one that missed. While the primary fails, the next in rank decides.

use std::mem;

use super::copying::{ItemCopy, is_current};
use super::intents::Intents;
use super::job::Purpose;
use super::{Parent, State, Task, Tasks};
use crate::protocol::{
    Arithmetic, Command, Exptime, Fetch, Form, HOT_MISS_TOKEN, Reply, StoreCommand, StoreMode,
};
use crate::router::health::Health;
use crate::router::outcome::{Outcome, OwnedOutcome};
use crate::router::plan::ServerRef;
use crate::router::requester::TaskId;
use crate::router::stats::RouterCounter;
use crate::topology::{Operation, RouteId, nth_child, ranked};

/// After the primary has missed, this many followers are asked.
const MAX_FOLLOWERS_ASKED: usize = 2;
/// A server may refuse a larger value, and then removes the old one.
const SURELY_FITTING_BYTES: usize = 256 << 10;
/// An item with less time may be gone before the followers have deleted theirs.
const SURELY_LASTING_SECONDS: u32 = 5;

/// A read of a replicated pool, and how far it has come.
pub struct ReplicaRead {
    ranked: Vec<ServerRef>,
    /// The rank of the client's replica, once that has missed.
    missed: Option<usize>,
    /// The rank that was asked last.
    asked: usize,
    step: ReadStep,
}

enum ReadStep {
    Own,
    Deciding,
    /// Holds the rank that decided, and its miss.
    Searching(usize, Box<OwnedOutcome>),
}

/// A write to a replicated pool, and how far it has come.
pub struct ReplicaWrite {
    ranked: Vec<ServerRef>,
    /// The rank that decides. Those before it have failed.
    deciding: usize,
    /// `None` until the write intents have been raised.
    intents: Option<Intents>,
    /// The command depends on the item, and the primary has not been checked for having lost it.
    must_restore: bool,
    step: WriteStep,
    awaited: usize,
}

enum WriteStep {
    /// The primary gets back an item that it has lost.
    Restoring,
    RaisingIntents,
    Deciding,
    /// Holds the outcome for the client.
    Spreading(Box<OwnedOutcome>),
}

/// Whether the reply or the effect depends on the item that is there.
pub fn depends_on_item(command: Command) -> bool {
    match command {
        Command::Store(store) if store.mode == StoreMode::Set => store.compare.is_some(),
        Command::Store(store) => store.mode != StoreMode::LeaseSet,
        Command::Delete(delete) => {
            delete.compare.is_some() || delete.invalidates || delete.empties.is_some()
        }
        command => !matches!(command, Command::Guard { .. }),
    }
}

fn leaves_item(reply: Reply) -> bool {
    matches!(reply, Reply::Stored { .. } | Reply::Number(..) | Reply::Touched(_) | Reply::Hit(_))
}

impl<T> Tasks<T> {
    pub(super) fn start_replicas(&mut self, id: TaskId, replicas: &[RouteId]) {
        let Task { job, command, .. } = self.tasks[id.0];
        let job = &mut self.jobs[job.0];
        job.takes_steps = true;
        let ranked = job.plan.server_refs(ranked(replicas, job.key()));
        let shows_cas = matches!(job.form, Form::Binary { .. })
            || Operation::of(&job.request(command)) == Operation::Gets;
        match command {
            Command::Get(Fetch { touch: None, create: None, recache: None, .. }) if !shows_cas => {}
            Command::LeaseGet => {}
            _ => {
                let (step, must_restore) = (WriteStep::Restoring, depends_on_item(command));
                let write = ReplicaWrite {
                    ranked,
                    deciding: 0,
                    intents: None,
                    must_restore,
                    step,
                    awaited: 0,
                };
                return self.take_write_step(id, Box::new(write));
            }
        }
        let own = nth_child(replicas, Some(job.client), 0);
        let asked = ranked.iter().position(|server_ref| server_ref.route == own).unwrap_or(0);
        let step = if asked == 0 { ReadStep::Deciding } else { ReadStep::Own };
        self.ask_replica(id, Box::new(ReplicaRead { ranked, missed: None, asked, step }));
    }

    pub(super) fn continue_read(
        &mut self,
        id: TaskId,
        mut read: Box<ReplicaRead>,
        outcome: &Outcome,
    ) {
        let is_miss = matches!(outcome.reply, Reply::Miss | Reply::LeaseMiss { .. });
        match (&read.step, outcome.reply) {
            (_, Reply::Hit(hit)) => {
                self.refill(id, &read, is_current(&hit));
                return self.finish(id, outcome);
            }
            (ReadStep::Own, _) => {
                read.missed = Some(read.asked).filter(|_| is_miss);
                (read.asked, read.step) = (0, ReadStep::Deciding);
                return self.ask_replica(id, read);
            }
            (ReadStep::Deciding, _) if is_miss => {
                read.step = ReadStep::Searching(read.asked, outcome.to_boxed());
            }
            (ReadStep::Deciding, _)
                if outcome.fault.is_some() && read.asked + 1 < read.ranked.len() =>
            {
                self.answers.stats.count(RouterCounter::Failovers);
                read.asked += 1;
                return self.ask_replica(id, read);
            }
            (ReadStep::Deciding, _) => return self.finish(id, outcome),
            (ReadStep::Searching(..), _) => {}
        }
        let ReadStep::Searching(decided, miss) = &read.step else { return };
        let end = read.ranked.len().min(decided + 1 + MAX_FOLLOWERS_ASKED);
        match (read.asked + 1..end).find(|&rank| Some(rank) != read.missed) {
            Some(rank) => {
                read.asked = rank;
                self.ask_replica(id, read);
            }
            None => self.finish(id, &miss.get()),
        }
    }

    /// Only the replica that decides may give a lease.
    fn ask_replica(&mut self, id: TaskId, read: Box<ReplicaRead>) {
        let command = match (self.tasks[id.0].command, &read.step) {
            (Command::LeaseGet, ReadStep::Own | ReadStep::Searching(..)) => Command::GET,
            (command, _) => command,
        };
        self.spawn_child(id, 0, read.ranked[read.asked].route, command);
        self.tasks[id.0].state = State::ReadingReplicas(read);
    }

    /// After a hit, copies the item to the replica that missed. The client does not wait for that.
    /// A follower never copies from another, since a change reaches those in no order.
    fn refill(&mut self, id: TaskId, read: &ReplicaRead, is_current: bool) {
        let (primary, source) = (&read.ranked[0], read.ranked[read.asked].clone());
        let copy = match (&read.step, read.missed) {
            (ReadStep::Deciding, Some(own)) if read.asked == 0 => {
                Some(ItemCopy::new(source, read.ranked[own].clone()))
            }
            (ReadStep::Searching(decided, miss), _) => {
                self.return_lease(id, &read.ranked[*decided], miss.get().reply);
                (*decided == 0)
                    .then(|| ItemCopy::new(source, primary.clone()).checking_intents(true))
            }
            _ => None,
        };
        // During a move, routers may disagree on the primary.
        if let Some(copy) = copy.filter(|_| is_current && !primary.plan.is_moving()) {
            self.spawn_copy(id, copy, Parent::Nobody);
        }
    }

    /// A fill that has already expired uses the token up, so that other clients need not wait for it.
    fn return_lease(&mut self, id: TaskId, giver: &ServerRef, miss: Reply) {
        if let Reply::LeaseMiss { token: Some(token), .. } = miss
            && token > HOT_MISS_TOKEN
        {
            let fill = StoreCommand::new(StoreMode::LeaseSet, 0, Exptime::new(-1), Some(token));
            self.send_for(id, giver, Command::Store(fill), &[], Purpose::Internal, Parent::Nobody);
        }
    }

    pub(super) fn continue_write(
        &mut self,
        id: TaskId,
        mut write: Box<ReplicaWrite>,
        slot: usize,
        outcome: &Outcome,
    ) {
        write.awaited -= 1;
        if let (WriteStep::RaisingIntents, Some(intents)) = (&write.step, &mut write.intents) {
            intents.note(&write.ranked[1 + slot], outcome);
        }
        match &write.step {
            _ if write.awaited > 0 => self.tasks[id.0].state = State::WritingReplicas(write),
            WriteStep::Restoring | WriteStep::RaisingIntents => self.take_write_step(id, write),
            WriteStep::Deciding
                if outcome.fault.is_some() && write.deciding + 1 == write.ranked.len() =>
            {
                self.finish(id, outcome)
            }
            WriteStep::Deciding if outcome.fault.is_some() => {
                self.answers.stats.count(RouterCounter::Failovers);
                write.deciding += 1;
                self.take_write_step(id, write);
            }
            WriteStep::Deciding => self.spread(id, write, outcome),
            WriteStep::Spreading(outcome) => {
                // The followers' deletes may have taken the copies of a later write.
                let may_be_late =
                    !leaves_item(outcome.get().reply) && self.is_safe_source(id, &write);
                for follower in write.ranked[1..].iter().filter(|_| may_be_late) {
                    let copy = ItemCopy::if_present(write.ranked[0].clone(), follower.clone());
                    self.spawn_copy(id, copy, Parent::Nobody);
                }
                self.finish_write(id, write.intents.take(), &outcome.get())
            }
        }
    }

    /// Goes on with the writes that have waited for a primary which is coming back.
    pub fn resume_waiting_writes(&mut self) {
        for (id, write) in mem::take(&mut self.waiting_writes) {
            self.take_write_step(id, write);
        }
    }

    /// Takes the next step before the command, or sends the command itself.
    fn take_write_step(&mut self, id: TaskId, mut write: Box<ReplicaWrite>) {
        let Task { job, command, .. } = self.tasks[id.0];
        let job = &self.jobs[job.0];
        // A fill that is dropped deletes, and so does a failure to reach the primary.
        let may_empty_primary = self.may_remove(command)
            || job.leases.is_some()
            || job.request(command).value.len() > SURELY_FITTING_BYTES
            || write.deciding > 0
            || !write.ranked[0].is_up();
        let health = write.ranked[0].server().health();
        // A read does not wait for a primary that is coming back. It fails over.
        let can_restore =
            health == Health::Up || (health == Health::Resuming && command.is_change());
        if write.must_restore && write.deciding == 0 && can_restore {
            (write.step, write.awaited) = (WriteStep::Restoring, 1);
            if let Some(mut intents) = write.intents.take() {
                // The primary has come back meanwhile, and the intents would stop the copy that
                // restores it.
                write.awaited = self.lower_intents(id, &mut intents, Parent::Task { id, slot: 0 });
                if write.awaited == 0 {
                    return self.take_write_step(id, write);
                }
            } else if health == Health::Resuming {
                return self.waiting_writes.push((id, write));
            } else {
                let followers = &write.ranked[1..write.ranked.len().min(1 + MAX_FOLLOWERS_ASKED)];
                let copy = ItemCopy::if_missing(followers, write.ranked[0].clone());
                self.spawn_copy(id, copy.checking_intents(true), Parent::Task { id, slot: 0 });
                write.must_restore = false;
            }
        } else if command.is_change() && may_empty_primary && write.intents.is_none() {
            self.raise_intents(id, &write.ranked[1..]);
            (write.step, write.awaited) = (WriteStep::RaisingIntents, write.ranked.len() - 1);
            write.intents = Some(Intents::default());
        } else {
            self.spawn_child(id, 0, write.ranked[write.deciding].route, command);
            (write.step, write.awaited) = (WriteStep::Deciding, 1);
        }
        self.tasks[id.0].state = State::WritingReplicas(write);
    }

    fn spread(&mut self, id: TaskId, mut write: Box<ReplicaWrite>, outcome: &Outcome) {
        let command = self.tasks[id.0].command;
        let is_refused = match command {
            Command::Store(StoreCommand { mode: StoreMode::Add | StoreMode::LeaseSet, .. }) => {
                outcome.reply == Reply::NotStored
            }
            _ => outcome.reply == Reply::Exists,
        };
        let (is_changed, has_item) =
            (command.is_change() && !is_refused, leaves_item(outcome.reply));
        let hold_off_seconds = if has_item { 0 } else { self.hold_off_seconds(id) };
        let may_copy = self.is_safe_source(id, &write);
        write.awaited = 0;
        // Other routers may reach those that have failed, and have refilled them since.
        for (rank, other) in write.ranked.iter().enumerate().filter(|_| is_changed) {
            if rank != write.deciding {
                self.spawn_child(id, 0, other.route, Command::delete(hold_off_seconds));
                write.awaited += 1;
            }
            // Its lease follows the delete on the same connection.
            if rank > 0 && has_item && may_copy {
                let copy = ItemCopy::new(write.ranked[0].clone(), other.clone());
                self.spawn_copy(id, copy, Parent::Task { id, slot: 0 });
                write.awaited += 1;
            }
        }
        if write.awaited == 0 {
            return self.finish_write(id, write.intents, outcome);
        }
        write.step = WriteStep::Spreading(outcome.to_boxed());
        self.tasks[id.0].state = State::WritingReplicas(write);
    }

    fn finish_write(&mut self, id: TaskId, intents: Option<Intents>, outcome: &Outcome) {
        if let Some(mut intents) = intents {
            self.lower_intents(id, &mut intents, Parent::Nobody);
        }
        self.finish(id, outcome);
    }

    /// Whether the replica that decides is the one that every router's writes reach first.
    fn is_safe_source(&self, id: TaskId, write: &ReplicaWrite) -> bool {
        write.deciding == 0 && !self.is_primary_disputed(id)
    }

    /// Whether the item may be gone after this command, or within moments.
    pub(super) fn may_remove(&self, command: Command) -> bool {
        let now = self.now.as_secs() as u32;
        let exptime = match command {
            Command::Delete(_) => return true,
            Command::Store(StoreCommand { exptime, .. }) | Command::Touch(exptime) => Some(exptime),
            Command::Get(Fetch { touch, .. }) | Command::Arithmetic(Arithmetic { touch, .. }) => {
                touch
            }
            _ => None,
        };
        exptime.is_some_and(|it| it.deadline(now).saturating_sub(now) < SURELY_LASTING_SECONDS)
    }
}
