//! The router's flags. They have mcrouter's long names, where it has them.

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use clap::builder::TypedValueParser;
use clap::{Args, ValueEnum, value_parser};
use socket2::TcpKeepalive;

use super::values::{duration, megabytes};
use crate::net::Schedule;
use crate::router::{Policy, RequestLimits};
use crate::topology::{Cluster, Environment, MAX_TIMEOUT, Timeouts, stable_hash};

const MAX_MILLISECONDS: u64 = MAX_TIMEOUT.as_millis() as u64;

/// The flags of a router.
#[derive(Clone, Debug, Args)]
#[group(requires = "config")]
pub struct RoutingOptions {
    /// Be a router: a deployment file (*.toml), or mcrouter's JSON as a file or as it is
    #[arg(long, value_name = "FILE", aliases = ["config-file", "config-str"])]
    pub config: Option<OsString>,

    /// Constants for the macros in mcrouter's JSON
    #[arg(long, value_name = "NAME:VALUE,...", value_delimiter = ',', value_parser = constant)]
    config_params: Vec<(String, String)>,

    /// Check --config and exit
    #[arg(long, value_name = "THEN", num_args = 0..=1, require_equals = true, default_missing_value = "exit", hide_possible_values = true)]
    pub validate_config: Option<AfterValidation>,

    /// The cluster that this router is in, as REGION/CLUSTER
    #[arg(long, value_name = "NAME", alias = "route-prefix")]
    cluster: Option<Cluster>,

    /// Send keys with an unknown routing prefix to this cluster
    #[arg(long)]
    send_invalid_route_to_default: bool,

    /// How long a server may take, unless its pool says
    #[arg(long, value_name = "MS", default_value = "1000", value_parser = milliseconds(1))]
    server_timeout: Duration,

    /// The same, for the pools of this cluster
    #[arg(long, value_name = "MS", value_parser = milliseconds(0))]
    within_cluster_timeout_ms: Option<Duration>,

    /// The same, for the other pools of this region
    #[arg(long, value_name = "MS", value_parser = milliseconds(0))]
    cross_cluster_timeout_ms: Option<Duration>,

    /// The same, for the pools of other regions
    #[arg(long, value_name = "MS", value_parser = milliseconds(0))]
    cross_region_timeout_ms: Option<Duration>,

    /// A server is down after this many timeouts in a row
    #[arg(long, value_name = "COUNT", default_value = "3", value_parser = value_parser!(u32).range(1..))]
    timeouts_until_tko: u32,

    /// The wait between probes of a server that is down, if that is under 200
    #[arg(long, value_name = "MS", default_value = "500", value_parser = milliseconds(1))]
    probe_timeout_initial: Duration,

    /// The wait between probes of a server that refuses its deletes
    #[arg(long, value_name = "MS", default_value = "10000", value_parser = milliseconds(1))]
    probe_timeout_max: Duration,

    /// Where to keep the deletes that servers have missed, and the pools in use; one router to a directory
    #[arg(long, value_name = "DIRECTORY", default_value = "/var/spool/lookaside")]
    async_dir: PathBuf,

    /// Keep those only in memory, and lose them with the process
    #[arg(long)]
    asynclog_disable: bool,

    /// A server that misses more deletes than this is flushed instead
    #[arg(long, value_name = "MB", default_value = "64", value_parser = megabytes)]
    spool_limit: u64,

    /// With this many requests in flight on a core, each client may have only 128
    #[arg(long, value_name = "COUNT", default_value = "65536", value_parser = value_parser!(u32).range(1..=1_000_000))]
    max_window: u32,

    /// Read no more from a client that has this many requests in flight; 0 is no limit
    #[arg(long, value_name = "COUNT", default_value = "0")]
    max_client_outstanding_reqs: u32,

    /// With this many requests in flight from a core to a server, queue the others; 0 is no limit
    #[arg(long, value_name = "COUNT", default_value = "0")]
    target_max_inflight_requests: u64,

    /// With this many in that queue, fail the others; 0 is no limit
    #[arg(long, value_name = "COUNT", default_value = "100000")]
    target_max_pending_requests: u64,

    /// Connect again this many times after a connection to a server has timed out
    #[arg(long, value_name = "COUNT", default_value = "0", value_parser = value_parser!(u32).range(..=100))]
    connect_timeout_retries: u32,

    /// Close a connection to a server after this many unanswered TCP keepalives; 0 sends none
    #[arg(long, value_name = "COUNT", default_value = "0", value_parser = value_parser!(u32).range(..=127))]
    keepalive_count: u32,

    /// The silence before the first keepalive
    #[arg(long, value_name = "SECONDS", default_value = "300", value_parser = value_parser!(u64).range(1..=32_767))]
    keepalive_idle: u64,

    /// The time between keepalives
    #[arg(long, value_name = "SECONDS", default_value = "60", value_parser = value_parser!(u64).range(1..=32_767))]
    keepalive_interval: u64,

    /// Answer every failure of a server with the same error, "remote error"
    #[arg(long)]
    group_remote_errors: bool,

    /// Pass flush_all on to every server
    #[arg(long)]
    enable_flush_cmd: bool,

    /// Answer a failed get with an error, not a miss
    #[arg(long)]
    disable_miss_on_get_errors: bool,

    /// Read --config again only on SIGHUP, not when it changes
    #[arg(long)]
    pub disable_reload_configs: bool,

    /// How often to look whether --config has changed
    #[arg(long, value_name = "MS", default_value = "100", value_parser = milliseconds(1))]
    pub file_observer_poll_period_ms: Duration,

