//! `stats lag`, by which a router that follows tells the others which keys they may serve.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use super::keys::Template;
use super::pipelines::Pipelines;
use crate::protocol::escaped;

/// The state of all pipelines of one process. Routers of different releases exchange it, so a row
/// keeps its name and meaning.
#[derive(Debug, Default, PartialEq)]
pub struct LagReport {
    /// Each lane's greatest lag in any database. `None` until it has caught up with all of them.
    lanes: BTreeMap<String, Option<Duration>>,
    pub has_statement_keys: bool,
    /// The templates whose changes the log may leave out, escaped.
    suspended: BTreeSet<String>,
}

impl LagReport {
    /// It waits for no disk, so a core may call it.
    pub fn of(pipelines: &Pipelines) -> Self {
        let (mut report, mut has_unstarted) = (Self::default(), false);
        for status in pipelines.all().iter().map(|pipeline| &pipeline.status) {
            // The pipeline suspends keys before it says that it has caught up, so they are read after.
            let (lanes, coverage) = (status.lane_lags(), status.coverage.snapshot());
            has_unstarted |= lanes.is_empty();
            for (name, lag) in lanes {
                let greatest = report.lanes.entry(name).or_insert(lag);
                *greatest = greatest.zip(lag).map(|(one, other)| one.max(other));
            }
            report.has_statement_keys |= coverage.has_statement_keys();
            if status.suspended_rules() > 0 {
                report.suspended.extend(coverage.suspended_templates().map(name_of));
            }
        }
        if has_unstarted {
            report.lanes.values_mut().for_each(|lag| *lag = None);
        }
        report
    }

    /// The name and the value of each stat.
    pub fn rows(&self) -> impl Iterator<Item = (String, String)> {
        let lanes = self.lanes.iter().map(|(name, lag)| {
            (format!("lane:{name}"), lag.map_or("none".into(), |lag| lag.as_millis().to_string()))
        });
        let suspended = self.suspended.iter().map(|name| (format!("suspended:{name}"), "1".into()));
        let statement_keys = u8::from(self.has_statement_keys).to_string();
        lanes.chain(suspended).chain([("statement_keys".into(), statement_keys)])
    }

    /// Reads one of [`Self::rows`], and skips any other.
    pub fn note(&mut self, name: &str, value: &str) {
        match name.split_once(':') {
            Some(("lane", lane)) => {
                self.lanes.insert(lane.into(), value.parse().ok().map(Duration::from_millis));
            }
            Some(("suspended", template)) => drop(self.suspended.insert(template.into())),
            None if name == "statement_keys" => self.has_statement_keys = value != "0",
            _ => {}
        }
    }

    /// The greatest lag of the lanes that lead to this cluster. `None` if there is no such lane, or
    /// one has never caught up.
    pub fn lag_of(&self, cluster: &str) -> Option<Duration> {
        let part = format!("+{cluster}+");
        let lanes = self.lanes.iter().filter(|(name, _)| format!("+{name}+").contains(&part));
        lanes.map(|(_, lag)| *lag).collect::<Option<Vec<_>>>()?.into_iter().max()
    }

    pub fn suspends(&self, template: &Template) -> bool {
        !self.suspended.is_empty() && self.suspended.contains(&name_of(template))
    }
}

fn name_of(template: &Template) -> String {
    escaped(template.to_string().as_bytes()).to_string()
}
