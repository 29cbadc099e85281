//! Copies an item from one server to another, which has missed it: a replica, or a key's new home.
//!
//! The copy takes a lease on the target, then reads the source, and adds the item under the lease.
//! Every change reaches the source first and the target afterwards. So either the copy reads the
//! result of the change, or the change voids its lease.
//! `intents.rs` covers the copies that go the other way.

use crate::topology::Fault;
use std::num::NonZeroU64;

use super::intents::{intent_key, is_lowered};
use super::job::Purpose;
use super::{Parent, State, Tasks};
use crate::protocol::{
    Command, Delete, Exptime, Fetch, Hit, Reply, Request, StoreCommand, StoreMode, VOID_GUARD_TOKEN,
};
use crate::router::outcome::{Outcome, line_of};
use crate::router::plan::ServerRef;
use crate::router::requester::TaskId;
use crate::router::stats::RouterCounter;

/// Only a meta get shows the time to live.
pub const READ_WITH_TTL: Command = Command::Get(Fetch { can_win: true, ..Fetch::PLAIN });

/// A copy of one item from server to server, and how far it has come.
pub struct ItemCopy {
    target: ServerRef,
    /// The last is the one in use, and the others have yet to be tried.
    sources: Vec<ServerRef>,
    checks_intents: bool,
    /// The copies to make next, each from a primary to its follower.
    later: Vec<(ServerRef, ServerRef)>,
    /// The item is deleted there at the end.
    drained: Option<ServerRef>,
    /// The first target could not take the item now, but may later.
    is_blocked: bool,
    /// Another step has got no answer.
    fault: Option<Fault>,
    /// The copies of `later` have begun.
    is_spreading: bool,
    step: Step,
}

#[derive(Clone, Copy)]
enum Step {
    CheckingTarget,
    CheckingSource,
    Leasing,
    /// The source's write intents are read a round trip before its item. One that is raised takes the
    /// token away.
    CheckingIntents {
        token: Option<NonZeroU64>,
        awaited: u8,
    },
    Reading {
        token: Option<NonZeroU64>,
    },
    Adding,
    Draining,
}

impl ItemCopy {
    /// A copy from a source that is known to have the item.
    pub fn new(source: ServerRef, target: ServerRef) -> Self {
        let sources = vec![source];
        let (later, drained) = Default::default();
        Self {
            target,
            sources,
            checks_intents: false,
            later,
            drained,
            is_blocked: false,
            fault: None,
            is_spreading: false,
            step: Step::Leasing,
        }
    }

    /// A copy from a source that probably lacks the item. No lease is taken unless the source has
    /// it.
    pub fn if_present(source: ServerRef, target: ServerRef) -> Self {
        Self { step: Step::CheckingSource, ..Self::new(source, target) }
    }

    /// A copy that is made only if the target lacks the item, from the first source that has it.
    pub fn if_missing(sources: &[ServerRef], target: ServerRef) -> Self {
        let sources = sources.iter().rev().cloned().collect();
        Self { sources, step: Step::CheckingTarget, ..Self::new(target.clone(), target) }
    }

    pub fn checking_intents(self, checks_intents: bool) -> Self {
        Self { checks_intents, ..self }
    }

    pub fn then_to(self, primary: &ServerRef, followers: Vec<ServerRef>) -> Self {
        Self { later: followers.into_iter().map(|it| (primary.clone(), it)).collect(), ..self }
    }

    /// The outcome of the delete is the copy's. If the copy is blocked, the item stays, and the outcome is `Exists`.
    pub fn draining(self, drained: Option<ServerRef>) -> Self {
        Self { drained, ..self }
    }

    fn note_failure(&mut self, outcome: &Outcome) {
        let Some(fault) = outcome.fault.filter(|_| outcome.is_unanswered()) else { return };
        let is_for_target =
            matches!(self.step, Step::CheckingTarget | Step::Leasing | Step::Adding);
        if is_for_target && !self.is_spreading && self.drained.is_some() {
            self.is_blocked = true;
        } else if !is_for_target || fault != Fault::Down {
            self.fault = Some(fault);
        }
    }
}

/// Whether it is a value, and not one of the states that meta commands give an item.
pub fn is_current(hit: &Hit) -> bool {
    let is_placeholder = (hit.was_won || hit.wins) && hit.value.is_empty();
    !hit.is_outdated && !is_placeholder
}

impl<T> Tasks<T> {
    /// Starts a copy of the key of the task `of`.
    pub(super) fn spawn_copy(&mut self, of: TaskId, copy: ItemCopy, parent: Parent) {
        let job = &self.jobs[self.tasks[of.0].job.0];
        let (key, prefix_bytes) = (job.request(Command::GET).key.to_vec(), job.prefix_bytes);
        self.start_copy(&key, prefix_bytes, copy, parent);
    }

    pub fn start_copy(&mut self, key: &[u8], prefix_bytes: usize, copy: ItemCopy, parent: Parent) {
        let (plan, route, step) = (&copy.target.plan, copy.target.route, copy.step);
        let job = self.add_job(plan, None, 0, &Request::keyed(Command::GET, key), prefix_bytes);
        self.jobs[job.0].purpose = Purpose::Internal;
        let id = self.add_task(job, route, Command::GET, parent);
        self.take_copy_step(id, Box::new(copy), step);
    }

