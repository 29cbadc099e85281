//! Which transactions have been seen, in each server's own terms.

use std::collections::BTreeMap;
use std::fmt::{self, Display};
use std::ops::RangeInclusive;

use bytes::Buf;
use mysql_common::packets::{GnoInterval, Sid, Tag};
use uuid::Uuid;

use crate::invalidation::error::{FollowError, take};

/// A global transaction id, in MariaDB's form or MySQL's.
pub enum Gtid {
    Mariadb { domain: u32, server: u32, number: u64 },
    Mysql { source: Origin, number: u64 },
}

/// A server's id, and a tag that is usually empty.
type Origin = (Uuid, String);

/// A set of GTIDs. It is of one kind of server, so one of its two maps is empty.
#[derive(Default)]
pub struct Gtids {
    /// MariaDB's: the last server and number in each domain.
    domains: BTreeMap<u32, (u32, u64)>,
    /// MySQL's: the runs of numbers from each origin, in order and not touching.
    runs: BTreeMap<Origin, Vec<RangeInclusive<u64>>>,
}

impl Gtid {
    /// Parses the body of MySQL's event for a tagged GTID, whose fields are numbered.
    pub fn tagged(mut body: &[u8]) -> Result<Self, FollowError> {
        let (mut id, mut number, mut tag) = ([0; 16], 0, &[][..]);
        // A version, a length, and the last field that must be understood.
        (0..3).try_for_each(|_| variable(&mut body).map(drop))?;
        loop {
            match variable(&mut body)? {
                0 => drop(variable(&mut body)?),
                1 => id
                    .iter_mut()
                    .try_for_each(|byte| variable(&mut body).map(|value| *byte = value as u8))?,
                2 => number = variable(&mut body)? >> 1,
                3 => tag = variable(&mut body).and_then(|count| take(&mut body, count as usize))?,
                _ => {
                    return Ok(Self::Mysql {
                        source: (Uuid::from_bytes(id), String::from_utf8_lossy(tag).into()),
                        number,
                    });
                }
            }
        }
    }
}

/// A number whose length is the count of ones at its low end.
fn variable(input: &mut &[u8]) -> Result<u64, FollowError> {
    let first = input.try_get_u8()?;
    match first.trailing_ones() {
        8 => Ok(input.try_get_u64_le()?),
        more => Ok((input.try_get_uint_le(more as usize)? << 8 | u64::from(first)) >> (more + 1)),
    }
}

impl Gtids {
    pub fn parse(text: &str) -> Result<Self, FollowError> {
        let mut set = Self::default();
        for entry in text.split(',').map(str::trim).filter(|entry| !entry.is_empty()) {
            set.add_entry(entry)
                .ok_or_else(|| FollowError::unreadable(format!("{entry:?} is no GTID")))?;
        }
        Ok(set)
    }

    fn add_entry(&mut self, entry: &str) -> Option<()> {
        let Some((id, parts)) = entry.split_once(':') else {
            let mut numbers = entry.split('-');
            self.domains.insert(
                numbers.next()?.parse().ok()?,
                (numbers.next()?.parse().ok()?, numbers.next()?.parse().ok()?),
            );
            return Some(());
        };
        let mut source = (id.parse().ok()?, String::new());
        for part in parts.split(':') {
            let (first, last) = part.split_once('-').unwrap_or((part, part));
            match first.parse() {
                Ok(first) => {
                    let last = last.parse().ok().filter(|&last| first <= last)?;
                    self.add_run(source.clone(), first..=last);
                }
                Err(_) => source.1 = part.into(),
            }
        }
        Some(())
    }

    pub fn add(&mut self, gtid: Gtid) {
        match gtid {
            Gtid::Mariadb { domain, server, number } => {
                self.domains.insert(domain, (server, number));
            }
            Gtid::Mysql { source, number } => self.add_run(source, number..=number),
        }
    }

    fn add_run(&mut self, source: Origin, new: RangeInclusive<u64>) {
        let runs = self.runs.entry(source).or_default();
        let touching = runs.partition_point(|run| *run.end() < new.start().saturating_sub(1))
            ..runs.partition_point(|run| *run.start() <= new.end().saturating_add(1));
        let joined = runs[touching.clone()].iter().fold(new, |joined, run| {
            *joined.start().min(run.start())..=*joined.end().max(run.end())
        });
        runs.splice(touching, [joined]);
    }

