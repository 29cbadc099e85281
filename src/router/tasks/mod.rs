//! Takes requests down the route tree, and their outcomes back up.
//!
//! A task is one request at one route. A route that only chooses costs none. A
//! route with several children spawns a task for each that it uses, and the file
//! that is named for it decides what their outcomes mean. A leaf's task goes to
//! `departures`, so no task finishes while its parent is still starting.

mod failover;
mod gather;
mod guarding;
mod warm_up;

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use slab::Slab;

use super::answers::Answers;
use super::fleet::Fleet;
use super::guard::{KeyRules, Leases};
use super::outcome::{self, KeptOutcome, Outcome};
use super::window::Load;
use super::{Order, Plan};
use crate::protocol::{Command, Failure, Form, Reply, Request};
use crate::topology::{Fault, Operation, Query, Route, RouteId, Targets, Verdict, nth_child};
pub use guarding::Departure;
pub use warm_up::HOLD_OFF_SECONDS;

/// A buffer that a value has grown past this is not kept for the next job.
const KEPT_BUFFER_BYTES: usize = 1024;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TaskId(usize);

#[derive(Clone, Copy)]
struct JobId(usize);

/// What the tasks of one request share.
struct Job<T> {
    /// Until it is answered.
    ticket: Option<T>,
    plan: Arc<Plan>,
    client: u64,
    serial: u64,
    command: Command,
    form: Form,
    /// The key, the meta flags and the value.
    bytes: Vec<u8>,
    flags_start: usize,
    value_start: usize,
    /// Of the routing prefix.
    prefix_bytes: usize,
    tasks: usize,
    /// It has come to a warm-up.
    is_warming_up: bool,
    /// It adds what another job has read on the warm side.
    is_copy: bool,
    /// Those that a miss has taken so far, or that a fill comes with.
    leases: Option<Box<Leases>>,
}

struct Task {
    job: JobId,
    route: RouteId,
    /// The job's, as the routes above have changed it.
    command: Command,
    parent: Parent,
    state: State,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Parent {
    Client,
    /// `slot` is the place of this child among those tried.
    Task {
        id: TaskId,
        slot: usize,
    },
    Nobody,
}

enum State {
    Leaf,
    /// A leaf whose fill is on its way to a server without leases.
    Filling {
        token: u64,
    },
    /// A leaf that deletes in place of such a fill, or after it.
    Dropping,
    Gathering(gather::Gathering),
    /// With the first child's destination, if that child is one server.
    FailingOver(Option<usize>),
    /// With the first miss.
    SeekingHit(Option<Box<KeptOutcome>>),
    WarmingUp(warm_up::Step),
    /// With the servers of the second sweep.
    Sweeping(Vec<RouteId>),
}

pub struct Tasks<T> {
    pub now: Duration,
    pub departures: VecDeque<TaskId>,
    pub answers: Answers<T>,
    pub rules: Option<Box<dyn KeyRules>>,
    fleet: Arc<Fleet>,
    jobs: Slab<Job<T>>,
    tasks: Slab<Task>,
    spare_buffers: Vec<Vec<u8>>,
    held_bytes: usize,
    serial: u64,
    failover_budgets: failover::Budgets,
    /// Each with its time.
    second_sweeps: VecDeque<(Duration, TaskId)>,
}

impl<T> Job<T> {
    #[inline]
    fn request(&self, command: Command) -> Request<'_> {
        let (key, meta_flags) = self.bytes[..self.value_start].split_at(self.flags_start);
        Request {
            command,
            form: self.form,
            key,
            value: &self.bytes[self.value_start..],
            meta_flags,
        }
    }

    /// Without its routing prefix.
    #[inline]
    fn key(&self) -> &[u8] {
        self.bytes[..self.flags_start].get(self.prefix_bytes..).unwrap_or_default()
    }

    #[inline]
    fn query(&self, command: Command, now: Duration) -> Query<'_> {
        let request = self.request(command);
        Query {
            key: self.key(),
            operation: Operation::of(&request),
            unix_time: now.as_secs() as u32,
            serial: self.serial,
        }
    }

    /// The child in this place of the client's order.
    fn child(&self, children: &[RouteId], by_client: bool, slot: usize) -> RouteId {
        nth_child(children, by_client.then_some(self.client), slot)
    }
}