    pub(super) fn continue_copy(&mut self, id: TaskId, mut copy: Box<ItemCopy>, outcome: &Outcome) {
        let is_miss = outcome.reply == Reply::Miss && outcome.fault.is_none();
        copy.note_failure(outcome);
        match (copy.step, outcome.reply) {
            (Step::CheckingTarget, _) if is_miss => {
                self.take_copy_step(id, copy, Step::CheckingSource)
            }
            (Step::CheckingSource, Reply::Hit(_)) => self.take_copy_step(id, copy, Step::Leasing),
            (Step::CheckingSource, _) if copy.sources.len() > 1 => {
                copy.sources.pop();
                self.take_copy_step(id, copy, Step::CheckingSource);
            }
            (Step::Leasing, Reply::Number(token, _)) if token != VOID_GUARD_TOKEN => {
                let step = match (NonZeroU64::new(token), copy.checks_intents) {
                    (token, true) => Step::CheckingIntents { token, awaited: 2 },
                    (token, false) => Step::Reading { token },
                };
                self.take_copy_step(id, copy, step);
            }
            (Step::CheckingIntents { token, awaited }, _) => {
                let token = token.filter(|_| is_lowered(outcome));
                if awaited > 1 {
                    copy.step = Step::CheckingIntents { token, awaited: awaited - 1 };
                    self.tasks[id.0].state = State::Copying(copy);
                } else {
                    copy.is_blocked = token.is_none();
                    self.take_copy_step(id, copy, Step::Reading { token });
                }
            }
            (Step::Reading { token }, Reply::Hit(hit)) => self.add_copy(id, copy, token, &hit),
            (Step::Adding, reply) => {
                if matches!(reply, Reply::Stored { .. }) {
                    self.answers.stats.count(RouterCounter::Copies);
                }
                self.end_copy(id, copy);
            }
            (Step::Draining, _) => self.finish(id, outcome),
            _ => self.end_copy(id, copy),
        }
    }

    fn take_copy_step(&mut self, id: TaskId, mut copy: Box<ItemCopy>, step: Step) {
        let Some(source) = copy.sources.last() else { return self.finish(id, &Outcome::MISS) };
        let (server_ref, command) = match step {
            Step::CheckingTarget | Step::Adding => (&copy.target, Command::GET),
            Step::CheckingSource => (source, Command::GET),
            Step::Leasing => (&copy.target, Command::Guard { is_forced: true, is_for_add: false }),
            Step::CheckingIntents { .. } => {
                for intent in [intent_key(b""), intent_key(self.jobs[self.tasks[id.0].job.0].key())]
                {
                    let get = Request::keyed(Command::GET, &intent);
                    self.send(source, &get, 0, Purpose::Internal, Parent::Task { id, slot: 0 });
                }
                copy.step = step;
                return self.tasks[id.0].state = State::Copying(copy);
            }
            Step::Reading { .. } => (source, READ_WITH_TTL),
            Step::Draining => (copy.drained.as_ref().unwrap_or(source), Command::delete(0)),
        };
        self.send_for(
            id,
            server_ref,
            command,
            &[],
            Purpose::Internal,
            Parent::Task { id, slot: 0 },
        );
        copy.step = step;
        self.tasks[id.0].state = State::Copying(copy);
    }

    fn add_copy(
        &mut self,
        id: TaskId,
        mut copy: Box<ItemCopy>,
        token: Option<NonZeroU64>,
        hit: &Hit,
    ) {
        // The read has claimed the right to refresh the item, which belongs to a client.
        if let Some(source) = copy.sources.last().filter(|_| hit.wins && hit.is_outdated) {
            let again = Delete { invalidates: true, compare: Some(hit.cas), ..Delete::default() };
            self.send_for(
                id,
                source,
                Command::Delete(again),
                &[],
                Purpose::Internal,
                Parent::Nobody,
            );
        }
        // Servers count whole seconds, and a copy must not outlive its original.
        let ttl = hit.ttl.map(|seconds| seconds.saturating_sub(1));
        let key = self.jobs[self.tasks[id.0].job.0].key();
        let is_distrusted = self.rules.as_ref().is_some_and(|rules| rules.must_miss(key));
        if token.is_none() || ttl == Some(0) || !is_current(hit) || is_distrusted {
            return self.end_copy(id, copy);
        }
        let now = self.now.as_secs() as u32;
        let exptime = ttl.map_or(Exptime::NEVER, |seconds| Exptime::after(seconds, now));
        let add = StoreCommand {
            guard: token,
            ..StoreCommand::new(StoreMode::Add, hit.flags, exptime, None)
        };
        let parent = Parent::Task { id, slot: 0 };
        self.send_for(id, &copy.target, Command::Store(add), hit.value, Purpose::Internal, parent);
        copy.step = Step::Adding;
        self.tasks[id.0].state = State::Copying(copy);
    }

    fn end_copy(&mut self, id: TaskId, mut copy: Box<ItemCopy>) {
        if copy.is_blocked && copy.drained.is_some() {
            self.finish(id, &Outcome { reply: Reply::Exists, fault: None })
        } else if let Some(fault) = copy.fault {
            self.finish(id, &Outcome { reply: Reply::Error(line_of(fault)), fault: Some(fault) })
        } else if let Some((primary, follower)) = copy.later.pop() {
            copy.is_spreading = true;
            (copy.sources, copy.target, copy.checks_intents) = (vec![primary], follower, false);
            self.take_copy_step(id, copy, Step::CheckingTarget)
        } else if copy.drained.is_some() {
            self.take_copy_step(id, copy, Step::Draining)
        } else {
            self.finish(id, &Outcome::MISS)
        }
    }
}
