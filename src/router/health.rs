//! What all cores know of one server.
//!
//! A server with a backlog of invalidations is never up. Its health and its backlog change under
//! one lock, which a healthy server's requests do not take, and before the client is answered. So
//! whoever has seen a delete acknowledged cannot read from a server that missed it.

use std::mem;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};
use std::time::Duration;

use parking_lot::Mutex;

use super::backlog::Backlog;
use super::spool_writer::SpoolWriter;
use super::traffic::{Tally, Traffic, TrafficReport};
use crate::protocol::upstream::{Dialect, Greeting};
use crate::protocol::{Invalidation, marker};
use crate::topology::{Address, Fault};

/// The most deletes that are replayed at once.
const BATCH: usize = 4096;

/// Whether a server may be sent requests.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Health {
    Up,
    Down,
    /// The last invalidations are being replayed, here and by other routers. Reads fail, and
    /// changes wait, since a backlog that kept growing would keep the server down for ever.
    Resuming,
}

/// What the recovery owner is to do next for a server that answers again.
pub enum ReplayStep {
    Batch(Vec<Invalidation>),
    /// All are replayed, but an old write may still arrive, or other routers may still be
    /// replaying.
    Wait,
    /// The server is up, and has no recovery owner.
    Done,
}

/// What the recovery owner must still wait for before the server is up.
pub struct ReplayDelays {
    pub for_unseen_writes: bool,
    pub for_others: bool,
}

/// One server's health, backlog and traffic, shared by all cores.
pub struct Server {
    pub address: Address,
    /// A hash of the address, which is the same in every process.
    pub id: u64,
    health: AtomicU32,
    outages: AtomicU32,
    timeouts_in_a_row: AtomicU32,
    /// These two are about the present outage.
    failed_probes: AtomicU32,
    is_unreachable: AtomicBool,
    /// Abandoned connections that carried writes, and that the server has yet to close.
    draining_links: AtomicU32,
    /// These two are in microseconds since 1970. The first is when a core noticed the present outage.
    down_since: AtomicU64,
    drain_deadline: AtomicU64,
    /// In seconds since 1970. Until then, the server may lack markers that it had before a restart.
    pub lacks_markers_until: AtomicU64,
    /// It has been seen to restart with no items, and has not been given the key that asks for a refill.
    pub has_restarted_empty: AtomicBool,
    pub has_refill_key: AtomicBool,
    /// The server has answered a greeting of this process.
    pub was_reached: AtomicBool,
    /// Some connection to it has failed.
    has_failed: AtomicBool,
    /// The server is this process, in the file's list of routers.
    pub is_self: AtomicBool,
    pub deletes_prefixes: AtomicBool,
    /// Presumed until the server has been greeted.
    pub guards_keys: AtomicBool,
    /// It knows the command `guard`.
    pub gives_leases: AtomicBool,
    pub follows_database: AtomicBool,
    state: Mutex<ServerState>,
    spools: Arc<SpoolWriter>,
    pub(super) traffic: Traffic,
}

struct ServerState {
    backlog: Backlog,
    /// One core, the recovery owner, probes the server and replays the backlog.
    has_recovery_owner: bool,
    /// Writes may be on a connection that cannot be drained, only waited for: an earlier
    /// process's, or one that was reset.
    has_unseen_writes: bool,
    /// The number of the latest write to its spool.
    last_write: u64,
    /// The server's process, as its last greeting has shown it.
    process: Option<u64>,
}

/// A server's health and traffic, for `stats`.
#[derive(Clone, Copy, Debug)]
pub struct ServerReport {
    pub is_up: bool,
    pub was_reached: bool,
    /// It is down, and its last failure was to take a connection.
    pub is_unreachable: bool,
    /// The timeouts and failed probes since its last reply. It is at least 1 while it is down.
    pub failures_in_a_row: u32,
    pub traffic: TrafficReport,
    pub outages: u32,
    pub replies: u64,
    pub timeouts: u64,
    pub latency: Duration,
    pub spool_depth: usize,
    /// It is a replica that has restarted empty, and does not have its peers' keys yet.
    pub awaits_refill: bool,
}

impl Server {
    pub(super) fn new(address: Address, max_spool_bytes: usize, spools: Arc<SpoolWriter>) -> Self {
        Self {
            id: address.id(),
            address,
            health: (Health::Up as u32).into(),
            outages: 0.into(),
            timeouts_in_a_row: 0.into(),
            failed_probes: 0.into(),
            is_unreachable: false.into(),
            draining_links: 0.into(),
            drain_deadline: u64::MAX.into(),
            down_since: u64::MAX.into(),
            lacks_markers_until: 0.into(),
            has_restarted_empty: false.into(),
            has_refill_key: false.into(),
            was_reached: false.into(),
            has_failed: false.into(),
            is_self: false.into(),
            guards_keys: true.into(),
            gives_leases: false.into(),
            follows_database: false.into(),
            deletes_prefixes: false.into(),
            state: Mutex::new(ServerState {
                backlog: Backlog::new(max_spool_bytes),
                has_recovery_owner: false,
                has_unseen_writes: false,
                last_write: 0,
                process: None,
            }),
            spools,
            traffic: Traffic::default(),
        }
    }