    /// How often to look up the names in --config again; 5, 5s or 1m
    #[arg(long, value_name = "TIME", default_value = "5s", value_parser = duration)]
    pub dns_interval: Duration,
}

/// What `--validate-config` does after a valid file.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum AfterValidation {
    Exit,
    Run,
}

impl RoutingOptions {
    pub fn is_only_checking(&self) -> bool {
        self.validate_config == Some(AfterValidation::Exit)
    }

    pub fn spool_directory(&self) -> Option<&PathBuf> {
        Some(&self.async_dir).filter(|_| self.config.is_some() && !self.asynclog_disable)
    }

    pub fn environment(&self) -> Environment {
        let unless_zero = |timeout: Option<Duration>| timeout.filter(|timeout| !timeout.is_zero());
        Environment {
            home: self.cluster.clone(),
            is_only_checking: self.is_only_checking(),
            sends_unknown_prefixes_home: self.send_invalid_route_to_default,
            timeouts: Timeouts {
                default: self.server_timeout,
                within_cluster: unless_zero(self.within_cluster_timeout_ms),
                cross_cluster: unless_zero(self.cross_cluster_timeout_ms),
                cross_region: unless_zero(self.cross_region_timeout_ms),
            },
            host_id: host_id(),
            constants: self.config_params.clone(),
            ..Environment::default()
        }
    }

    pub fn schedule(&self) -> Schedule {
        Schedule {
            watches_file: !self.disable_reload_configs,
            poll_period: self.file_observer_poll_period_ms,
            dns_interval: self.dns_interval,
        }
    }

    pub fn keepalive(&self) -> Option<TcpKeepalive> {
        let keepalive = TcpKeepalive::new()
            .with_retries(self.keepalive_count)
            .with_time(Duration::from_secs(self.keepalive_idle))
            .with_interval(Duration::from_secs(self.keepalive_interval));
        (self.keepalive_count > 0).then_some(keepalive)
    }

    /// The values that [`Policy::options`] lacks, by the names of mcrouter's variables.
    pub fn mcrouter_options(&self) -> Vec<(&'static str, String)> {
        let milliseconds = |time: Option<Duration>| time.unwrap_or_default().as_millis() as u64;
        let numbers = [
            ("asynclog_disable", self.asynclog_disable.into()),
            ("connect_timeout_retries", self.connect_timeout_retries.into()),
            ("cross_cluster_timeout_ms", milliseconds(self.cross_cluster_timeout_ms)),
            ("cross_region_timeout_ms", milliseconds(self.cross_region_timeout_ms)),
            ("disable_reload_configs", self.disable_reload_configs.into()),
            ("file_observer_poll_period_ms", milliseconds(Some(self.file_observer_poll_period_ms))),
            ("group_remote_errors", self.group_remote_errors.into()),
            ("keepalive_cnt", self.keepalive_count.into()),
            ("keepalive_idle_s", self.keepalive_idle),
            ("keepalive_interval_s", self.keepalive_interval),
            ("max_client_outstanding_reqs", self.max_client_outstanding_reqs.into()),
            ("proxy_max_inflight_requests", self.max_window.into()),
            ("send_invalid_route_to_default", self.send_invalid_route_to_default.into()),
            ("server_timeout_ms", milliseconds(Some(self.server_timeout))),
            ("target_max_inflight_requests", self.target_max_inflight_requests),
            ("target_max_pending_requests", self.target_max_pending_requests),
            ("within_cluster_timeout_ms", milliseconds(self.within_cluster_timeout_ms)),
        ];
        let texts = [
            ("async_spool", self.async_dir.display().to_string()),
            ("default_route", self.cluster.as_ref().map_or("/././".into(), Cluster::to_string)),
        ];
        numbers.map(|(name, number)| (name, number.to_string())).into_iter().chain(texts).collect()
    }

    pub fn policy(&self, process_id: u64, cores: usize, allows_prefix_deletes: bool) -> Policy {
        let limit = |count: u64| if count == 0 { usize::MAX } else { count as usize };
        Policy {
            groups_errors: self.group_remote_errors,
            connect_retries: self.connect_timeout_retries,
            limits: RequestLimits {
                per_client: limit(self.max_client_outstanding_reqs.into()),
                per_server: limit(self.target_max_inflight_requests),
                queued_per_server: limit(self.target_max_pending_requests),
            },
            process_id,
            cores,
            allows_prefix_deletes,
            timeouts_until_down: self.timeouts_until_tko,
            first_probe_delay: self.probe_timeout_initial,
            max_probe_delay: self.probe_timeout_max.max(self.probe_timeout_initial),
            hides_get_errors: !self.disable_miss_on_get_errors,
            allows_flush: self.enable_flush_cmd,
            max_window: self.max_window as usize,
            is_window_fixed: true,
            max_spool_bytes: (self.spool_limit as usize).saturating_mul(1 << 20),
            host_id: host_id(),
            is_in_client: false,
            uses_datagrams: false,
        }
    }
}

fn host_id() -> u64 {
    stable_hash(nix::unistd::gethostname().unwrap_or_default().as_encoded_bytes())
}

fn milliseconds(least: u64) -> impl TypedValueParser<Value = Duration> {
    value_parser!(u64).range(least..=MAX_MILLISECONDS).map(Duration::from_millis)
}

fn constant(pair: &str) -> Result<(String, String), &'static str> {
    let pair = pair.split_once(':').filter(|(name, _)| !name.is_empty());
    pair.map(|(name, value)| (name.into(), value.into())).ok_or("it must be NAME:VALUE")
}
