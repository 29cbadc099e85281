//! One core's connections to the servers: one to each, shared by all its clients.
//!
//! Replies carry no tag, so after a timeout a connection is abandoned, with all
//! that it carries. `recovery.rs` brings a server back.

mod datagrams;
mod failure;
mod receiving;
mod recovery;
mod throttle;

use std::collections::{HashMap, VecDeque};
use std::mem;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};
use std::time::Duration;

use slab::Slab;

use super::health::{Health, Server};
use super::layouts::Layout;
use super::limits::LASTING_BUFFER_BYTES;
use super::requester::{Requester, SweepId};
use super::shared::{ConfigSnapshot, Policy, SharedRouter};
use super::stats::RouterStats;
use super::traffic::ServerLoad;
use crate::base::output::{Output, SharedBuffer};
use crate::protocol::upstream::{Codec, Opening};
use crate::protocol::{Command, Failure, Request, StoreCommand, StoreMode, marker};
use crate::topology::{Address, Fault, ServerOptions};
use datagrams::{Datagrams, LargeKeys};
pub use recovery::OUTAGE_NOTICE_TIME;
use recovery::Recovery;

/// How soon a core notices what another has done: while that holds something up, and otherwise.
pub const POLL_INTERVAL: Duration = Duration::from_millis(1);
const CHECK_INTERVAL: Duration = Duration::from_millis(250);
/// This process's own store is never given up on.
const LOCAL_TIMEOUT: Duration = Duration::from_secs(365 * 86_400);
/// A buffer that large values have grown past this is not kept.
const KEPT_BUFFER_BYTES: usize = 1 << 20;

/// Names a server among this core's backends.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct BackendId(usize);

/// A connection. Numbers are small, and are reused after [`Action::Close`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LinkId(pub usize);

/// The I/O that a router asks its host to do.
#[derive(Debug)]
pub enum Action {
    Connect(LinkId, Address),
    /// A link for one datagram and its reply, to this UDP port of the host that `beside` leads to.
    Exchange {
        link: LinkId,
        beside: LinkId,
        port: u16,
    },
    /// A link has one send under way at most. It may come before the connection is made.
    Send(LinkId, Output),
    /// Whatever has not been delivered must not be delivered later.
    Close(LinkId),
}

/// Why a request got no ordinary reply.
pub enum SendFailure {
    /// The request has been waiting, and is to be sent again.
    Retry,
    /// The server cannot be asked that.
    Refused(Failure),
    Failed(Fault),
    /// The server answered with this line.
    ErrorReply(Vec<u8>),
}

impl SendFailure {
    /// `None` if the request has not failed yet.
    pub fn fault(&self) -> Option<Fault> {
        match self {
            Self::Retry => None,
            Self::Refused(_) => Some(Fault::Local),
            Self::Failed(fault) => Some(*fault),
            Self::ErrorReply(_) => Some(Fault::Remote),
        }
    }
}

struct Backend {
    server: Arc<Server>,
    /// `None` if the server is not in the current topology.
    options: Option<ServerOptions>,
    /// The layouts that have the server. While one of them lives, a plan may have this backend's id.
    layouts: Vec<Weak<Layout>>,
    /// Tokens are mixed with this, so that one server never takes another's for its own.
    token_mask: u64,
    link: Option<LinkId>,
    /// The requests that wait for the greeting, or for the server to resume.
    waiting: VecDeque<Requester>,
    throttled: VecDeque<Requester>,
    /// This core's part of the server's load, as it was last published.
    load: ServerLoad,
    recovery: Recovery,
    datagrams: Datagrams,
}

