//! Takes requests down the route tree, and their outcomes back up.
//!
//! A task is one request at one route. A route that only chooses costs none. A route with several
//! children spawns a task for each that it uses, and the file that is named for it decides what
//! their outcomes mean. A leaf's task goes to the `ready` queue, so no task finishes while its
//! parent is still starting. A step with another key, value or layout is a job of its own, whose
//! task reports to the same parent.

mod bulk_delete;
mod copying;
mod explaining;
mod failover;
mod gather;
mod guarding;
mod intents;
mod job;
mod moving;
mod relay;
mod replicas;
mod rewriting;
mod throttling;
mod warm_up;

use std::collections::VecDeque;
use std::mem;
use std::sync::Arc;
use std::time::Duration;

use slab::Slab;

use super::answers::Answers;
use super::guard::{KeyRules, Leases};
use super::order::Order;
use super::outcome::{Outcome, OwnedOutcome};
use super::plan::RoutePlan;
use super::requester::{MoverTag, Requester, TaskId};
use super::shared::SharedRouter;
use super::stats::RouterCounter;
use super::window::Load;
use crate::protocol::{Command, Failure, Reply, Request};
use crate::topology::{Fault, ReplyPolicy, Route, RouteId, Targets};
pub use copying::ItemCopy;
pub use guarding::GuardAction;
pub use job::Purpose;
use job::{Job, JobId};
pub use relay::{MissedChange, RELAY_KEY};

struct Task {
    job: JobId,
    route: RouteId,
    /// The job's command, as the routes above have changed it.
    command: Command,
    parent: Parent,
    /// It is a failover's later attempt or a shadow's copy, or lies below one.
    is_extra: bool,
    state: State,
}

/// Who gets a task's outcome.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Parent {
    Client,
    Mover(MoverTag),
    /// `slot` is the place of this child among those tried.
    Task {
        id: TaskId,
        slot: usize,
    },
    Nobody,
    /// Nobody either, and the task is an extra one.
    Shadow,
}

#[derive(Default)]
enum State {
    #[default]
    Leaf,
    /// A leaf whose fill is on its way to a server without leases.
    Filling {
        token: u64,
    },
    /// A leaf that deletes in place of such a fill, or after it.
    Dropping,
    Gathering(gather::Gathering),
    FailingOver(failover::Attempts),
    /// The task waits for the job that has its rewritten key.
    Rewriting,
    /// The task waits for a server whose hit rate is measured, or for its spare.
    Measuring,
    /// Holds the first miss.
    SeekingHit(Option<Box<OwnedOutcome>>),
    WarmingUp(warm_up::Step),
    BulkDeleting(Box<bulk_delete::BulkDelete>),
    Explaining(Box<explaining::Explaining>),
    ReadingReplicas(Box<replicas::ReplicaRead>),
    WritingReplicas(Box<replicas::ReplicaWrite>),
    Copying(Box<copying::ItemCopy>),
    Moving(Box<moving::MovedKey>),
    /// A leaf whose server has missed its change.
    Compensating(Box<MissedChange>),
    /// The task makes a delete for another router.
    Relaying {
        is_same_server: bool,
    },
}

/// All jobs and tasks that one core has under way.
pub struct Tasks<T> {
    pub now: Duration,
    pub ready: VecDeque<TaskId>,
    pub answers: Answers<T>,
    pub rules: Option<Box<dyn KeyRules>>,
    pub mover_outcomes: Vec<(MoverTag, Box<OwnedOutcome>)>,
    shared_router: Arc<SharedRouter>,
    jobs: Slab<Job<T>>,
    tasks: Slab<Task>,
    spare_buffers: Vec<Vec<u8>>,
    held_bytes: usize,
    serial: u64,
    failover_history: failover::History,
    throttles: throttling::Throttles,
    /// The deletes that are being spawned only remove copies which a change has outdated.
    is_deleting_copies: bool,
    /// The bulk deletes that wait for another round, each with its time.
    later_rounds: VecDeque<(Duration, TaskId)>,
    /// The jobs that wait until more is known about a move.
    waiting_jobs: Vec<(JobId, Command)>,
    waiting_writes: Vec<(TaskId, Box<replicas::ReplicaWrite>)>,
    /// The jobs that the mover has under way, which no client waits for.
    polls: usize,
}

