//! The system's clocks, and the two precisions of time. Items need only seconds, but leases and
//! hold-offs are so short that a second matters.

use std::ops::{Add, Sub};
use std::time::{Duration, Instant, UNIX_EPOCH};

use serde::{Deserialize, Serialize};

const MICROSECONDS: u64 = 1_000_000;

/// Seconds since 1970. Unsigned, so it lasts until 2106.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct UnixTime(pub u32);

impl UnixTime {
    pub const NEVER: Self = Self(u32::MAX);
}

/// Microseconds since 1970.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Moment(pub u64);

impl Moment {
    /// Zero if `earlier` is later.
    pub fn since(self, earlier: Self) -> Duration {
        Duration::from_micros(self.0.saturating_sub(earlier.0))
    }

    #[inline]
    pub fn seconds(self) -> UnixTime {
        UnixTime((self.0 / MICROSECONDS).min(u64::from(u32::MAX - 1)) as u32)
    }
}

impl From<UnixTime> for Moment {
    fn from(time: UnixTime) -> Self {
        Self(u64::from(time.0) * MICROSECONDS)
    }
}

impl From<Moment> for Duration {
    fn from(moment: Moment) -> Self {
        Self::from_micros(moment.0)
    }
}

impl Add<Duration> for Moment {
    type Output = Self;

    #[inline]
    fn add(self, duration: Duration) -> Self {
        Self(self.0.saturating_add(duration.as_micros() as u64))
    }
}

impl Sub<Duration> for Moment {
    type Output = Self;

    fn sub(self, duration: Duration) -> Self {
        Self(self.0.saturating_sub(duration.as_micros() as u64))
    }
}

/// Unix time that never steps: a time at the start, plus the time elapsed since. Setting the
/// system's clock thus neither revives nor expires an item.
#[derive(Clone, Copy)]
pub struct Clock {
    started: Instant,
    started_at: Moment,
}

pub fn system_time() -> Moment {
    Moment::default() + since_1970()
}

impl Clock {
    pub fn starting_at(started_at: Moment) -> Self {
        Self::new(Instant::now(), started_at)
    }

    /// A clock that shows `started_at` at the instant `started`.
    pub fn new(started: Instant, started_at: Moment) -> Self {
        Self { started, started_at }
    }

    #[inline]
    pub fn moment(&self, now: Instant) -> Moment {
        self.started_at + now.duration_since(self.started)
    }

    pub fn started(&self) -> Moment {
        self.started_at
    }

    pub fn now(&self) -> Moment {
        self.moment(Instant::now())
    }
}

pub fn since_1970() -> Duration {
    UNIX_EPOCH.elapsed().unwrap_or_default()
}

pub fn unix_time() -> u32 {
    since_1970().as_secs() as u32
}

/// The time since the machine started, which is the same for all its processes.
#[cfg(feature = "server")]
pub fn uptime() -> Duration {
    rustix::time::clock_gettime(rustix::time::ClockId::Boottime).try_into().unwrap_or_default()
}

/// A number that differs each time the machine starts.
#[cfg(feature = "server")]
pub fn boot_id() -> std::io::Result<u64> {
    std::fs::read("/proc/sys/kernel/random/boot_id").map(|text| rapidhash::v3::rapidhash_v3(&text))
}
