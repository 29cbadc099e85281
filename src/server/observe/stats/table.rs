//! The typed rows from which both `stats` and `/metrics` are written.

use crate::base::counts::StatName;

/// The value of one row.
pub enum StatValue {
    /// A count of events, which `stats reset` starts again.
    Counter(u64),
    Gauge(u64),
    /// Only `stats` can show it.
    Text(String),
}

/// The rows of plain `stats`, in their order. Those that have a metric's name are in `/metrics` too.
#[derive(Default)]
pub struct StatTable(pub Vec<(StatName, StatValue)>);

impl StatTable {
    /// A later count of the same stat replaces the earlier one.
    pub fn counter(&mut self, name: impl Into<StatName>, count: u64) {
        let name = name.into();
        match self.0.iter_mut().find(|(other, _)| other.stat == name.stat) {
            Some((_, value)) => *value = StatValue::Counter(count),
            None => self.0.push((name, StatValue::Counter(count))),
        }
    }

    pub fn gauge(&mut self, name: impl Into<StatName>, number: impl TryInto<u64>) {
        self.0.push((name.into(), StatValue::Gauge(number.try_into().unwrap_or(u64::MAX))));
    }

    pub fn text(&mut self, stat: &'static str, text: impl ToString) {
        self.0.push((stat.into(), StatValue::Text(text.to_string())));
    }
}
