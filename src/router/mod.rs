//! Sends requests on to other servers, and loses no delete.
//!
//! Each core has a [`Router`], and all share a [`SharedRouter`]. A router has no sockets
//! and no clock. In each turn, call
//!
//! 1. [`Router::begin_turn`] with the time;
//! 2. [`Router::submit`] and the `on_*` methods, for what has happened;
//! 3. [`Router::advance`], and hand out [`Router::take_answers`];
//! 4. [`Router::poll_action`] until it gives nothing. Then sleep until [`Router::deadline`].
//!
//! `tasks/` takes a request down the tree and its replies back up, and
//! `backends/` talks to the servers at the leaves. `mover/` moves keys when the servers change.

mod admin;
mod answers;
mod backends;
mod backlog;
mod catch_up;
mod direct;
mod dispatch;
mod guard;
mod health;
mod history;
mod layouts;
mod limits;
mod mover;
mod order;
mod outcome;
mod plan;
mod requester;
mod shared;
mod spool;
mod spool_writer;
mod stats;
mod tasks;
mod traffic;
mod window;

#[cfg(test)]
mod tests;

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use crate::base::output::SharedBuffer;
use crate::protocol::{Command, Failure, Fetch, Form, Reply, Request};
use crate::topology::{Operation, Query};
pub use admin::QUESTION_PREFIX;
pub use admin::{ConfigSources, MAX_SHOWN_BYTES};
use answers::Answers;
pub use answers::{GuardedMiss, RoutedAnswer, RoutedAnswers};
pub use backends::{Action, LinkId};
use backends::{Backends, POLL_INTERVAL};
pub use catch_up::{CatchUpRound, CatchUpTarget};
use direct::DirectGets;
pub use guard::{KeyRules, Leases};
pub use health::ServerReport;
pub use layouts::Stage;
use limits::{CONSENT_TIME, MOVE_POLL_INTERVAL};
use mover::Mover;
pub use order::Order;
pub use outcome::{Outcome, OwnedOutcome};
use plan::RoutePlan;
use requester::{Requester, TaskId};
use shared::ConfigSnapshot;
pub use shared::{ConfigOrigin, Membership, Policy, RequestLimits, ServerStatus, SharedRouter};
pub use spool::SpoolDirectory;
pub use stats::{RouterCounter, RouterStats, ServerRequests, Verdict};
use tasks::{MissedChange, RELAY_KEY, Tasks};
pub use traffic::ServerResult;
use window::{Load, Window};

/// In this time, a router notices that its file has changed.
const RELOAD_TIME: Duration = Duration::from_millis(500);
const RESERVED_REQUESTS: usize = 128;
/// This often, buffers give up the room past [`LASTING_BUFFER_BYTES`] that a burst has left them.
const SHED_INTERVAL: Duration = Duration::from_secs(1);

/// One core's router. A ticket of type `T` goes in with each request, and comes back with its
/// answer.
pub struct Router<T> {
    shared_router: Arc<SharedRouter>,
    stats: Arc<RouterStats>,
    snapshot: Arc<ConfigSnapshot>,
    plan: Arc<RoutePlan>,
    mover: Option<Mover>,
    /// Changes that are answered once their invalidations are safe.
    unspooled: Vec<(TaskId, Box<MissedChange>)>,
    tasks: Tasks<T>,
    direct_gets: DirectGets<T>,
    backends: Backends,
    window: Window,
    reserve: usize,
    /// The key rules make some gets miss.
    has_misses: bool,
    next_shedding: Duration,
}