    pub fn has(&self, gtid: &Gtid) -> bool {
        match gtid {
            Gtid::Mariadb { domain, number, .. } => {
                self.domains.get(domain).is_some_and(|(_, last)| number <= last)
            }
            Gtid::Mysql { source, number } => self.has_run(source, &(*number..=*number)),
        }
    }

    pub fn has_all(&self, other: &Self) -> bool {
        other
            .domains
            .iter()
            .all(|(&domain, &(server, number))| self.has(&Gtid::Mariadb { domain, server, number }))
            && other
                .runs
                .iter()
                .all(|(source, runs)| runs.iter().all(|run| self.has_run(source, run)))
    }

    /// Whether a GTID list of MariaDB's has reached each GTID of this set.
    pub fn are_reached_by(&self, list: &[Gtid]) -> bool {
        self.domains.iter().all(|(own_domain, (own_server, last))| {
            list.iter().any(|gtid| {
                matches!(gtid, Gtid::Mariadb { domain, server, number }
                    if domain == own_domain && server == own_server && number >= last)
            })
        })
    }

    /// The set in the form in which MySQL is asked for all other transactions.
    pub fn sids(&self) -> Result<Vec<Sid<'static>>, FollowError> {
        let sid = |((id, tag), runs): (&Origin, &Vec<RangeInclusive<u64>>)| {
            let intervals =
                runs.iter().map(|run| GnoInterval::new(*run.start(), run.end().saturating_add(1)));
            let sid = Sid::new(id.into_bytes()).with_intervals(intervals.collect());
            if tag.is_empty() {
                Ok(sid)
            } else {
                Ok(sid.with_tag(Tag::new(tag.clone()).map_err(FollowError::unreadable)?))
            }
        };
        self.runs.iter().map(sid).collect()
    }

    fn has_run(&self, source: &Origin, wanted: &RangeInclusive<u64>) -> bool {
        self.runs
            .get(source)
            .into_iter()
            .flatten()
            .any(|run| run.start() <= wanted.start() && wanted.end() <= run.end())
    }
}

impl Display for Gtids {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let domains = self
            .domains
            .iter()
            .map(|(domain, (server, number))| format!("{domain}-{server}-{number}"));
        let sources = self.runs.iter().map(|((id, tag), runs)| {
            let runs: String =
                runs.iter().map(|run| format!(":{}-{}", run.start(), run.end())).collect();
            format!("{id}{}{tag}{runs}", if tag.is_empty() { "" } else { ":" })
        });
        out.write_str(&domains.chain(sources).collect::<Vec<_>>().join(","))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn transactions_that_come_out_of_order_join_into_runs() {
        let id = Uuid::max();
        let mut set = Gtids::parse(&format!("{id}:1-3:9:blue:1")).unwrap();
        [5, 7, 4, 2, 8]
            .into_iter()
            .for_each(|number| set.add(Gtid::Mysql { source: (id, String::new()), number }));
        assert_eq!(set.to_string(), format!("{id}:1-5:7-9,{id}:blue:1-1"));
        let has_all = |text: &str| set.has_all(&Gtids::parse(&format!("{id}:{text}")).unwrap());
        assert_eq!(["2-5:8:blue:1", "5-7", "red:1"].map(has_all), [true, false, false]);
    }

    #[test]
    fn a_list_must_reach_every_domain_by_the_same_server() {
        let gtid = |(domain, server, number)| Gtid::Mariadb { domain, server, number };
        let list = [(0, 1, 5), (0, 2, 3), (7, 1, 9)].map(gtid);
        let is_reached = |text| Gtids::parse(text).unwrap().are_reached_by(&list);
        assert_eq!(["", "0-1-5,7-1-9", "0-2-3"].map(is_reached), [true; 3]);
        assert_eq!(["0-1-5,7-1-10", "0-2-4", "8-1-1"].map(is_reached), [false; 3]);
    }

    #[test]
    fn runs_are_put_in_order_and_a_backward_one_is_refused() {
        let id = Uuid::max();
        let set = Gtids::parse(&format!("{id}:9:1-4:3-5")).unwrap();
        assert_eq!(set.to_string(), format!("{id}:1-5:9-9"));
        assert!(Gtids::parse(&format!("{id}:9-1")).is_err());
    }
}
