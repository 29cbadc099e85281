//! Between the tree and the servers: sends each leaf's request, and makes up for one that fails.

use std::mem;
use std::sync::Arc;

use super::Router;
use super::backends::{Asker, BackendId, Fate, OUTAGE_NOTICE_TIME};
use super::health::Health;
use super::outcome::{self, Outcome};
use super::stats::RouterCounter;
use super::tasks::{Departure, MissedChange, Purpose, TaskId};
use crate::protocol::{Command, Invalidation, Reply, Request, StoreCommand, StoreMode, marker};
use crate::topology::{Fault, Route, Terms};

impl<T> Router<T> {
    /// Passes tasks between the tree and the servers until all wait for input or for time.
    #[inline]
    pub(super) fn settle(&mut self) {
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
            Asker::Task(task) | Asker::Internal(task) | Asker::Poll(task) => task,
            Asker::Listing(sweep) => {
                let now = self.tasks.now;
                return self.mover.iter_mut().for_each(|mover| mover.on_listing_failed(sweep, now));
            }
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
            Fate::Failed(fault) => {
                if self.tasks.purpose_of(task) == Purpose::Mark {
                    let (plan, route) = self.tasks.place_of(task);
                    for server in plan.places([route]) {
                        self.backends.mark_down(server.backend(), "it has missed a change");
                    }
                }
                self.fail(task, fault, outcome::line_of(fault))
            }
            Fate::Erred(line) => self.fail(task, Fault::Remote, &line),
        }
    }

    #[inline]
    fn depart(&mut self, task: TaskId) {
        if let Some(missed) = self.tasks.take_missed_change(task) {
            return self.spool(task, missed);
        }
        let (plan, route) = self.tasks.place_of(task);
        let topology = plan.topology();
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
                self.backends.send(
                    plan.backends[*index],
                    self.tasks.asker_of(task),
                    &request,
                    terms,
                );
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
            None => {
                return self.backends.hold(backend, Asker::Task(task), command.is_change(), terms);
            }
        };
        if let Departure::Send(command) = self.tasks.depart_guarded(task, gives_leases) {
            let request = self.tasks.request_of(task, terms.keeps_routing_prefix);
            self.backends.send(backend, Asker::Task(task), &Request { command, ..request }, terms);
        }
    }

    /// A change that may not have been made is made up for with a delete, before anyone hears of it.
    #[cold]
    fn fail(&mut self, task: TaskId, fault: Fault, line: &[u8]) {
        let (plan, route) = self.tasks.place_of(task);
        let Some(server) = plan.places([route]).pop() else { return self.depart(task) };
        let (backend, terms) = (server.backend(), *server.terms());
        let request = self.tasks.request_of(task, terms.keeps_routing_prefix);
        let is_fill = matches!(
            request.command,
            Command::Store(StoreCommand { mode: StoreMode::LeaseSet, .. })
        );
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
        let outcome = Outcome { reply, fault: Some(fault) };
        let was_sent = matches!(fault, Fault::Timeout | Fault::Remote);
        let matters = match self.tasks.purpose_of(task) {
            Purpose::Client | Purpose::Relayed => was_sent || !is_fill,
            Purpose::WarmUpCopy => was_sent,
            Purpose::Mark => true,
            Purpose::Internal | Purpose::Poll => false,
        };
        // A delete of a marker would take other writers' marks with it.
        let can_owe =
            request.command.is_change() && !terms.is_router && !marker::is_marker(request.key);
        if !matters || !can_owe {
            return self.tasks.finish(task, &outcome);
        }
        let mut debt = Invalidation::of(&request, terms.flushes_for_prefix);
        if let Invalidation::Key { hold_off_seconds, .. } = &mut debt {
            *hold_off_seconds = self.tasks.hold_off_seconds(task);
        }
        let mut missed = Box::new(MissedChange::new(server, debt.clone(), &outcome));
        if self.tasks.purpose_of(task) == Purpose::Mark {
            missed.debt = None;
        } else if was_sent {
            // The change could still arrive after a peer's delete, so only the spool makes up for it.
            self.record_debt(&mut missed);
        }
        let newest =
            self.plan.all().find(|it| Arc::ptr_eq(&it.layout, self.snapshot.layouts.target()));
        self.tasks.relay(task, missed, &debt, newest.unwrap_or(&self.plan));
    }

    /// Once the peers have answered.
    fn spool(&mut self, task: TaskId, mut missed: Box<MissedChange>) {
        if missed.is_delivered {
            self.backends.reset_stragglers(missed.server.backend());
        }
        self.record_debt(&mut missed);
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
        if self.tasks.purpose_of(task) == Purpose::Mark && !missed.is_delivered && is_back {
            // Other processes may not have noticed so short an outage, and may copy from the server.
            self.tasks.set_missed_mark(task, &missed.server);
        } else {
            self.tasks.finish(task, &missed.outcome.get());
        }
    }

    /// Whether a debt outlives this process, and no other process reads what it is to delete.
    fn is_safe(&self, task: TaskId, missed: &MissedChange) -> bool {
        if missed.spool_write.is_none() && self.tasks.purpose_of(task) != Purpose::Mark {
            return true;
        }
        let server = missed.server.server();
        missed.spool_write.is_none_or(|write| self.shared_router.spools.has_written(write))
            && (missed.is_delivered
                || missed.server.is_up()
                || !self.backends.is_in_use(missed.server.backend())
                || server.outage_age(self.tasks.now) >= OUTAGE_NOTICE_TIME)
    }

    fn record_debt(&mut self, missed: &mut MissedChange) {
        if let Some(debt) = missed.debt.take() {
            self.stats.count(RouterCounter::Spooled);
            missed.spool_write = Some(self.backends.owe(missed.server.backend(), debt));
        }
    }
}
