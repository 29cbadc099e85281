//! What the main thread does while the cores serve: it waits for signals, and reloads.

use super::crew::Crew;
use super::error::StartError;
use super::process::{Signals, Told};
use super::restart::Tenure;
use super::routing::Routing;
use super::shared::Shared;
use crate::net::Reloader;
use crate::topology::Topology;

/// Who commands the cores, with and without `-e`.
pub enum Charge {
    Lasting(&'static Tenure),
    Passing(Crew),
}

pub fn keep_until_stopped(
    signals: &Signals,
    mut reloader: Option<Reloader>,
    shared: &'static Shared,
    charge: &Charge,
) -> Result<(), StartError> {
    loop {
        let told = signals.wait(reloader.as_ref().map(Reloader::pause))?;
        match told {
            Told::Stop => return Ok(()),
            Told::Reload => reload_secrets(shared),
            Told::Nothing => {}
        }
        let Some((reloader, routing)) = reloader.as_mut().zip(shared.routing.as_ref()) else {
            continue;
        };
        if let Some(topology) = routing.poll(reloader, told == Told::Reload) {
            install(topology, reloader, routing, shared, charge);
        }
        if !routing.shared_router.has_recorded_history() {
            charge.hold(|| routing.shared_router.record_history());
        }
    }
}

impl Charge {
    /// For whatever writes to files that are a successor's once that has won.
    fn hold(&self, act: impl FnOnce()) {
        match self {
            Self::Lasting(tenure) => tenure.hold(act),
            Self::Passing(_) => act(),
        }
    }
}

fn reload_secrets(shared: &Shared) {
    shared.security.reload();
    let Some(routing) = &shared.routing else { return };
    match shared.settings.pass.read() {
        Ok(pass) => routing.set_pass(pass),
        Err(cause) => tracing::error!("keeping what is shown to servers as it is: {cause}"),
    }
}

fn install(
    topology: Topology,
    reloader: &Reloader,
    routing: &Routing,
    shared: &'static Shared,
    charge: &Charge,
) {
    let origin = reloader.origin().clone();
    let must_reconnect =
        topology.encryption.outdates(&routing.shared_router.snapshot().topology().encryption);
    let replanned = shared.following.as_ref().and_then(|following| {
        let plan = following.replan(&topology.invalidation).unwrap_or_else(|cause| {
            tracing::error!(
                "keeping the pipeline as it is, until a SIGHUP after this is fixed: {cause}"
            );
            None
        });
        (plan.is_some() || must_reconnect).then_some((following, plan))
    });
    let install = || {
        routing.shared_router.install(topology, origin);
        shared.cover_templates_of_file();
        if let Some((following, plan)) = replanned {
            following.pipeline.stop();
            if let Some(plan) = plan {
                following.pipeline.set_plan(plan);
            }
            following.start(shared);
        }
    };
    charge.hold(install);
    tracing::info!("reloaded {}", reloader.origin().file);
}
