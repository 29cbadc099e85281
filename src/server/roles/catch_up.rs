//! Decides each `catch_up` for the cores: by this process's pipelines, or in a router that has
//! none, by a thread that asks other routers and the servers.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::{io, thread};

use parking_lot::Mutex;
use tokio::net::TcpStream;
use tokio::sync::Notify;
use tokio_rustls::TlsConnector;

use super::pipeline::PipelineHost;
use super::router::{Role, RouterRole};
use crate::base::time::uptime;
use crate::net::catch_up::{RemoteCatchUp, StartTls, Stream};
use crate::net::tls;
use crate::protocol::{CatchUp, CatchUpOutcome, CatchUpScope, Failure};
use crate::server::mailbox::Mailboxes;

/// Gives each `catch_up` a ticket, and knows the answers. Its methods do not block.
pub struct CatchUps {
    role: Role,
    pipeline: Option<&'static PipelineHost>,
    signal: &'static ProgressSignal,
    last_ticket: AtomicU64,
    remote: RemoteProgress,
}

/// Tells the cores that some `catch_up` may have its answer.
pub struct ProgressSignal {
    version: AtomicU64,
    mailboxes: &'static Mailboxes,
}

/// What the cores share with the thread that asks others.
#[derive(Default)]
struct RemoteProgress {
    wakeup: Notify,
    /// The uptime, in milliseconds, at which the last caller gives up.
    wanted_until_ms: AtomicU64,
    confirmed: AtomicU64,
    /// The latest ticket that has failed, and why.
    failed: Mutex<Option<(u64, Failure)>>,
}

impl ProgressSignal {
    pub fn new(mailboxes: &'static Mailboxes) -> Self {
        Self { version: 0.into(), mailboxes }
    }

    pub fn raise(&self) {
        self.version.fetch_add(1, SeqCst);
        self.mailboxes.nudge_all();
    }
}

impl CatchUps {
    pub fn new(
        role: Role,
        pipeline: Option<&'static PipelineHost>,
        signal: &'static ProgressSignal,
    ) -> Self {
        Self { role, pipeline, signal, last_ticket: 0.into(), remote: RemoteProgress::default() }
    }

    /// Starts the thread that asks others, if this process needs one. It also polls them for their lag.
    pub fn spawn(&'static self) -> io::Result<()> {
        let (Role::Router(router), None) = (self.role, self.pipeline) else { return Ok(()) };
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        runtime.spawn(router.followers.run(router));
        let serve = move || runtime.block_on(self.ask_others(router));
        thread::Builder::new().name("catch-up".into()).spawn(serve).map(drop)
    }

    pub fn begin(&self, catch_up: CatchUp) -> u64 {
        let ticket = self.last_ticket.fetch_add(1, SeqCst) + 1;
        if self.asks_others(catch_up.scope) {
            let deadline_ms = (uptime() + catch_up.timeout()).as_millis() as u64;
            self.remote.wanted_until_ms.fetch_max(deadline_ms, SeqCst);
            self.remote.wakeup.notify_one();
        }
        ticket
    }

    /// While this stays the same, so do the results of [`Self::poll`].
    pub fn version(&self) -> u64 {
        self.signal.version.load(SeqCst)
    }

    /// `None` while the ticket is open.
    pub fn poll(&self, ticket: u64, scope: CatchUpScope) -> Option<CatchUpOutcome> {
        match self.pipeline {
            Some(host) => {
                let outcome = host.pipelines.poll_catch_up(ticket, scope)?;
                Some(outcome.and_then(|()| self.check_deletes_suffice(host)))
            }
            None if !self.asks_others(scope) => Some(Err(Failure::NotFollowing)),
            None if self.remote.confirmed.load(SeqCst) >= ticket => Some(Ok(())),
            None => {
                let failed = self.remote.failed.lock().filter(|&(latest, _)| latest >= ticket);
                failed.map(|(_, failure)| Err(failure))
            }
        }
    }

    fn asks_others(&self, scope: CatchUpScope) -> bool {
        self.pipeline.is_none() && self.role.router().is_some() && scope == CatchUpScope::Served
    }

    /// Whether the deletes that have been acknowledged leave no old value to be read.
    fn check_deletes_suffice(&self, host: &PipelineHost) -> CatchUpOutcome {
        match self.role {
            // A suspended key misses in a cache, but other routers and clients read past a router.
            Role::Router(_) if host.pipelines.suspended_rules() > 0 => Err(Failure::LogIncomplete),
            Role::Router(router) if router.has_asynchronous_routes.load(Relaxed) => {
                Err(Failure::AsynchronousRoute)
            }
            _ => Ok(()),
        }
    }

    /// One round of questions answers all tickets that were given before it began.
    async fn ask_others(&self, router: &'static RouterRole) {
        let (others, remote) = (
            RemoteCatchUp::new(Arc::clone(&router.shared_router), RouterTls(router)),
            &self.remote,
        );
        loop {
            remote.wakeup.notified().await;
            let ticket = self.last_ticket.load(SeqCst);
            match others.ask().await {
                Ok(()) => remote.confirmed.store(ticket, SeqCst),
                Err(Failure::CatchUpTimeout) => {
                    if (uptime().as_millis() as u64) < remote.wanted_until_ms.load(SeqCst) {
                        remote.wakeup.notify_one();
                    }
                    continue;
                }
                Err(failure) => *remote.failed.lock() = Some((ticket, failure)),
            }
            self.signal.raise();
        }
    }
}

/// A router's TLS settings of the moment.
#[derive(Clone)]
pub struct RouterTls(pub &'static RouterRole);

impl StartTls for RouterTls {
    async fn start_tls(self, name: &str, stream: TcpStream) -> io::Result<Box<dyn Stream>> {
        let connector = TlsConnector::from(self.0.tls_config());
        Ok(Box::new(connector.connect(tls::server_name(name)?, stream).await?))
    }
}
