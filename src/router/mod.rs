//! Sends requests on to other servers, and loses no delete.
//!
//! Each core has a [`Router`], and all share a [`Fleet`]. A router has no sockets
//! and no clock. In each turn, call
//!
//! 1. [`Router::begin_turn`] with the time;
//! 2. [`Router::submit`] and the `on_*` methods, for what has happened;
//! 3. [`Router::advance`], and hand out [`Router::take_answers`];
//! 4. [`Router::poll_action`] until it gives nothing. Then sleep until [`Router::deadline`].
//!
//! `tasks/` takes a request down the tree and its replies back up, and
//! `backends/` talks to the servers at the leaves.

mod admin;
mod answers;
mod backends;
mod direct;
mod fleet;
mod guard;
mod health;
mod ledger;
mod outcome;
mod spool;
mod tally;
mod tasks;
mod window;

#[cfg(test)]
mod tests;

use std::sync::Arc;
use std::time::Duration;

use crate::debt::Debt;
use crate::marker;
use crate::protocol::{Command, Failure, Reply, Request, Store, StoreMode};
use crate::topology::{Fault, Operation, Query, Route, Terms};
pub use admin::QUESTION_PREFIX;
use answers::Answers;
pub use answers::{Answer, Batch, GuardedMiss};
pub use backends::{Action, LinkId};
use backends::{Asker, BackendId, Backends, Fate};
use direct::DirectGets;
use fleet::Edition;
pub use fleet::{Fleet, Origin, Policy};
pub use guard::{KeyRules, Leases};
pub use health::Report;
pub use outcome::{KeptOutcome, Outcome};
pub use spool::SpoolDirectory;
pub use tally::{Count, Tally};
use tasks::{Departure, TaskId, Tasks};
use window::{Load, Window};

/// This often, buffers give up the room past [`LASTING_BUFFER_BYTES`] that a burst has left them.
const SHED_INTERVAL: Duration = Duration::from_secs(1);
const LASTING_BUFFER_BYTES: usize = 8 << 10;

/// An edition as one core uses it. A request keeps the plan that it started with.
struct Plan {
    edition: Arc<Edition>,
    /// By destination.
    backends: Vec<BackendId>,
    routes_adds_apart: bool,
}

/// Whether a later request for the same key may be submitted before this one is answered.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Order {
    /// It cannot be overtaken, unless it is a read that goes on after a failure or a miss.
    Kept,
    Unsure,
}

/// A ticket of type `T` comes back with each answer.
pub struct Router<T> {
    fleet: Arc<Fleet>,
    tally: Arc<Tally>,
    plan: Arc<Plan>,
    tasks: Tasks<T>,
    direct_gets: DirectGets<T>,
    backends: Backends,
    window: Window,
    /// The key rules make some gets miss.
    has_misses: bool,
    next_shedding: Duration,
}

impl<T> Router<T> {
    pub fn new(fleet: Arc<Fleet>, tally: Arc<Tally>) -> Self {
        let mut backends = Backends::new(Arc::clone(&fleet), Arc::clone(&tally));
        Self {
            plan: Arc::new(backends.adopt(fleet.edition())),
            tasks: Tasks::new(Answers::new(&fleet.policy, Arc::clone(&tally)), Arc::clone(&fleet)),
            direct_gets: DirectGets::new(),
            window: Window::new(fleet.policy.max_window, fleet.policy.is_window_fixed),
            has_misses: false,
            next_shedding: Duration::ZERO,
            backends,
            fleet,
            tally,
        }
    }

    /// `now` is the time since 1970, and never goes back.
    pub fn begin_turn(&mut self, now: Duration) {
        (self.tasks.now, self.backends.now) = (now, now);
        if self.fleet.edition_number() != self.plan.edition.number {
            self.plan = Arc::new(self.backends.adopt(self.fleet.edition()));
        }
    }