impl<T> Router<T> {
    pub fn new(shared_router: Arc<SharedRouter>, stats: Arc<RouterStats>) -> Self {
        let mut backends = Backends::new(Arc::clone(&shared_router), Arc::clone(&stats));
        let snapshot = shared_router.snapshot();
        let plan = RoutePlan::adopt(&snapshot, &mut backends);
        Self {
            mover: None,
            unspooled: Vec::new(),
            snapshot,
            plan,
            tasks: Tasks::new(
                Answers::new(&shared_router.policy, Arc::clone(&stats)),
                Arc::clone(&shared_router),
            ),
            direct_gets: DirectGets::new(),
            window: Window::new(
                shared_router.policy.max_window,
                shared_router.policy.is_window_fixed,
            ),
            reserve: RESERVED_REQUESTS
                .min(shared_router.policy.max_window)
                .min(shared_router.policy.limits.per_client),
            has_misses: false,
            next_shedding: Duration::ZERO,
            backends,
            shared_router,
            stats,
        }
    }

    /// `now` is the time since 1970, and never goes back.
    pub fn begin_turn(&mut self, now: Duration) {
        let is_first_turn = self.tasks.now.is_zero();
        // Other routers take this one's silence for consent to a move. A client's runtime may sleep
        // at will.
        let has_stood_still =
            !is_first_turn && now > self.tasks.now + CONSENT_TIME - MOVE_POLL_INTERVAL;
        if has_stood_still && !self.shared_router.policy.is_in_client {
            self.shared_router.delay_changes(now + RELOAD_TIME);
        }
        (self.tasks.now, self.backends.now) = (now, now);
        self.adopt_snapshot();
        if is_first_turn && !self.shared_router.has_mover.swap(true, Relaxed) {
            self.mover =
                Some(Mover::new(0, &self.snapshot.layouts, &self.plan, &self.shared_router, now));
        }
    }

    /// Unless `has_misses`, the rules are asked only about misses and changes.
    pub fn set_key_rules(&mut self, rules: Option<Box<dyn KeyRules>>, has_misses: bool) {
        (self.tasks.rules, self.has_misses) = (rules, has_misses);
    }

    /// Whether the key rules guard the key. A server may guard other keys too.
    pub fn guards(&self, key: &[u8]) -> bool {
        self.tasks.guards(self.without_routing_prefix(key))
    }

    pub fn allows_flush(&self) -> bool {
        self.shared_router.policy.allows_flush
    }

    pub fn hides_get_errors(&self) -> bool {
        self.shared_router.policy.hides_get_errors
    }

    #[inline]
    pub fn has_room(&self) -> bool {
        self.window.has_room()
    }

    /// How many requests a client may have in flight even when there is no room. So the clients of
    /// a slow server, who fill the window, do not stop the others.
    pub fn reserve(&self) -> usize {
        self.reserve
    }

    /// How many requests a client may have in flight when there is room.
    pub fn client_limit(&self) -> usize {
        self.shared_router.policy.limits.per_client
    }

    /// Takes a request about a key, which must be decoded, or a prefix delete or a flush. `client`
    /// is the same for all of one host's requests.
    #[inline]
    pub fn submit(&mut self, ticket: T, client: u64, request: &Request) -> Order {
        if let Some(question) = admin::question(request) {
            let text = admin::answer(question, &self.shared_router, &self.snapshot, self.tasks.now);
            self.tasks.answers.give_value(ticket, request, text.as_bytes());
            return Order::Kept;
        }
        if self.has_misses && self.must_miss(request) {
            self.miss_for_lag(ticket, client, request);
            return Order::Kept;
        }
        self.window.admit(request.value.len());
        let is_calm = !self.plan.is_moving() && !self.tasks.has_waiting_jobs();
        if direct::suits(request)
            && is_calm
            && let Some(order) = self.send_directly(client, request)
        {
            self.direct_gets.add(ticket, client, request);
            self.run_until_blocked();
            return order;
        }
        self.backends.may_reorder = false;
        let order = if request.key == RELAY_KEY {
            self.tasks.start_relayed(&self.plan, ticket, request);
            Order::Kept
        } else {
            self.tasks.start(&self.plan, ticket, client, request, None)
        };
        self.run_until_blocked();
        if self.backends.may_reorder { Order::Unsure } else { order }
    }

