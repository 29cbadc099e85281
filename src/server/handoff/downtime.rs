//! What time it is for a cache that another process has served, and how long nobody did.

use std::fs::Metadata;
use std::os::unix::fs::MetadataExt;
use std::time::Duration;

use crate::base::time::{Clock, boot_id, system_time, uptime};
use crate::server::error::StartError;
use crate::store::{BootIdentity, SavedHeader};

/// A file's clock may be this far ahead of the system's, and is then left to run on.
const TOLERATED_CLOCK_ERROR: Duration = Duration::from_secs(2);

/// Starts a clock that is behind neither the system's nor the last owner's, had that run on.
pub fn start_clock(saved: &SavedHeader, here: BootIdentity) -> Clock {
    let owners_time = match saved.boot_identity() {
        earlier if earlier.boot == here.boot => saved.alive_at().max(earlier.booted_at + uptime()),
        _ => saved.alive_at(),
    };
    Clock::starting_at(system_time().max(owners_time))
}

/// How far it is ahead of the system's clock, if that matters. It is in whole seconds, as items'
/// times are.
pub fn clock_error(clock: &Clock) -> Duration {
    let error = clock.now().since(system_time());
    Duration::from_secs(if error > TOLERATED_CLOCK_ERROR {
        error.as_secs_f64().round() as u64
    } else {
        0
    })
}

pub fn boot_identity(clock: &Clock, file: &Metadata) -> Result<BootIdentity, StartError> {
    Ok(BootIdentity {
        boot: boot_id().map_err(StartError::system("read the boot id"))?,
        booted_at: clock.now() - uptime(),
        inode: file.ino() ^ file.dev().rotate_left(32),
        lock_name: [file.dev(), file.ino()],
    })
}

/// `None` if the machine has booted since, and its clock is no later than it was.
pub fn downtime(saved: &SavedHeader, clock: &Clock, now: BootIdentity) -> Option<Duration> {
    let is_known = saved.boot_identity().boot == now.boot || clock.started() > saved.alive_at();
    is_known.then(|| clock.now().since(saved.alive_at()))
}