struct Link {
    backend: BackendId,
    role: Role,
    codec: Codec<Sent>,
    /// The server's outages when this was opened. After another, it may be dead without knowing.
    outages: u32,
    /// A reload has changed its TLS. What it carries is answered before another is opened.
    is_outdated: bool,
    greeting_deadline: Duration,
    /// Nothing on it times out before this.
    busy_until: Duration,
    is_connected: bool,
    /// How many connections in a row have timed out before this one.
    retries: u32,
    /// `None` while a send is under way.
    spare_buffer: Option<Vec<u8>>,
    is_listed_unsent: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Role {
    Serving,
    Probing,
    Exchanging,
    Listing(SweepId),
    /// Abandoned with writes on it. The connection is read until the server closes it.
    Draining {
        has_quit: bool,
    },
    Closed,
}

#[derive(Clone, Copy)]
struct Sent {
    /// `None` for an invalidation that is being replayed.
    requester: Option<Requester>,
    is_change: bool,
    value_bytes: u32,
    at: Duration,
    deadline: Duration,
}

/// One core's connections to all servers, and the requests that are on them.
pub struct Backends {
    pub now: Duration,
    pub next_check: Duration,
    pub failures: VecDeque<(Requester, SendFailure)>,
    pub large_keys: LargeKeys,
    /// A request has been taken that a later one for its key could overtake.
    pub may_reorder: bool,
    /// The value of the request that is being sent, if it need not be copied.
    pub shared: SharedBuffer,
    /// Nothing times out before this.
    no_timeouts_before: Duration,
    policy: Policy,
    shared_router: Arc<SharedRouter>,
    snapshot: Arc<ConfigSnapshot>,
    serving: Arc<Layout>,
    stats: Arc<RouterStats>,
    backends: Slab<Backend>,
    by_address: HashMap<Address, BackendId>,
    links: Slab<Link>,
    actions: VecDeque<Action>,
    /// Links that may have something to send.
    unsent: Vec<LinkId>,
}

impl Backends {
    pub fn new(shared_router: Arc<SharedRouter>, stats: Arc<RouterStats>) -> Self {
        let snapshot = shared_router.snapshot();
        Self {
            now: Duration::ZERO,
            may_reorder: false,
            shared: SharedBuffer::default(),
            serving: Arc::clone(snapshot.layouts.target()),
            next_check: Duration::ZERO,
            failures: VecDeque::new(),
            large_keys: LargeKeys::default(),
            no_timeouts_before: Duration::ZERO,
            policy: shared_router.policy,
            snapshot,
            shared_router,
            stats,
            backends: Slab::new(),
            by_address: HashMap::new(),
            links: Slab::new(),
            actions: VecDeque::new(),
            unsent: Vec::new(),
        }
    }

    /// Servers that stay keep their connections, unless their TLS has changed.
    /// Returns each layout's backends, by destination.
    pub fn adopt(&mut self, snapshot: &Arc<ConfigSnapshot>) -> Vec<Vec<BackendId>> {
        for (_, link) in &mut self.links {
            let address = &self.backends[link.backend.0].server.address;
            link.is_outdated |= self.snapshot.tls_name(address) != snapshot.tls_name(address);
        }
        self.backends.iter_mut().for_each(|(_, backend)| backend.options = None);
        (self.next_check, self.snapshot) = (Duration::ZERO, Arc::clone(snapshot));
        let adopt = |layout: &Arc<Layout>| {
            if layout.id() == snapshot.layouts.serving {
                self.serving = Arc::clone(layout);
            }
            let servers = layout.servers.iter().zip(&layout.topology.destinations);
            servers
                .map(|(server, destination)| self.register(server, destination.options, layout))
                .collect()
        };
        snapshot.layouts.all().map(adopt).collect()
    }

    fn register(
        &mut self,
        server: &Arc<Server>,
        options: ServerOptions,
        layout: &Arc<Layout>,
    ) -> BackendId {
        let id = *self.by_address.entry(server.address.clone()).or_insert_with(|| {
            BackendId(self.backends.insert(Backend {
                server: Arc::clone(server),
                layouts: Vec::new(),
                options: None,
                token_mask: server.id >> 2,
                link: None,
                waiting: VecDeque::new(),
                throttled: VecDeque::new(),
                load: ServerLoad::default(),
                recovery: Recovery::default(),
                datagrams: Datagrams::default(),
            }))
        });
        let (backend, layout) = (&mut self.backends[id.0], Arc::downgrade(layout));
        backend.options = Some(options);
        backend.layouts.retain(|other| other.strong_count() > 0 && !other.ptr_eq(&layout));
        backend.layouts.push(layout);
        id
    }

    /// Drops the backend of a server that has left, once nothing has its id.
    fn forget_if_unused(&mut self, id: BackendId) {
        let backend = &self.backends[id.0];
        if backend.options.is_none()
            && backend.layouts.iter().all(|layout| layout.strong_count() == 0)
            && self.links.iter().all(|(_, link)| link.backend != id)
        {
            self.by_address.remove(&self.backends.remove(id.0).server.address);
        }
    }

    /// Whether a layout that is kept has the server.
    pub fn is_in_use(&self, id: BackendId) -> bool {
        self.backends[id.0].options.is_some()
    }

    /// Whether the server was last seen to be one that deletes prefixes.
    pub fn has_prefixes(&self, id: BackendId) -> bool {
        self.backends[id.0].server.deletes_prefixes.load(Relaxed)
    }

    /// The task gets a reply through [`Self::on_received`], or else a [`SendFailure`].
    /// `is_extra` is for the stats, which count failovers and shadow requests apart.
    #[inline]
    pub fn send(
        &mut self,
        id: BackendId,
        requester: Requester,
        is_extra: bool,
        request: &Request,
        options: &ServerOptions,
    ) {
        let failures = self.failures.len();
        if !self.try_send(id, requester, request, options) {
            self.hold(id, requester, request.command.is_change(), options);
        } else if is_extra && requester.is_for_client() && self.failures.len() == failures {
            self.stats.count_extra_sent(request);
        }
    }

