//! Timeouts and broken connections, and what they say about a server.

use std::mem;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::{BackendId, Backends, CHECK_INTERVAL, Link, LinkId, POLL_INTERVAL, Role, SendFailure};
use crate::protocol::Invalidation;
use crate::protocol::upstream::Opening;
use crate::router::health::Health;
use crate::router::requester::Requester;
use crate::router::traffic::ServerLoad;
use crate::topology::Fault;

/// A check that is later than this shows that the core itself has stood still.
const MAX_LATENESS: Duration = Duration::from_millis(5);

/// 256 KB a second.
const TIME_PER_BYTE: Duration = Duration::from_micros(4);
/// A poll may be an idle router's only request, so its timeout counts as this many more.
const EXTRA_TIMEOUTS_OF_A_POLL: usize = 2;

impl Backends {
    pub fn on_ended(&mut self, id: LinkId, cause: &str) {
        let link = &self.links[id.0];
        if let Some(opening) = link.codec.next_opening().filter(|_| link.is_connected)
            && self.reopen(id, opening)
        {
            return;
        }
        let link = &self.links[id.0];
        // The connection's end may be a reset on the way, after which the server still acts on what
        // it has.
        if link.role == Role::Serving && link.codec.tags().any(|sent| sent.is_change) {
            self.backends[link.backend.0].server.set_unseen_writes(true);
        }
        if matches!(link.role, Role::Serving | Role::Probing | Role::Listing(_)) {
            self.abandon(id, Fault::Remote, cause);
        }
        self.close(id);
    }

    /// Puts a new connection in the place of one that has not been greeted, and returns whether it has.
    fn reopen(&mut self, id: LinkId, opening: Opening) -> bool {
        let Link { backend, role, retries, is_connected, .. } = self.links[id.0];
        let (Some(options), Role::Serving | Role::Probing | Role::Listing(_)) =
            (self.backends[backend.0].options, role)
        else {
            return false;
        };
        self.close(id);
        let new = self.open_with(opening, backend, role, options.connect_timeout);
        self.links[new.0].retries = retries + u32::from(!is_connected);
        match role {
            Role::Serving => self.backends[backend.0].link = Some(new),
            Role::Probing => self.backends[backend.0].recovery.probe_by(new),
            _ => {}
        }
        true
    }

    pub fn mark_down(&mut self, id: BackendId, cause: &str) {
        self.backends[id.0].server.mark_down(cause);
        self.recover(id);
    }

    /// Adds to the server's backlog, and starts its recovery. Returns the number of the spool write
    /// after which the invalidation outlives this process.
    pub fn enqueue(&mut self, id: BackendId, invalidation: Invalidation) -> u64 {
        let write = self.backends[id.0].server.enqueue(invalidation);
        self.recover(id);
        write
    }

    /// Resets the draining connections of a server that is well, but cut off from this process.
    /// They must not deliver their writes when the path is back, since other routers go on reading
    /// from it.
    pub fn reset_draining_links(&mut self, id: BackendId) {
        let is_draining =
            |link: &Link| link.backend == id && matches!(link.role, Role::Draining { .. });
        let draining_links = self.links.iter().filter(|(_, link)| is_draining(link));
        for index in Vec::from_iter(draining_links.map(|(index, _)| index)) {
            self.backends[id.0].server.set_unseen_writes(true);
            self.close(LinkId(index));
        }
    }

    /// Returns whether a request has timed out.
    pub fn check_deadlines(&mut self) -> bool {
        if self.now < self.next_check {
            return false;
        }
        // Requests may not have left before the pause. Never twice in a row, or none might time out.
        let lateness = self.now - self.next_check;
        if lateness > MAX_LATENESS && self.next_check > self.no_timeouts_before {
            self.no_timeouts_before = self.now + lateness.min(CHECK_INTERVAL);
        }
        self.next_check = self.now + CHECK_INTERVAL;
        let mut has_timed_out = false;
        for id in self.links.iter().map(|(index, _)| LinkId(index)).collect::<Vec<_>>() {
            has_timed_out |= self.check_link(id);
        }
        for id in Vec::from_iter(self.backends.iter().map(|(index, _)| BackendId(index))) {
            self.recover(id);
            self.check_waiting(id);
            self.release_throttled(id);
            self.publish_load(id);
            self.forget_if_unused(id);
        }
        has_timed_out
    }

