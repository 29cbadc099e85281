//! What the listed routers have answered, and which keys must miss because of it.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use crate::invalidation::{Coverage, LagReport, Template};
use crate::protocol::Invalidation;
use crate::server::roles::planner;
use crate::topology::{Address, Topology};

/// The outcome of one poll.
pub enum Answer {
    /// `asked_at` is an uptime. The report's lags count from then, so no clocks are compared.
    Follows {
        report: LagReport,
        asked_at: Duration,
    },
    DoesNotFollow,
    Failed(String),
}

/// One listed router.
#[derive(Default)]
struct Peer {
    /// What it said last. A failure leaves that as it is.
    follows: Option<bool>,
    /// Why its last poll has failed.
    failure: Option<String>,
}

/// The state of the watch. It is given the answers and the time.
#[derive(Default)]
pub struct Followers {
    max_lag: Option<Duration>,
    pub has_following_server: bool,
    templates: Vec<Template>,
    cluster: String,
    names_database: bool,
    /// What the file says, which stands until there is a report.
    has_statement_keys: bool,
    peers: BTreeMap<Address, Peer>,
    /// It has turned out that no listed router follows, so there is no lag to go by.
    has_no_follower: bool,
    /// The latest uptime at which this cluster had all its deletes, and the report that says so.
    current: Option<(Duration, LagReport)>,
    is_behind: bool,
    has_warned: bool,
    /// What the last coverage was made of: whether statements name keys, and the ranges that miss.
    published: Option<(bool, BTreeSet<Invalidation>)>,
}

impl Followers {
    pub fn new(max_lag: Option<Duration>) -> Self {
        Self { max_lag, ..Self::default() }
    }

    pub fn note_topology(&mut self, topology: &Topology) {
        let file = &topology.invalidation;
        self.templates = planner::templates(file).unwrap_or_default();
        self.cluster = file.cluster.clone().unwrap_or_default();
        self.names_database = file.database.is_some() || !file.named_databases.is_empty();
        let has_only_database = self.names_database && self.templates.is_empty();
        self.has_statement_keys =
            !file.is_templates_only && (file.has_statement_keys || has_only_database);
        let mut listed = BTreeSet::new();
        if self.max_lag.is_some() && (self.has_statement_keys || !self.templates.is_empty()) {
            let own = topology.destinations.iter().filter(|it| it.options.is_router);
            listed.extend(own.map(|it| it.address.clone()));
            listed.extend(topology.routers_of_other_clusters());
        }
        // An empty list has shown nothing about the routers that are listed now.
        self.has_no_follower &= !self.peers.is_empty();
        self.peers.retain(|address, _| listed.contains(address));
        for address in listed {
            self.peers.entry(address).or_default();
        }
        self.published = None;
    }

    pub fn note_answer(&mut self, address: &Address, answer: Answer) {
        let Some(peer) = self.peers.get_mut(address) else { return };
        match answer {
            Answer::Failed(cause) => peer.failure = Some(cause),
            Answer::DoesNotFollow => *peer = Peer { follows: Some(false), failure: None },
            Answer::Follows { report, asked_at } => {
                *peer = Peer { follows: Some(true), failure: None };
                let at = report.lag_of(&self.cluster).map(|lag| asked_at.saturating_sub(lag));
                // Any one follower makes all the deletes.
                if let Some(at) = at.filter(|&at| Some(at) >= self.current_at()) {
                    self.current = Some((at, report));
                }
            }
        }
    }

    pub fn listed(&self) -> BTreeSet<Address> {
        self.peers.keys().cloned().collect()
    }

    pub fn is_behind(&self) -> bool {
        self.is_behind
    }

    pub fn awaits_first_answers(&self) -> bool {
        self.is_behind && self.peers.values().any(|it| it.follows.is_none() && it.failure.is_none())
    }

    /// Call this after each change, and as time passes. `None` if the last coverage still holds.
    pub fn next_coverage(&mut self, now: Duration) -> Option<Coverage> {
        self.look_for_follower();
        let lag = self.current_at().map(|current_at| now.saturating_sub(current_at));
        let is_late = self.max_lag.is_some_and(|most| lag.is_none_or(|lag| lag > most));
        self.set_behind(is_late && !self.has_no_follower);

        let report = self.current.as_ref().map(|(_, report)| report);
        let has_statement_keys = self.costs_every_key();
        let suspended = self.templates.iter().filter(|it| report.is_some_and(|by| by.suspends(it)));
        let mut missing = BTreeSet::from_iter(suspended.map(Template::key_range));
        missing.extend(self.is_behind.then_some(Invalidation::Flush));
        let next = (has_statement_keys, missing);
        if self.published.as_ref() == Some(&next) {
            return None;
        }
        let (_, missing) = self.published.insert(next);
        Some(Coverage::new(&self.templates, true, &BTreeMap::new(), has_statement_keys, missing))
    }

    /// A router that has never answered may be the follower, unless the others have already shown
    /// that the deletes come from elsewhere.
    fn look_for_follower(&mut self) {
        let answers = || self.peers.values().map(|peer| peer.follows);
        if answers().any(|follows| follows == Some(true)) {
            self.has_no_follower = false;
        } else if self.peers.is_empty() || (self.has_following_server && !self.names_database) {
            (self.has_no_follower, self.current) = (true, None);
        } else if answers().all(|follows| follows == Some(false)) && !self.has_no_follower {
            tracing::info!("no listed router follows a database, so --max-lag has no effect here");
            (self.has_no_follower, self.current) = (true, None);
        }
    }

    fn set_behind(&mut self, is_behind: bool) {
        self.is_behind = is_behind;
        let must_warn = is_behind && !self.awaits_first_answers();
        if must_warn && !self.has_warned {
            let failed = self.peers.iter().filter(|(_, peer)| peer.follows != Some(false));
            let causes: String = failed
                .filter_map(|(address, it)| Some(format!("; {address}: {}", it.failure.as_ref()?)))
                .collect();
            let keys = if self.costs_every_key() { "all keys" } else { "the templates' keys" };
            tracing::warn!(
                "{keys} miss, since no listed router is within --max-lag of the database{causes}"
            );
        } else if self.has_warned && !is_behind {
            tracing::info!("a listed router is within --max-lag, so keys are served again");
        }
        self.has_warned = is_behind && (must_warn || self.has_warned);
    }

    fn costs_every_key(&self) -> bool {
        self.current.as_ref().map_or(self.has_statement_keys, |(_, it)| it.has_statement_keys)
    }

    fn current_at(&self) -> Option<Duration> {
        self.current.as_ref().map(|&(current_at, _)| current_at)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::topology::{Environment, Format};

    #[test]
    fn routers_that_a_reload_lists_first_must_answer_before_keys_are_served() {
        let mut followers = Followers::new(Some(Duration::from_secs(30)));
        for (routers, must_miss) in [("", false), ("'127.0.0.1:1'", true), ("", false)] {
            let file = format!(
                "invalidate.users = ['user:{{id}}']
                region.r.cluster.c = {{ routers = [{routers}], pool.default.servers = ['local'] }}"
            );
            let (environment, resolve) = (Environment::default(), &mut |_: &Address| Vec::new());
            let topology = Topology::compile(&file, Format::Deployment, &environment, resolve);
            let mut topology = topology.unwrap();
            topology.add_peers(resolve);
            followers.note_topology(&topology);
            let coverage = followers.next_coverage(Duration::ZERO).unwrap();
            assert_eq!(coverage.must_miss(b"user:1", false), must_miss, "{routers}");
        }
    }
}
