//! A cold cluster that fills itself from a warm one.
//!
//! A miss is read from the warm side and added to the cold, which then answers.
//! A change deletes on the warm side first. So a value that it outdates was read
//! before it reached the cold side, where its hold-off, or its item, refuses the add.
//! For the same reason the warm side may answer by itself when the cold side fails.

use std::time::Duration;

use super::copying::{READ_WITH_TTL, is_current};
use super::job::Purpose;
use super::{Parent, State, Task, Tasks};
use crate::protocol::{
    Command, Delete, Exptime, Fetch, Hit, Reply, Request, StoreCommand, StoreMode,
};
use crate::router::limits::HOLD_OFF_SECONDS;
use crate::router::outcome::Outcome;
use crate::router::requester::TaskId;
use crate::router::stats::RouterCounter;
use crate::topology::{Operation, Route, RouteId};

/// A slower copy might arrive after the hold-off that should have refused it.
const MAX_COPY_TIME: Duration = Duration::from_secs(1);

/// What a request at a warm-up is waiting for.
#[derive(Clone, Copy)]
pub enum Step {
    ReadingCold,
    ReadingWarm {
        since: Duration,
    },
    Adding,
    /// The cold side has failed, so the warm side is read for the client.
    Bypassing,
    Inspecting,
    DeletingWarm,
}

impl<T> Tasks<T> {
    pub(super) fn start_warm_up(&mut self, id: TaskId, cold: RouteId, warm: RouteId) {
        let job = &mut self.jobs[self.tasks[id.0].job.0];
        let topology = job.plan.topology();
        let [cold_homes, warm_homes] =
            [cold, warm].map(|side| topology.homes(&[side], job.key(), None));
        // Both sides have the one item, which a delete on the warm side would take from the cold.
        if let Some(address) = warm_homes.first().and_then(|&home| topology.address_of(home))
            && topology.includes(&cold_homes, address)
        {
            return self.leave_to(id, cold);
        }
        (job.is_warming_up, job.takes_steps) = (true, true);
        match self.tasks[id.0].command {
            command if claims_a_miss(command) => {
                self.take_step(id, Step::ReadingCold, cold, Command::GET)
            }
            command @ Command::Get(_) if !self.may_remove(command) => {
                self.take_step(id, Step::ReadingCold, cold, command)
            }
            Command::Store(StoreCommand { mode: StoreMode::LeaseSet, .. })
            | Command::Guard { .. } => self.leave_to(id, cold),
            Command::Inspect => self.take_step(id, Step::Inspecting, cold, Command::Inspect),
            command @ Command::Touch(_) if !self.may_remove(command) => self.leave_to(id, cold),
            _ => self.take_step(id, Step::DeletingWarm, warm, Command::delete(0)),
        }
    }

