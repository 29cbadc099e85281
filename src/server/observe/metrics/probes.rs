//! Whether the process should be restarted, and whether it should be sent traffic.

use std::time::Duration;

use crate::base::time::Moment;
use crate::server::observe::stats::StatSources;
use crate::server::roles::{PipelineHost, Role};

/// A core beats twice a second, but not while it waits for a successor.
const MAX_SILENCE: Duration = Duration::from_secs(10);
const MAX_UNFINISHED_TIME: Duration = Duration::from_secs(10);

type Verdict = Result<(), &'static str>;

/// Silence counts from `since` at the earliest, because a core may have yet to take its first turn.
pub fn health(sources: &StatSources, since: Moment) -> Verdict {
    let beats = sources.telemetry.cores.iter().map(|core| core.heartbeat.last_beat());
    let oldest = beats.min().unwrap_or_default().max(since);
    unless(sources.clock.now().since(oldest) > MAX_SILENCE, "a core is stuck")
}

pub fn readiness(sources: &StatSources) -> Verdict {
    match sources.role {
        // A router that has lost its database can still route, so its pipeline has a probe of its own.
        Role::Router(role) => {
            let snapshot = role.shared_router.snapshot();
            let servers = snapshot.statuses();
            let is_any_up = servers.iter().any(|server| server.report.is_up);
            unless(!is_any_up && !servers.is_empty(), "all servers are down")
        }
        // By default lag costs only some keys, and the others are still worth serving.
        Role::Cache => unless(
            sources.pipeline.is_some_and(|host| host.has_own_max_lag() && host.is_behind()),
            "it is further behind the database than --max-lag",
        ),
    }
}

pub fn pipeline_readiness(host: Option<&PipelineHost>) -> Verdict {
    let host @ PipelineHost { pipelines, .. } = host.ok_or("it runs no pipeline")?;
    unless(pipelines.any(|it| !it.is_connected()), "it is not connected to the database")?;
    unless(pipelines.any(|it| it.lag().is_none()), "it has not caught up since it started")?;
    unless(host.is_behind(), "it is further behind the database than --max-lag")?;
    unless(
        pipelines.suspended_rules() > 0,
        "the log may leave changes out; see the process's log",
    )?;
    let lanes = Vec::from_iter(pipelines.all().iter().flat_map(|pipeline| pipeline.lanes()));
    let is_stuck = lanes.iter().any(|lane| lane.has_unfinished && lane.lag > MAX_UNFINISHED_TIME);
    unless(is_stuck, "a prefix delete or a flush has not taken effect")
}

fn unless(is_wrong: bool, cause: &'static str) -> Verdict {
    if is_wrong { Err(cause) } else { Ok(()) }
}
