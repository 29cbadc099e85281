//! Admits new connections, and spreads them over the cores.

use std::collections::VecDeque;
use std::io;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use socket2::Socket;

use super::counters::{Counter, Counters};
use super::shared::Shared;
use crate::io::Driver;
use crate::protocol::Failure;

/// After a failure, usually for lack of descriptors. Clients wait in the backlog.
const REST: Duration = Duration::from_millis(10);

pub struct Acceptor {
    shared: &'static Shared,
    counters: &'static Counters,
    /// Where the search for the least loaded core starts, so that ties rotate.
    next_core: usize,
    resting_until: Option<Instant>,
    has_warned: bool,
    /// Past `-c`, under `-o no_maxconns_fast`.
    waiting: VecDeque<Socket>,
}

impl Acceptor {
    pub fn new(shared: &'static Shared, counters: &'static Counters) -> Self {
        Self {
            shared,
            counters,
            next_core: 0,
            resting_until: None,
            has_warned: false,
            waiting: VecDeque::new(),
        }
    }

    pub fn on_accepted(&mut self, socket: Socket) {
        let settings = &self.shared.settings;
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
        self.shared.open_connections() < self.shared.settings.max_connections
    }

    fn admit(&mut self, socket: Socket) {
        let cores = &self.shared.cores;
        let candidates = (0..cores.len()).map(|step| (self.next_core + step) % cores.len());
        let chosen =
            candidates.min_by_key(|&core| cores[core].open_connections.load(Relaxed)).unwrap_or(0);
        self.next_core = chosen + 1;
        self.counters.count(Counter::Connections);
        cores[chosen].open_connections.fetch_add(1, Relaxed);
        cores[chosen].mailbox.post_connection(socket);
    }

    pub fn on_failure(&mut self, error: &io::Error, now: Instant) {
        // The listeners are shut down just before the process exits.
        let is_exiting = error.kind() == io::ErrorKind::InvalidInput;
        if !is_exiting && !std::mem::replace(&mut self.has_warned, true) {
            tracing::warn!(
                "new connections have to wait (counted in listen_disabled_num): {error}"
            );
        }
        self.counters.count(Counter::AcceptPauses);
        self.shared.accepting.store(false, Relaxed);
        self.resting_until = Some(now + REST);
    }

    /// Returns the connections that were waiting to be admitted.
    pub fn halt(&mut self, driver: &mut dyn Driver) -> Vec<Socket> {
        driver.set_accepting(false);
        self.waiting.drain(..).collect()
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.resting_until
    }

    pub fn advance(&mut self, driver: &mut dyn Driver, now: Instant) {
        if self.resting_until.take_if(|until| *until <= now).is_some() {
            self.shared.accepting.store(true, Relaxed);
            driver.set_accepting(true);
        }
        while !self.waiting.is_empty() && self.has_room() {
            self.waiting.pop_front().into_iter().for_each(|socket| self.admit(socket));
        }
        if !self.waiting.is_empty() {
            self.shared.accepting.store(false, Relaxed);
            self.resting_until.get_or_insert(now + REST);
        }
    }
}