impl<T> Tasks<T> {
    pub fn new(answers: Answers<T>, shared_router: Arc<SharedRouter>) -> Self {
        Self {
            now: Duration::ZERO,
            ready: VecDeque::new(),
            answers,
            rules: None,
            shared_router,
            jobs: Slab::new(),
            tasks: Slab::new(),
            spare_buffers: Vec::new(),
            held_bytes: 0,
            serial: 0,
            failover_history: failover::History::default(),
            throttles: throttling::Throttles::default(),
            is_deleting_copies: false,
            later_rounds: VecDeque::new(),
            waiting_jobs: Vec::new(),
            waiting_writes: Vec::new(),
            mover_outcomes: Vec::new(),
            polls: 0,
        }
    }

    pub fn load(&self) -> Load {
        Load { requests: self.jobs.len() - self.polls, bytes: self.held_bytes }
    }

    #[inline]
    pub fn next_serial(&mut self) -> u64 {
        self.serial += 1;
        self.serial
    }

    #[inline]
    pub fn start(
        &mut self,
        plan: &Arc<RoutePlan>,
        ticket: T,
        client: u64,
        request: &Request,
        leases: Option<Leases>,
    ) -> Order {
        let subject = match request.command {
            Command::DeletePrefix => request.value,
            _ => request.key,
        };
        let (prefix_bytes, targets) = plan.topology().targets(subject);
        let command = match request.command {
            _ if targets == Targets::None
                || (prefix_bytes > 0 && prefix_bytes == subject.len()) =>
            {
                let outcome =
                    Outcome { reply: Reply::Failed(Failure::NoRoute), fault: Some(Fault::Local) };
                self.answers.conclude(ticket, request, &outcome);
                return Order::Kept;
            }
            Command::StoreTooLarge { outdates: true } => Command::delete(0),
            Command::StoreTooLarge { outdates: false } => {
                self.answers.conclude(ticket, request, &Outcome::MISS);
                return Order::Kept;
            }
            command => command,
        };
        let job = self.add_job(plan, Some(ticket), client, request, prefix_bytes);
        match leases {
            Some(leases) => {
                let job = &mut self.jobs[job.0];
                (job.serial, job.leases) = (leases.serial, Some(Box::new(leases)));
            }
            None if command.is_change() && self.rules.is_some() => self.note_change(job),
            None => {}
        }
        self.route_job(job, command, &targets);
        // Other reads take a second step too rarely to make their key wait.
        let takes_steps = |job: &Job<T>| job.takes_steps || (command.is_change() && job.tasks > 1);
        if self.jobs.get(job.0).is_some_and(takes_steps) { Order::Unsure } else { Order::Kept }
    }

    /// Starts a request about a key, whose answer nobody waits for.
    pub fn start_detached(&mut self, plan: &Arc<RoutePlan>, client: u64, request: &Request) {
        let (prefix_bytes, targets) = plan.topology().targets(request.key);
        if targets != Targets::None && prefix_bytes < request.key.len() {
            let job = self.add_job(plan, None, client, request, prefix_bytes);
            self.route_job(job, request.command, &targets);
        }
    }

    #[inline]
    fn route_job(&mut self, id: JobId, command: Command, targets: &Targets) {
        let job = &self.jobs[id.0];
        match *targets {
            _ if command.is_change() && self.shared_router.must_changes_wait(self.now) => {
                self.keep_waiting(id, command)
            }
            _ if self.would_overtake(job) => self.keep_waiting(id, command),
            _ if matches!(command, Command::Explain) => self.start_explaining(id),
            _ if job.key().is_empty() => self.start_bulk_delete(id),
            _ if job.plan.is_moving() && self.start_moved(id, command) => {}
            Targets::One(root) => self.spawn(id, root, command, Parent::Client),
            _ => self.enter_tree(id, command, Parent::Client),
        }
    }

    #[inline]
    pub fn purpose_of(&self, id: TaskId) -> Purpose {
        self.jobs[self.tasks[id.0].job.0].purpose
    }