    /// Unless `has_misses`, the rules are asked only about misses and changes.
    pub fn set_key_rules(&mut self, rules: Option<Box<dyn KeyRules>>, has_misses: bool) {
        (self.tasks.rules, self.has_misses) = (rules, has_misses);
    }

    /// Whether the key rules guard it. A server may guard other keys too.
    pub fn guards(&self, key: &[u8]) -> bool {
        self.tasks.guards(self.without_routing_prefix(key))
    }

    pub fn allows_flush(&self) -> bool {
        self.fleet.policy.allows_flush
    }

    pub fn hides_get_errors(&self) -> bool {
        self.fleet.policy.hides_get_errors
    }

    #[inline]
    pub fn has_room(&self) -> bool {
        self.window.has_room()
    }

    /// A request about a key, which must be decoded, or a prefix delete or a flush.
    /// `client` is the same for all of one host's requests.
    #[inline]
    pub fn submit(&mut self, ticket: T, client: u64, request: &Request) -> Order {
        if let Some(question) = admin::question(request) {
            let text = admin::answer(question, &self.fleet, &self.plan.edition, self.tasks.now);
            self.tasks.answers.give_value(ticket, request, text.as_bytes());
            return Order::Kept;
        }
        if self.has_misses && self.must_miss(request) {
            self.miss_for_lag(ticket, request);
            return Order::Kept;
        }
        self.window.admit(request.value.len());
        if direct::suits(request) && self.send_directly(client, request) {
            self.direct_gets.add(ticket, client, request);
            self.settle();
            return Order::Kept;
        }
        let order = self.tasks.start(&self.plan, ticket, client, request, None);
        self.settle();
        order
    }

    /// In place of [`Self::submit`], for a `set` or `add` that follows a [`GuardedMiss`].
    pub fn submit_fill(&mut self, ticket: T, client: u64, fill: &Request, leases: Leases) -> Order {
        self.window.admit(fill.value.len());
        self.tasks.start(&self.plan, ticket, client, fill, Some(leases));
        self.settle();
        // It may be followed by a delete.
        Order::Unsure
    }

    pub fn on_received(&mut self, link: LinkId, bytes: &[u8]) {
        let Self { tasks, direct_gets, window, plan, .. } = self;
        self.backends.on_received(link, bytes, |asker, reply| {
            window.grow();
            let outcome = &Outcome { reply, fault: None };
            match asker {
                Asker::Task(task) if tasks.is_guarded(task) => tasks.finish_guarded(task, reply),
                Asker::Task(task) => tasks.finish(task, outcome),
                Asker::Direct(id) => {
                    let (ticket, client, get) = direct_gets.take(id);
                    if matches!(reply, Reply::Miss) && tasks.may_guard(get.key) {
                        tasks.guard_direct_miss(plan, ticket, client, &get);
                    } else {
                        tasks.answers.conclude(ticket, &get, outcome);
                    }
                }
            }
        });
        self.settle();
    }

    pub fn on_sent(&mut self, link: LinkId, buffer: Vec<u8>) {
        self.backends.on_sent(link, buffer);
    }

    /// The connection could not be made, or has closed or broken.
    pub fn on_ended(&mut self, link: LinkId, cause: &str) {
        self.backends.on_ended(link, cause);
        self.settle();
    }

    /// The reply of an [`Action::Exchange`] will not come whole.
    pub fn on_lost(&mut self, link: LinkId, failure: Failure) {
        self.backends.lose(link, failure);
        self.settle();
    }

    /// So that a large value is next asked for by TCP.
    pub fn note_size(&mut self, key: &[u8], bytes: usize) {
        self.backends.large_keys.note(key, bytes);
    }

