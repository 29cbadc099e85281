//! From a list of servers or a deployment file to a running client.

use std::path::PathBuf;
use std::sync::{Arc, Weak};
use std::time::Duration;

use tokio::task::spawn_blocking;

use super::driver::{Clock, Driver};
use super::encryption::TlsFiles;
use super::{Client, Error, Inner};
use crate::names::Names;
use crate::protocol::login::Login;
use crate::router::{Fleet, Origin, Policy};
use crate::text_file;
use crate::topology::{Address, Environment, Format, MAX_TIMEOUT, Timeouts, Topology};

const REFRESH_INTERVAL: Duration = Duration::from_secs(2);

/// Sets up a [`Client`].
///
/// ```no_run
/// # async fn start() -> Result<(), lookaside::Error> {
/// let cache = lookaside::Builder::deployment("deployment.toml", "west/a").build().await?;
/// # Ok(())
/// # }
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Builder {
    layout: Layout,
    routers: Option<Vec<String>>,
    timeout: Duration,
    uses_udp: bool,
    hot_miss_patience: Duration,
    fixed_window: Option<usize>,
    login: Option<Result<Login, String>>,
    /// The file's `tls`, for a list of servers.
    tls: Option<toml::Value>,
    tls_files: TlsFiles,
}

#[derive(Clone, Debug)]
enum Layout {
    Servers(Vec<String>),
    Deployment { path: PathBuf, cluster: String },
}

/// Keeps a topology up with its file and with DNS.
struct Reader {
    builder: Builder,
    names: Names,
    text: String,
}

impl Builder {
    /// As for [`Client::connect`].
    pub fn servers(servers: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self::new(Layout::Servers(servers.into_iter().map(Into::into).collect()))
    }

    /// For the routers' file. `cluster` is this process's, as `REGION/CLUSTER`, and may be empty
    /// if there is only one. Changes to the file's pools, and to its DNS names, are noticed in 2 seconds.
    /// A new `master` needs a new client.
    pub fn deployment(path: impl Into<PathBuf>, cluster: impl Into<String>) -> Self {
        Self::new(Layout::Deployment { path: path.into(), cluster: cluster.into() })
    }

    /// Changes go through one of these, in place of the cluster's `routers`. With none they go
    /// straight to the servers, and the deletes that one misses are kept only in memory.
    pub fn routers(self, routers: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self { routers: Some(routers.into_iter().map(Into::into).collect()), ..self }
    }

    /// How long a server may take, unless its pool says. A router gets twice that. The default is 1 second.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout: timeout.min(MAX_TIMEOUT), ..self }
    }

    /// Whether gets go by UDP to a lookaside that has `-U`, as they do by default.
    pub fn udp(self, uses_udp: bool) -> Self {
        Self { uses_udp, ..self }
    }

    /// How long to wait for another process that is loading a key, before loading it too.
    /// The default is 500 ms.
    pub fn hot_miss_patience(self, hot_miss_patience: Duration) -> Self {
        Self { hot_miss_patience, ..self }
    }

    /// For the servers and routers that ask for a login.
    pub fn login(self, user: &str, password: &str) -> Self {
        Self { login: Some(Login::new(user.as_bytes(), password.as_bytes())), ..self }
    }

    /// Reaches a list of servers, and its routers, by TLS. Their certificates must have this name,
    /// or with none the host of each address. A deployment file has `tls` for this.
    pub fn tls(self, name: Option<&str>) -> Self {
        Self { tls: Some(name.map_or(true.into(), toml::Value::from)), ..self }
    }

    /// A PEM file of the authorities to trust, in place of the system's.
    pub fn tls_roots(mut self, path: impl Into<PathBuf>) -> Self {
        self.tls_files.roots = Some(path.into());
        self
    }

    /// PEM files to show to servers that ask. Each new connection reads them again.
    pub fn tls_certificate(mut self, chain: impl Into<PathBuf>, key: impl Into<PathBuf>) -> Self {
        self.tls_files.certificate = Some((chain.into(), key.into()));
        self
    }

    /// For this package's benchmarks, and not stable.
    #[doc(hidden)]
    pub fn fixed_window(self, size: usize) -> Self {
        Self { fixed_window: Some(size.max(1)), ..self }
    }

    /// Connections are made when they are needed, so a server that is down is no error.
    pub async fn build(self) -> Result<Client, Error> {
        let identity = getrandom::u64().map_err(|error| Error::Config(error.to_string()))?;
        let policy = Policy {
            timeouts_until_down: 3,
            first_probe_delay: Duration::from_millis(100),
            max_probe_delay: Duration::from_secs(2),
            hides_get_errors: false,
            allows_flush: false,
            max_window: self.fixed_window.unwrap_or(4096),
            is_window_fixed: self.fixed_window.is_some(),
            max_spool_bytes: 16 << 20,
            host_id: identity,
            is_in_client: true,
            uses_datagrams: self.uses_udp,
        };
        let (hot_miss_patience, clock) = (self.hot_miss_patience, Clock::new());
        let login = self.login.clone().transpose().map_err(Error::Config)?;
        let tls_files = self.tls_files.clone();
        let mut reader = Reader { builder: self, names: Names::default(), text: String::new() };
        let read = spawn_blocking(move || {
            reader.read_text().and_then(|_| reader.compile()).map(|topology| (topology, reader))
        });
        let (topology, reader) =
            read.await.unwrap_or_else(|error| Err(error.to_string())).map_err(Error::Config)?;
        let (reads_replica, queue) = (topology.home.reads_replica, Arc::default());
        let fleet = Arc::new(Fleet::new(
            policy,
            topology,
            Origin { read_at: clock.now(), ..Origin::default() },
        ));
        *fleet.login.lock() = login;
        tokio::spawn(reader.keep_up(Arc::downgrade(&fleet), clock));
        tokio::spawn(Driver::new(fleet, tls_files, Arc::clone(&queue), clock).run());
        Ok(Client(Arc::new(Inner {
            queue,
            flights: Default::default(),
            reads_replica,
            hot_miss_patience,
        })))
    }

    fn new(layout: Layout) -> Self {
        Self {
            layout,
            routers: None,
            timeout: Duration::from_secs(1),
            uses_udp: true,
            hot_miss_patience: Duration::from_millis(500),
            fixed_window: None,
            login: None,
            tls: None,
            tls_files: TlsFiles::default(),
        }
    }
}

impl Reader {
    async fn keep_up(mut self, fleet: Weak<Fleet>, clock: Clock) {
        let mut last_cause = String::new();
        loop {
            tokio::time::sleep(REFRESH_INTERVAL).await;
            let Some(fleet) = fleet.upgrade() else { return };
            let Ok((outcome, reader)) = spawn_blocking(move || (self.refresh(), self)).await else {
                return;
            };
            self = reader;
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