    fn check_link(&mut self, id: LinkId) -> bool {
        let link = &self.links[id.0];
        let (backend, role) = (&self.backends[link.backend.0], link.role);
        match (role, link.deadline().map(|deadline| deadline.max(self.no_timeouts_before))) {
            (Role::Draining { .. }, _) if backend.server.is_past_drain_deadline(self.now) => {
                let address = &backend.server.address;
                tracing::warn!(
                    "{address} has not closed an old connection; a write on it could yet arrive"
                );
                self.close(id);
            }
            (Role::Draining { .. }, _) | (Role::Serving, None) if backend.options.is_none() => {
                self.close(id)
            }
            (Role::Serving | Role::Probing | Role::Listing(_), Some(deadline))
                if deadline <= self.now =>
            {
                let fault = if link.is_connected { Fault::Timeout } else { Fault::ConnectTimeout };
                let may_retry = (role, fault) == (Role::Serving, Fault::ConnectTimeout)
                    && link.retries < self.policy.connect_retries;
                if may_retry && self.reopen(id, Opening::Stats) {
                    return false;
                }
                self.abandon(id, fault, "it does not answer in time");
                return role == Role::Serving;
            }
            (Role::Exchanging, Some(deadline)) if deadline <= self.now => {
                self.time_out_exchange(id);
                return true;
            }
            (
                Role::Serving | Role::Probing | Role::Exchanging | Role::Listing(_),
                Some(deadline),
            ) => self.check_by(deadline),
            _ => {}
        }
        false
    }

    fn check_waiting(&mut self, id: BackendId) {
        let backend = &self.backends[id.0];
        let is_connecting =
            backend.link.is_some_and(|link| self.links[link.0].codec.dialect().is_none());
        match backend.server.health() {
            _ if backend.waiting.is_empty() => {}
            Health::Resuming => self.check_by(self.now + POLL_INTERVAL),
            Health::Up if is_connecting => {}
            Health::Up | Health::Down => self.release(id),
        }
    }

    fn publish_load(&mut self, id: BackendId) {
        let backend = &mut self.backends[id.0];
        let codec = backend.link.map(|link| &self.links[link.0].codec);
        let load = ServerLoad {
            connections: codec.is_some_and(|codec| codec.dialect().is_some()).into(),
            pending: (backend.waiting.len() + backend.throttled.len()) as u64,
            in_flight: codec.map_or(0, |codec| codec.in_flight() as u64),
        };
        if load != backend.load {
            backend.server.traffic.change_load(mem::replace(&mut backend.load, load), load);
        }
    }

    /// Fails all that the link carries.
    pub(super) fn abandon(&mut self, id: LinkId, fault: Fault, cause: &str) {
        let link = &mut self.links[id.0];
        let (backend_id, is_greeted) = (link.backend, link.codec.dialect().is_some());
        let fault = if fault == Fault::Remote && !is_greeted { Fault::ConnectError } else { fault };
        match link.role {
            Role::Probing => return self.fail_probe(backend_id, fault, cause),
            Role::Listing(sweep) => {
                self.failures.push_back((Requester::Listing(sweep), SendFailure::Failed(fault)));
                return self.close(id);
            }
            _ => {}
        }
        let backend = &mut self.backends[backend_id.0];
        let codec = mem::take(&mut link.codec);
        let unsent = backend.waiting.drain(..).chain(backend.throttled.drain(..));
        let requesters = codec.tags().filter_map(|sent| sent.requester).chain(unsent);
        let (mut requests, mut polls) = (0, 0);
        for requester in requesters {
            *if matches!(requester, Requester::Poll(_)) { &mut polls } else { &mut requests } += 1;
            self.failures.push_back((requester, SendFailure::Failed(fault)));
        }
        backend.server.note_fault(fault, false);
        backend.server.traffic.note_unanswered(fault, requests);
        let has_writes = codec.tags().any(|sent| sent.is_change);
        if has_writes {
            backend.server.add_draining_link();
            (link.role, backend.link) = (Role::Draining { has_quit: false }, None);
        }
        match fault {
            // A router may start before its servers do, and then uses each as soon as it listens.
            _ if requests == 0 && !backend.server.was_reached.load(Relaxed) => {}
            Fault::Timeout => {
                let count = requests + polls.min(1) * (1 + EXTRA_TIMEOUTS_OF_A_POLL);
                backend.server.note_timeouts(count as u32, self.policy.timeouts_until_down);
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
        match self.codec.dialect() {
            None => Some(self.greeting_deadline),
            Some(_) => self.codec.tags().next().map(|oldest| oldest.deadline.max(self.busy_until)),
        }
    }

    /// Replies wait behind large values, and that is no fault of the server. So bytes that have
    /// passed earn time, at the rate of a slow network, but never more than one timeout.
    #[inline]
    pub(super) fn note_progress(&mut self, bytes: usize, timeout: Duration, now: Duration) {
        let earned = TIME_PER_BYTE * bytes.min(u32::MAX as usize) as u32;
        self.busy_until = (self.busy_until.max(now) + earned).min(now + timeout);
    }
}
