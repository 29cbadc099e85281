//! What time it is for a cache that another process has served, and how long nobody did.

use std::fs::Metadata;
use std::os::unix::fs::MetadataExt;
use std::time::Duration;

use crate::base::time::{Clock, Moment, boot_id, system_time, uptime};
use crate::server::error::StartError;
use crate::store::{BootIdentity, SavedHeader};

/// Starts a clock that is behind neither the system's nor the last owner's, had that run on.
pub fn start_clock(
    saved: Option<&SavedHeader>,
    file: &Metadata,
) -> Result<(Clock, BootIdentity), StartError> {
    let boot = boot_id().map_err(StartError::system("read the boot id"))?;
    let uptime = uptime();
    let owners_time = saved.map_or(Moment::default(), |saved| match saved.boot_identity() {
        earlier if earlier.boot == boot => saved.alive_at().max(earlier.booted_at + uptime),
        _ => saved.alive_at(),
    });
    let clock = Clock::starting_at(system_time().max(owners_time));
    let booted_at = Moment(clock.started().0.saturating_sub(uptime.as_micros() as u64));
    Ok((clock, BootIdentity { boot, booted_at, inode: file.ino() ^ file.dev().rotate_left(32) }))
}

/// `None` if the machine has booted since, and its clock is no later than it was.
pub fn downtime(saved: &SavedHeader, clock: &Clock, now: BootIdentity) -> Option<Duration> {
    let is_known = saved.boot_identity().boot == now.boot || clock.started() > saved.alive_at();
    is_known.then(|| clock.now().since(saved.alive_at()))
}