    /// In place of [`Self::submit`], for a `set` or `add` that follows a [`GuardedMiss`].
    pub fn submit_fill(&mut self, ticket: T, client: u64, fill: &Request, leases: Leases) -> Order {
        self.window.admit(fill.value.len());
        self.tasks.start(&self.plan, ticket, client, fill, Some(leases));
        self.run_until_blocked();
        // The fill may be followed by a delete.
        Order::Unsure
    }

    pub fn on_received(&mut self, link: LinkId, bytes: &[u8]) {
        let Self { tasks, direct_gets, window, plan, mover, .. } = self;
        self.backends.on_received(link, bytes, |requester, reply| {
            window.grow();
            let outcome = &Outcome { reply, fault: None };
            match requester {
                Requester::Task(task) if tasks.is_guarded(task) => {
                    tasks.finish_guarded(task, reply)
                }
                Requester::Task(task) | Requester::Internal(task) | Requester::Poll(task) => {
                    tasks.finish(task, outcome)
                }
                Requester::Listing(sweep) => {
                    mover.iter_mut().for_each(|mover| mover.on_listed(sweep, reply, tasks.now))
                }
                Requester::Direct(id) => {
                    let (ticket, client, get) = direct_gets.take(id);
                    if matches!(reply, Reply::Miss) && id.is_for_replica {
                        tasks.start(plan, ticket, client, &get, None);
                    } else if matches!(reply, Reply::Miss) && tasks.may_guard(get.key) {
                        tasks.guard_direct_miss(plan, ticket, client, &get);
                    } else {
                        tasks.answers.conclude(ticket, &get, outcome);
                    }
                }
            }
        });
        self.run_until_blocked();
    }

    /// Until the next call, large values that lie in this buffer are passed on without a copy.
    #[inline]
    pub fn share_from(&mut self, buffer: SharedBuffer) {
        self.tasks.answers.shared = buffer;
    }

    /// The start of a reply with a large value, and the length of the whole. The host may append to it
    /// in place of calling [`Self::on_received`]. It must then call [`Self::note_direct_read`], or if
    /// the reply is whole, take it and give it to `on_received`.
    pub fn large_reply(&mut self, link: LinkId) -> Option<(&mut Vec<u8>, usize)> {
        self.backends.large_reply(link)
    }

    pub fn note_direct_read(&mut self, link: LinkId, bytes: usize) {
        self.backends.note_direct_read(link, bytes);
    }

    pub fn on_sent(&mut self, link: LinkId, buffer: Vec<u8>) {
        self.backends.on_sent(link, buffer);
    }

    /// The connection could not be made, or has closed or broken.
    pub fn on_ended(&mut self, link: LinkId, cause: &str) {
        self.backends.on_ended(link, cause);
        self.run_until_blocked();
    }

    /// The reply of an [`Action::Exchange`] will not come whole.
    pub fn on_lost(&mut self, link: LinkId, failure: Failure) {
        self.backends.fail_exchange(link, failure);
        self.run_until_blocked();
    }

    /// Notes a value's size, so that a large one is next asked for by TCP.
    pub fn note_size(&mut self, key: &[u8], bytes: usize) {
        self.backends.large_keys.note(key, bytes);
    }

