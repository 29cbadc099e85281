//! What comes from a server: its greeting, replies, and listings of its keys.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::{BackendId, Backends, LinkId, Role, SendFailure, Sent};
use crate::protocol::upstream::{Dialect, UnexpectedReply};
use crate::protocol::{Failure, HOT_MISS_TOKEN, Listed, Reply};
use crate::router::requester::{Requester, SweepId};
use crate::router::traffic::Tally;
use crate::topology::{Address, Fault};

/// A listing that is silent for this long has failed.
const LISTING_TIMEOUT: Duration = Duration::from_secs(10);

impl Backends {
    pub fn on_received(
        &mut self,
        id: LinkId,
        bytes: &[u8],
        mut sink: impl FnMut(Requester, Reply),
    ) {
        let link = &mut self.links[id.0];
        if matches!(link.role, Role::Draining { .. } | Role::Closed) {
            return;
        }
        let (backend, known_dialect) = (&mut self.backends[link.backend.0], link.codec.dialect());
        let was_greeted = known_dialect.is_some();
        let (mut tally, mut last_sent_at, mut moved_bytes) =
            (Tally::default(), self.now, bytes.len());
        let read = link.codec.receive(bytes, &mut |sent, reply| {
            if !matches!(sent.requester, Some(Requester::Poll(_) | Requester::Listing(_))) {
                tally.note(reply);
                last_sent_at = sent.at;
                moved_bytes += sent.value_bytes as usize;
            }
            match (sent.requester, *reply) {
                (None, reply) => backend.recovery.note_reply(&reply),
                (Some(requester), Reply::Error(line)) if line.starts_with(b"SERVER") => {
                    // A proxy may have given up on a write that its own server will yet make.
                    if sent.is_change && known_dialect.is_some_and(Dialect::is_proxy) {
                        backend.server.set_unseen_writes(true);
                    }
                    self.failures.push_back((requester, SendFailure::ErrorReply(line.into())));
                }
                (Some(requester), Reply::LeaseMiss { token: Some(token), stale_value, flags })
                    if token > HOT_MISS_TOKEN =>
                {
                    let token = Some(token ^ backend.token_mask);
                    sink(requester, Reply::LeaseMiss { token, stale_value, flags });
                }
                // `me` tells the time to live, and `metaget` must show the time of expiry.
                (Some(requester), Reply::Listed(item)) => {
                    let now = self.now.as_secs() as u32;
                    let expires = item.expires.map(|ttl| ttl.saturating_add(now));
                    sink(requester, Reply::Listed(Listed { now, expires, ..item }));
                }
                (Some(requester), reply) => sink(requester, reply),
            }
        });
        if tally.replies > 0 {
            backend.server.note_replies(&tally, self.now - last_sent_at);
            self.stats.latency.record(self.now - last_sent_at, tally.replies);
        }
        let (dialect, role, backend_id) = (link.codec.dialect(), link.role, link.backend);
        match (role, backend.options) {
            (Role::Exchanging, _) => {
                // Any keys that it has left unanswered are lost.
                backend.datagrams.note_reply();
                return self.fail_exchange(id, Failure::DatagramLost);
            }
            (Role::Listing(_), _) => link.busy_until = self.now + LISTING_TIMEOUT,
            (_, Some(options)) if was_greeted => {
                link.note_progress(moved_bytes, options.timeout, self.now)
            }
            _ => {}
        }
        if let Err(error) = read {
            return self.on_unexpected_reply(id, &error);
        }
        if let Some(dialect) = dialect.filter(|_| !was_greeted) {
            self.on_greeted(id, dialect, &mut sink);
        }
        self.list_unsent(id);
        match role {
            Role::Serving => self.release_throttled(backend_id),
            Role::Probing => self.recover(backend_id),
            Role::Listing(_)
                if dialect.is_some() && self.links[id.0].codec.tags().next().is_none() =>
            {
                self.close(id)
            }
            _ => {}
        }
    }

    /// See `Codec::large_reply`.
    pub fn large_reply(&mut self, id: LinkId) -> Option<(&mut Vec<u8>, usize)> {
        let link = self.links.get_mut(id.0)?;
        let is_read = !matches!(link.role, Role::Draining { .. } | Role::Closed);
        link.codec.large_reply().filter(|_| is_read)
    }

    /// Counts bytes that the host has added to a large reply as the server's progress.
    pub fn note_direct_read(&mut self, id: LinkId, bytes: usize) {
        let link = &mut self.links[id.0];
        if let Some(options) = self.backends[link.backend.0].options {
            link.note_progress(bytes, options.timeout, self.now);
        }
    }

    /// Lists the server's keys on a connection of its own, whose failure says nothing about the
    /// server's health. `Requester::Listing` gets the replies of `Codec::push_listing`, or else a
    /// [`SendFailure`].
    pub fn start_listing(&mut self, id: BackendId, sweep: SweepId) {
        let timeout = self.backends[id.0].options.map_or(LISTING_TIMEOUT, |it| it.connect_timeout);
        self.open(id, Role::Listing(sweep), timeout);
    }

    /// Ends all listings. They give no more replies or failures.
    pub fn cancel_listings(&mut self) {
        let listings = self.links.iter().filter(|(_, link)| matches!(link.role, Role::Listing(_)));
        for index in Vec::from_iter(listings.map(|(index, _)| index)) {
            self.close(LinkId(index));
        }
        self.failures.retain(|(requester, _)| !matches!(requester, Requester::Listing(_)));
    }

    fn on_greeted(
        &mut self,
        id: LinkId,
        dialect: Dialect,
        sink: &mut impl FnMut(Requester, Reply),
    ) {
        let link = &mut self.links[id.0];
        let (server, greeting) = (&self.backends[link.backend.0].server, link.codec.greeting());
        server.note_greeting(dialect, greeting, self.now);
        self.shared_router
            .has_guarding_server
            .fetch_or(greeting.guards_keys == Some(true), Relaxed);
        // The own store greets with the stats of this process, but does not pass requests on.
        let is_router = greeting.is_router && server.address != Address::Local;
        match (link.role, link.backend) {
            (Role::Serving, backend) => self.release(backend),
            (Role::Listing(sweep), _) if dialect.is_proxy() => {
                sink(Requester::Listing(sweep), Reply::Failed(Failure::KeysNotListed));
            }
            // A router answers for its own servers.
            (Role::Listing(sweep), _) if is_router || greeting.items == Some(0) => {
                sink(Requester::Listing(sweep), Reply::End);
            }
            (Role::Listing(sweep), _) => {
                let (requester, at) = (Some(Requester::Listing(sweep)), self.now);
                let sent = Sent { requester, is_change: false, value_bytes: 0, at, deadline: at };
                link.codec.push_listing(sent);
            }
            _ => {}
        }
    }

    fn on_unexpected_reply(&mut self, id: LinkId, error: &UnexpectedReply) {
        let cause = if error.is_connection_limit() {
            format!(
                "it has too many connections. Raise its -c: this process needs {}, and so does \
                 each router like it",
                self.policy.cores + 2
            )
        } else {
            error.to_string()
        };
        let address = &self.backends[self.links[id.0].backend.0].server.address;
        tracing::warn!("closing a connection to {address}: {cause}");
        self.abandon(id, Fault::Remote, &cause);
    }
}
