//! How much of MariaDB's log its readers can see.
//!
//! `binlog_snapshot_position` moves as a commit becomes visible. But it also jumps to
//! the end at a rotation and at the checkpoint after one, past any commit that is not.
//! So it is believed at once only where a transaction ends.

use std::time::{Duration, Instant};

use super::connection::Connection;
use crate::invalidation::error::FollowError;
use crate::invalidation::source::Coordinates;

/// No more than this many groups are between the log and the readers.
const GROUPS_UNDER_WAY: u64 = 2;
/// A commit that waits for no replica takes far less than this.
const COMMIT_TIME: Duration = Duration::from_millis(20);

/// The coordinates up to which MariaDB's commits are known to be visible.
#[derive(Default)]
pub struct VisibilityTracker {
    pub visible: Coordinates,
    /// Where the transactions at the visibility barrier end, in order.
    pub commit_ends: Vec<Coordinates>,
    doubtful: Option<Reading>,
}

#[derive(Clone, Copy)]
struct Reading {
    coordinates: Coordinates,
    groups: u64,
    at: Instant,
}

impl VisibilityTracker {
    /// Asks the server, and updates `visible`. Returns the coordinates that the server gives, which
    /// no reader is past.
    pub fn take(&mut self, control: &mut Connection) -> Result<Coordinates, FollowError> {
        let LogStatus { file, offset, groups } = LogStatus::ask(control)?;
        let now =
            Reading { coordinates: Coordinates::new(&file, offset), groups, at: Instant::now() };

        let ends_a_commit = |coordinates| self.commit_ends.binary_search(&coordinates).is_ok();
        let mut waits_for_replica = || {
            let sessions =
                control.value("SHOW STATUS LIKE 'Rpl\\_semi\\_sync\\_master\\_wait\\_sessions'", 1);
            sessions.map(|count| !matches!(&count[..], "" | "0"))
        };
        let believed = match self.doubtful {
            _ if ends_a_commit(now.coordinates) => Some(now.coordinates),
            Some(old)
                if ends_a_commit(old.coordinates)
                    || now.groups >= old.groups + GROUPS_UNDER_WAY =>
            {
                Some(old.coordinates)
            }
            Some(old) if old.at.elapsed() >= COMMIT_TIME && !waits_for_replica()? => {
                Some(old.coordinates)
            }
            _ => None,
        };
        if let Some(coordinates) = believed {
            (self.visible, self.doubtful) = (coordinates.max(self.visible), None);
        }
        if now.coordinates > self.visible {
            self.doubtful.get_or_insert(now);
        }
        Ok(now.coordinates)
    }
}

/// MariaDB's `binlog_snapshot_*` status, and its count of group commits.
pub struct LogStatus {
    pub file: String,
    pub offset: u64,
    groups: u64,
}

impl LogStatus {
    pub fn ask(control: &mut Connection) -> Result<Self, FollowError> {
        let rows = control.query("SHOW STATUS LIKE 'binlog\\_%'")?;
        let value = |name: &str| {
            rows.iter()
                .find(|row| row.first().is_some_and(|own| own == name))
                .and_then(|row| row.get(1))
        };
        let number = |name| {
            value(name)
                .and_then(|text| text.parse().ok())
                .ok_or_else(|| FollowError::unfit(format!("it has no {name}")))
        };
        Ok(Self {
            file: value("Binlog_snapshot_file").cloned().unwrap_or_default(),
            offset: number("Binlog_snapshot_position")?,
            groups: number("Binlog_group_commits")?,
        })
    }
}
