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
    /// The last that was fit.
    text: String,
    /// Why the file is not, as it was last logged.
    complaint: String,
}

impl Reloader {
    /// It blocks.
    pub fn load(builder: Builder) -> Result<(Self, Topology), String> {
        let (names, text, complaint) = Default::default();
        let mut reloader = Self { builder, names, text, complaint };
        let topology = reloader.read_text().and_then(|text| reloader.adopt(text))?;
        Ok((reloader, topology))
    }

    /// Until the fleet is gone.
    pub async fn keep_up(mut self, fleet: Weak<Fleet>, clock: Clock) {
        loop {
            tokio::time::sleep(REFRESH_INTERVAL).await;
            let Some(fleet) = fleet.upgrade() else { return };
            let Ok((outcome, reloader)) = spawn_blocking(move || (self.refresh(), self)).await
            else {
                return;
            };
            self = reloader;
            if let Some(topology) = outcome {
                fleet.install(topology, Origin::default(), clock.now());
            }
        }
    }

    fn refresh(&mut self) -> Option<Topology> {
        let names: Vec<_> = self.names.all().cloned().collect();
        let has_moved = names.iter().filter(|name| self.names.refresh(name)).count() > 0;
        let outcome = self.read_text().and_then(|text| {
            (has_moved || text != self.text).then(|| self.adopt(text)).transpose()
        });
        match outcome {
            Ok(topology) => {
                self.complaint.clear();
                topology
            }
            Err(cause) => {
                if cause != self.complaint {
                    tracing::error!("keeping the cache's configuration as it is: {cause}");
                    self.complaint = cause;
                }
                // The routers follow DNS meanwhile, and keys must be where they put them.
                has_moved.then(|| self.adopt(self.text.clone()).ok())?
            }
        }
    }

    fn adopt(&mut self, text: String) -> Result<Topology, String> {
        let topology = self.compile(&text)?;
        self.names.forget_unused(&topology);
        self.text = text;
        Ok(topology)
    }

    fn read_text(&self) -> Result<String, String> {
        Ok(match &self.builder.layout {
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
        })
    }

    fn compile(&mut self, text: &str) -> Result<Topology, String> {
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
        let mut topology = Topology::compile(text, Format::Deployment, &environment, members)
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
