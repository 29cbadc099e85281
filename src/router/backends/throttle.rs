//! `--target-max-inflight-requests`: a queue before each server, for the requests past its limit.

use super::{BackendId, Backends, LinkId, SendFailure};
use crate::router::requester::Requester;
use crate::topology::Fault;

impl Backends {
    /// The router's own requests are never held back, since other routers wait for its polls.
    #[inline]
    pub(super) fn must_throttle(&self, link: LinkId, requester: Requester) -> bool {
        self.links[link.0].codec.in_flight() >= self.policy.limits.per_server
            && requester.is_for_client()
    }

    pub(super) fn throttle(&mut self, id: BackendId, requester: Requester) {
        let queue = &mut self.backends[id.0].throttled;
        if queue.len() < self.policy.limits.queued_per_server {
            queue.push_back(requester);
        } else {
            self.failures.push_back((requester, SendFailure::Failed(Fault::Local)));
        }
    }

    /// Has as many sent again as there is room for.
    #[inline]
    pub(super) fn release_throttled(&mut self, id: BackendId) {
        let backend = &mut self.backends[id.0];
        if backend.throttled.is_empty() {
            return;
        }
        let room = backend.link.map_or(usize::MAX, |link| {
            self.policy.limits.per_server.saturating_sub(self.links[link.0].codec.in_flight())
        });
        let released = backend.throttled.drain(..room.min(backend.throttled.len()));
        self.failures.extend(released.map(|requester| (requester, SendFailure::Retry)));
    }
}
