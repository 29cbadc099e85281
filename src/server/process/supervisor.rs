//! What the main thread does while the cores serve: it waits for signals, and reloads.

use super::signals::{Signalled, Signals};
use super::sockets::Sockets;
use crate::invalidation::PipelinePlan;
use crate::net::Reloader;
use crate::server::config::Settings;
use crate::server::error::StartError;
use crate::server::handoff::{HandoffServer, Workers};
use crate::server::roles::{PipelineHost, RouterRole};
use crate::server::security::{BackendCredentials, Security};
use crate::topology::Topology;

/// The main thread's view of a serving process.
pub struct Supervisor {
    pub lifetime: Lifetime,
    pub settings: &'static Settings,
    pub security: &'static Security,
    pub router: Option<(&'static RouterRole, Reloader)>,
    pub pipeline: Option<&'static PipelineHost>,
}

/// Whether the cache outlives the process, which decides who halts the cores.
pub enum Lifetime {
    /// With `-e`.
    Persistent(&'static HandoffServer),
    Ephemeral(Workers, &'static Sockets),
}

impl Supervisor {
    /// Returns once a signal has stopped the process.
    pub fn run(mut self, signals: &Signals) -> Result<(), StartError> {
        loop {
            let timeout = self.router.as_ref().map(|(_, reloader)| reloader.poll_delay());
            match signals.wait(timeout)? {
                Signalled::Stop => break,
                Signalled::Reload => {
                    self.reload_secrets();
                    self.reload_topology(true);
                }
                Signalled::Nothing => self.reload_topology(false),
            }
        }
        match self.lifetime {
            Lifetime::Persistent(server) => server.end(),
            Lifetime::Ephemeral(workers, sockets) => {
                // A write in flight may yet need its delete spooled, and a pipeline its checkpoint.
                if self.router.is_some() || self.pipeline.is_some() {
                    workers.stop();
                }
                sockets.release();
            }
        }
        Ok(())
    }

    fn reload_secrets(&self) {
        self.security.reload();
        let Some((router, _)) = &self.router else { return };
        match BackendCredentials::read(&self.settings.credentials) {
            Ok(credentials) => router.set_credentials(credentials),
            Err(cause) => tracing::error!("keeping what is shown to servers as it is: {cause}"),
        }
    }

    /// Unless it `is_asked` to, it reads the file only if that has changed.
    fn reload_topology(&mut self, is_asked: bool) {
        let Some((router, reloader)) = &mut self.router else { return };
        router.sample_rates();
        if let Some(topology) = router.poll(reloader, is_asked) {
            let replanned = self.pipeline.and_then(|host| replan(host, router, &topology));
            self.lifetime.hold(|| {
                router.install(topology, reloader.origin().clone());
                if let Some((host, plan)) = replanned {
                    host.pipeline.stop();
                    plan.into_iter().for_each(|plan| host.pipeline.set_plan(plan));
                    host.start();
                }
            });
            tracing::info!("reloaded {}", reloader.origin().file);
        }
        if !router.shared_router.has_recorded_history() {
            self.lifetime.hold(|| router.shared_router.record_history());
        }
    }
}

impl Lifetime {
    /// Keeps a takeover out while `act` writes to files that would then be the successor's.
    fn hold(&self, act: impl FnOnce()) {
        match self {
            Self::Persistent(server) => server.hold(act),
            Self::Ephemeral(..) => act(),
        }
    }
}

/// `Some` if the pipeline must start again for the new topology, with its plan if that has changed.
fn replan<'a>(
    host: &'a PipelineHost,
    router: &RouterRole,
    topology: &Topology,
) -> Option<(&'a PipelineHost, Option<PipelinePlan>)> {
    let must_reconnect =
        topology.encryption.outdates(&router.shared_router.snapshot().topology().encryption);
    let plan = host.replan(&topology.invalidation).unwrap_or_else(|cause| {
        tracing::error!(
            "keeping the pipeline as it is, until a SIGHUP after this is fixed: {cause}"
        );
        None
    });
    (plan.is_some() || must_reconnect).then_some((host, plan))
}
