//! Unix time that never steps.

use std::time::{Duration, Instant, SystemTime};

use crate::store::UnixTime;

/// The system's time at start, plus the time elapsed since. Setting the
/// system's clock thus neither revives nor expires an item.
pub struct Clock {
    started: Instant,
    started_since_epoch: Duration,
}

impl Clock {
    pub fn start() -> Self {
        Self {
            started: Instant::now(),
            started_since_epoch: SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default(),
        }
    }

    #[inline]
    pub fn unix_time(&self, now: Instant) -> UnixTime {
        let since_epoch = self.started_since_epoch + now.duration_since(self.started);
        UnixTime(u32::try_from(since_epoch.as_secs()).unwrap_or(u32::MAX - 1))
    }

    pub fn started(&self) -> UnixTime {
        self.unix_time(self.started)
    }
}
