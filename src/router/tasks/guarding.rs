//! The two steps of a guarded fill. A miss is answered only once it has its leases, so the client
//! reads the database after that. The fill then goes where any `set` goes, and each leaf judges it.

use std::num::NonZeroU64;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::job::{Job, JobId};
use super::{Parent, State, Task, Tasks};
use crate::protocol::{Command, Reply, Request, StoreCommand, StoreMode, VOID_GUARD_TOKEN};
use crate::router::guard::Leases;
use crate::router::outcome::Outcome;
use crate::router::plan::RoutePlan;
use crate::router::requester::TaskId;
use crate::router::stats::RouterCounter;
use crate::topology::stable_hash;

/// What a leaf is to do about a lease, or with a fill.
pub enum GuardAction {
    Send(Command),
    Answered,
}

impl<T> Tasks<T> {
    /// Whether a get that has missed may need leases.
    #[inline]
    pub fn may_guard(&self, key: &[u8]) -> bool {
        !self.shared_router.policy.is_in_client
            && (self.guards(key) || self.shared_router.has_guarding_server.load(Relaxed))
    }

    #[inline]
    pub fn guards(&self, key: &[u8]) -> bool {
        self.rules.as_ref().is_some_and(|rules| rules.guards(key))
    }

    /// A change that is no fill spoils the fills under way.
    pub(super) fn note_change(&self, id: JobId) {
        let key = self.jobs[id.0].key();
        if key.is_empty() || self.guards(key) {
            self.shared_router.change_counts.note_change(key);
        }
    }

    /// Takes the leases for a direct get, which has had no job and so has no routing prefix.
    #[cold]
    pub fn guard_direct_miss(
        &mut self,
        plan: &Arc<RoutePlan>,
        ticket: T,
        client: u64,
        get: &Request,
    ) {
        let job = self.add_job(plan, Some(ticket), client, get, 0);
        self.take_leases(job);
    }

    /// Returns whether it has seen to the client's answer.
    #[inline]
    pub(super) fn guard_miss(&mut self, id: JobId, outcome: &Outcome) -> bool {
        let job = &self.jobs[id.0];
        if !matches!(job.command, Command::Get(_)) || matches!(outcome.reply, Reply::Hit(_)) {
            return false;
        }
        if outcome.reply == Reply::Miss && outcome.fault.is_none() {
            return self.may_guard(job.key()) && {
                self.take_leases(id);
                true
            };
        }
        // The client takes a failure for a miss, and the server may be back for its fill.
        let is_guarded = self.guards(job.key());
        let job = &mut self.jobs[id.0];
        job.ticket.take_if(|_| is_guarded).is_some_and(|ticket| {
            self.answers.conclude_miss(
                ticket,
                &job.request(job.command),
                outcome,
                Leases::default(),
            );
            true
        })
    }

    fn take_leases(&mut self, id: JobId) {
        let job = &self.jobs[id.0];
        let (plan, is_forced) = (Arc::clone(&job.plan), self.guards(job.key()));
        let (_, targets) = plan.topology().targets(job.request(job.command).key);
        self.jobs[id.0].leases = Some(Box::new(Leases { serial: job.serial, tokens: Vec::new() }));
        for &root in targets.routes() {
            self.spawn(id, root, Command::Guard { is_forced, is_for_add: false }, Parent::Nobody);
            if plan.routes_adds_apart {
                self.spawn(
                    id,
                    root,
                    Command::Guard { is_forced, is_for_add: true },
                    Parent::Nobody,
                );
            }
        }
    }

    /// The job's last task has ended, even in routes that wait for none.
    #[cold]
    pub(super) fn answer_guarded_miss(&mut self, ticket: T, job: &mut Job<T>) {
        let leases = job.leases.take().unwrap_or_default();
        let get = job.request(job.command);
        if self.guards(job.key()) || leases.tokens.iter().any(|(_, token)| token.is_some()) {
            self.answers.conclude_miss(ticket, &get, &Outcome::MISS, *leases);
        } else {
            self.answers.conclude(ticket, &get, &Outcome::MISS);
        }
    }

