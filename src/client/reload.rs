//! A client's topology: what it adds to the file, and the task that keeps it up to date.

use std::path::PathBuf;
use std::sync::Weak;
use std::time::Duration;

use tokio::task::spawn_blocking;

use super::encryption::TlsFiles;
use crate::net::{ConfigSource, Reloader, Schedule};
use crate::router::SharedRouter;
use crate::topology::{Address, Environment, Format, Resolve, Timeouts, Topology};

const SCHEDULE: Schedule = Schedule {
    watches_file: true,
    poll_period: Duration::from_millis(500),
    dns_interval: Duration::from_millis(1500),
};

/// The options of a `Builder` that shape the topology. Every reload applies them again.
#[derive(Clone, Debug)]
pub struct TopologyOptions {
    pub source: TopologySource,
    pub routers: Option<Vec<String>>,
    pub timeout: Duration,
    /// For a list of servers, what a deployment file would have as its `tls`.
    pub tls: Option<toml::Value>,
    pub tls_files: TlsFiles,
}

/// Where a client's servers are listed.
#[derive(Clone, Debug)]
pub enum TopologySource {
    Servers(Vec<String>),
    Deployment { path: PathBuf, cluster: String },
}

/// Compiles the first topology. It blocks, to read files and look names up.
pub fn load(options: TopologyOptions) -> Result<(Reloader, Topology), String> {
    let (source, home) = match &options.source {
        TopologySource::Servers(servers) => {
            servers.iter().try_for_each(|server| server.parse::<Address>().map(drop))?;
            let (tls, servers) = (options.tls.clone().unwrap_or(false.into()), servers.clone());
            let text =
                format!("tls = {tls}\npool.default.servers = {}", toml::Value::from(servers));
            let format = Format::Deployment;
            (ConfigSource::Inline { name: "the servers", text: text.into(), format }, None)
        }
        TopologySource::Deployment { .. } if options.tls.is_some() => {
            return Err("with a deployment file, TLS is chosen by its \"tls\"".into());
        }
        TopologySource::Deployment { path, cluster } => {
            let home = (!cluster.is_empty()).then(|| cluster.parse()).transpose()?;
            (ConfigSource::file(path, Format::Deployment), home)
        }
    };
    let timeouts = Timeouts { default: options.timeout, ..Timeouts::default() };
    let environment = Environment { home, timeouts, ..Environment::default() };
    Reloader::load(source, environment, SCHEDULE, move |topology, resolve| {
        finish(&options, topology, resolve)
    })
}

/// Installs each new topology, until the client's router is gone.
pub async fn keep_reloading(mut reloader: Reloader, shared_router: Weak<SharedRouter>) {
    loop {
        tokio::time::sleep(reloader.poll_delay()).await;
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

fn finish(
    options: &TopologyOptions,
    topology: &mut Topology,
    resolve: Resolve,
) -> Result<(), String> {
    let routers = match &options.routers {
        Some(routers) => routers.iter().map(|router| router.parse()).collect::<Result<_, _>>()?,
        None => topology.home.routers.clone(),
    };
    topology.send_writes_through(&routers, 2 * options.timeout, resolve);
    if topology.destinations.iter().any(|server| server.address == Address::Local) {
        return Err("a client cannot reach \"local\"; give that server's address".into());
    }
    let files = &options.tls_files;
    if topology.encryption.is_used() || files.roots.is_some() || files.certificate.is_some() {
        files.check()?;
    }
    Ok(())
}
