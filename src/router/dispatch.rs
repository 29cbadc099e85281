//! Between the tree and the servers: sends each leaf's request, and makes up for one that fails.

use std::mem;
use std::sync::Arc;

use super::Router;
use super::backends::{BackendId, OUTAGE_NOTICE_TIME, SendFailure};
use super::health::Health;
use super::outcome::{self, Outcome};
use super::requester::{Requester, TaskId};
use super::stats::RouterCounter;
use super::tasks::{GuardAction, MissedChange, Purpose};
use crate::base::output::SharedBuffer;
use crate::protocol::{Command, Invalidation, Reply, Request, StoreCommand, StoreMode, marker};
use crate::topology::{Fault, Route, ServerOptions};

impl<T> Router<T> {
    /// Passes tasks between the tree and the servers until all wait for input or for time.
    #[inline]
    pub(super) fn run_until_blocked(&mut self) {
        loop {
            if let Some((requester, failure)) = self.backends.failures.pop_front() {
                self.on_failure(requester, failure);
            } else if let Some(task) = self.tasks.ready.pop_front() {
                self.dispatch(task);
            } else {
                return;
            }
        }
    }

    fn on_failure(&mut self, requester: Requester, failure: SendFailure) {
        if let Some(fault) = failure.fault().filter(|_| requester.is_for_client()) {
            let is_extra = matches!(requester, Requester::Task(task) if self.tasks.is_extra(task));
            self.stats.count_fault(fault, is_extra);
        }
        let task = match requester {
            Requester::Task(task) | Requester::Internal(task) | Requester::Poll(task) => task,
            Requester::Listing(sweep) => {
                let now = self.tasks.now;
                return self.mover.iter_mut().for_each(|mover| mover.on_listing_failed(sweep, now));
            }
            Requester::Direct(id) => {
                let (ticket, client, get) = self.direct_gets.take(id);
                let earlier = self.tasks.ready.len();
                self.tasks.start(&self.plan, ticket, client, &get, None);
                // After a reload its first leaf may be another server, which does no harm.
                let Some(task) = self.tasks.ready.remove(earlier) else { return };
                task
            }
        };
        match failure {
            SendFailure::Retry => self.dispatch(task),
            SendFailure::Refused(failure) => {
                self.tasks.finish(task, &Outcome { reply: Reply::Failed(failure), fault: None });
            }
            SendFailure::Failed(fault) => {
                if self.tasks.purpose_of(task) == Purpose::Intent {
                    let (plan, route) = self.tasks.route_of(task);
                    for server in plan.server_refs([route]) {
                        self.backends.mark_down(server.backend(), "it has missed a change");
                    }
                }
                self.fail(task, fault, outcome::line_of(fault))
            }
            SendFailure::ErrorReply(line) => self.fail(task, Fault::Remote, &line),
        }
    }

    #[inline]
    fn dispatch(&mut self, task: TaskId) {
        if let Some(missed) = self.tasks.take_missed_change(task) {
            return self.spool(task, missed);
        }
        let (plan, route) = self.tasks.route_of(task);
        let topology = plan.topology();
        self.backends.shared = self.tasks.shared_value(task);
        match &topology[route] {
            Route::Server(index) if self.tasks.is_guarded(task) => {
                self.dispatch_guarded(
                    task,
                    plan.backends[*index],
                    &topology.destinations[*index].options,
                );
            }
            Route::Server(index) => {
                let options = &topology.destinations[*index].options;
                let request = self.tasks.request_of(task, options.keeps_routing_prefix);
                self.backends.send(
                    plan.backends[*index],
                    self.tasks.requester_of(task),
                    self.tasks.is_extra(task),
                    &request,
                    options,
                );
            }
            Route::Error { line, fault } => {
                let outcome = Outcome { reply: Reply::Error(line.as_bytes()), fault: *fault };
                self.tasks.finish(task, &outcome);
            }
            _ => {
                let reply = outcome::of_nothing(self.tasks.request_of(task, true).command);
                self.tasks.finish(task, &Outcome { reply, fault: None });
            }
        }
        self.backends.shared = SharedBuffer::default();
    }

    /// What is sent depends on the server, so the server must have answered its greeting.
    fn dispatch_guarded(&mut self, task: TaskId, backend: BackendId, options: &ServerOptions) {
        let Request { key, command, .. } =
            self.tasks.request_of(task, options.keeps_routing_prefix);
        let is_optional = matches!(command, Command::Guard { is_forced: false, .. });
        let gives_leases = match self.backends.gives_leases(backend, key) {
            // An optional lease is not worth waiting for the greeting.
            _ if is_optional && self.backends.is_up_and_guards_nothing(backend) => false,
            Some(gives_leases) => gives_leases,
            None => {
                return self.backends.hold(
                    backend,
                    Requester::Task(task),
                    command.is_change(),
                    options,
                );
            }
        };
        if let GuardAction::Send(command) = self.tasks.dispatch_guarded(task, gives_leases) {
            let request = self.tasks.request_of(task, options.keeps_routing_prefix);
            self.backends.send(
                backend,
                Requester::Task(task),
                self.tasks.is_extra(task),
                &Request { command, ..request },
                options,
            );
        }
    }

