//! Unix time that never steps.

use std::time::{Duration, Instant, SystemTime};

use crate::store::Moment;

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
    pub fn moment(&self, now: Instant) -> Moment {
        Moment::default() + (self.started_since_epoch + now.duration_since(self.started))
    }

    pub fn started(&self) -> Moment {
        self.moment(self.started)
    }
}
