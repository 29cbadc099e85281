//! Whether the process should be restarted, and whether it should be sent traffic.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use crate::base::time::Moment;
use crate::server::following::Following;
use crate::server::shared::Shared;

/// A core beats twice a second, but not while it waits for a successor.
const MAX_SILENCE: Duration = Duration::from_secs(10);
const MAX_UNFINISHED_TIME: Duration = Duration::from_secs(10);

type Verdict = Result<(), &'static str>;

pub fn health(shared: &Shared) -> Verdict {
    let beats = shared.cores.iter().map(|core| Moment(core.vitals.last_beat.load(Relaxed)));
    let oldest = beats.min().unwrap_or_default();
    unless(shared.clock.now().since(oldest) > MAX_SILENCE, "a core is stuck")
}

/// A router that has lost its database can still route, so that has a probe of its own.
pub fn readiness(shared: &Shared) -> Verdict {
    health(shared)?;
    if let Some(routing) = &shared.routing {
        let snapshot = routing.shared_router.snapshot();
        let servers = snapshot.statuses();
        let is_any_up = servers.iter().any(|server| server.report.is_up);
        unless(!is_any_up && !servers.is_empty(), "all servers are down")?;
    }
    // By default lag costs only some keys, and the others are still worth serving.
    let has_own_limit = shared.following.as_ref().is_some_and(Following::has_own_max_lag);
    let is_behind = has_own_limit && shared.routing.is_none() && shared.is_behind();
    unless(is_behind, "it is further behind the database than --max-lag")
}

pub fn pipeline_readiness(shared: &Shared) -> Verdict {
    let pipeline = &shared.following.as_ref().ok_or("it runs no pipeline")?.pipeline;
    let (status, (_, lanes)) = (&pipeline.status, pipeline.report().unwrap_or_default());
    unless(!status.is_connected(), "it is not connected to the database")?;
    unless(status.lag().is_none(), "it has not caught up since it started")?;
    unless(shared.is_behind(), "it is further behind the database than --max-lag")?;
    unless(status.suspended_rules() > 0, "the log may leave changes out; see the process's log")?;
    let is_stuck = lanes.iter().any(|lane| lane.has_unfinished && lane.lag > MAX_UNFINISHED_TIME);
    unless(is_stuck, "a prefix delete or a flush has not taken effect")
}

fn unless(is_wrong: bool, cause: &'static str) -> Verdict {
    if is_wrong { Err(cause) } else { Ok(()) }
}