    /// Acts on the time. Input must come first, or a pause of this process would count against the servers.
    pub fn advance(&mut self) {
        if self.backends.check_deadlines() {
            self.window.shrink();
        }
        self.tasks.start_due_rounds();
        self.tasks.resume_waiting_jobs(&self.plan);
        self.tasks.resume_waiting_writes();
        self.answer_spooled();
        self.run_until_blocked();
        if let Some(mover) = &mut self.mover {
            mover.advance(&self.shared_router, &mut self.tasks, &mut self.backends);
            self.adopt_snapshot();
            self.run_until_blocked();
        }
        let load = self.load();
        self.stats.set_load(load.requests, self.window.size());
        self.window.recount(load);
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
    pub fn take_answers(&mut self, batch: &mut RoutedAnswers<T>) {
        self.tasks.answers.swap(batch);
    }

    /// What a client calls in place of [`Self::take_answers`].
    pub fn take_outcomes(&mut self) -> Vec<(T, Box<OwnedOutcome>)> {
        self.tasks.answers.outcomes.as_mut().map(std::mem::take).unwrap_or_default()
    }

    pub fn poll_action(&mut self) -> Option<Action> {
        self.backends.poll_action()
    }

    pub fn deadline(&self) -> Duration {
        let (now, mover) = (self.tasks.now, self.mover.as_ref());
        let is_waiting = !self.unspooled.is_empty() || self.tasks.has_waiting_jobs();
        let own = if is_waiting { now + POLL_INTERVAL } else { Duration::MAX };
        let has_news = !self.tasks.mover_outcomes.is_empty();
        let movers = mover.map_or(Duration::MAX, |it| if has_news { now } else { it.deadline });
        self.backends.next_check.min(self.tasks.next_round_at()).min(own).min(movers)
    }

    /// Whether every request is finished, even those that no client waits for.
    pub fn is_idle(&self) -> bool {
        self.load().requests == 0 && !self.has_answers()
    }

    /// Stops the mover's work on keys before a halt, so that the router becomes idle.
    pub fn pause_moves(&mut self, is_paused: bool) {
        self.mover.iter_mut().for_each(|mover| mover.is_paused = is_paused);
    }

    #[inline]
    fn adopt_snapshot(&mut self) {
        if self.shared_router.snapshot_number() == self.snapshot.number {
            return;
        }
        self.snapshot = self.shared_router.snapshot();
        self.plan = RoutePlan::adopt(&self.snapshot, &mut self.backends);
        if let Some(mover) = &mut self.mover {
            mover.adopt(
                &self.snapshot.layouts,
                &self.plan,
                &self.shared_router,
                &mut self.backends,
            );
        }
    }

    fn load(&self) -> Load {
        let load = self.tasks.load();
        Load { requests: load.requests + self.direct_gets.count(), ..load }
    }

    fn without_routing_prefix<'k>(&self, key: &'k [u8]) -> &'k [u8] {
        &key[self.plan.topology().targets(key).0..]
    }

    fn must_miss(&self, request: &Request) -> bool {
        let key = self.without_routing_prefix(request.key);
        request.command.is_read() && self.tasks.rules.as_ref().is_some_and(|it| it.must_miss(key))
    }

    /// Answers a get with a miss while invalidation lags. No lease is taken, so no fill that needs
    /// one stores.
    #[cold]
    fn miss_for_lag(&mut self, ticket: T, client: u64, get: &Request) {
        self.stats.count(RouterCounter::LagMisses);
        // A touch may be meant as a delete, and the item will be read again once the lag is over.
        if let Command::Get(Fetch { touch: Some(exptime), .. }) = get.command {
            self.tasks.start_detached(
                &self.plan,
                client,
                &Request::keyed(Command::Touch(exptime), get.key),
            );
            self.run_until_blocked();
        }
        if get.command != Command::LeaseGet && self.guards(get.key) {
            self.tasks.answers.conclude_miss(ticket, get, &Outcome::MISS, Leases::default());
        } else {
            self.tasks.answers.conclude(ticket, get, &Outcome::MISS);
        }
    }

    /// `None` unless the get has been sent, as the next of the direct gets.
    #[inline]
    fn send_directly(&mut self, client: u64, get: &Request) -> Option<Order> {
        let (topology, unix_time) = (self.plan.topology(), self.tasks.now.as_secs() as u32);
        let query = Query {
            key: get.key,
            operation: Operation::of(get),
            unix_time,
            serial: self.tasks.next_serial(),
        };
        let (index, is_replica) = topology.sole_reader(&query, client)?;
        // Only the primary's CAS values count.
        if is_replica && !matches!(get.form, Form::Text { with_cas: false, .. }) {
            return None;
        }
        let (id, options) =
            (self.direct_gets.next_id(is_replica), &topology.destinations[index].options);
        let is_sent =
            self.backends.try_send(self.plan.backends[index], Requester::Direct(id), get, options);
        is_sent.then_some(if is_replica { Order::Unsure } else { Order::Kept })
    }
}