    #[inline]
    pub fn is_guarded(&self, id: TaskId) -> bool {
        let Task { job, command, .. } = &self.tasks[id.0];
        self.jobs[job.0].leases.is_some()
            && matches!(command, Command::Guard { .. } | Command::Store(_))
    }

    /// Decides what to send for a guarded leaf, whose server does or does not give leases.
    pub fn dispatch_guarded(&mut self, id: TaskId, gives_leases: bool) -> GuardAction {
        let Task { job, command, .. } = self.tasks[id.0];
        let own_token = || self.shared_router.change_counts.token(self.jobs[job.0].key(), self.now);
        let (store, token) = match command {
            Command::Guard { is_forced, .. } if !gives_leases => {
                self.note_lease(id, is_forced.then(own_token));
                return self.answer(id, Reply::Ok);
            }
            Command::Store(store) if let Some(token) = self.token_of_fill(id) => (store, token),
            _ => return GuardAction::Send(command),
        };
        if gives_leases {
            return GuardAction::Send(Command::Store(StoreCommand {
                guard: NonZeroU64::new(token),
                ..store
            }));
        }
        let is_stored = matches!(self.tasks[id.0].state, State::Dropping);
        if !is_stored && token == own_token() {
            self.tasks[id.0].state = State::Filling { token };
            return GuardAction::Send(command);
        }
        self.answers.stats.count(RouterCounter::GuardedFillsDropped);
        if store.mode == StoreMode::Add && !is_stored {
            return self.answer(id, Reply::NotStored);
        }
        // The fill may have been a real update, which the old value must not outlive.
        self.tasks[id.0].state = State::Dropping;
        GuardAction::Send(Command::delete(self.hold_off_seconds(id)))
    }

    /// Takes a server's reply to a guarded leaf.
    pub fn finish_guarded(&mut self, id: TaskId, mut reply: Reply) {
        let Task { job, command, ref state, .. } = self.tasks[id.0];
        let job = &self.jobs[job.0];
        match (command, state, reply) {
            (Command::Guard { .. }, _, Reply::Number(token, _)) => self.note_lease(id, Some(token)),
            (Command::Guard { .. }, _, Reply::NotFound) => self.note_lease(id, None),
            // Another core's delete has its own connection, and may have got there first.
            (_, &State::Filling { token }, Reply::Stored { .. })
                if token != self.shared_router.change_counts.token(job.key(), self.now) =>
            {
                self.tasks[id.0].state = State::Dropping;
                return self.ready.push_back(id);
            }
            (_, State::Dropping, Reply::Deleted | Reply::NotFound) => {
                reply = Reply::Stored { cas: 0, value_bytes: job.request(command).value.len() };
            }
            _ => {}
        }
        self.answer(id, reply);
    }

    fn answer(&mut self, id: TaskId, reply: Reply) -> GuardAction {
        self.finish(id, &Outcome { reply, fault: None });
        GuardAction::Answered
    }

    fn note_lease(&mut self, id: TaskId, token: Option<u64>) {
        let server = self.server_of(id);
        let mut job = self.tasks[id.0].job;
        while let Some(origin) = self.jobs[job.0].origin {
            job = origin;
        }
        if let Some(leases) = &mut self.jobs[job.0].leases {
            leases.tokens.reserve_exact(1);
            leases.tokens.push((server, token.and_then(NonZeroU64::new)));
        }
    }

    /// `None` if this leaf's server does not guard the key.
    fn token_of_fill(&self, id: TaskId) -> Option<u64> {
        let (server, leases) =
            (self.server_of(id), self.jobs[self.tasks[id.0].job.0].leases.as_ref()?);
        let lease = leases.tokens.iter().find(|(own, _)| *own == server);
        lease.map_or(Some(VOID_GUARD_TOKEN), |&(_, token)| token.map(u64::from))
    }

    /// What a lease is filed under. Rewritten keys may give one request several on one server.
    fn server_of(&self, id: TaskId) -> u64 {
        let Task { job, route, .. } = self.tasks[id.0];
        let job = &self.jobs[job.0];
        let layout = &job.plan.layout;
        let server = layout.topology.destination_of(route).map_or(0, |it| layout.servers[it].id);
        server ^ job.origin.map_or(0, |_| stable_hash(job.key()))
    }
}
