//! The router's time, on tokio's clock.

use std::time::Duration;

use tokio::time::Instant;

use crate::base::time::since_1970;

/// Time since 1970 that never goes back, and that converts to the deadlines of tokio's timers.
#[derive(Clone, Copy)]
pub struct RuntimeClock {
    started: Instant,
    unix_time: Duration,
}

impl RuntimeClock {
    pub fn new() -> Self {
        Self { started: Instant::now(), unix_time: since_1970() }
    }

    pub fn now(self) -> Duration {
        self.unix_time + self.started.elapsed()
    }

    pub fn instant_of(self, time: Duration) -> Instant {
        self.started + time.saturating_sub(self.unix_time)
    }
}
