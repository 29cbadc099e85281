//! The two precisions of time. Items need only seconds; leases and hold-offs
//! are so short that a second matters.

use std::ops::Add;
use std::time::Duration;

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
