//! A client's topology: what it adds to the file, and the task that keeps it up to date.

use std::sync::Weak;
use std::time::Duration;

use tokio::task::spawn_blocking;

use super::builder::{Builder, TopologySource};
use crate::net::{Reloader, Schedule, Source};
use crate::router::SharedRouter;
use crate::topology::{Address, Environment, Format, Resolve, Timeouts, Topology};

const SCHEDULE: Schedule = Schedule {
    watches_file: true,
    poll_period: Duration::from_millis(500),
    dns_interval: Duration::from_millis(1500),
};

/// It blocks.
pub fn load(builder: Builder) -> Result<(Reloader, Topology), String> {
    let (source, home) = match &builder.source {
        TopologySource::Servers(servers) => {
            servers.iter().try_for_each(|server| server.parse::<Address>().map(drop))?;
            let (tls, servers) = (builder.tls.clone().unwrap_or(false.into()), servers.clone());
            let text =
                format!("tls = {tls}\npool.default.servers = {}", toml::Value::from(servers));
            let format = Format::Deployment;
            (Source::Inline { name: "the servers", text: text.into(), format }, None)
        }
        TopologySource::Deployment { .. } if builder.tls.is_some() => {
            return Err("with a deployment file, TLS is chosen by its \"tls\"".into());
        }
        TopologySource::Deployment { path, cluster } => {
            let home = (!cluster.is_empty()).then(|| cluster.parse()).transpose()?;
            (Source::file(path, Format::Deployment), home)
        }
    };
    let timeouts = Timeouts { default: builder.timeout, ..Timeouts::default() };
    let environment = Environment { home, timeouts, ..Environment::default() };
    Reloader::load(source, environment, SCHEDULE, move |topology, resolve| {
        finish(&builder, topology, resolve)
    })
}

/// Until the fleet is gone.
pub async fn keep_reloading(mut reloader: Reloader, shared_router: Weak<SharedRouter>) {
    loop {
        tokio::time::sleep(reloader.pause()).await;
        let Some(shared_router) = shared_router.upgrade() else { return };
        let poll = spawn_blocking(move || {
            match reloader.poll(false) {
                Ok(Some(topology)) => shared_router.install(topology, reloader.origin().clone()),
                Ok(None) => {}
                Err(cause) => {
                    tracing::error!("keeping the cache's configuration as it is: {cause}")
                }
            }
            reloader
        });
        let Ok(polled) = poll.await else { return };
        reloader = polled;
    }
}

fn finish(builder: &Builder, topology: &mut Topology, resolve: Resolve) -> Result<(), String> {
    let routers = match &builder.routers {
        Some(routers) => routers.iter().map(|router| router.parse()).collect::<Result<_, _>>()?,
        None => topology.home.routers.clone(),
    };
    topology.send_writes_through(&routers, 2 * builder.timeout, resolve);
    if topology.destinations.iter().any(|server| server.address == Address::Local) {
        return Err("a client cannot reach \"local\"; give that server's address".into());
    }
    let files = &builder.tls_files;
    if topology.encryption.is_used() || files.roots.is_some() || files.certificate.is_some() {
        files.check()?;
    }
    Ok(())
}
