//! How long the follower backs off after a failure, and when a failure becomes a gap.

use std::time::Duration;

use crate::base::warnings::Warnings;
use crate::invalidation::error::FollowError;

const FIRST_BACKOFF: Duration = Duration::from_millis(20);
const MAX_BACKOFF: Duration = Duration::from_secs(1);
/// A failure after a connection has lasted this long begins another outage.
const HEALTHY_TIME: Duration = Duration::from_secs(10);
const TRIES_OF_UNREADABLE: u32 = 3;

/// The follower's failures since it last made progress.
#[derive(Default)]
pub struct Retries {
    pub backoff: Duration,
    /// How often the log was unreadable at the present position, however long each attempt took.
    unreadables: u32,
    /// The failures of the present outage that have been logged.
    pub warnings: Warnings,
}

impl Retries {
    /// Notes a failure, and returns whether trying again at this position is of no use.
    pub fn note(&mut self, error: &FollowError, has_moved: bool, lasted: Duration) -> bool {
        if has_moved {
            self.unreadables = 0;
        }
        if has_moved || lasted > HEALTHY_TIME {
            self.backoff = Duration::ZERO;
            self.warnings.clear();
        }
        self.backoff = (2 * self.backoff).clamp(FIRST_BACKOFF, MAX_BACKOFF);
        self.unreadables += u32::from(matches!(error, FollowError::Unreadable(_)));
        matches!(error, FollowError::Gap(_)) || self.unreadables >= TRIES_OF_UNREADABLE
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_event_that_fails_three_times_at_one_position_is_a_gap_however_slowly() {
        for lasted in [Duration::ZERO, 2 * HEALTHY_TIME] {
            let (mut retries, error) = (Retries::default(), FollowError::unreadable("damage"));
            let gaps = [false, false, true, false, false]
                .map(|has_moved| retries.note(&error, has_moved, lasted));
            assert_eq!(gaps, [false, false, false, false, true]);
        }
    }
}
