//! The nodes of the tree. Those that only choose a child do that here; the
//! router acts out the others.

use std::ops::RangeInclusive;

use super::hash::{mix, stable_hash};
use super::operation::Operation;
use super::placement::{Placement, key_fraction, key_hash};
use super::rewriting::Rewrite;
use super::throttle::{RateLimit, SlowWarmUp};
use crate::protocol::Exptime;

/// A route's index in its topology. A child's is always lower than its parent's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RouteId(pub usize);

/// One node of the route tree.
#[derive(Debug)]
pub enum Route {
    /// An index of the destinations.
    Server(usize),
    /// Has nothing and stores nothing.
    Null,
    /// The same, and its requests are counted.
    DevNull,
    /// Answers with this line.
    Error {
        line: String,
        fault: Option<Fault>,
    },

    Hash {
        placement: Placement,
        children: Vec<RouteId>,
    },
    ByPrefix(PrefixTable),
    ByOperation(Box<[RouteId; Operation::ALL.len()]>),
    Random(Vec<RouteId>),
    /// Before `start`, until the key's own time in the second interval, for the rest of that, and
    /// afterwards.
    ByTime {
        start: u32,
        interval: u32,
        phases: [RouteId; 4],
        /// What a key is read from in the first two phases, and in the last two.
        sides: [RouteId; 2],
    },

    ModifyExptime {
        target: RouteId,
        exptime: Exptime,
        only_shortens: bool,
    },
    Rewriting {
        rewrite: Box<Rewrite>,
        target: RouteId,
        /// The error for a key that comes out empty or too long.
        if_invalid: RouteId,
    },
    RateLimited {
        target: RouteId,
        gets: Option<RateLimit>,
        sets: Option<RateLimit>,
    },
    /// `spare` takes a part of the reads while `server` is cold.
    SlowWarmUp {
        server: RouteId,
        spare: RouteId,
        settings: SlowWarmUp,
    },
    /// Each shadow gets a copy of the requests for its part of the keys.
    Shadowed {
        normal: RouteId,
        shadows: Vec<Shadow>,
    },
    All {
        children: Vec<RouteId>,
        reply_policy: ReplyPolicy,
    },
    /// Servers that each keep a copy of every key.
    Replicas(Vec<RouteId>),
    Failover(Failover),
    /// Asks one child after another until it has a hit.
    UntilHit(Vec<RouteId>),
    /// Copies live no longer than `exptime`.
    WarmUp {
        cold: RouteId,
        warm: RouteId,
        exptime: Option<Exptime>,
    },
}

/// Which of several replies the client gets, and when. `route_handles` shows the variants' names.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ReplyPolicy {
    /// The worst, once all are in.
    Worst,
    /// The first child's, once all are in.
    First,
    /// That of the first child that did not fail, once all are in.
    Foremost,
    /// The first child's, as soon as it comes.
    Initial,
    /// The first to come that is no failure.
    Fastest,
    /// One that more than half agree on, or else the commonest.
    Majority,
    /// None is awaited.
    Unheard,
}

/// A route that gets a copy of the requests for some of the keys.
#[derive(Debug)]
pub struct Shadow {
    pub target: RouteId,
    pub key_fractions: RangeInclusive<f64>,
}

impl Shadow {
    pub fn covers(&self, key: &[u8]) -> bool {
        self.key_fractions.contains(&key_fraction(key))
    }
}

/// A route that tries its children in order, until one does not fail.
#[derive(Debug)]
pub struct Failover {
    /// The children are ways to the same servers.
    pub are_alike: bool,
    pub children: Vec<RouteId>,
    pub by_client: bool,
    /// The children after the first are ordered by how often in a row they have failed.
    pub by_least_failures: bool,
    /// A request tries this many children at most. A change still deletes its key in the others.
    pub max_children: usize,
    /// A request stops at this many faults, apart from `uncounted` ones and unreachable servers.
    pub max_errors: usize,
    pub uncounted: Vec<Fault>,
    /// The faults that lead to the next child, for gets, for updates and for deletes.
    pub triggers: [Vec<Fault>; 3],
    /// For what goes to any child but the first. This makes those a gutter.
    pub max_ttl_seconds: Option<u32>,
    pub limit: Option<FailoverLimit>,
}

impl Failover {
    pub fn new(children: Vec<RouteId>) -> Self {
        let triggers = std::array::from_fn(|_| Fault::ALL.to_vec());
        Self {
            children,
            by_client: false,
            by_least_failures: false,
            max_children: usize::MAX,
            max_errors: usize::MAX,
            uncounted: Vec::new(),
            are_alike: false,
            triggers,
            max_ttl_seconds: None,
            limit: None,
        }
    }

    pub fn is_triggered(&self, operation: Operation, fault: Fault) -> bool {
        let [gets, updates, deletes] = &self.triggers;
        let triggers = match operation {
            _ if operation.is_read() => gets,
            Operation::Delete => deletes,
            _ => updates,
        };
        triggers.contains(&fault)
    }
}

/// A token bucket for failovers. Each request earns `rate` failovers, and up to `burst` can be
/// saved.
#[derive(Clone, Copy, Debug)]
pub struct FailoverLimit {
    pub rate: f64,
    pub burst: f64,
}

/// Why a request got no proper answer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    /// The server was known to be down, and was not asked.
    Down,
    ConnectError,
    ConnectTimeout,
    Timeout,
    /// The server answered with an error of its own, or hung up.
    Remote,
    /// The route is an error.
    Local,
    /// The route is an error that poses as a server which sheds load.
    Busy,
}

impl Fault {
    pub(super) const ALL: [Self; 7] = [
        Self::Down,
        Self::ConnectError,
        Self::ConnectTimeout,
        Self::Timeout,
        Self::Remote,
        Self::Local,
        Self::Busy,
    ];