    /// Acts on the time. Input must come first, or a pause of this process would count against the servers.
    pub fn advance(&mut self) {
        if self.backends.check_deadlines() {
            self.window.shrink();
        }
        self.tasks.start_due_sweeps();
        self.settle();
        self.window.recount(self.load());
        self.tally.set_window(self.window.size());
        if self.next_shedding <= self.backends.now {
            self.next_shedding = self.backends.now + SHED_INTERVAL;
            self.backends.shed_buffers();
            self.tasks.answers.shed_buffer();
        }
    }

    pub fn has_answers(&self) -> bool {
        !self.tasks.answers.is_empty()
    }

    /// `batch` must be empty. Its memory is used for the next answers.
    pub fn take_answers(&mut self, batch: &mut Batch<T>) {
        self.tasks.answers.swap(batch);
    }

    /// In a client, in place of the answers.
    pub fn take_outcomes(&mut self) -> Vec<(T, Box<KeptOutcome>)> {
        self.tasks.answers.outcomes.as_mut().map(std::mem::take).unwrap_or_default()
    }

    pub fn poll_action(&mut self) -> Option<Action> {
        self.backends.poll_action()
    }

    pub fn deadline(&self) -> Duration {
        self.backends.next_check.min(self.tasks.next_sweep())
    }

    /// Whether every request is finished, even those that no client waits for.
    pub fn is_idle(&self) -> bool {
        self.load().requests == 0 && !self.has_answers()
    }

    fn load(&self) -> Load {
        let load = self.tasks.load();
        Load { requests: load.requests + self.direct_gets.count(), ..load }
    }