    /// Does nothing unless the server is ready for it, and returns whether it was.
    #[inline]
    pub fn try_send(
        &mut self,
        id: BackendId,
        requester: Requester,
        request: &Request,
        options: &ServerOptions,
    ) -> bool {
        let link = self.ready_link(id).filter(|&link| !self.must_throttle(link, requester));
        let Some(link) = link else { return false };
        if self.now.as_secs() < self.backends[id.0].server.lacks_markers_until.load(Relaxed)
            && marker::is_marker(request.key)
            && request.command.is_read()
        {
            self.failures.push_back((requester, SendFailure::Failed(Fault::Down)));
            return true;
        }
        self.may_reorder |= self.links[link.0].codec.may_reorder(request);
        let mut request = *request;
        if let Command::Store(StoreCommand {
            mode: StoreMode::LeaseSet,
            compare: Some(token),
            ..
        }) = &mut request.command
        {
            *token ^= self.backends[id.0].token_mask;
        }
        let link = if self.policy.uses_datagrams && requester.is_for_client() {
            self.choose_link(link, &request)
        } else {
            link
        };
        let ServerOptions { timeout, flushes_for_prefix, .. } = *options;
        match self.write(link, Some(requester), &request, timeout, flushes_for_prefix) {
            Ok(()) if requester.is_for_client() => self.stats.count_sent(&request),
            Ok(()) => {}
            Err(failure) => self.failures.push_back((requester, SendFailure::Refused(failure))),
        }
        true
    }

    /// Whether the server gives leases for a guarded fill of this key. `None` unless the server is
    /// ready for a request.
    pub fn gives_leases(&self, id: BackendId, key: &[u8]) -> Option<bool> {
        self.ready_link(id).map(|link| self.links[link.0].codec.gives_leases(key))
    }

    /// A server that is down must fail instead, so that its gutter is asked.
    pub fn is_up_and_guards_nothing(&self, id: BackendId) -> bool {
        let server = &self.backends[id.0].server;
        server.health() == Health::Up && !server.guards_keys.load(Relaxed)
    }

    #[inline]
    fn ready_link(&self, id: BackendId) -> Option<LinkId> {
        let backend = &self.backends[id.0];
        let is_next = backend.server.health() == Health::Up && backend.waiting.is_empty();
        let is_usable = |link: &Link| {
            link.codec.dialect().is_some()
                && !link.is_outdated
                && (link.outages == backend.server.outages() || link.codec.tags().next().is_some())
        };
        backend.link.filter(|link| is_next && is_usable(&self.links[link.0]))
    }

    pub fn on_sent(&mut self, id: LinkId, mut buffer: Vec<u8>) {
        let link = &mut self.links[id.0];
        buffer.clear();
        buffer.shrink_to(KEPT_BUFFER_BYTES);
        (link.spare_buffer, link.is_connected) = (Some(buffer), true);
        self.list_unsent(id);
    }

    pub fn shed_buffers(&mut self) {
        for (_, link) in &mut self.links {
            link.codec.shrink_to(LASTING_BUFFER_BYTES);
            if let Some(spare) = &mut link.spare_buffer {
                spare.shrink_to(LASTING_BUFFER_BYTES);
            }
        }
    }

    pub fn poll_action(&mut self) -> Option<Action> {
        if let Some(action) = self.actions.pop_front() {
            if let Action::Close(id) = action {
                self.links.remove(id.0);
                self.unsent.retain(|&unsent| unsent != id);
            }
            return Some(action);
        }
        while let Some(id) = self.unsent.pop() {
            let link = &mut self.links[id.0];
            link.is_listed_unsent = false;
            if !link.has_output() {
                continue;
            }
            let Some(spare) = link.spare_buffer.take() else { continue };
            return Some(Action::Send(
                id,
                match &mut link.role {
                    Role::Draining { has_quit } => {
                        *has_quit = true;
                        b"quit\r\n".to_vec().into()
                    }
                    _ => link.codec.take_output(spare),
                },
            ));
        }
        None
    }

    /// Queues a request that cannot be written yet, or fails it if its server is down.
    #[cold]
    pub fn hold(
        &mut self,
        id: BackendId,
        requester: Requester,
        is_change: bool,
        options: &ServerOptions,
    ) {
        let health = self.backends[id.0].server.health();
        if health == Health::Down || (health == Health::Resuming && !is_change) {
            return self.failures.push_back((requester, SendFailure::Failed(Fault::Down)));
        }
        // The server's dialect may be unknown, and a read may fail while this waits.
        self.may_reorder = true;
        if self.ready_link(id).is_some_and(|link| self.must_throttle(link, requester)) {
            return self.throttle(id, requester);
        }
        let backend = &mut self.backends[id.0];
        backend.waiting.push_back(requester);
        if health == Health::Resuming || backend.waiting.len() > 1 {
            return self.check_by(self.now + POLL_INTERVAL);
        }
        let greeted = backend.link.filter(|link| self.links[link.0].codec.dialect().is_some());
        if let Some(link) = greeted {
            let Link { codec, is_outdated, .. } = &self.links[link.0];
            let is_busy = codec.tags().next().is_some();
            match (is_busy, is_outdated) {
                (true, true) => return self.check_by(self.now + POLL_INTERVAL),
                // The link is usable: the server has come up only just now.
                (true, false) => return self.release(id),
                (false, _) => self.close(link),
            }
        }
        if self.backends[id.0].link.is_none() {
            self.backends[id.0].link = Some(self.open(id, Role::Serving, options.connect_timeout));
        }
    }