impl<T> Tasks<T> {
    pub fn new(answers: Answers<T>, fleet: Arc<Fleet>) -> Self {
        Self {
            now: Duration::ZERO,
            departures: VecDeque::new(),
            answers,
            rules: None,
            fleet,
            jobs: Slab::new(),
            tasks: Slab::new(),
            spare_buffers: Vec::new(),
            held_bytes: 0,
            serial: 0,
            failover_budgets: failover::Budgets::default(),
            second_sweeps: VecDeque::new(),
        }
    }

    pub fn load(&self) -> Load {
        Load { requests: self.jobs.len(), bytes: self.held_bytes }
    }

    #[inline]
    pub fn next_serial(&mut self) -> u64 {
        self.serial += 1;
        self.serial
    }

    #[inline]
    pub fn start(
        &mut self,
        plan: &Arc<Plan>,
        ticket: T,
        client: u64,
        request: &Request,
        leases: Option<Leases>,
    ) -> Order {
        if matches!(request.command, Command::FlushPool) {
            return self.flush_pool(plan, ticket, request);
        }
        let subject = if request.key.is_empty() { request.value } else { request.key };
        let (prefix_bytes, targets) = plan.edition.topology.targets(subject);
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
        match targets {
            Targets::One(root) if !request.key.is_empty() => {
                self.spawn(job, root, command, Parent::Client);
            }
            _ => self.broadcast(job, targets.routes(), command),
        }
        // Other reads take a second step too rarely to make their key wait.
        let takes_steps =
            |job: &Job<T>| if command.is_change() { job.tasks > 1 } else { job.is_warming_up };
        if self.jobs.get(job.0).is_some_and(takes_steps) { Order::Unsure } else { Order::Kept }
    }

    #[inline]
    pub fn place_of(&self, id: TaskId) -> (Arc<Plan>, RouteId) {
        let task = &self.tasks[id.0];
        (Arc::clone(&self.jobs[task.job.0].plan), task.route)
    }

