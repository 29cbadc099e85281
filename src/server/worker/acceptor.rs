//! Admits new connections, and spreads them over the cores.

use std::collections::VecDeque;
use std::io;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use socket2::Socket;

use crate::base::warnings::Warnings;
use crate::io::StreamDriver;
use crate::protocol::Failure;
use crate::server::config::WorkerSettings;
use crate::server::mailbox::{CoreId, Mailboxes};
use crate::server::observe::{Counter, Counters, Telemetry};

/// After a failure, usually for lack of descriptors. Clients wait in the backlog.
const BACKOFF: Duration = Duration::from_millis(10);

/// Takes the connections that one core accepts for all.
pub struct Acceptor {
    settings: WorkerSettings,
    mailboxes: &'static Mailboxes,
    counters: &'static Counters,
    is_accepting: &'static AtomicBool,
    /// Where the search for the least loaded core starts, so that ties rotate.
    next_core: usize,
    backoff_until: Option<Instant>,
    warnings: Warnings,
    /// The connections past `-c`, under `-o no_maxconns_fast`.
    waiting: VecDeque<Socket>,
}

impl Acceptor {
    pub fn new(
        settings: WorkerSettings,
        mailboxes: &'static Mailboxes,
        telemetry: &'static Telemetry,
        core: CoreId,
    ) -> Self {
        let (counters, is_accepting) = (&telemetry[core].counters, &telemetry.is_accepting);
        let (next_core, backoff_until, warnings, waiting) = Default::default();
        Self {
            settings,
            mailboxes,
            counters,
            is_accepting,
            next_core,
            backoff_until,
            warnings,
            waiting,
        }
    }

    pub fn on_accepted(&mut self, socket: Socket) {
        let settings = &self.settings;
        if self.waiting.is_empty() && self.has_room() {
            self.admit(socket);
        } else if !settings.refuses_excess_connections
            && self.waiting.len() < settings.backlog as usize
        {
            self.counters.add(Counter::AcceptPauses, self.waiting.is_empty().into());
            self.waiting.push_back(socket);
        } else {
            tracing::debug!("refusing a connection: the limit of -c is reached");
            self.counters.count(Counter::RejectedConnections);
            let line = [Failure::TooManyConnections.line(), "\r\n"].concat();
            let _ =
                socket.send_with_flags(line.as_bytes(), libc::MSG_DONTWAIT | libc::MSG_NOSIGNAL);
        }
    }

    fn has_room(&self) -> bool {
        self.mailboxes.open_connections() < self.settings.max_connections
    }

    fn admit(&mut self, socket: Socket) {
        let cores = self.mailboxes.all();
        let candidates = (0..cores.len()).map(|step| (self.next_core + step) % cores.len());
        let chosen = candidates.min_by_key(|&core| cores[core].open_connections()).unwrap_or(0);
        self.next_core = chosen + 1;
        self.counters.count(Counter::Connections);
        cores[chosen].post_connection(socket);
    }

    pub fn on_failure(&mut self, error: &io::Error, now: Instant) {
        // The listeners are shut down just before the process exits.
        let is_exiting = error.kind() == io::ErrorKind::InvalidInput;
        if !is_exiting {
            self.warnings.warn(format!(
                "new connections have to wait (counted in listen_disabled_num): {error}"
            ));
        }
        self.counters.count(Counter::AcceptPauses);
        self.is_accepting.store(false, Relaxed);
        self.backoff_until = Some(now + BACKOFF);
    }

    /// Returns the connections that were waiting to be admitted.
    pub fn halt(&mut self, driver: &mut dyn StreamDriver) -> Vec<Socket> {
        driver.set_accepting(false);
        self.waiting.drain(..).collect()
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.backoff_until
    }

    pub fn advance(&mut self, driver: &mut dyn StreamDriver, now: Instant) {
        if self.backoff_until.take_if(|until| *until <= now).is_some() {
            self.is_accepting.store(true, Relaxed);
            driver.set_accepting(true);
        }
        while !self.waiting.is_empty() && self.has_room() {
            self.waiting.pop_front().into_iter().for_each(|socket| self.admit(socket));
        }
        if !self.waiting.is_empty() {
            self.is_accepting.store(false, Relaxed);
            self.backoff_until.get_or_insert(now + BACKOFF);
        }
    }
}