    fn release(&mut self, id: BackendId) {
        self.failures.extend(
            self.backends[id.0].waiting.drain(..).map(|requester| (requester, SendFailure::Retry)),
        );
    }

    #[inline]
    fn write(
        &mut self,
        id: LinkId,
        requester: Option<Requester>,
        request: &Request,
        timeout: Duration,
        may_flush: bool,
    ) -> Result<(), Failure> {
        let deadline = self.deadline(self.links[id.0].backend, timeout);
        let is_change =
            request.command.is_change() && requester.is_none_or(Requester::is_for_client);
        let value_bytes = request.value.len() as u32;
        let sent = Sent { requester, is_change, value_bytes, at: self.now, deadline };
        let codec = &mut self.links[id.0].codec;
        if self.shared.0.is_some() {
            codec.shared = self.shared.clone();
        }
        let pushed = codec.push(request, sent);
        codec.shared = SharedBuffer::default();
        match pushed {
            Err(Failure::PrefixNeedsFlush) if may_flush => {
                codec.push(&Command::FlushAll(None).into(), sent)?
            }
            result => result?,
        }
        self.list_unsent(id);
        Ok(())
    }

    fn open(&mut self, backend: BackendId, role: Role, timeout: Duration) -> LinkId {
        self.open_with(Opening::Stats, backend, role, timeout)
    }

    fn open_with(
        &mut self,
        opening: Opening,
        backend: BackendId,
        role: Role,
        timeout: Duration,
    ) -> LinkId {
        let greeting_deadline = self.deadline(backend, timeout);
        let mut codec = Codec::new(opening, self.shared_router.login.lock().clone());
        let address = self.backends[backend.0].server.address.clone();
        // The own store greets with a router's stats, and no key is copied to it without a lease.
        if address == Address::Local {
            codec.assume_leases();
        }
        let id = self.add_link(backend, role, codec, greeting_deadline);
        self.actions.push_back(Action::Connect(id, address));
        self.list_unsent(id);
        id
    }

    fn add_link(
        &mut self,
        backend: BackendId,
        role: Role,
        codec: Codec<Sent>,
        greeting_deadline: Duration,
    ) -> LinkId {
        LinkId(self.links.insert(Link {
            backend,
            role,
            codec,
            outages: self.backends[backend.0].server.outages(),
            is_outdated: false,
            greeting_deadline,
            busy_until: Duration::ZERO,
            is_connected: false,
            retries: 0,
            spare_buffer: Some(Vec::new()),
            is_listed_unsent: false,
        }))
    }

    fn close(&mut self, id: LinkId) {
        let link = &mut self.links[id.0];
        let backend = &mut self.backends[link.backend.0];
        backend.link.take_if(|&mut serving| serving == id);
        match mem::replace(&mut link.role, Role::Closed) {
            Role::Closed => return,
            Role::Draining { .. } => backend.server.remove_draining_link(),
            Role::Exchanging => backend.datagrams.forget(id),
            Role::Serving | Role::Probing | Role::Listing(_) => {}
        }
        self.actions.push_back(Action::Close(id));
    }

    #[inline]
    fn list_unsent(&mut self, id: LinkId) {
        let link = &mut self.links[id.0];
        if link.has_output() && !mem::replace(&mut link.is_listed_unsent, true) {
            self.unsent.push(id);
        }
    }

    /// The deadline of a request that is sent now. It also schedules a check by then.
    #[inline]
    fn deadline(&mut self, id: BackendId, timeout: Duration) -> Duration {
        let is_local = matches!(self.backends[id.0].server.address, Address::Local);
        let deadline = self.now + if is_local { LOCAL_TIMEOUT } else { timeout };
        self.check_by(deadline);
        deadline
    }

    #[inline]
    fn check_by(&mut self, time: Duration) {
        self.next_check = self.next_check.min(time);
    }
}

impl Link {
    #[inline]
    fn has_output(&self) -> bool {
        match self.role {
            Role::Draining { has_quit } => !has_quit,
            Role::Closed => false,
            _ => self.codec.has_output(),
        }
    }
}