    fn without_routing_prefix<'k>(&self, key: &'k [u8]) -> &'k [u8] {
        &key[self.plan.edition.topology.targets(key).0..]
    }

    fn must_miss(&self, request: &Request) -> bool {
        let key = self.without_routing_prefix(request.key);
        request.command.returns_value()
            && self.tasks.rules.as_ref().is_some_and(|it| it.must_miss(key))
    }

    /// No lease is taken, so no fill that needs one stores.
    #[cold]
    fn miss_for_lag(&mut self, ticket: T, get: &Request) {
        self.tally.count(Count::LagMisses);
        if get.command != Command::LeaseGet && self.guards(get.key) {
            self.tasks.answers.conclude_miss(ticket, get, &Outcome::MISS, Leases::default());
        } else {
            self.tasks.answers.conclude(ticket, get, &Outcome::MISS);
        }
    }

    /// Returns whether it has been sent, as the next of the direct gets.
    #[inline]
    fn send_directly(&mut self, client: u64, get: &Request) -> bool {
        let (topology, unix_time) = (&self.plan.edition.topology, self.tasks.now.as_secs() as u32);
        let query = Query {
            key: get.key,
            operation: Operation::of(get),
            unix_time,
            serial: self.tasks.next_serial(),
        };
        topology.sole_reader(&query, client).is_some_and(|index| {
            let (id, terms) = (self.direct_gets.next_id(), &topology.destinations[index].terms);
            self.backends.try_send(self.plan.backends[index], Asker::Direct(id), get, terms)
        })
    }

    /// Passes tasks between the tree and the servers until all wait for input or for time.
    #[inline]
    fn settle(&mut self) {
        loop {
            if let Some((asker, fate)) = self.backends.fates.pop_front() {
                self.meet(asker, fate);
            } else if let Some(task) = self.tasks.departures.pop_front() {
                self.depart(task);
            } else {
                return;
            }
        }
    }

    fn meet(&mut self, asker: Asker, fate: Fate) {
        let task = match asker {
            Asker::Task(task) => task,
            Asker::Direct(id) => {
                let (ticket, client, get) = self.direct_gets.take(id);
                let earlier = self.tasks.departures.len();
                self.tasks.start(&self.plan, ticket, client, &get, None);
                // After a reload its first leaf may be another server, which does no harm.
                let Some(task) = self.tasks.departures.remove(earlier) else { return };
                task
            }
        };
        match fate {
            Fate::Released => self.depart(task),
            Fate::Refused(failure) => {
                self.tasks.finish(task, &Outcome { reply: Reply::Failed(failure), fault: None });
            }
            Fate::Failed(fault) => self.fail(task, fault, outcome::line_of(fault)),
            Fate::Erred(line) => self.fail(task, Fault::Remote, &line),
        }
    }

    #[inline]
    fn depart(&mut self, task: TaskId) {
        let (plan, route) = self.tasks.place_of(task);
        let topology = &plan.edition.topology;
        match &topology[route] {
            Route::Server(index) if self.tasks.is_guarded(task) => {
                self.depart_guarded(
                    task,
                    plan.backends[*index],
                    &topology.destinations[*index].terms,
                );
            }
            Route::Server(index) => {
                let terms = &topology.destinations[*index].terms;
                let request = self.tasks.request_of(task, terms.keeps_routing_prefix);
                self.backends.send(plan.backends[*index], task, &request, terms);
            }
            Route::Error(line) => {
                let outcome =
                    Outcome { reply: Reply::Error(line.as_bytes()), fault: Some(Fault::Local) };
                self.tasks.finish(task, &outcome);
            }
            _ => {
                let reply = outcome::of_nothing(self.tasks.request_of(task, true).command);
                self.tasks.finish(task, &Outcome { reply, fault: None });
            }
        }
    }

    /// What is sent depends on the server, so that must have answered its greeting.
    fn depart_guarded(&mut self, task: TaskId, backend: BackendId, terms: &Terms) {
        let Request { key, command, .. } = self.tasks.request_of(task, terms.keeps_routing_prefix);
        let is_optional = matches!(command, Command::Guard { is_forced: false, .. });
        let gives_leases = match self.backends.gives_leases(backend, key) {
            // It is not worth waiting for.
            _ if is_optional && self.backends.is_up_and_guards_nothing(backend) => false,
            Some(gives_leases) => gives_leases,
            None => return self.backends.hold(backend, task, terms),
        };
        if let Departure::Send(command) = self.tasks.depart_guarded(task, gives_leases) {
            let request = self.tasks.request_of(task, terms.keeps_routing_prefix);
            self.backends.send(backend, task, &Request { command, ..request }, terms);
        }
    }

    /// A change that may not have been made leaves a debt, before anyone hears of it.
    #[cold]
    fn fail(&mut self, task: TaskId, fault: Fault, line: &[u8]) {
        let (plan, route) = self.tasks.place_of(task);
        let Route::Server(index) = plan.edition.topology[route] else {
            return self.depart(task);
        };
        let (backend, terms) =
            (plan.backends[index], &plan.edition.topology.destinations[index].terms);
        let request = self.tasks.request_of(task, terms.keeps_routing_prefix);
        let is_fill =
            matches!(request.command, Command::Store(Store { mode: StoreMode::LeaseSet, .. }));
        let was_sent = matches!(fault, Fault::Timeout | Fault::Remote);
        // A delete of a marker would take other writers' marks with it.
        let can_owe =
            request.command.is_change() && !terms.is_router && !marker::is_marker(request.key);
        if can_owe && (was_sent || !(is_fill || self.tasks.is_copy(task))) {
            let mut debt = Debt::of(&request, terms.flushes_for_prefix);
            if let Debt::Key { hold_off_seconds, .. } = &mut debt {
                *hold_off_seconds = self.tasks.hold_off_seconds(task);
            }
            self.tally.count(Count::Spooled);
            self.backends.owe(backend, debt);
        }
        let reply = match request.command {
            Command::Delete(_) => Reply::NotFound,
            Command::FlushAll(None) => Reply::Ok,
            Command::DeletePrefix
                if terms.flushes_for_prefix || self.backends.has_prefixes(backend) =>
            {
                Reply::Ok
            }
            _ if is_fill => Reply::NotStored,
            _ => Reply::Error(line),
        };
        self.tasks.finish(task, &Outcome { reply, fault: Some(fault) });
    }
}
