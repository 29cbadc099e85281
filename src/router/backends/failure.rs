//! Timeouts and broken connections, and what they say about a server.

use std::mem;
use std::time::Duration;

use super::{Asker, BackendId, Backends, CHECK_INTERVAL, Fate, Link, LinkId, POLL_INTERVAL, Role};
use crate::debt::Debt;
use crate::router::health::Health;
use crate::topology::Fault;

/// A check that is later than this shows that the core itself has stood still.
const MAX_LATENESS: Duration = Duration::from_millis(5);

impl Backends {
    pub fn on_ended(&mut self, id: LinkId, cause: &str) {
        if matches!(self.links[id.0].role, Role::Serving | Role::Probing) {
            self.abandon(id, Fault::Remote, cause);
        }
        self.close(id);
    }

    pub fn owe(&mut self, id: BackendId, debt: Debt) {
        self.backends[id.0].server.owe(debt);
        self.recover(id);
    }

    /// Returns whether a request has timed out.
    pub fn check_deadlines(&mut self) -> bool {
        if self.now < self.next_check {
            return false;
        }
        // Requests may not have left before the pause. Never twice in a row, or none might time out.
        let lateness = self.now - self.next_check;
        if lateness > MAX_LATENESS && self.next_check > self.excused_until {
            self.excused_until = self.now + lateness.min(CHECK_INTERVAL);
        }
        self.next_check = self.now + CHECK_INTERVAL;
        let mut has_timed_out = false;
        for id in self.links.iter().map(|(index, _)| LinkId(index)).collect::<Vec<_>>() {
            has_timed_out |= self.check_link(id);
        }
        for id in (0..self.backends.len()).map(BackendId) {
            self.recover(id);
            self.check_waiting(id);
        }
        has_timed_out
    }

    fn check_link(&mut self, id: LinkId) -> bool {
        let link = &self.links[id.0];
        let (backend, role) = (&self.backends[link.backend.0], link.role);
        match (role, link.deadline().map(|deadline| deadline.max(self.excused_until))) {
            (Role::Straggling { .. }, _) if backend.server.has_given_up_stragglers(self.now) => {
                let address = &backend.server.address;
                tracing::warn!(
                    "{address} has not closed an old connection; a write on it could yet arrive"
                );
                self.close(id);
            }
            (Role::Straggling { .. }, _) | (Role::Serving, None) if backend.terms.is_none() => {
                self.close(id)
            }
            (Role::Serving | Role::Probing, Some(deadline)) if deadline <= self.now => {
                let fault = if link.is_connected { Fault::Timeout } else { Fault::ConnectTimeout };
                self.abandon(id, fault, "it does not answer in time");
                return role == Role::Serving;
            }
            (Role::Exchanging, Some(deadline)) if deadline <= self.now => {
                self.time_out_exchange(id);
                return true;
            }
            (Role::Serving | Role::Probing | Role::Exchanging, Some(deadline)) => {
                self.check_by(deadline)
            }
            _ => {}
        }
        false
    }

    fn check_waiting(&mut self, id: BackendId) {
        let backend = &self.backends[id.0];
        let is_connecting =
            backend.link.is_some_and(|link| self.links[link.0].pipeline.dialect().is_none());
        match backend.server.health() {
            _ if backend.waiting.is_empty() => {}
            Health::Resuming => self.check_by(self.now + POLL_INTERVAL),
            Health::Up if is_connecting => {}
            Health::Up | Health::Down => self.release(id),
        }
    }

    /// Fails all that the link carries.
    pub(super) fn abandon(&mut self, id: LinkId, fault: Fault, cause: &str) {
        let link = &mut self.links[id.0];
        let (backend_id, is_greeted) = (link.backend, link.pipeline.dialect().is_some());
        if link.role == Role::Probing {
            return self.fail_probe(backend_id, cause);
        }
        let backend = &mut self.backends[backend_id.0];
        let fault = if fault == Fault::Remote && !is_greeted { Fault::ConnectError } else { fault };
        let pipeline = mem::take(&mut link.pipeline);
        let before = self.fates.len();
        let waiting = backend.waiting.drain(..).map(Asker::Task);
        let askers = pipeline.tags().filter_map(|sent| sent.asker).chain(waiting);
        self.fates.extend(askers.map(|asker| (asker, Fate::Failed(fault))));
        let has_writes = pipeline.tags().any(|sent| sent.is_change);
        if has_writes {
            backend.server.add_straggler();
            (link.role, backend.link) = (Role::Straggling { has_quit: false }, None);
        }
        match fault {
            Fault::Timeout => {
                backend.server.note_timeouts(
                    (self.fates.len() - before) as u32,
                    self.policy.timeouts_until_down,
                );
            }
            Fault::ConnectError | Fault::ConnectTimeout => backend.server.mark_down(cause),
            _ => {}
        }
        if has_writes {
            self.list_unsent(id)
        } else {
            self.close(id)
        }
        self.recover(backend_id);
    }
}

impl Link {
    fn deadline(&self) -> Option<Duration> {
        match self.pipeline.dialect() {
            None => Some(self.greeting_deadline),
            Some(_) => self.pipeline.tags().next().map(|oldest| oldest.deadline),
        }
    }
}
