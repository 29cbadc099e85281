//! Unix time that never steps.

use std::time::Instant;

use rapidhash::v3::rapidhash_v3;

use super::error::StartError;
use crate::store::Moment;
use crate::time::since_1970;

/// A time at start, plus the time elapsed since. Setting the system's clock
/// thus neither revives nor expires an item.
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
        Self { started: Instant::now(), started_at }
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

/// Differs each time the machine starts.
pub fn boot_id() -> Result<u64, StartError> {
    let text = std::fs::read("/proc/sys/kernel/random/boot_id");
    Ok(rapidhash_v3(&text.map_err(StartError::system("read the boot id"))?))
}
