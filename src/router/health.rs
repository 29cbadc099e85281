//! What all cores know of one server.
//!
//! A server that is owed a delete is never up. Both change under one lock, which
//! a healthy server's requests do not take, and before the client is answered. So
//! whoever has seen a delete acknowledged cannot read from a server that missed it.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};
use std::time::Duration;

use parking_lot::Mutex;

use super::ledger::Ledger;
use super::spool::SpoolDirectory;
use crate::debt::Debt;
use crate::topology::{Address, stable_hash};

/// The most deletes that are replayed at once.
const BATCH: usize = 4096;
/// Each sample of latency counts for one part in this many.
const SMOOTHING: u64 = 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Health {
    Up,
    Down,
    /// The last debts are being paid. Requests wait, or new debts would keep it down for ever.
    Resuming,
}

/// What the keeper of a server that answers again is to do next.
pub enum Instalment {
    /// An abandoned connection could still deliver an old write after the delete.
    AwaitStragglers,
    Pay(Vec<Debt>),
    /// The server is up, and has no keeper.
    Done,
}

pub struct Server {
    pub address: Address,
    /// The same in every process.
    pub id: u64,
    health: AtomicU32,
    outages: AtomicU32,
    timeouts_in_a_row: AtomicU32,
    /// Abandoned connections that carried writes, and that the server has yet to close.
    stragglers: AtomicU32,
    /// These two are in microseconds since 1970.
    give_up_stragglers_at: AtomicU64,
    diverted_at: AtomicU64,
    pub deletes_prefixes: AtomicBool,
    /// Presumed until it has been greeted.
    pub guards_keys: AtomicBool,
    books: Mutex<Books>,
    traffic: Traffic,
}

struct Books {
    ledger: Ledger,
    /// One core probes the server and pays the debts.
    has_keeper: bool,
}

/// Apart from the rest, which each request reads.
#[derive(Default)]
#[repr(align(128))]
struct Traffic {
    replies: AtomicU64,
    timeouts: AtomicU64,
    latency_ns: AtomicU64,
}

#[derive(Clone, Copy, Debug)]
pub struct Report {
    pub is_up: bool,
    pub outages: u32,
    pub replies: u64,
    pub timeouts: u64,
    pub latency: Duration,
    pub spool_depth: usize,
}

impl Server {
    pub(super) fn new(address: Address, max_spool_bytes: usize) -> Self {
        Self {
            id: stable_hash(address.to_string().as_bytes()),
            address,
            health: (Health::Up as u32).into(),
            outages: 0.into(),
            timeouts_in_a_row: 0.into(),
            stragglers: 0.into(),
            give_up_stragglers_at: u64::MAX.into(),
            diverted_at: 0.into(),
            guards_keys: true.into(),
            deletes_prefixes: false.into(),
            books: Mutex::new(Books { ledger: Ledger::new(max_spool_bytes), has_keeper: false }),
            traffic: Traffic::default(),
        }
    }

    /// An earlier process may also have sent its keys to the gutter.
    pub(super) fn inherit(&self, spools: Option<&SpoolDirectory>, now: Duration) {
        self.note_diversion(now);
        let Some(spools) = spools else { return };
        let mut books = self.books.lock();
        books.ledger.attach(spools.spool_of(&self.address));
        if books.ledger.depth() > 0 {
            self.close(&books, "it is owed deletes from before this process");
        }
    }

