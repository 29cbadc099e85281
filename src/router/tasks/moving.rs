//! A request for a key whose homes differ between the layouts of a move.
//!
//! The item is first copied from a source layout, if the serving one lacks it. A change then deletes
//! the key in the other layouts both before and after it is made, since other routers may be
//! copying in either direction.

use std::mem;
use std::sync::Arc;

use super::copying::ItemCopy;
use super::intents::Intents;
use super::job::{Job, JobId, Purpose};
use super::replicas::depends_on_item;
use super::{Parent, State, Task, Tasks};
use crate::protocol::{Command, Request};
use crate::router::outcome::{Outcome, OwnedOutcome};
use crate::router::plan::{RoutePlan, ServerRef};
use crate::router::requester::TaskId;
use crate::topology::{FullKey, Operation, RouteId};

/// A request for a key that is moving, and how far it has come.
pub struct MovedKey {
    /// The key's homes in other layouts, but not in the serving one. Empty for a read.
    elsewhere: Vec<ServerRef>,
    /// The same for the homes that have it under another name. Those items are never copied.
    rewritten: Vec<(ServerRef, FullKey)>,
    intents: Intents,
    step: Step,
    awaited: usize,
}

enum Step {
    Copying,
    /// After a second change of the pools, copies may go both ways at once.
    RaisingIntents,
    DeletingBefore,
    Serving,
    /// Holds the outcome for the client.
    DeletingAfter(Box<OwnedOutcome>),
}

fn homes(plan: &Arc<RoutePlan>, key: &[u8], now: u32) -> Vec<ServerRef> {
    let (prefix_bytes, targets) = plan.topology().targets(key);
    plan.server_refs(plan.topology().homes(targets.routes(), &key[prefix_bytes..], Some(now)))
}

fn rewritten_homes(plan: &Arc<RoutePlan>, key: &[u8], now: u32) -> Vec<(ServerRef, FullKey)> {
    let (prefix_bytes, targets) = plan.topology().targets(key);
    let homes =
        plan.topology().rewritten_homes(targets.routes(), FullKey::new(key, prefix_bytes), now);
    let with_ref = |(route, key)| Some((plan.server_refs([route]).pop()?, key));
    homes.into_iter().filter_map(with_ref).collect()
}

/// The key's rewritten homes in the other layouts that the serving one lacks, and whether the
/// layouts differ in how many they have.
fn rewritten_elsewhere(
    plan: &Arc<RoutePlan>,
    key: &[u8],
    now: u32,
) -> (Vec<(ServerRef, FullKey)>, bool) {
    let (mut homes, mut differs) = (rewritten_homes(plan, key, now), false);
    let own = homes.len();
    for other in &plan.others {
        let others = rewritten_homes(other, key, now);
        differs |= others.len() != own;
        for (server, key) in others {
            if !homes.iter().any(|home| home.0.backend() == server.backend() && home.1 == key) {
                homes.push((server, key));
            }
        }
    }
    (homes.split_off(own), differs)
}

impl<T> Tasks<T> {
    /// Returns whether it has taken the job. If not, the move does not concern it.
    #[cold]
    pub(super) fn start_moved(&mut self, id: JobId, command: Command) -> bool {
        let (job, plan) = (&self.jobs[id.0], Arc::clone(&self.jobs[id.0].plan));
        let request = job.request(command);
        let operation = Operation::of(&request);
        // A router sees to the rest, at its own stage of the move.
        let is_direct =
            matches!(operation, Operation::Get | Operation::LeaseGet | Operation::Delete);
        if !is_direct && plan.topology().writes_through_routers() {
            return false;
        }
        let now = self.now.as_secs() as u32;
        let (own, mut elsewhere) = (homes(&plan, request.key, now), Vec::new());
        let (mut rewritten, mut differs) = rewritten_elsewhere(&plan, request.key, now);
        for other in &plan.others {
            let mut server_refs = homes(other, request.key, now);
            differs |= server_refs.len() != own.len();
            server_refs
                .retain(|server_ref| !server_ref.is_in(&own) && !server_ref.is_in(&elsewhere));
            elsewhere.extend(server_refs);
        }
        let first_home = |source| homes(source, request.key, now).into_iter().next();
        let mut sources = Vec::from_iter(plan.sources.iter().filter_map(first_home));
        sources.retain(|source| !source.is_in(&own) && depends_on_item(command));
        let is_too_early =
            self.now < plan.switches_until && command.is_change() && depends_on_item(command);
        if (plan.is_in_doubt || is_too_early)
            && (differs || !elsewhere.is_empty() || !rewritten.is_empty())
        {
            self.keep_waiting(id, command);
            return true;
        }
        if !command.is_change() || operation == Operation::LeaseSet {
            elsewhere.clear();
            rewritten.clear();
        }
        let target = own.into_iter().next().filter(|_| !sources.is_empty());
        if target.is_none() && elsewhere.is_empty() && rewritten.is_empty() {
            return false;
        }
        self.jobs[id.0].takes_steps = true;
        let task = self.add_task(id, RouteId(0), command, Parent::Client);
        let moved = Box::new(MovedKey {
            elsewhere,
            rewritten,
            intents: Intents::default(),
            step: Step::Copying,
            awaited: 1,
        });
        match target {
            Some(target) => {
                let copy =
                    ItemCopy::if_missing(&sources, target).checking_intents(plan.is_retargeted);
                self.spawn_copy(task, copy, Parent::Task { id: task, slot: 0 });
                self.tasks[task.0].state = State::Moving(moved);
            }
            None => self.continue_moved(task, moved, 0, &Outcome::MISS),
        }
        true
    }