    /// Whether there is no connection to the server, so that a failover doubles no load.
    pub fn is_unreachable(self) -> bool {
        matches!(self, Self::Down | Self::ConnectError | Self::ConnectTimeout)
    }
}

/// All of a request that a route's choice may depend on.
#[derive(Clone, Copy)]
pub struct Query<'a> {
    /// The key, without its routing prefix.
    pub key: &'a [u8],
    pub operation: Operation,
    pub unix_time: u32,
    /// Differs from request to request.
    pub serial: u64,
}

impl Route {
    /// The one child to go on with, if that is all that this route decides.
    #[inline]
    pub fn select(&self, query: &Query) -> Option<RouteId> {
        Some(match self {
            Self::Hash { placement, children } => {
                children[placement.pick(query.key, children.len())]
            }
            Self::ByPrefix(table) => table.longest_match(query.key),
            Self::ByOperation(policies) => policies[query.operation as usize],
            Self::Random(children) => {
                // With the child in the mix, nested choices are independent.
                let dice = mix(mix(query.serial) ^ children[0].0 as u64);
                children[(dice % children.len() as u64) as usize]
            }
            Self::ByTime { start, interval, phases, .. } => phases[phase(*start, *interval, query)],
            _ => return None,
        })
    }

    pub fn children(&self) -> Vec<RouteId> {
        match self {
            Self::Server(_) | Self::Null | Self::DevNull | Self::Error { .. } => Vec::new(),
            Self::Hash { children, .. }
            | Self::Random(children)
            | Self::Replicas(children)
            | Self::All { children, .. }
            | Self::Failover(Failover { children, .. })
            | Self::UntilHit(children) => children.clone(),
            Self::ByPrefix(table) => table.covering(b"").collect(),
            Self::ByOperation(policies) => policies.to_vec(),
            Self::ByTime { phases, .. } => phases.to_vec(),
            Self::ModifyExptime { target, .. }
            | Self::Rewriting { target, .. }
            | Self::RateLimited { target, .. } => vec![*target],
            Self::SlowWarmUp { server, spare, .. } => vec![*server, *spare],
            Self::Shadowed { normal, shadows } => {
                [*normal].into_iter().chain(shadows.iter().map(|shadow| shadow.target)).collect()
            }
            Self::WarmUp { cold, warm, .. } => vec![*cold, *warm],
        }
    }

    /// Whether a request goes to one child at most.
    pub fn only_chooses(&self) -> bool {
        matches!(
            self,
            Self::Hash { .. }
                | Self::ByPrefix(_)
                | Self::ByOperation(_)
                | Self::Random(_)
                | Self::ByTime { .. }
        )
    }
}

/// The phase of a migration that a key is in. Keys switch one by one, so that the new side's
/// misses are spread over an interval.
pub(super) fn phase(start: u32, interval: u32, query: &Query) -> usize {
    let Some(elapsed) = query.unix_time.checked_sub(start) else { return 0 };
    match elapsed.checked_sub(interval) {
        None => 1,
        Some(late) if late >= interval => 3,
        Some(late) => 1 + usize::from(late >= key_hash(query.key) % interval),
    }
}

/// Key prefixes and their routes.
#[derive(Debug)]
pub struct PrefixTable {
    /// Sorted.
    entries: Vec<(Vec<u8>, RouteId)>,
    /// For each entry, the longest other one that it starts with.
    enclosing: Vec<Option<usize>>,
    wildcard: RouteId,
}

impl PrefixTable {
    pub fn new(mut entries: Vec<(Vec<u8>, RouteId)>, wildcard: RouteId) -> Self {
        entries.sort_by(|first, second| first.0.cmp(&second.0));
        let mut table = Self { entries, enclosing: Vec::new(), wildcard };
        for index in 0..table.entries.len() {
            table.enclosing.push(table.match_before(index, &table.entries[index].0));
        }
        table
    }

    #[inline]
    fn longest_match(&self, key: &[u8]) -> RouteId {
        let end = self.entries.partition_point(|(prefix, _)| &prefix[..] <= key);
        self.match_before(end, key).map_or(self.wildcard, |index| self.entries[index].1)
    }

    /// The wildcard is last, with an empty prefix.
    pub fn entries(&self) -> impl Iterator<Item = (&[u8], RouteId)> {
        let entries = self.entries.iter().map(|(prefix, route)| (&prefix[..], *route));
        entries.chain([(&[][..], self.wildcard)])
    }

    /// The routes of all keys that start with `prefix`.
    pub fn covering(&self, prefix: &[u8]) -> impl Iterator<Item = RouteId> {
        let longer = self.entries.iter().filter(move |(entry, _)| entry.starts_with(prefix));
        longer.map(|&(_, route)| route).chain([self.longest_match(prefix)])
    }

    /// Whatever sorts between a key and a prefix of it starts with that prefix too.
    #[inline]
    fn match_before(&self, end: usize, key: &[u8]) -> Option<usize> {
        std::iter::successors(end.checked_sub(1), |&index| self.enclosing[index])
            .find(|&index| key.starts_with(&self.entries[index].0))
    }
}

/// The child in this place of the order, which with a client starts at that client's own.
#[inline]
pub fn nth_child(children: &[RouteId], client: Option<u64>, slot: usize) -> RouteId {
    let first = client.map_or(0, |client| (client % children.len() as u64) as usize);
    children[(first + slot) % children.len()]
}

/// The replicas in the key's order, which is the same for every router. The first is its primary.
pub fn ranked(replicas: &[RouteId], key: &[u8]) -> impl DoubleEndedIterator<Item = RouteId> {
    let hash = stable_hash(key);
    (0..replicas.len()).map(move |rank| nth_child(replicas, Some(hash), rank))
}
