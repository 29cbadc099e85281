//! The system's clocks.

use std::time::{Duration, UNIX_EPOCH};

pub fn since_1970() -> Duration {
    UNIX_EPOCH.elapsed().unwrap_or_default()
}

pub fn unix_time() -> u32 {
    since_1970().as_secs() as u32
}

/// The same for all processes of a machine.
#[cfg(feature = "server")]
pub fn uptime() -> Duration {
    rustix::time::clock_gettime(rustix::time::ClockId::Boottime).try_into().unwrap_or_default()
}
