//! Flushes and prefix deletes, which go to every server that may have such keys.
//!
//! An item that is being copied between two servers could escape one round of them, so there is
//! another round for each kind of copy that may be under way. A warm-up's copies take no lease, so
//! its round waits until they have landed.

use std::mem;
use std::sync::Arc;
use std::time::Duration;

use super::job::{JobId, Purpose};
use super::marks::{mark_of, set_mark};
use super::warm_up::HOLD_OFF_SECONDS;
use super::{Parent, State, TaskId, Tasks};
use crate::protocol::{Command, Failure, Reply, Request};
use crate::router::outcome::{self, KeptOutcome, Outcome};
use crate::router::plan::{Place, Plan};
use crate::topology::{RouteId, Topology};

/// The slot of the marks, whose outcomes do not count.
const MARK: usize = 1;

pub struct WideDelete {
    servers: Vec<Place>,
    /// Those of them that need marks, as replicas do. They are marked first, and again after each flush.
    replicas: Vec<Place>,
    rounds_left: usize,
    /// The rounds to make once a warm-up's copies have landed.
    later_rounds: usize,
    awaited: usize,
    worst: Option<Box<KeptOutcome>>,
}

fn servers_for(topology: &Topology, request: &Request) -> Vec<RouteId> {
    match request.command {
        Command::FlushPool => topology.servers_of_pool(request.value).unwrap_or_default(),
        Command::DeletePrefix => {
            let (prefix_bytes, targets) = topology.targets(request.value);
            topology.servers_below(targets.routes(), &request.value[prefix_bytes..])
        }
        _ => topology.servers_below(&topology.all_roots(), b""),
    }
}

impl<T> Tasks<T> {
    #[cold]
    pub(super) fn start_wide(&mut self, job: JobId) {
        let plan = Arc::clone(&self.jobs[job.0].plan);
        let request = self.jobs[job.0].request(self.jobs[job.0].command);
        let (mut servers, mut replicas) = (Vec::new(), Vec::new());
        for plan in plan.all() {
            let mut places = plan.places(servers_for(plan.topology(), &request));
            places.retain(|place| !place.is_in(&servers));
            servers.extend(places);
            replicas.extend(plan.places(plan.topology().replicas()));
        }
        replicas.retain(|replica| replica.is_in(&servers));
        if plan.is_retargeted {
            replicas.clone_from(&servers);
        }
        let is_pool = request.command == Command::FlushPool;
        let has_pool = |plan: &Arc<Plan>| plan.topology().servers_of_pool(request.value).is_some();
        let is_unknown = is_pool && !plan.all().any(has_pool);
        let command = if is_pool { Command::FlushAll(None) } else { request.command };
        let id = self.add_task(job, RouteId(0), command, Parent::Client);
        if servers.is_empty() {
            let reply = if is_unknown {
                Reply::Failed(Failure::NoSuchPool)
            } else {
                outcome::of_nothing(command)
            };
            return self.finish(id, &Outcome { reply, fault: None });
        }
        let rounds = 1 + usize::from(plan.is_moving()) + usize::from(!replicas.is_empty());
        let later_rounds = if plan.topology().has_warm_up() && !is_pool { rounds } else { 0 };
        let wide = WideDelete {
            servers,
            replicas,
            rounds_left: rounds,
            later_rounds,
            awaited: 0,
            worst: None,
        };
        self.begin_rounds(id, Box::new(wide));
    }

    pub(super) fn go_on_wide(
        &mut self,
        id: TaskId,
        mut wide: Box<WideDelete>,
        slot: usize,
        outcome: &Outcome,
    ) {
        wide.awaited -= 1;
        if slot != MARK && wide.worst.as_ref().is_none_or(|it| outcome.rank() > it.get().rank()) {
            wide.worst = Some(outcome.keep());
        }
        match (wide.awaited, wide.rounds_left, wide.later_rounds) {
            (1.., ..) => {}
            (0, 1.., _) => return self.send_round(id, wide),
            (0, 0, 1..) => {
                wide.rounds_left = mem::take(&mut wide.later_rounds);
                let landed_at = self.now + Duration::from_secs(HOLD_OFF_SECONDS.into());
                self.later_rounds.push_back((landed_at, id));
            }
            (0, 0, 0) => {
                return self.finish(id, &wide.worst.as_ref().map_or(*outcome, |it| it.get()));
            }
        }
        self.tasks[id.0].state = State::DeletingWidely(wide);
    }

    pub fn next_round_at(&self) -> Duration {
        self.later_rounds.front().map_or(Duration::MAX, |&(time, _)| time)
    }

    pub fn start_due_rounds(&mut self) {
        while let Some((_, id)) = self.later_rounds.pop_front_if(|(time, _)| *time <= self.now) {
            if let State::DeletingWidely(wide) = mem::take(&mut self.tasks[id.0].state) {
                self.begin_rounds(id, wide);
            }
        }
    }

    fn begin_rounds(&mut self, id: TaskId, wide: Box<WideDelete>) {
        if wide.replicas.is_empty() { self.send_round(id, wide) } else { self.mark_all(id, wide) }
    }

    fn send_round(&mut self, id: TaskId, mut wide: Box<WideDelete>) {
        let (command, job) = (self.tasks[id.0].command, &self.jobs[self.tasks[id.0].job.0]);
        let (prefix, prefix_bytes) = (job.request(command).value.to_vec(), job.prefix_bytes);
        let request = Request { value: &prefix, ..command.into() };
        for server in &wide.servers {
            self.send(
                server,
                &request,
                prefix_bytes,
                Purpose::Client,
                Parent::Task { id, slot: 0 },
            );
        }
        (wide.awaited, wide.rounds_left) = (wide.servers.len(), wide.rounds_left - 1);
        if wide.rounds_left > 0 {
            self.mark_all(id, wide);
        } else {
            self.tasks[id.0].state = State::DeletingWidely(wide);
        }
    }

    fn mark_all(&mut self, id: TaskId, mut wide: Box<WideDelete>) {
        for replica in &wide.replicas {
            let parent = Parent::Task { id, slot: MARK };
            self.send(replica, &set_mark(&mark_of(b"")), 0, Purpose::Mark, parent);
        }
        wide.awaited += wide.replicas.len();
        self.tasks[id.0].state = State::DeletingWidely(wide);
    }
}