    /// Takes on the invalidations that an earlier process left under this name. It blocks.
    pub(super) fn read_spool(&self, name: &Address) {
        let invalidations = self.spools.read(name);
        let mut state = self.state.lock();
        if !invalidations.is_empty() {
            state.has_unseen_writes = true;
            self.set_down(&state, "it has undelivered deletes from before this process");
        }
        for invalidation in
            invalidations.into_iter().filter_map(|invalidation| state.backlog.record(invalidation))
        {
            if *name != self.address {
                self.spools.append(&self.address, invalidation);
            }
        }
        if *name != self.address || state.backlog.depth() == 0 {
            self.spools.remove(name);
        }
    }

    /// Gives up the spool of a server that has left. Returns false if this record must stay,
    /// because it has deletes that the disk lacks. It blocks.
    pub(super) fn try_retire(&self) -> bool {
        let has_backlog = self.state.lock().backlog.depth() > 0;
        self.spools.try_close(&self.address, has_backlog)
    }

    pub(super) fn note_greeting(&self, dialect: Dialect, greeting: &Greeting, now: Duration) {
        self.was_reached.store(true, Relaxed);
        self.deletes_prefixes.store(dialect == Dialect::Lookaside, Relaxed);
        self.guards_keys.store(greeting.guards_keys == Some(true), Relaxed);
        self.gives_leases.store(greeting.guards_keys.is_some(), Relaxed);
        self.follows_database.store(greeting.follows_database, Relaxed);
        let earlier = self.state.lock().process.replace(greeting.process());
        if earlier.is_some_and(|earlier| earlier != greeting.process()) && !greeting.started_warm {
            self.has_restarted_empty.store(true, Relaxed);
            let started = now.as_secs().saturating_sub(greeting.uptime_seconds);
            self.lacks_markers_until
                .fetch_max(started + u64::from(marker::LIFETIME_SECONDS), Relaxed);
        }
    }

    /// It means nothing unless the server is a replica.
    pub(super) fn awaits_refill(&self) -> bool {
        self.has_restarted_empty.load(Relaxed) || self.has_refill_key.load(Relaxed)
    }

    /// Tells one run of the server from another.
    pub(super) fn process(&self) -> Option<u64> {
        self.state.lock().process
    }

    pub fn report(&self) -> ServerReport {
        // A server that has failed only polls, and never answered, is still sent requests.
        let is_absent = self.has_failed.load(Relaxed) && !self.was_reached.load(Relaxed);
        let is_up = self.health() == Health::Up && !is_absent;
        let failures = self.timeouts_in_a_row.load(Relaxed).max((!is_up).into());
        ServerReport {
            is_up,
            was_reached: self.was_reached.load(Relaxed),
            is_unreachable: !is_up && self.is_unreachable.load(Relaxed),
            failures_in_a_row: failures.saturating_add(self.failed_probes.load(Relaxed)),
            traffic: self.traffic.report(),
            awaits_refill: self.awaits_refill(),
            outages: self.outages(),
            replies: self.traffic.replies(),
            timeouts: self.traffic.timeouts.load(Relaxed),
            latency: self.traffic.latency(),
            spool_depth: self.state.lock().backlog.depth(),
        }
    }

    #[inline]
    pub(super) fn health(&self) -> Health {
        [Health::Up, Health::Down, Health::Resuming][self.health.load(SeqCst) as usize]
    }

    #[inline]
    pub(super) fn outages(&self) -> u32 {
        self.outages.load(Relaxed)
    }

    /// How long the server has been down, counted from when it got a recovery owner.
    pub(super) fn outage_age(&self, now: Duration) -> Duration {
        now.saturating_sub(Duration::from_micros(self.down_since.load(Relaxed)))
    }

    #[inline]
    pub(super) fn note_replies(&self, tally: &Tally, latency: Duration) {
        if self.timeouts_in_a_row.load(Relaxed) > 0 {
            self.timeouts_in_a_row.store(0, Relaxed);
        }
        self.traffic.note_replies(tally, latency);
    }

    /// A connection for requests or for a probe has failed.
    pub(super) fn note_fault(&self, fault: Fault, is_probe: bool) {
        let is_unreachable = matches!(fault, Fault::ConnectError | Fault::ConnectTimeout);
        self.is_unreachable.store(is_unreachable, Relaxed);
        self.has_failed.store(true, Relaxed);
        self.failed_probes.fetch_add(is_probe.into(), Relaxed);
    }

