//! Whom a router or a client that follows no database asks to catch up, and what their answers
//! prove. `net/catch_up/` does the asking.

use std::collections::HashMap;
use std::sync::atomic::Ordering::Relaxed;

use super::health::{Health, Server};
use super::shared::ConfigSnapshot;
use crate::protocol::{CatchUpOutcome, CatchUpScope, Failure};
use crate::topology::Address;

/// A router or a server, and the form of `catch_up` that it is sent.
pub type CatchUpTarget = (Address, CatchUpScope);

/// One round of questions, and the answers so far.
///
/// One router's `OK` is enough, since its pipeline deletes on all servers. Failing that, every
/// server must follow the database itself and say `OK`.
#[derive(Default)]
pub struct CatchUpRound {
    pub routers: Vec<CatchUpTarget>,
    /// The servers, by the family of keys that they share.
    families: Vec<Vec<CatchUpTarget>>,
    answers: HashMap<CatchUpTarget, Option<CatchUpOutcome>>,
}

impl CatchUpRound {
    pub fn new(snapshot: &ConfigSnapshot, is_in_client: bool) -> Self {
        let mut round = Self::default();
        for layout in snapshot.layouts.all() {
            for family in layout.topology.servers_by_family() {
                let add = |index: usize| round.add_server(&layout.servers[index]);
                let family = family.into_iter().map(add).collect();
                round.families.push(family);
            }
        }
        // Another router's deletes do not reach this process's own store.
        if !round.answers.contains_key(&(Address::Local, CatchUpScope::Served)) {
            let topology = snapshot.topology();
            let scope = if is_in_client { CatchUpScope::Served } else { CatchUpScope::Cluster };
            let own = topology.destinations.iter().filter(|it| it.options.is_router);
            round.routers.extend(own.map(|it| (it.address.clone(), scope)));
            let others = topology.routers_of_other_clusters().into_iter();
            round.routers.extend(others.map(|address| (address, CatchUpScope::Region)));
            for router in &round.routers {
                round.answers.entry(router.clone()).or_default();
            }
        }
        round
    }

    pub fn has(&self, target: &CatchUpTarget) -> bool {
        self.answers.contains_key(target)
    }

    /// Those who have yet to answer.
    pub fn unanswered(&self) -> impl Iterator<Item = &CatchUpTarget> {
        self.answers.iter().filter(|(_, answer)| answer.is_none()).map(|(target, _)| target)
    }

    pub fn note(&mut self, target: CatchUpTarget, answer: CatchUpOutcome) {
        self.answers.insert(target, Some(answer));
    }

    pub fn confirming_router(&self) -> Option<&CatchUpTarget> {
        self.routers.iter().find(|router| self.answer_of(router) == Some(Ok(())))
    }

    /// `None` while the answers that are missing could change it.
    pub fn outcome(&self) -> Option<CatchUpOutcome> {
        let is_ok = |target| self.answer_of(target) == Some(Ok(()));
        let follows_nothing = |target| self.answer_of(target) == Some(Err(Failure::NotFollowing));
        // A family whose servers all follow nothing, such as that of sessions, has no deletes to
        // wait for, unless a router makes them.
        let has_no_pipeline = self.routers.iter().all(follows_nothing);
        let mut families = self
            .families
            .iter()
            .filter(|family| !(has_no_pipeline && family.iter().all(follows_nothing)));
        let have_servers_confirmed = self.families.iter().flatten().any(is_ok)
            && families.all(|family| family.iter().all(is_ok));
        if have_servers_confirmed || self.confirming_router().is_some() {
            return Some(Ok(()));
        }
        let answers = self.answers.values().copied().collect::<Option<Vec<_>>>()?;
        // Asking again can help after a timeout. Otherwise the most telling cause wins.
        let rank = |failure: &Failure| match failure {
            Failure::CatchUpTimeout => 3,
            Failure::Unconfirmed => 1,
            Failure::NotFollowing => 0,
            _ => 2,
        };
        let failures = answers.into_iter().map(|it| it.err().unwrap_or(Failure::Unconfirmed));
        Some(Err(failures.max_by_key(rank).unwrap_or(Failure::NotFollowing)))
    }

    fn add_server(&mut self, server: &Server) -> CatchUpTarget {
        // Only lookaside deletes prefixes. Others are not asked, since twemproxy would hang up.
        let is_other_program =
            server.was_reached.load(Relaxed) && !server.deletes_prefixes.load(Relaxed);
        let known = if is_other_program || server.address == Address::Local {
            Some(Err(Failure::NotFollowing))
        } else {
            // Its keys may be read from a gutter now, and from the server again at any time.
            (server.health() != Health::Up).then_some(Err(Failure::Unconfirmed))
        };
        let target = (server.address.clone(), CatchUpScope::Served);
        self.answers.insert(target.clone(), known);
        target
    }

    fn answer_of(&self, target: &CatchUpTarget) -> Option<CatchUpOutcome> {
        self.answers.get(target).copied().flatten()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each letter is one answer, and `?` is one that has not come. A space ends a family.
    fn outcome(routers: &str, families: &str) -> Option<CatchUpOutcome> {
        let mut answers = HashMap::new();
        let mut add = |letter| {
            let target = (Address::Unix(answers.len().to_string()), CatchUpScope::Served);
            let answer = match letter {
                'k' => Some(Ok(())),
                'n' => Some(Err(Failure::NotFollowing)),
                't' => Some(Err(Failure::CatchUpTimeout)),
                'u' => Some(Err(Failure::Unconfirmed)),
                _ => None,
            };
            answers.insert(target.clone(), answer);
            target
        };
        let routers = routers.chars().map(&mut add).collect();
        let families = families.split(' ').map(|it| it.chars().map(&mut add).collect()).collect();
        CatchUpRound { routers, families, answers }.outcome()
    }

    #[test]
    fn it_takes_one_router_or_all_servers_of_the_families_that_follow() {
        for (routers, families, expected) in [
            ("?uk", "?n", Some(Ok(()))),
            ("?", "kk k", Some(Ok(()))),
            ("n", "kk nn", Some(Ok(()))),
            ("?", "kk nn", None),
            ("", "k?", None),
            ("u", "kk nn", Some(Err(Failure::Unconfirmed))),
            ("", "kn", Some(Err(Failure::Unconfirmed))),
            ("", "kk nu", Some(Err(Failure::Unconfirmed))),
            ("ut", "nn", Some(Err(Failure::CatchUpTimeout))),
            ("n", "nn", Some(Err(Failure::NotFollowing))),
            ("", "", Some(Err(Failure::NotFollowing))),
        ] {
            assert_eq!(outcome(routers, families), expected, "{routers:?} {families:?}");
        }
    }
}