    #[inline]
    pub fn is_extra(&self, id: TaskId) -> bool {
        self.tasks[id.0].is_extra
    }

    #[inline]
    pub fn requester_of(&self, id: TaskId) -> Requester {
        match self.purpose_of(id) {
            Purpose::Internal | Purpose::Intent => Requester::Internal(id),
            Purpose::Poll => Requester::Poll(id),
            _ => Requester::Task(id),
        }
    }

    #[inline]
    pub fn route_of(&self, id: TaskId) -> (Arc<RoutePlan>, RouteId) {
        let task = &self.tasks[id.0];
        (Arc::clone(&self.jobs[task.job.0].plan), task.route)
    }

    /// The task's request, as its server is to get it.
    #[inline]
    pub fn request_of(&self, id: TaskId, keeps_routing_prefix: bool) -> Request<'_> {
        let task = &self.tasks[id.0];
        let job = &self.jobs[task.job.0];
        let mut request = job.request(task.command);
        if !keeps_routing_prefix {
            let subject =
                if request.key.is_empty() { &mut request.value } else { &mut request.key };
            *subject = &subject[job.prefix_bytes..];
        }
        request
    }

    #[inline]
    pub fn finish(&mut self, id: TaskId, outcome: &Outcome) {
        let Task { job, parent, .. } = self.tasks.remove(id.0);
        self.report(job, parent, outcome);
        self.release(job);
    }

    #[inline]
    fn report(&mut self, job: JobId, parent: Parent, outcome: &Outcome) {
        match parent {
            Parent::Client if self.guard_miss(job, outcome) => {}
            Parent::Client => {
                let job = &mut self.jobs[job.0];
                if let Some(ticket) = job.ticket.take() {
                    self.answers.conclude(ticket, &job.request(job.command), outcome);
                }
            }
            Parent::Task { id, slot } => self.on_child(id, slot, outcome),
            Parent::Mover(tag) => self.mover_outcomes.push((tag, outcome.to_boxed())),
            Parent::Nobody | Parent::Shadow => {}
        }
    }

    fn on_child(&mut self, id: TaskId, slot: usize, outcome: &Outcome) {
        match self.tasks[id.0].state {
            State::Gathering(_) => return self.gather(id, slot, outcome),
            State::FailingOver(_) => return self.fail_over(id, slot, outcome),
            State::Rewriting => return self.finish(id, outcome),
            State::Measuring => return self.finish_measured(id, slot, outcome),
            State::SeekingHit(_) => return self.seek_hit(id, slot, outcome),
            State::WarmingUp(step) => return self.warm_up(id, step, outcome),
            State::Relaying { is_same_server } => {
                return self.finish_relayed(id, is_same_server, outcome);
            }
            _ => {}
        }
        // Each of these puts its state back, unless it finishes.
        match mem::take(&mut self.tasks[id.0].state) {
            State::BulkDeleting(bulk) => self.continue_bulk_delete(id, bulk, slot, outcome),
            State::Explaining(it) => self.continue_explaining(id, it, slot, outcome),
            State::ReadingReplicas(read) => self.continue_read(id, read, outcome),
            State::WritingReplicas(write) => self.continue_write(id, write, slot, outcome),
            State::Copying(copy) => self.continue_copy(id, copy, outcome),
            State::Moving(moved) => self.continue_moved(id, moved, slot, outcome),
            State::Compensating(missed) => self.on_relayed(id, missed, slot, outcome.reply),
            _ => unreachable!("a leaf has no children"),
        }
    }

    fn spawn(&mut self, job: JobId, mut route: RouteId, mut command: Command, parent: Parent) {
        let plan = Arc::clone(&self.jobs[job.0].plan);
        let (topology, now) = (plan.topology(), self.now.as_secs() as u32);
        loop {
            route = topology.descend(route, &self.jobs[job.0].query(command, self.now));
            route = match &topology[route] {
                &Route::ModifyExptime { target, exptime, only_shortens } => {
                    command.modify_exptime(|old| {
                        if only_shortens { old.earlier(exptime, now) } else { exptime }
                    });
                    target
                }
                Route::Shadowed { normal, shadows } => {
                    // A miss need not wait for a shadow's lease.
                    let command = match command {
                        Command::Guard { is_for_add, .. } => {
                            Command::Guard { is_forced: false, is_for_add }
                        }
                        other => other,
                    };
                    for shadow in shadows {
                        if shadow.covers(self.jobs[job.0].query(command, self.now).key) {
                            self.spawn(job, shadow.target, command, Parent::Shadow);
                        }
                    }
                    *normal
                }
                _ => break,
            };
        }
        let id = self.add_task(job, route, command, parent);
        match &topology[route] {
            Route::All { children, reply_policy } => self.start_all(id, children, *reply_policy),
            Route::Replicas(replicas) => self.start_replicas(id, replicas),
            Route::Failover(failover) => self.start_failover(id, failover),
            Route::UntilHit(children) => {
                self.tasks[id.0].state = State::SeekingHit(None);
                self.spawn_child(id, 0, children[0], command);
            }
            &Route::WarmUp { cold, warm, .. } => self.start_warm_up(id, cold, warm),
            Route::Rewriting { .. } => self.start_rewriting(id),
            &Route::RateLimited { target, gets, sets } => self.limit_rate(id, target, gets, sets),
            Route::SlowWarmUp { server, spare, settings } => {
                self.start_slow_warm_up(id, *server, *spare, settings)
            }
            &Route::Server(destination) if parent != Parent::Client && command.is_change() => {
                self.start_one_of_changes(id, destination)
            }
            Route::DevNull => {
                self.answers.stats.count(RouterCounter::DevNullRequests);
                self.ready.push_back(id)
            }
            Route::Server(_) | Route::Null | Route::Error { .. } => self.ready.push_back(id),
            // The loop has passed through these. One with no child to pick acts as a null route.
            Route::Hash { .. }
            | Route::ByPrefix { .. }
            | Route::ByOperation { .. }
            | Route::Random { .. }
            | Route::ByTime { .. }
            | Route::ModifyExptime { .. }
            | Route::Shadowed { .. } => self.ready.push_back(id),
        }
    }

    fn spawn_child(&mut self, id: TaskId, slot: usize, route: RouteId, command: Command) {
        self.spawn(self.tasks[id.0].job, route, command, Parent::Task { id, slot });
    }

    /// Ends the task, and lets `route` answer in its place.
    fn leave_to(&mut self, id: TaskId, route: RouteId) {
        let Task { job, command, parent, .. } = self.tasks.remove(id.0);
        self.spawn(job, route, command, parent);
        self.release(job);
    }

    /// Starts the job at the root of each cluster that the key's routing prefix names.
    fn enter_tree(&mut self, job: JobId, command: Command, parent: Parent) {
        let plan = Arc::clone(&self.jobs[job.0].plan);
        let (_, targets) = plan.topology().targets(self.jobs[job.0].request(command).key);
        // A reload may have taken its cluster away since it started.
        let home = [plan.topology().home_root()];
        let roots = Some(targets.routes()).filter(|roots| !roots.is_empty()).unwrap_or(&home);
        let routes = plan.topology().descend_all(roots, &self.jobs[job.0].query(command, self.now));
        let reply_policy =
            if command.is_change() { ReplyPolicy::Foremost } else { ReplyPolicy::Initial };
        let id = self.add_task(job, roots[0], command, parent);
        self.start_all(id, &routes, reply_policy);
    }

    #[inline]
    fn add_task(&mut self, job: JobId, route: RouteId, command: Command, parent: Parent) -> TaskId {
        self.jobs[job.0].tasks += 1;
        let is_extra = match parent {
            Parent::Task { id, slot } => {
                let Task { is_extra, state, .. } = &self.tasks[id.0];
                let fails_over = matches!(
                    state,
                    State::FailingOver(_) | State::SeekingHit(_) | State::Measuring
                );
                *is_extra || (fails_over && slot > 0)
            }
            _ => parent == Parent::Shadow,
        };
        let task = Task { job, route, command, parent, is_extra, state: State::Leaf };
        TaskId(self.tasks.insert(task))
    }
}
