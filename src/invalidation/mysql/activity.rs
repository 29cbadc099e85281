//! Notices writes that the log does not show, whatever kept them out of it.
//!
//! InnoDB keeps the time of each table's last change. If that moves, and the log has nothing for
//! the table around then, something was left out: by a filter, `sql_log_bin=0`, or a dump being
//! loaded. A write that was logged as a statement may have changed any table through a trigger, a
//! function or a view, so around one of those the log vouches for none. All times here are uptimes.

use std::collections::BTreeMap;
use std::time::Duration;

use super::table::TableName;

/// A commit is read from the log at most this long before it changes the table's time.
const COMMIT_TIME: Duration = Duration::from_millis(500);
/// The table's time is in whole seconds, so one change of it can stand for writes this much later.
const RESOLUTION: Duration = Duration::from_secs(1);
/// The tables of a wildcard come and go, so a change is remembered only for this long.
const MEMORY: Duration = Duration::from_secs(3600);

/// What the reader of the log has come across, for the inspector to compare with the tables' times.
#[derive(Default)]
pub struct LogObservations {
    /// When the reader last read a change of each table.
    pub changed_at: BTreeMap<TableName, Duration>,
    pub statement_write_at: Duration,
    /// The reader has passed all that was visible at this time.
    pub current_at: Duration,
}

impl LogObservations {
    /// Takes the tables of which a change has been read since the last call. A commit that is held
    /// at the visibility barrier has yet to change its table's time, so recent changes then stay
    /// recent.
    pub fn note_changes(&mut self, changed: Vec<TableName>, is_commit_held: bool, now: Duration) {
        self.changed_at.retain(|_, time| {
            if is_commit_held && now < *time + COMMIT_TIME {
                *time = now;
            }
            now < *time + MEMORY
        });
        self.changed_at.extend(changed.into_iter().map(|table| (table, now)));
    }
}

/// When a table was made and last changed, as the server writes them. The second may be empty.
pub type Times = [String; 2];

/// The changes of one table's times that the log has yet to explain.
pub struct Activity {
    times: Times,
    looked_at: Duration,
    /// At most two spans, oldest first. The second takes in all later changes.
    unexplained: Vec<Change>,
}

/// A span within which the times have moved.
struct Change {
    since: Duration,
    until: Duration,
    /// False if the table has been altered or made anew.
    is_write: bool,
}

impl Activity {
    pub fn new(times: Times, now: Duration) -> Self {
        Self { times, looked_at: now, unexplained: Vec::new() }
    }

    /// Notes the times that the server gave between `asked_at` and `until`. Returns whether the
    /// table has been altered or made anew.
    pub fn note(&mut self, times: Times, [asked_at, until]: [Duration; 2]) -> bool {
        let is_altered = times[0] != self.times[0];
        let is_write = !is_altered && !times[1].is_empty();
        match &mut self.unexplained[..] {
            _ if times == self.times => {}
            [_, last] => (last.until, last.is_write) = (until, last.is_write || is_write),
            _ => self.unexplained.push(Change { since: self.looked_at, until, is_write }),
        }
        (self.times, self.looked_at) = (times, asked_at);
        is_altered
    }

    /// Whether the log has by now failed to explain a change. Without `doubts_writes`, a write
    /// needs no explanation unless one was logged as a statement.
    pub fn has_unlogged_change(
        &mut self,
        table: &TableName,
        observations: &LogObservations,
        doubts_writes: bool,
    ) -> bool {
        let changed_at = observations.changed_at.get(table).copied().unwrap_or_default();
        let is_read = |change: &mut Change| change.until + RESOLUTION <= observations.current_at;
        let unlogged = self.unexplained.extract_if(.., is_read).filter(|change| {
            let since = change.since.saturating_sub(COMMIT_TIME);
            (changed_at < since && (doubts_writes || !change.is_write))
                || (change.is_write && observations.statement_write_at >= since)
        });
        unlogged.count() > 0
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn table(name: &str) -> TableName {
        TableName { schema: "app".into(), table: name.into() }
    }

    #[test]
    fn a_change_stays_recent_for_as_long_as_its_commit_is_held() {
        let (at, mut observations) = (Duration::from_millis, LogObservations::default());
        observations.note_changes(vec![table("b")], false, at(9000));
        observations.note_changes(vec![table("a")], false, at(10_000));
        for tick in 1..100 {
            observations.note_changes(Vec::new(), (3..=90).contains(&tick), at(10_000 + 50 * tick));
        }
        assert_eq!(Vec::from_iter(observations.changed_at.into_values()), [at(14_500), at(9000)]);
    }

    #[test]
    fn a_change_counts_once_the_log_has_been_read_past_it_and_does_not_show_it() {
        let at = Duration::from_secs;
        for (changed_at, statement_write_at, expected) in
            [(0, 0, true), (11, 0, false), (11, 11, true)]
        {
            let mut activity = Activity::new(["made", "a"].map(String::from), at(10));
            activity.note(["made", "b"].map(String::from), [at(11); 2]);
            let verdicts = [11, 12, 13].map(|current_at| {
                let observations = LogObservations {
                    changed_at: [(table("a"), at(changed_at))].into(),
                    statement_write_at: at(statement_write_at),
                    current_at: at(current_at),
                };
                activity.has_unlogged_change(&table("a"), &observations, true)
            });
            assert_eq!(verdicts, [false, expected, false]);
        }
    }
}
