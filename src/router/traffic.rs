//! What all cores have sent to one server, and what has come of it.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use crate::base::counts::counts;
use crate::protocol::Reply;
use crate::topology::Fault;

/// Each sample of latency counts for one part in this many.
const SMOOTHING: u64 = 16;

counts! {
    /// How a request to a server has ended, by mcrouter's names.
    ServerResult {
        Found "found",
        NotFound "notfound",
        Stored "stored",
        NotStored "notstored",
        Exists "exists",
        Deleted "deleted",
        Touched "touched",
        Ok "ok",
        RemoteError "remote_error",
        Timeout "timeout",
        ConnectError "connect_error",
        ConnectTimeout "connect_timeout",
    }
}

const RESULTS: usize = ServerResult::ALL.len();

/// The replies in one read from a server. They are added to its [`Traffic`] together.
#[derive(Default)]
pub struct Tally {
    pub replies: u64,
    /// Hits are not among them, so that the commonest reply costs no more than its count.
    others: Option<[u32; RESULTS]>,
}

/// One core's or all cores' connections to a server, and the requests that are not yet answered.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ServerLoad {
    pub connections: u64,
    /// These wait for a connection, or for `--target-max-inflight-requests`.
    pub pending: u64,
    pub in_flight: u64,
}

/// Counters on cache lines of their own, since every request reads the rest of a server's state.
#[derive(Default)]
#[repr(align(128))]
pub struct Traffic {
    latency_ns: AtomicU64,
    results: [AtomicU64; RESULTS],
    /// The fields of [`ServerLoad`].
    load: [AtomicU64; 3],
    /// Polls are among them.
    pub timeouts: AtomicU64,
    /// Replies that are errors. The other remote errors are lost connections.
    error_replies: AtomicU64,
}

/// A reading of [`Traffic`].
#[derive(Clone, Copy, Debug)]
pub struct TrafficReport {
    /// By [`ServerResult`].
    pub results: [u64; RESULTS],
    pub load: ServerLoad,
}

impl Tally {
    #[inline]
    pub fn note(&mut self, reply: &Reply) {
        self.replies += 1;
        if !matches!(reply, Reply::Hit(_)) {
            self.others.get_or_insert_default()[result_of(reply) as usize] += 1;
        }
    }
}

#[inline]
fn result_of(reply: &Reply) -> ServerResult {
    match reply {
        Reply::Hit(_) | Reply::Listed(_) => ServerResult::Found,
        Reply::Miss | Reply::LeaseMiss { .. } | Reply::NotFound => ServerResult::NotFound,
        Reply::Stored { .. } | Reply::Number(..) => ServerResult::Stored,
        Reply::NotStored => ServerResult::NotStored,
        Reply::Exists => ServerResult::Exists,
        Reply::Deleted => ServerResult::Deleted,
        Reply::Touched(_) => ServerResult::Touched,
        Reply::Failed(_) | Reply::Error(_) => ServerResult::RemoteError,
        _ => ServerResult::Ok,
    }
}

impl Traffic {
    #[inline]
    pub fn note_replies(&self, tally: &Tally, latency: Duration) {
        let mut hits = tally.replies;
        if let Some(others) = &tally.others {
            for (total, &count) in self.results.iter().zip(others).filter(|(_, it)| **it > 0) {
                total.fetch_add(count.into(), Relaxed);
                hits -= u64::from(count);
            }
            if let errors @ 1.. = others[ServerResult::RemoteError as usize] {
                self.error_replies.fetch_add(errors.into(), Relaxed);
            }
        }
        if hits > 0 {
            self.results[ServerResult::Found as usize].fetch_add(hits, Relaxed);
        }
        let (sample, mean) = (latency.as_nanos() as u64, self.latency_ns.load(Relaxed));
        let smoothed = mean - mean / SMOOTHING + sample / SMOOTHING;
        self.latency_ns.store(if mean == 0 { sample } else { smoothed }, Relaxed);
    }

    pub fn note_unanswered(&self, fault: Fault, requests: usize) {
        let result = match fault {
            Fault::Timeout => ServerResult::Timeout,
            Fault::ConnectError => ServerResult::ConnectError,
            Fault::ConnectTimeout => ServerResult::ConnectTimeout,
            _ => ServerResult::RemoteError,
        };
        self.results[result as usize].fetch_add(requests as u64, Relaxed);
    }

    /// Replaces one core's part of the load.
    pub fn change_load(&self, old: ServerLoad, new: ServerLoad) {
        let fields = |load: ServerLoad| [load.connections, load.pending, load.in_flight];
        for (total, (old, new)) in self.load.iter().zip(fields(old).into_iter().zip(fields(new))) {
            total.fetch_add(new.wrapping_sub(old), Relaxed);
        }
    }

    pub fn replies(&self) -> u64 {
        let answers = &self.results[..ServerResult::RemoteError as usize];
        answers.iter().chain([&self.error_replies]).map(|count| count.load(Relaxed)).sum()
    }

    pub fn latency(&self) -> Duration {
        Duration::from_nanos(self.latency_ns.load(Relaxed))
    }

    pub fn report(&self) -> TrafficReport {
        let [connections, pending, in_flight] = self.load.each_ref().map(|it| it.load(Relaxed));
        TrafficReport {
            results: self.results.each_ref().map(|count| count.load(Relaxed)),
            load: ServerLoad { connections, pending, in_flight },
        }
    }
}