    pub(super) fn continue_moved(
        &mut self,
        id: TaskId,
        mut moved: Box<MovedKey>,
        slot: usize,
        outcome: &Outcome,
    ) {
        moved.awaited -= 1;
        if let Step::RaisingIntents = moved.step {
            moved.intents.note(&moved.elsewhere[slot], outcome);
        }
        let parent = Parent::Task { id, slot: 0 };
        let needs_intents =
            !moved.elsewhere.is_empty() && self.jobs[self.tasks[id.0].job.0].plan.is_retargeted;
        match (&moved.step, moved.elsewhere.is_empty() && moved.rewritten.is_empty()) {
            _ if moved.awaited > 0 => {}
            (Step::Copying, _) if needs_intents => {
                self.raise_intents(id, &moved.elsewhere);
                (moved.step, moved.awaited) = (Step::RaisingIntents, moved.elsewhere.len());
            }
            (Step::Copying, false) | (Step::RaisingIntents, _) => {
                self.delete_elsewhere(id, &mut moved, Step::DeletingBefore)
            }
            (Step::Copying | Step::DeletingBefore, _) => {
                let Task { job, command, .. } = self.tasks[id.0];
                (moved.step, moved.awaited) = (Step::Serving, 1);
                self.enter_tree(job, command, parent);
            }
            (Step::Serving, true) => return self.finish(id, outcome),
            (Step::Serving, false) => {
                self.delete_elsewhere(id, &mut moved, Step::DeletingAfter(outcome.to_boxed()));
            }
            (Step::DeletingAfter(outcome), _) => {
                self.lower_intents(id, &mut moved.intents, Parent::Nobody);
                return self.finish(id, &outcome.get());
            }
        }
        self.tasks[id.0].state = State::Moving(moved);
    }

    /// Whether other routers may serve by a layout that has another first home for the task's key.
    pub(super) fn is_primary_disputed(&self, id: TaskId) -> bool {
        let job = &self.jobs[self.tasks[id.0].job.0];
        let (key, now) = (job.request(Command::GET).key, self.now.as_secs() as u32);
        let primary = |plan| homes(plan, key, now).first().map(ServerRef::backend);
        !job.plan.is_served_by_all
            && job.plan.others.iter().any(|other| primary(other) != primary(&job.plan))
    }

    /// A router's sessions keep their own requests in order, but a client has none.
    #[inline]
    pub(super) fn would_overtake(&self, job: &Job<T>) -> bool {
        self.shared_router.policy.is_in_client
            && self.waiting_jobs.iter().any(|(earlier, _)| self.jobs[earlier.0].key() == job.key())
    }

    pub(super) fn keep_waiting(&mut self, id: JobId, command: Command) {
        self.jobs[id.0].takes_steps = true;
        self.waiting_jobs.push((id, command));
    }

    pub fn has_waiting_jobs(&self) -> bool {
        !self.waiting_jobs.is_empty() || !self.waiting_writes.is_empty()
    }

    /// Starts the jobs that need wait no longer.
    pub fn resume_waiting_jobs(&mut self, plan: &Arc<RoutePlan>) {
        if self.waiting_jobs.is_empty()
            || plan.is_in_doubt
            || self.now < plan.switches_until
            || self.shared_router.must_changes_wait(self.now)
        {
            return;
        }
        for (id, command) in mem::take(&mut self.waiting_jobs) {
            self.jobs[id.0].plan = Arc::clone(plan);
            let (_, targets) = plan.topology().targets(self.jobs[id.0].request(command).key);
            self.route_job(id, command, &targets);
        }
    }

    fn delete_elsewhere(&mut self, id: TaskId, moved: &mut MovedKey, step: Step) {
        let delete = Command::delete(self.hold_off_seconds(id));
        for server_ref in &moved.elsewhere {
            self.send_for(
                id,
                server_ref,
                delete,
                &[],
                Purpose::Client,
                Parent::Task { id, slot: 0 },
            );
        }
        for (server, key) in &moved.rewritten {
            let (request, parent) =
                (Request::keyed(delete, &key.bytes), Parent::Task { id, slot: 0 });
            self.send(server, &request, key.prefix_bytes, Purpose::Client, parent);
        }
        (moved.step, moved.awaited) = (step, moved.elsewhere.len() + moved.rewritten.len());
    }
}
