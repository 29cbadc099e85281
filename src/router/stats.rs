//! What one core's router has done. Only that core counts; any may read.

use std::iter::Sum;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use crate::base::counts::counts;
use crate::base::histogram::Histogram;
use crate::protocol::{Command, Direction, Reply, Request};
use crate::topology::{Fault, Operation};

counts! {
    /// What a router counts. The names that memcached has mean what they mean there.
    RouterCounter {
        Gets "cmd_get",
        GetHits "get_hits",
        GetMisses "get_misses",
        Sets "cmd_set",
        Touches "cmd_touch",
        TouchHits "touch_hits",
        TouchMisses "touch_misses",
        DeleteHits "delete_hits",
        DeleteMisses "delete_misses",
        IncrementHits "incr_hits",
        IncrementMisses "incr_misses",
        DecrementHits "decr_hits",
        DecrementMisses "decr_misses",
        CasHits "cas_hits",
        CasMisses "cas_misses",
        CasMismatches "cas_badval",
        Flushes "cmd_flush",
        PrefixDeletes "cmd_delete_prefix",
        TooLarge "store_too_large",
        GuardedMisses "guarded_misses",
        GuardedFillsDropped "guarded_fills_dropped",
        LagMisses "lag_misses",
        FailedGets "router_failed_gets" => "router_failed_gets_total" "Gets that no server answered",
        FailedUpdates "router_failed_updates" => "router_failed_updates_total" "Updates that no server answered",
        Failovers "router_failovers" => "router_failovers_total" "Requests that went on to a gutter or another replica",
        Spooled "router_spooled" => "router_spooled_deletes_total" "Deletes that were kept for a server that missed them",
        Relayed "router_relayed" => "router_relayed_deletes_total" "Deletes that another router made for this one",
        Copies "router_copies" => "router_copies_total" "Items that were copied to a replica, or to a key's new server",
        WarmUpCopies "router_warm_up_copies" => "router_warm_up_copies_total" "Items that were copied from a warm cluster",
        WarmUpRefusals "router_warm_up_refusals",
        DevNullRequests "dev_null_requests",
    }
}

/// What a client was told.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Verdict {
    Hit,
    Miss,
    /// The item has another CAS value.
    Mismatch,
    /// An error, or a miss that hides one.
    Failure,
}

/// A count of requests for servers.
#[derive(Clone, Copy, Default)]
pub struct ServerRequests {
    pub all: u64,
    /// Without failovers and shadow requests.
    pub normal: u64,
}

const OPERATIONS: usize = Operation::ALL.len();
/// The faults that a request to a server can have end with this one.
const FAULTS: usize = Fault::Local as usize + 1;

/// One core's counters. They share no cache line with another core's.
#[derive(Default)]
#[repr(align(128))]
pub struct RouterStats {
    counts: [AtomicU64; RouterCounter::ALL.len()],
    /// By operation and verdict. One add for each request yields memcached's stats and mcrouter's.
    answers: [[AtomicU64; Verdict::ALL.len()]; OPERATIONS],
    /// These two count the requests that go to servers on behalf of clients.
    sent: [AtomicU64; OPERATIONS],
    faults: [AtomicU64; FAULTS],
    /// Of those, the extra ones: failovers and shadow requests.
    extra_sent: [AtomicU64; OPERATIONS],
    extra_faults: [AtomicU64; FAULTS],
    window: AtomicU64,
    in_flight: AtomicU64,
    /// From a request to its server's reply.
    pub latency: Histogram,
}

impl Verdict {
    pub const ALL: [Self; 4] = [Self::Hit, Self::Miss, Self::Mismatch, Self::Failure];

    #[inline]
    pub(super) fn of(reply: &Reply) -> Self {
        match reply {
            Reply::Hit(_)
            | Reply::Touched(_)
            | Reply::Deleted
            | Reply::Number(..)
            | Reply::Listed(_)
            | Reply::Stored { .. } => Self::Hit,
            Reply::Exists => Self::Mismatch,
            Reply::Error(_) | Reply::Failed(_) => Self::Failure,
            _ => Self::Miss,
        }
    }
}

impl ServerRequests {
    fn read(all: &[AtomicU64], extra: &[AtomicU64], index: usize) -> Self {
        let read = |counts: &[AtomicU64]| counts.get(index).map_or(0, |it| it.load(Relaxed));
        let (extra, all) = (read(extra), read(all));
        Self { all, normal: all.saturating_sub(extra) }
    }
}

impl Sum for ServerRequests {
    fn sum<I: Iterator<Item = Self>>(counts: I) -> Self {
        let add =
            |sum: Self, it: Self| Self { all: sum.all + it.all, normal: sum.normal + it.normal };
        counts.fold(Self::default(), add)
    }
}

