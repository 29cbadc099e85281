//! Flushes and prefix deletes, which go to every server that may have such keys.
//!
//! An item that is being copied between two servers could escape one round of them, so there is
//! another round for each kind of copy that may be under way. A warm-up's copies take no lease, so
//! its round waits until they have landed.

use std::mem;
use std::sync::Arc;
use std::time::Duration;

use super::intents::{intent_key, set_intent};
use super::job::{JobId, Purpose};
use super::{Parent, State, Tasks};
use crate::protocol::{Command, Failure, Reply, Request};
use crate::router::limits::HOLD_OFF_SECONDS;
use crate::router::outcome::{self, Outcome, OwnedOutcome};
use crate::router::plan::{RoutePlan, ServerRef};
use crate::router::requester::TaskId;
use crate::topology::{FullKey, RouteId, Topology};

/// The slot of the write intents, whose outcomes do not count.
const INTENT_SLOT: usize = 1;

/// A flush or a prefix delete, and the rounds that it has left.
pub struct BulkDelete {
    /// Each with the prefix that the keys have there.
    servers: Vec<(ServerRef, FullKey)>,
    /// The servers that need write intents, as replicas do. The intents are set first, and again
    /// after each flush.
    replicas: Vec<ServerRef>,
    rounds_left: usize,
    /// The rounds to make once a warm-up's copies have landed.
    later_rounds: usize,
    awaited: usize,
    worst: Option<Box<OwnedOutcome>>,
}

fn servers_for(topology: &Topology, request: &Request) -> Vec<(RouteId, FullKey)> {
    let servers = match request.command {
        Command::FlushPool => topology.servers_of_pool(request.value).unwrap_or_default(),
        Command::DeletePrefix => {
            let (prefix_bytes, targets) = topology.targets(request.value);
            let prefix = FullKey::new(request.value, prefix_bytes);
            return topology.stored_prefixes(targets.routes(), prefix);
        }
        _ => topology.servers_below(&topology.all_roots(), b""),
    };
    servers.into_iter().map(|server| (server, FullKey::default())).collect()
}

impl<T> Tasks<T> {
    #[cold]
    pub(super) fn start_bulk_delete(&mut self, job: JobId) {
        let plan = Arc::clone(&self.jobs[job.0].plan);
        let request = self.jobs[job.0].request(self.jobs[job.0].command);
        let (mut servers, mut replicas) = (Vec::<(ServerRef, FullKey)>::new(), Vec::new());
        for plan in plan.all() {
            let earlier = servers.len();
            for (route, prefix) in servers_for(plan.topology(), &request) {
                let Some(server) = plan.server_refs([route]).pop() else { continue };
                let is_same =
                    |it: &(ServerRef, _)| it.0.backend() == server.backend() && it.1 == prefix;
                if !servers[..earlier].iter().any(is_same) {
                    servers.push((server, prefix));
                }
            }
            replicas.extend(plan.server_refs(plan.topology().replicas()));
        }
        let reached = Vec::from_iter(servers.iter().map(|(server, _)| server.clone()));
        replicas.retain(|replica| replica.is_in(&reached));
        if plan.is_retargeted {
            replicas = reached;
        }
        let is_pool = request.command == Command::FlushPool;
        let has_pool =
            |plan: &Arc<RoutePlan>| plan.topology().servers_of_pool(request.value).is_some();
        let is_unknown = is_pool && !plan.all().any(has_pool);
        let command = if is_pool { Command::FlushAll(None) } else { request.command };
        let id = self.add_task(job, RouteId(0), command, Parent::Client);
        // A rewrite may leave nothing of the prefix, and only a flush may delete every key.
        if command == Command::DeletePrefix && servers.iter().any(|it| it.1.key().is_empty()) {
            let reply = Reply::Error(b"SERVER_ERROR the modified prefix is empty");
            return self.finish(id, &Outcome { reply, fault: None });
        }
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
        let bulk = BulkDelete {
            servers,
            replicas,
            rounds_left: rounds,
            later_rounds,
            awaited: 0,
            worst: None,
        };
        self.begin_rounds(id, Box::new(bulk));
    }

    pub(super) fn continue_bulk_delete(
        &mut self,
        id: TaskId,
        mut bulk: Box<BulkDelete>,
        slot: usize,
        outcome: &Outcome,
    ) {
        bulk.awaited -= 1;
        if slot != INTENT_SLOT
            && bulk.worst.as_ref().is_none_or(|it| outcome.rank() > it.get().rank())
        {
            bulk.worst = Some(outcome.to_boxed());
        }
        match (bulk.awaited, bulk.rounds_left, bulk.later_rounds) {
            (1.., ..) => {}
            (0, 1.., _) => return self.send_round(id, bulk),
            (0, 0, 1..) => {
                bulk.rounds_left = mem::take(&mut bulk.later_rounds);
                let landed_at = self.now + Duration::from_secs(HOLD_OFF_SECONDS.into());
                self.later_rounds.push_back((landed_at, id));
            }
            (0, 0, 0) => {
                return self.finish(id, &bulk.worst.as_ref().map_or(*outcome, |it| it.get()));
            }
        }
        self.tasks[id.0].state = State::BulkDeleting(bulk);
    }

    pub fn next_round_at(&self) -> Duration {
        self.later_rounds.front().map_or(Duration::MAX, |&(time, _)| time)
    }

    pub fn start_due_rounds(&mut self) {
        while let Some((_, id)) = self.later_rounds.pop_front_if(|(time, _)| *time <= self.now) {
            if let State::BulkDeleting(bulk) = mem::take(&mut self.tasks[id.0].state) {
                self.begin_rounds(id, bulk);
            }
        }
    }

    fn begin_rounds(&mut self, id: TaskId, bulk: Box<BulkDelete>) {
        if bulk.replicas.is_empty() {
            self.send_round(id, bulk)
        } else {
            self.set_intents(id, bulk)
        }
    }

    fn send_round(&mut self, id: TaskId, mut bulk: Box<BulkDelete>) {
        let (command, parent) = (self.tasks[id.0].command, Parent::Task { id, slot: 0 });
        let origin = self.jobs[self.tasks[id.0].job.0].request(command).meta_flags.to_vec();
        for (server, prefix) in &bulk.servers {
            let request = Request { value: &prefix.bytes, meta_flags: &origin, ..command.into() };
            self.send(server, &request, prefix.prefix_bytes, Purpose::Client, parent);
        }
        (bulk.awaited, bulk.rounds_left) = (bulk.servers.len(), bulk.rounds_left - 1);
        if bulk.rounds_left > 0 {
            self.set_intents(id, bulk);
        } else {
            self.tasks[id.0].state = State::BulkDeleting(bulk);
        }
    }

    fn set_intents(&mut self, id: TaskId, mut bulk: Box<BulkDelete>) {
        for replica in &bulk.replicas {
            let parent = Parent::Task { id, slot: INTENT_SLOT };
            self.send(replica, &set_intent(&intent_key(b"")), 0, Purpose::Intent, parent);
        }
        bulk.awaited += bulk.replicas.len();
        self.tasks[id.0].state = State::BulkDeleting(bulk);
    }
}