    pub(super) fn note_timeouts(&self, count: u32, limit: u32) {
        self.traffic.timeouts.fetch_add(count.into(), Relaxed);
        if self.timeouts_in_a_row.fetch_add(count, Relaxed).saturating_add(count) >= limit {
            self.mark_down("its requests time out");
        }
    }

    pub(super) fn mark_down(&self, cause: &str) {
        self.set_down(&self.state.lock(), cause);
    }

    /// Adds to the backlog, and marks the server down. Returns the number of the spool write after
    /// which the invalidation outlives this process.
    pub(super) fn enqueue(&self, invalidation: Invalidation) -> u64 {
        let mut state = self.state.lock();
        self.set_down(&state, "it has missed a change");
        if let Some(invalidation) = state.backlog.record(invalidation) {
            state.last_write = self.spools.append(&self.address, invalidation);
        }
        state.last_write
    }

    /// Call this before the invalidations for the connection's writes are enqueued.
    pub(super) fn add_draining_link(&self) {
        self.draining_links.fetch_add(1, SeqCst);
    }

    pub(super) fn remove_draining_link(&self) {
        self.draining_links.fetch_sub(1, SeqCst);
    }

    pub(super) fn set_drain_deadline(&self, time: Duration) {
        self.drain_deadline.store(micros(time), SeqCst);
    }

    pub(super) fn is_past_drain_deadline(&self, now: Duration) -> bool {
        self.drain_deadline.load(SeqCst) <= micros(now)
    }

    /// Returns whether the caller has become the recovery owner.
    pub(super) fn try_own_recovery(&self, now: Duration) -> bool {
        if self.health() == Health::Up {
            return false;
        }
        let mut state = self.state.lock();
        self.down_since.fetch_min(micros(now), Relaxed);
        self.health() != Health::Up && !mem::replace(&mut state.has_recovery_owner, true)
    }

    pub(super) fn has_unseen_writes(&self) -> bool {
        self.state.lock().has_unseen_writes
    }

    pub(super) fn set_unseen_writes(&self, has_unseen_writes: bool) {
        self.state.lock().has_unseen_writes = has_unseen_writes;
    }

    /// The recovery owner calls this once it has replayed all that it has taken.
    pub(super) fn next_batch(&self, wait: &ReplayDelays) -> ReplayStep {
        let mut state = self.state.lock();
        // Other routers are about to read from the server, so its backlog cannot wait for old
        // writes.
        let is_provisional = wait.for_unseen_writes || self.draining_links.load(SeqCst) > 0;
        let invalidations = state.backlog.take(BATCH, is_provisional);
        if state.backlog.is_all_taken() {
            self.health.store(Health::Resuming as u32, SeqCst);
        }
        if !invalidations.is_empty() {
            return ReplayStep::Batch(invalidations);
        }
        if is_provisional || wait.for_others {
            return ReplayStep::Wait;
        }
        state.backlog.clear();
        self.spools.remove(&self.address);
        (state.has_recovery_owner, state.has_unseen_writes) = (false, false);
        self.drain_deadline.store(u64::MAX, SeqCst);
        self.timeouts_in_a_row.store(0, Relaxed);
        self.failed_probes.store(0, Relaxed);
        self.is_unreachable.store(false, Relaxed);
        self.health.store(Health::Up as u32, SeqCst);
        tracing::info!("{} is up", self.address);
        ReplayStep::Done
    }

    /// Goes from `Resuming` back to `Down` while the recovery owner waits for its second pass,
    /// because changes queue while a server is resuming and fail at once while it is down.
    pub(super) fn stay_down(&self) {
        self.health.store(Health::Down as u32, SeqCst);
    }

    /// The recovery owner calls this after a probe or a replay has failed.
    pub(super) fn on_recovery_failed(&self, unreplayed: Vec<Invalidation>) {
        let mut state = self.state.lock();
        state.backlog.put_back(unreplayed);
        self.drain_deadline.store(u64::MAX, SeqCst);
        self.health.store(Health::Down as u32, SeqCst);
    }

    /// The recovery owner calls this after [`Self::on_recovery_failed`], so that another core may
    /// take over.
    pub(super) fn release_recovery(&self) {
        self.state.lock().has_recovery_owner = false;
    }

    fn set_down(&self, _locked: &ServerState, cause: &str) {
        if self.health() == Health::Up {
            self.outages.fetch_add(1, Relaxed);
            self.down_since.store(u64::MAX, Relaxed);
            self.health.store(Health::Down as u32, SeqCst);
            tracing::warn!("{} is down: {cause}", self.address);
        }
    }
}

#[inline]
fn micros(time: Duration) -> u64 {
    time.as_micros() as u64
}