    /// A change that may not have been made is made up for with a delete, before anyone hears of it.
    #[cold]
    fn fail(&mut self, task: TaskId, fault: Fault, line: &[u8]) {
        let (plan, route) = self.tasks.route_of(task);
        let Some(server) = plan.server_refs([route]).pop() else { return self.dispatch(task) };
        let (backend, options) = (server.backend(), *server.options());
        let request = self.tasks.request_of(task, options.keeps_routing_prefix);
        let is_fill = matches!(
            request.command,
            Command::Store(StoreCommand { mode: StoreMode::LeaseSet, .. })
        );
        let reply = match request.command {
            Command::Delete(_) => Reply::NotFound,
            Command::FlushAll(None) => Reply::Ok,
            Command::DeletePrefix
                if options.flushes_for_prefix || self.backends.has_prefixes(backend) =>
            {
                Reply::Ok
            }
            _ if is_fill => Reply::NotStored,
            _ => Reply::Error(line),
        };
        let outcome = Outcome { reply, fault: Some(fault) };
        let was_sent = matches!(fault, Fault::Timeout | Fault::Remote);
        let matters = match self.tasks.purpose_of(task) {
            Purpose::Client | Purpose::Relayed => was_sent || !is_fill,
            Purpose::WarmUpCopy => was_sent,
            Purpose::Intent => true,
            Purpose::Internal | Purpose::Poll => false,
        };
        // A delete of a marker would take other writers' entries with it.
        let can_enqueue =
            request.command.is_change() && !options.is_router && !marker::is_marker(request.key);
        if !matters || !can_enqueue {
            return self.tasks.finish(task, &outcome);
        }
        let mut invalidation = Invalidation::of(&request, options.flushes_for_prefix);
        if let Invalidation::Key { hold_off_seconds, .. } = &mut invalidation {
            *hold_off_seconds = self.tasks.hold_off_seconds(task);
        }
        let mut missed = Box::new(MissedChange::new(server, invalidation.clone(), &outcome));
        if self.tasks.purpose_of(task) == Purpose::Intent {
            missed.invalidation = None;
        } else if was_sent {
            // The change could still arrive after a peer's delete, so only the spool makes up for it.
            self.enqueue_missed(&mut missed);
        }
        let newest =
            self.plan.all().find(|it| Arc::ptr_eq(&it.layout, self.snapshot.layouts.target()));
        self.tasks.relay(task, missed, &invalidation, newest.unwrap_or(&self.plan));
    }

    /// Spools a missed change, once the peers have answered.
    fn spool(&mut self, task: TaskId, mut missed: Box<MissedChange>) {
        if missed.is_delivered {
            self.backends.reset_draining_links(missed.server.backend());
        }
        self.enqueue_missed(&mut missed);
        if self.is_safe(task, &missed) {
            self.conclude(task, &missed);
        } else {
            self.unspooled.push((task, missed));
        }
    }

    pub(super) fn answer_spooled(&mut self) {
        let mut unspooled = mem::take(&mut self.unspooled);
        for (task, missed) in unspooled
            .extract_if(.., |(task, missed)| self.is_safe(*task, missed))
            .collect::<Vec<_>>()
        {
            self.conclude(task, &missed);
        }
        self.unspooled = unspooled;
    }

    fn conclude(&mut self, task: TaskId, missed: &MissedChange) {
        let is_back = missed.server.server().health() != Health::Down;
        if self.tasks.purpose_of(task) == Purpose::Intent && !missed.is_delivered && is_back {
            // Other processes may not have noticed so short an outage, and may copy from the server.
            self.tasks.set_missed_intent(task, &missed.server);
        } else {
            self.tasks.finish(task, &missed.outcome.get());
        }
    }

    /// Whether the invalidation outlives this process, and no other process reads what it is to
    /// delete.
    fn is_safe(&self, task: TaskId, missed: &MissedChange) -> bool {
        if missed.spool_write.is_none() && self.tasks.purpose_of(task) != Purpose::Intent {
            return true;
        }
        let server = missed.server.server();
        missed.spool_write.is_none_or(|write| self.shared_router.spools.has_written(write))
            && (missed.is_delivered
                || missed.server.is_up()
                || !self.backends.is_in_use(missed.server.backend())
                || server.outage_age(self.tasks.now) >= OUTAGE_NOTICE_TIME)
    }

    fn enqueue_missed(&mut self, missed: &mut MissedChange) {
        if let Some(invalidation) = missed.invalidation.take() {
            self.stats.count(RouterCounter::Spooled);
            missed.spool_write = Some(self.backends.enqueue(missed.server.backend(), invalidation));
        }
    }
}
