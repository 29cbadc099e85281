//! Keeps a client's topology up with its file and with DNS.

use std::sync::Weak;
use std::time::Duration;

use tokio::task::spawn_blocking;

use super::builder::{Builder, Layout};
use super::driver::Clock;
use crate::names::Names;
use crate::router::{Fleet, Origin};
use crate::text_file;
use crate::topology::{Address, Environment, Format, Timeouts, Topology};

const REFRESH_INTERVAL: Duration = Duration::from_secs(2);

pub struct Reloader {
    builder: Builder,
    names: Names,
    text: String,
}

impl Reloader {
    /// It blocks.
    pub fn load(builder: Builder) -> Result<(Self, Topology), String> {
        let mut reloader = Self { builder, names: Names::default(), text: String::new() };
        reloader.read_text()?;
        let topology = reloader.compile()?;
        Ok((reloader, topology))
    }

    /// Until the fleet is gone.
    pub async fn keep_up(mut self, fleet: Weak<Fleet>, clock: Clock) {
        let mut last_cause = String::new();
        loop {
            tokio::time::sleep(REFRESH_INTERVAL).await;
            let Some(fleet) = fleet.upgrade() else { return };
            let Ok((outcome, reloader)) = spawn_blocking(move || (self.refresh(), self)).await
            else {
                return;
            };
            self = reloader;
            match outcome {
                Ok(Some(topology)) => fleet.install(topology, Origin::default(), clock.now()),
                Err(cause) if cause != last_cause => {
                    tracing::error!("keeping the cache's configuration as it is: {cause}");
                    last_cause = cause;
                }
                _ => {}
            }
        }
    }

    fn refresh(&mut self) -> Result<Option<Topology>, String> {
        let names: Vec<_> = self.names.all().cloned().collect();
        let moved = names.iter().filter(|name| self.names.refresh(name)).count();
        (self.read_text()? || moved > 0).then(|| self.compile()).transpose()
    }

    /// Returns whether it has changed.
    fn read_text(&mut self) -> Result<bool, String> {
        let text = match &self.builder.layout {
            Layout::Servers(servers) => {
                servers.iter().try_for_each(|server| server.parse::<Address>().map(drop))?;
                let tls = self.builder.tls.clone().unwrap_or(false.into());
                format!(
                    "tls = {tls}\npool.default.servers = {}",
                    toml::Value::from(servers.clone())
                )
            }
            Layout::Deployment { .. } if self.builder.tls.is_some() => {
                return Err("with a deployment file, TLS is chosen by its \"tls\"".into());
            }
            Layout::Deployment { path, .. } => {
                text_file::read(path).map_err(|error| format!("{}: {error}", path.display()))?
            }
        };
        Ok(std::mem::replace(&mut self.text, text) != self.text)
    }

    fn compile(&mut self) -> Result<Topology, String> {
        let Builder { layout, routers, timeout, .. } = &self.builder;
        let (name, home) = match layout {
            Layout::Deployment { path, cluster } => (
                path.display().to_string(),
                (!cluster.is_empty()).then(|| cluster.parse()).transpose()?,
            ),
            Layout::Servers(_) => ("the servers".into(), None),
        };
        let environment = Environment {
            home,
            timeouts: Timeouts { default: *timeout, ..Timeouts::default() },
            ..Environment::default()
        };
        let members = &mut |name: &Address| self.names.members(name);
        let mut topology = Topology::compile(&self.text, Format::Deployment, &environment, members)
            .map_err(|error| format!("{name}: {error}"))?;
        let routers = match routers {
            Some(routers) => {
                routers.iter().map(|router| router.parse()).collect::<Result<_, _>>()?
            }
            None => topology.home.routers.clone(),
        };
        topology.send_writes_through(&routers, 2 * *timeout);
        if topology.destinations.iter().any(|server| server.address == Address::Local) {
            return Err(format!(
                "{name}: a client cannot reach \"local\"; give that server's address"
            ));
        }
        let files = &self.builder.tls_files;
        if topology.encryption.is_used() || files.roots.is_some() || files.certificate.is_some() {
            files.check()?;
        }
        Ok(topology)
    }
}