    /// As its server is to get it.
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
            Parent::Nobody => {}
        }
    }

    fn on_child(&mut self, id: TaskId, slot: usize, outcome: &Outcome) {
        match self.tasks[id.0].state {
            State::Gathering(_) => self.gather(id, slot, outcome),
            State::FailingOver(first) => self.fail_over(id, slot, first, outcome),
            State::SeekingHit(_) => self.seek_hit(id, slot, outcome),
            State::WarmingUp(step) => self.warm_up(id, step, outcome),
            State::Sweeping(_) => self.await_copies(id),
            State::Leaf | State::Filling { .. } | State::Dropping => {
                unreachable!("a leaf has no children")
            }
        }
    }

    /// Returns the destination, if the route leads straight to one.
    fn spawn(
        &mut self,
        job: JobId,
        mut route: RouteId,
        mut command: Command,
        parent: Parent,
    ) -> Option<usize> {
        let plan = Arc::clone(&self.jobs[job.0].plan);
        let (topology, now) = (&plan.edition.topology, self.now.as_secs() as u32);
        loop {
            route = topology.descend(route, &self.jobs[job.0].query(command, self.now));
            route = match &topology[route] {
                &Route::Retime { target, exptime, only_shortens } => {
                    command.retime(
                        |old| if only_shortens { old.earlier(exptime, now) } else { exptime },
                    );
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
                            self.spawn(job, shadow.target, command, Parent::Nobody);
                        }
                    }
                    *normal
                }
                _ => break,
            };
        }
        let id = self.add_task(job, route, command, parent);
        match &topology[route] {
            Route::Server(destination) => {
                self.departures.push_back(id);
                return Some(*destination);
            }
            Route::All { children, verdict, by_client } => {
                self.start_all(id, children, *verdict, *by_client)
            }
            Route::Failover(failover) => self.start_failover(id, failover),
            Route::UntilHit(children) => {
                self.tasks[id.0].state = State::SeekingHit(None);
                self.spawn_child(id, 0, children[0], command);
            }
            &Route::WarmUp { cold, warm, .. } => self.start_warm_up(id, cold, warm),
            _ => self.departures.push_back(id),
        }
        None
    }

    fn spawn_child(
        &mut self,
        id: TaskId,
        slot: usize,
        route: RouteId,
        command: Command,
    ) -> Option<usize> {
        self.spawn(self.tasks[id.0].job, route, command, Parent::Task { id, slot })
    }

    #[cold]
    fn flush_pool(&mut self, plan: &Arc<Plan>, ticket: T, request: &Request) -> Order {
        match plan.edition.topology.servers_of_pool(request.value).as_deref() {
            None => self.answers.give(ticket, request, &Reply::Failed(Failure::NoSuchPool)),
            Some([]) => self.answers.give(ticket, request, &Reply::Ok),
            Some(servers @ &[first, ..]) => {
                let job = self.add_job(plan, Some(ticket), 0, request, 0);
                self.note_change(job);
                let id = self.add_task(job, first, Command::FlushAll(None), Parent::Client);
                self.start_all(id, servers, Verdict::Worst, false);
            }
        }
        Order::Unsure
    }

    /// To several clusters, or to all the servers that may have a prefix.
    #[cold]
    fn broadcast(&mut self, job: JobId, roots: &[RouteId], command: Command) {
        let id = self.add_task(job, roots[0], command, Parent::Client);
        let (job, topology) = (&self.jobs[job.0], &self.jobs[job.0].plan.edition.topology);
        let (routes, verdict) = match command {
            Command::FlushAll(_) => {
                (topology.servers_below(&topology.all_roots(), b""), Verdict::Worst)
            }
            Command::DeletePrefix => {
                (topology.servers_below(roots, self.request_of(id, false).value), Verdict::Worst)
            }
            _ => {
                let verdict =
                    if command.is_change() { Verdict::Foremost } else { Verdict::Initial };
                (topology.descend_all(roots, &job.query(command, self.now)), verdict)
            }
        };
        if routes.is_empty() {
            return self.finish(id, &Outcome { reply: outcome::of_nothing(command), fault: None });
        }
        if verdict == Verdict::Worst && topology.has_warm_up() {
            return self.sweep_twice(id, routes);
        }
        self.start_all(id, &routes, verdict, false);
    }

    #[inline]
    fn add_job(
        &mut self,
        plan: &Arc<Plan>,
        ticket: Option<T>,
        client: u64,
        request: &Request,
        prefix_bytes: usize,
    ) -> JobId {
        let mut bytes = self.spare_buffers.pop().unwrap_or_default();
        bytes.extend_from_slice(request.key);
        bytes.extend_from_slice(request.meta_flags);
        let value_start = bytes.len();
        bytes.extend_from_slice(request.value);
        self.held_bytes += bytes.len();
        let serial = self.next_serial();
        JobId(self.jobs.insert(Job {
            ticket,
            plan: Arc::clone(plan),
            client,
            serial,
            command: request.command,
            form: request.form,
            bytes,
            flags_start: request.key.len(),
            value_start,
            prefix_bytes,
            tasks: 0,
            is_warming_up: false,
            is_copy: false,
            leases: None,
        }))
    }

    #[inline]
    fn add_task(&mut self, job: JobId, route: RouteId, command: Command, parent: Parent) -> TaskId {
        self.jobs[job.0].tasks += 1;
        TaskId(self.tasks.insert(Task { job, route, command, parent, state: State::Leaf }))
    }

    #[inline]
    fn release(&mut self, job: JobId) {
        self.jobs[job.0].tasks -= 1;
        if self.jobs[job.0].tasks == 0 {
            let mut job = self.jobs.remove(job.0);
            if let Some(ticket) = job.ticket.take() {
                self.answer_guarded_miss(ticket, &mut job);
            }
            let mut bytes = job.bytes;
            self.held_bytes -= bytes.len();
            if bytes.capacity() <= KEPT_BUFFER_BYTES {
                bytes.clear();
                self.spare_buffers.push(bytes);
            }
        }
    }
}