impl RouterStats {
    pub fn get(&self, count: RouterCounter) -> u64 {
        use Operation::*;
        const GETS: &[Operation] = &[Get, Gets, LeaseGet];
        const TOUCHES: &[Operation] = &[Touch, Gat, Gats];
        const STORES: &[Operation] = &[Set, Add, Replace, Append, Prepend, Cas, LeaseSet];
        const HITS: &[Verdict] = &[Verdict::Hit];
        const MISSES: &[Verdict] = &[Verdict::Miss, Verdict::Mismatch, Verdict::Failure];
        let (operations, verdicts): (&[Operation], &[Verdict]) = match count {
            RouterCounter::Gets => (GETS, &Verdict::ALL),
            RouterCounter::GetHits => (GETS, HITS),
            RouterCounter::GetMisses => (GETS, MISSES),
            RouterCounter::Sets => (STORES, &Verdict::ALL),
            RouterCounter::Touches => (TOUCHES, &Verdict::ALL),
            RouterCounter::TouchHits => (TOUCHES, HITS),
            RouterCounter::TouchMisses => (TOUCHES, MISSES),
            RouterCounter::DeleteHits => (&[Delete], HITS),
            RouterCounter::DeleteMisses => (&[Delete], MISSES),
            RouterCounter::IncrementHits => (&[Increment], HITS),
            RouterCounter::IncrementMisses => (&[Increment], MISSES),
            RouterCounter::DecrementHits => (&[Decrement], HITS),
            RouterCounter::DecrementMisses => (&[Decrement], MISSES),
            RouterCounter::CasHits => (&[Cas], HITS),
            RouterCounter::CasMisses => (&[Cas], &[Verdict::Miss, Verdict::Failure]),
            RouterCounter::CasMismatches => (&[Cas], &[Verdict::Mismatch]),
            _ => return self.counts[count as usize].load(Relaxed),
        };
        self.answers(operations, verdicts)
    }

    /// How many of the clients' requests of these kinds have had these answers.
    pub fn answers(&self, operations: &[Operation], verdicts: &[Verdict]) -> u64 {
        let rows = operations.iter().map(|&operation| &self.answers[operation as usize]);
        rows.flat_map(|row| verdicts.iter().map(|&it| row[it as usize].load(Relaxed))).sum()
    }

    pub fn sent(&self, operation: Operation) -> ServerRequests {
        ServerRequests::read(&self.sent, &self.extra_sent, operation as usize)
    }

    pub fn faults(&self, fault: Fault) -> ServerRequests {
        ServerRequests::read(&self.faults, &self.extra_faults, fault as usize)
    }

    pub fn window(&self) -> u64 {
        self.window.load(Relaxed)
    }

    pub fn in_flight(&self) -> u64 {
        self.in_flight.load(Relaxed)
    }

    pub(super) fn set_load(&self, in_flight: usize, window: usize) {
        self.in_flight.store(in_flight as u64, Relaxed);
        self.window.store(window as u64, Relaxed);
    }

    #[inline]
    pub(super) fn count(&self, count: RouterCounter) {
        increment(&self.counts[count as usize]);
    }

    #[inline]
    pub(super) fn count_answer(&self, request: &Request, verdict: Verdict) {
        match operation_of(request) {
            Some(operation) => increment(&self.answers[operation as usize][verdict as usize]),
            None => match request.command {
                Command::FlushAll(_) => self.count(RouterCounter::Flushes),
                Command::DeletePrefix => self.count(RouterCounter::PrefixDeletes),
                Command::StoreTooLarge { .. } => self.count(RouterCounter::TooLarge),
                _ => {}
            },
        }
    }

    #[inline]
    pub(super) fn count_sent(&self, request: &Request) {
        if let Some(operation) = operation_of(request) {
            increment(&self.sent[operation as usize]);
        }
    }

    /// For a request that [`Self::count_sent`] has counted.
    pub(super) fn count_extra_sent(&self, request: &Request) {
        if let Some(operation) = operation_of(request) {
            increment(&self.extra_sent[operation as usize]);
        }
    }

    pub(super) fn count_fault(&self, fault: Fault, is_extra: bool) {
        let extra = self.extra_faults.get(fault as usize).filter(|_| is_extra);
        self.faults.get(fault as usize).into_iter().chain(extra).for_each(increment);
    }
}

/// What a request counts as. Unlike a route, this does not take every comparison for a `cas`.
#[inline]
fn operation_of(request: &Request) -> Option<Operation> {
    match request.command {
        Command::Get(_)
        | Command::LeaseGet
        | Command::Inspect
        | Command::Store(_)
        | Command::Touch(_) => Some(Operation::of(request)),
        Command::Delete(_) => Some(Operation::Delete),
        Command::Arithmetic(arithmetic) => Some(match arithmetic.direction {
            Direction::Increment => Operation::Increment,
            Direction::Decrement => Operation::Decrement,
        }),
        _ => None,
    }
}

/// Only one core writes a counter, so this needs no locked instruction.
#[inline]
fn increment(counter: &AtomicU64) {
    counter.store(counter.load(Relaxed) + 1, Relaxed);
}