    pub fn report(&self) -> Report {
        Report {
            is_up: self.health() == Health::Up,
            outages: self.outages(),
            replies: self.traffic.replies.load(Relaxed),
            timeouts: self.traffic.timeouts.load(Relaxed),
            latency: Duration::from_nanos(self.traffic.latency_ns.load(Relaxed)),
            spool_depth: self.books.lock().ledger.depth(),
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

    #[inline]
    pub(super) fn note_replies(&self, count: u64, latency: Duration) {
        if self.timeouts_in_a_row.load(Relaxed) > 0 {
            self.timeouts_in_a_row.store(0, Relaxed);
        }
        let Traffic { replies, latency_ns, .. } = &self.traffic;
        let (sample, mean) = (latency.as_nanos() as u64, latency_ns.load(Relaxed));
        let is_first = replies.fetch_add(count, Relaxed) == 0;
        latency_ns.store(
            if is_first { sample } else { mean - mean / SMOOTHING + sample / SMOOTHING },
            Relaxed,
        );
    }

    pub(super) fn note_timeouts(&self, count: u32, limit: u32) {
        self.traffic.timeouts.fetch_add(count.into(), Relaxed);
        if self.timeouts_in_a_row.fetch_add(count, Relaxed).saturating_add(count) >= limit {
            self.mark_down("its requests time out");
        }
    }

    pub(super) fn mark_down(&self, cause: &str) {
        self.close(&self.books.lock(), cause);
    }

    pub(super) fn owe(&self, debt: Debt) {
        let mut books = self.books.lock();
        self.close(&books, "it has missed a change");
        books.ledger.record(debt);
    }

    /// Call this before a request is sent to the gutter in its place.
    pub(super) fn note_diversion(&self, now: Duration) {
        self.diverted_at.fetch_max(micros(now), SeqCst);
    }

    #[inline]
    pub(super) fn was_diverted_since(&self, time: Duration) -> bool {
        self.diverted_at.load(SeqCst) >= micros(time)
    }

    /// Call this before the debts of its writes are recorded.
    pub(super) fn add_straggler(&self) {
        self.stragglers.fetch_add(1, SeqCst);
    }

    pub(super) fn remove_straggler(&self) {
        self.stragglers.fetch_sub(1, SeqCst);
    }

    pub(super) fn give_up_stragglers_at(&self, time: Duration) {
        self.give_up_stragglers_at.store(micros(time), SeqCst);
    }

    pub(super) fn has_given_up_stragglers(&self, now: Duration) -> bool {
        self.give_up_stragglers_at.load(SeqCst) <= micros(now)
    }

    /// Returns whether the caller has become its keeper.
    pub(super) fn offer_keeping(&self) -> bool {
        if self.health() == Health::Up {
            return false;
        }
        let mut books = self.books.lock();
        self.health() != Health::Up && !std::mem::replace(&mut books.has_keeper, true)
    }

    /// An earlier process's connections cannot be drained, only waited for.
    pub(super) fn has_inherited_debts(&self) -> bool {
        self.books.lock().ledger.is_inherited
    }

    /// For the keeper, when it has nothing unpaid in hand.
    pub(super) fn next_instalment(&self) -> Instalment {
        let mut books = self.books.lock();
        if self.stragglers.load(SeqCst) > 0 {
            self.health.store(Health::Down as u32, SeqCst);
            return Instalment::AwaitStragglers;
        }
        let debts = books.ledger.take(BATCH);
        if !debts.is_empty() {
            if books.ledger.is_all_taken() {
                self.health.store(Health::Resuming as u32, SeqCst);
            }
            return Instalment::Pay(debts);
        }
        books.ledger.clear();
        books.has_keeper = false;
        self.give_up_stragglers_at.store(u64::MAX, SeqCst);
        self.timeouts_in_a_row.store(0, Relaxed);
        self.health.store(Health::Up as u32, SeqCst);
        tracing::info!("{} is up", self.address);
        Instalment::Done
    }

    /// For the keeper, so that no request waits while it does.
    pub(super) fn stay_down(&self) {
        self.health.store(Health::Down as u32, SeqCst);
    }

    /// For the keeper, after a probe or a replay has failed.
    pub(super) fn relapse(&self, unpaid: Vec<Debt>) {
        let mut books = self.books.lock();
        books.ledger.put_back(unpaid);
        self.give_up_stragglers_at.store(u64::MAX, SeqCst);
        self.health.store(Health::Down as u32, SeqCst);
    }

    /// For the keeper, after [`Self::relapse`].
    pub(super) fn resign_keeping(&self) {
        self.books.lock().has_keeper = false;
    }

    fn close(&self, _locked: &Books, cause: &str) {
        if self.health() == Health::Up {
            self.outages.fetch_add(1, Relaxed);
            self.health.store(Health::Down as u32, SeqCst);
            tracing::warn!("{} is down: {cause}", self.address);
        }
    }
}

#[inline]
fn micros(time: Duration) -> u64 {
    time.as_micros() as u64
}
