//! Writes the lines of a `stats` reply, or notes their counts for `stats reset`.

use std::collections::HashMap;
use std::fmt::Display;

use super::table::{StatTable, StatValue};
use crate::protocol::Reply;

/// Each count as of the last `stats reset`. A reset cannot clear the counters, since only their cores
/// write them.
pub type Baseline = HashMap<String, u64>;

/// Where the lines of a report go.
pub enum Lines<'a> {
    Sending(&'a Baseline, &'a mut dyn FnMut(Reply)),
    Resetting(&'a mut Baseline),
}

impl Lines<'_> {
    pub fn table(&mut self, table: StatTable) {
        for (name, value) in table.0 {
            match value {
                StatValue::Counter(count) => self.count(name.stat, count),
                StatValue::Gauge(number) => self.stat(name.stat, number),
                StatValue::Text(text) => self.stat(name.stat, text),
            }
        }
    }

    pub fn stat(&mut self, name: impl Display, value: impl Display) {
        if let Self::Sending(_, reply) = self {
            reply(Reply::Stat { name: &name.to_string(), value: &value.to_string() });
        }
    }

    /// A stat that `stats reset` starts again.
    pub fn count(&mut self, name: impl Display, total: u64) {
        let name = name.to_string();
        match self {
            Self::Sending(baseline, _) => {
                let start = baseline.get(&name).copied().unwrap_or(0);
                self.stat(name, total.saturating_sub(start));
            }
            Self::Resetting(baseline) => drop(baseline.insert(name, total)),
        }
    }
}