    pub(super) fn warm_up(&mut self, id: TaskId, step: Step, outcome: &Outcome) {
        let (plan, route) = self.route_of(id);
        let Route::WarmUp { cold, warm, exptime } = plan.topology()[route] else {
            unreachable!("the task is at a warm-up");
        };
        let Task { job, command, .. } = self.tasks[id.0];
        // A CAS value or a touch would be the wrong side's.
        let may_bypass = matches!(
            self.jobs[job.0].query(command, self.now).operation,
            Operation::Get | Operation::LeaseGet
        );
        let command = &mut self.tasks[id.0].command;
        match (step, outcome.reply) {
            (Step::ReadingCold | Step::Adding, reply)
                if may_bypass
                    && (outcome.fault.is_some()
                        || matches!((step, reply), (Step::Adding, Reply::Failed(_)))) =>
            {
                let read = if claims_a_miss(*command) { Command::GET } else { *command };
                self.take_step(id, Step::Bypassing, warm, read);
            }
            (Step::Bypassing | Step::Inspecting, Reply::Hit(_) | Reply::Listed(_)) => {
                self.finish(id, outcome)
            }
            (Step::Bypassing, _) if claims_a_miss(*command) => self.leave_to(id, cold),
            (Step::Bypassing, _) => self.finish(id, outcome),
            (Step::Inspecting, _) => self.leave_to(id, warm),
            (Step::DeletingWarm, _) => {
                if let Command::Delete(Delete { compare: None, hold_off_seconds, .. }) = *command {
                    *command = Command::delete(hold_off_seconds.max(HOLD_OFF_SECONDS));
                }
                self.leave_to(id, cold);
            }
            (Step::ReadingCold, Reply::Miss) => {
                self.take_step(id, Step::ReadingWarm { since: self.now }, warm, READ_WITH_TTL);
            }
            (Step::ReadingCold, Reply::Hit(_)) if claims_a_miss(*command) => {
                self.leave_to(id, cold)
            }
            (Step::ReadingCold, _) => self.finish(id, outcome),
            (Step::ReadingWarm { since }, Reply::Hit(hit))
                if is_current(&hit) && self.now < since + MAX_COPY_TIME =>
            {
                self.copy(id, cold, &hit, exptime);
            }
            (Step::Adding, Reply::Stored { .. }) => {
                self.answers.stats.count(RouterCounter::WarmUpCopies);
                self.leave_to(id, cold);
            }
            (Step::ReadingWarm { .. } | Step::Adding, reply) => {
                if reply == Reply::NotStored {
                    self.answers.stats.count(RouterCounter::WarmUpRefusals);
                }
                if claims_a_miss(*command) {
                    self.leave_to(id, cold)
                } else {
                    self.finish(id, &Outcome::MISS)
                }
            }
        }
    }

    /// The hold-off of a delete that stands in for this task's change, and so leaves no item to
    /// refuse a copy.
    pub fn hold_off_seconds(&self, id: TaskId) -> u32 {
        let Task { job, command, .. } = self.tasks[id.0];
        let least = if self.jobs[job.0].is_warming_up { HOLD_OFF_SECONDS } else { 0 };
        match command {
            Command::Delete(delete) => delete.hold_off_seconds.max(least),
            _ => least,
        }
    }

    pub fn is_copy(&self, id: TaskId) -> bool {
        self.purpose_of(id) == Purpose::WarmUpCopy
    }

    fn take_step(&mut self, id: TaskId, step: Step, route: RouteId, command: Command) {
        self.tasks[id.0].state = State::WarmingUp(step);
        self.spawn_child(id, 0, route, command);
    }

    fn copy(&mut self, id: TaskId, cold: RouteId, hit: &Hit, longest: Option<Exptime>) {
        let now = self.now.as_secs() as u32;
        let remaining = hit.ttl.map_or(Exptime::NEVER, |seconds| Exptime::after(seconds, now));
        let exptime = remaining.earlier(longest.unwrap_or(Exptime::NEVER), now);
        let add = Command::Store(StoreCommand::new(StoreMode::Add, hit.flags, exptime, None));
        let (plan, _) = self.route_of(id);
        let job = &self.jobs[self.tasks[id.0].job.0];
        let (key, client, prefix_bytes) =
            (job.request(add).key.to_vec(), job.client, job.prefix_bytes);
        let job = self.add_job(
            &plan,
            None,
            client,
            &Request { value: hit.value, ..Request::keyed(add, &key) },
            prefix_bytes,
        );
        (self.jobs[job.0].is_warming_up, self.jobs[job.0].purpose) = (true, Purpose::WarmUpCopy);
        self.tasks[id.0].state = State::WarmingUp(Step::Adding);
        self.spawn(job, cold, add, Parent::Task { id, slot: 0 });
    }
}

/// Such a command is kept back until any copy is made, or its lease would stand in the way.
fn claims_a_miss(command: Command) -> bool {
    matches!(command, Command::LeaseGet | Command::Get(Fetch { create: Some(_), .. }))
}
