//! From a list of servers or a deployment file to a running client.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use tokio::task::spawn_blocking;

use super::clock::RuntimeClock;
use super::driver::Driver;
use super::encryption::TlsFiles;
use super::error::Error;
use super::handle::{Client, Inner};
use super::reload::{self, TopologyOptions, TopologySource};
use crate::protocol::login::Login;
use crate::router::{Policy, SharedRouter};
use crate::topology::MAX_TIMEOUT;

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
    topology: TopologyOptions,
    uses_udp: bool,
    hot_miss_timeout: Duration,
    fixed_window: Option<usize>,
    login: Option<Result<Login, String>>,
}

impl Client {
    /// For servers given as `HOST:PORT` or `unix:PATH`. Their order decides where each key goes,
    /// as in a pool of a router. Call it within a tokio runtime.
    pub async fn connect(
        servers: impl IntoIterator<Item = impl Into<String>>,
    ) -> Result<Self, Error> {
        Builder::servers(servers).build().await
    }
}

impl Builder {
    /// For a list of servers, as [`Client::connect`] takes them.
    pub fn servers(servers: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self::new(TopologySource::Servers(servers.into_iter().map(Into::into).collect()))
    }

    /// For the routers' file. `cluster` is this process's, as `REGION/CLUSTER`, and may be empty
    /// if there is only one. Changes to the file's pools, and to its DNS names, are noticed in 2
    /// seconds, and keys then move as they do in a router. A new `master` needs a new client.
    pub fn deployment(path: impl Into<PathBuf>, cluster: impl Into<String>) -> Self {
        Self::new(TopologySource::Deployment { path: path.into(), cluster: cluster.into() })
    }

    /// Writes and deletes go through one of these routers, in place of the cluster's `routers`.
    /// With none they go straight to the servers, and the deletes that a server misses are kept
    /// only in memory.
    pub fn routers(mut self, routers: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.topology.routers = Some(routers.into_iter().map(Into::into).collect());
        self
    }

    /// How long a server may take, unless its pool says. A router gets twice that. The default is 1
    /// second.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.topology.timeout = timeout.min(MAX_TIMEOUT);
        self
    }

    /// Whether gets go by UDP to a lookaside that has `-U`, as they do by default.
    pub fn udp(self, uses_udp: bool) -> Self {
        Self { uses_udp, ..self }
    }

    /// How long to wait for another process that is loading a key, before loading it too.
    /// The default is 500 ms.
    pub fn hot_miss_patience(self, hot_miss_timeout: Duration) -> Self {
        Self { hot_miss_timeout, ..self }
    }

    /// The credentials for the servers and routers that ask for a login.
    pub fn login(self, user: &str, password: &str) -> Self {
        Self { login: Some(Login::new(user.as_bytes(), password.as_bytes())), ..self }
    }

    /// Reaches a list of servers, and its routers, by TLS. Their certificates must have this name,
    /// or with none the host of each address. A deployment file has `tls` for this.
    pub fn tls(mut self, name: Option<&str>) -> Self {
        self.topology.tls = Some(name.map_or(true.into(), toml::Value::from));
        self
    }

    /// A PEM file of the authorities to trust, in place of the system's.
    pub fn tls_roots(mut self, path: impl Into<PathBuf>) -> Self {
        self.topology.tls_files.roots = Some(path.into());
        self
    }

    /// The PEM files of a certificate to show to servers that ask. Each new connection reads them
    /// again.
    pub fn tls_certificate(mut self, chain: impl Into<PathBuf>, key: impl Into<PathBuf>) -> Self {
        self.topology.tls_files.certificate = Some((chain.into(), key.into()));
        self
    }

    /// For this package's benchmarks, and not stable.
    #[doc(hidden)]
    pub fn fixed_window(self, size: usize) -> Self {
        Self { fixed_window: Some(size.max(1)), ..self }
    }

    /// Starts the client. Connections are made in the background, so a server that is down is no
    /// error.
    pub async fn build(self) -> Result<Client, Error> {
        let identity = getrandom::u64().map_err(|error| Error::Config(error.to_string()))?;
        let policy = Policy {
            timeouts_until_down: 3,
            first_probe_delay: Duration::from_millis(100),
            max_probe_delay: Duration::from_secs(2),
            hides_get_errors: false,
            groups_errors: false,
            connect_retries: 0,
            limits: crate::router::RequestLimits::NONE,
            allows_flush: false,
            allows_prefix_deletes: false,
            max_window: self.fixed_window.unwrap_or(4096),
            is_window_fixed: self.fixed_window.is_some(),
            max_spool_bytes: 16 << 20,
            host_id: identity,
            process_id: identity,
            cores: 1,
            is_in_client: true,
            uses_datagrams: self.uses_udp,
        };
        let (hot_miss_timeout, clock) = (self.hot_miss_timeout, RuntimeClock::new());
        let login = self.login.clone().transpose().map_err(Error::Config)?;
        let tls_files = self.topology.tls_files.clone();
        let read = spawn_blocking(move || reload::load(self.topology));
        let (reloader, topology) =
            read.await.unwrap_or_else(|error| Err(error.to_string())).map_err(Error::Config)?;
        let (reads_replica, queue) = (topology.home.reads_replica, Arc::default());
        let shared_router =
            Arc::new(SharedRouter::new(policy, topology, reloader.origin().clone()));
        *shared_router.login.lock() = login;
        tokio::spawn(reload::keep_reloading(reloader, Arc::downgrade(&shared_router)));
        tokio::spawn(Driver::new(shared_router, tls_files, Arc::clone(&queue), clock).run());
        Ok(Client(Arc::new(Inner {
            queue,
            single_flight: Default::default(),
            reads_replica,
            hot_miss_timeout,
        })))
    }

    fn new(source: TopologySource) -> Self {
        Self {
            topology: TopologyOptions {
                source,
                routers: None,
                timeout: Duration::from_secs(1),
                tls: None,
                tls_files: TlsFiles::default(),
            },
            uses_udp: true,
            hot_miss_timeout: Duration::from_millis(500),
            fixed_window: None,
            login: None,
        }
    }
}
