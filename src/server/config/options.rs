//! The command line. Short flags and their long names are memcached's.

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use clap::{ArgAction, ArgMatches, Args, FromArgMatches, value_parser};

use super::cpus::CpuList;
use super::credentials::CredentialOptions;
use super::defaults;
use super::extended::ExtendedOption;
use super::mcrouter::McrouterFlags;
use super::pipeline::FollowOptions;
use super::router::RoutingOptions;
use super::security::SecurityOptions;
use super::values::{Addresses, Port, Ports, busy_poll, byte, duration, megabytes, mode, seconds};
use super::xdp::XdpOptions;
use crate::io::DriverKind;

/// The flags of a server, as they were given.
#[derive(Args)]
pub struct Options {
    /// TCP port, or several with commas; 0 is off and -1 picks a free one [default: 11211, or that of -U]
    #[arg(short, long, value_name = "PORT", allow_negative_numbers = true)]
    pub port: Option<Ports>,

    /// UDP port of the first core; the others count up from it; -1 picks free ones [default: off]
    #[arg(short = 'U', long, value_name = "PORT", allow_negative_numbers = true)]
    pub udp_port: Option<Port>,

    /// Addresses to listen on, as HOST or HOST:PORT, after any notls:, btls: or mtls:; the host *
    /// is all of IPv4 and IPv6; repeat it, or use commas or semicolons. LOOKASIDE_LISTEN replaces
    /// the default
    #[arg(
        short,
        long,
        alias = "listen-addresses",
        value_name = "ADDRESS",
        default_value = "127.0.0.1"
    )]
    pub listen: Vec<String>,

    /// Listen on this unix socket, and not on the network
    #[arg(short = 's', long, alias = "unix-domain-sock", value_name = "FILE")]
    pub unix_socket: Option<PathBuf>,

    /// Permissions of the unix socket, in octal
    #[arg(short = 'a', long, value_name = "MODE", default_value = "700", value_parser = mode)]
    pub unix_mask: u32,

    /// Memory for items and their index, in megabytes
    #[arg(short, long, value_name = "MB", default_value = "64", value_parser = megabytes)]
    pub memory_limit: u64,

    /// Largest item, from 1k to 1024m and at most half of -m [default: 1m; for a router, 32m]
    #[arg(short = 'I', long, value_name = "SIZE")]
    pub max_item_size: Option<String>,

    /// Answer with an error when memory is full, and evict nothing
    #[arg(short = 'M', long)]
    pub disable_evictions: bool,

    /// Cores to serve on; more than there are CPUs turns pinning off [default: the usable CPUs,
    /// or fewer for a small -m]
    #[arg(short, long, alias = "num-proxies", value_name = "COUNT", value_parser = value_parser!(u16).range(1..=1024))]
    pub threads: Option<u16>,

    /// Most connections open at once [default: 1024; for a router, as ulimit -n allows]
    #[arg(short, long, value_name = "COUNT", value_parser = value_parser!(u32).range(1..))]
    pub conn_limit: Option<u32>,

    /// The same, except that 0 and 1 are as many as ulimit -n allows
    #[arg(long, value_name = "COUNT", overrides_with = "conn_limit")]
    pub max_conns: Option<u32>,

    /// Most connections waiting to be accepted
    #[arg(short = 'b', long, value_name = "COUNT", default_value = "1024", value_parser = value_parser!(i32).range(0..))]
    pub listen_backlog: i32,

    /// Protocols to speak: ascii (with meta), binary or auto
    #[arg(short = 'B', long, value_name = "NAME", default_value = "auto")]
    pub protocol: String,

    /// Count requests by the part of the key before this character, for `stats detail`
    #[arg(short = 'D', value_name = "CHARACTER", value_parser = byte)]
    pub prefix_delimiter: Option<u8>,

    /// ext_path=FILE:SIZE and ext_* for flash, idle_timeout=SECONDS, no_maxconns_fast, ssl_*, and memcached's tuning options, which have no effect
    #[arg(short = 'o', long, value_name = "OPTIONS", value_delimiter = ',')]
    pub extended: Vec<ExtendedOption>,

    /// Use this I/O driver or fail [default: io_uring where it works, else epoll]
    #[arg(long)]
    pub driver: Option<DriverKind>,

    /// Do not pin cores to CPUs, as suits a shared machine. LOOKASIDE_NO_PIN=1 makes this the default
    #[arg(long)]
    pub no_pin: bool,

    /// Pin the cores to these CPUs, such as 2-5,8, and have that many unless -t says fewer
    #[arg(long, value_name = "LIST", conflicts_with = "no_pin")]
    pub cpus: Option<CpuList>,

    /// After work, look for more for this long before sleeping, such as 200us; for CPUs of its own
    #[arg(long, value_name = "TIME", value_parser = busy_poll)]
    pub busy_poll: Option<Duration>,

    /// Serve /metrics for Prometheus, /health and /ready by HTTP on this address; *:PORT is all of
    /// IPv4 and IPv6
    #[arg(long, value_name = "HOST:PORT")]
    pub metrics: Option<Addresses>,

    /// Show key families in /metrics; their names are made of the text of keys
    #[arg(long, requires = "metrics")]
    pub metrics_families: bool,

    #[command(flatten, next_help_heading = "Security")]
    pub security: SecurityOptions,
    #[command(flatten, next_help_heading = "Kernel bypass")]
    pub xdp: XdpOptions,
    #[command(flatten, next_help_heading = "Restarts")]
    pub restart: RestartOptions,
    #[command(flatten, next_help_heading = "Routing")]
    pub router: RoutingOptions,
    #[command(flatten)]
    pub credentials: CredentialOptions,
    #[command(flatten, next_help_heading = "Invalidation")]
    pub pipeline: FollowOptions,
    #[command(flatten, next_help_heading = "Leases")]
    pub leases: LeaseOptions,
    #[command(flatten, next_help_heading = "Commands")]
    pub commands: CommandOptions,
    #[command(flatten, next_help_heading = "Process")]
    pub process: ProcessOptions,
    #[command(flatten)]
    pub foreign: ForeignOptions,
    #[arg(skip)]
    pub mcrouter: McrouterFlags,
}

/// The flags that let a cache outlive its process.
#[derive(Debug, Args)]
pub struct RestartOptions {
    /// Keep the cache in this file, on tmpfs or hugetlbfs, so that it outlives the process
    #[arg(short = 'e', long, value_name = "FILE")]
    pub memory_file: Option<PathBuf>,

    /// Take the cache, the sockets and the open connections from the process that is using -e
    #[arg(long, requires = "memory_file")]
    pub takeover: bool,

    /// Start empty after being down for longer, as deletes may have been missed; 90, 90s or 5m
    #[arg(long, value_name = "TIME", default_value = "10s", value_parser = duration)]
    pub max_downtime: Duration,

    /// Make 0 the default of --max-downtime, unless this process follows a database
    #[arg(long)]
    pub cold_after_downtime: bool,
}

/// The flags for leases and guarded fills.
#[derive(Debug, Args)]
pub struct LeaseOptions {
    /// How long an unused token keeps others from getting one
    #[arg(long, value_name = "SECONDS", default_value = "10", value_parser = seconds)]
    pub lease_seconds: Duration,

    /// The least time between tokens for a key, even across deletes
    #[arg(long, value_name = "SECONDS", default_value = "0", value_parser = seconds)]
    pub lease_interval_seconds: Duration,

    /// How long a deleted value is kept for lease-get; 0 keeps none
    #[arg(long, value_name = "SECONDS", default_value = "10", value_parser = value_parser!(u32).range(..=86_400))]
    pub stale_seconds: u32,

    /// For keys with this prefix, drop a set or add that follows a miss if the key was written
    /// meanwhile; repeat it for several. The keys of --invalidate need no flag
    #[arg(long, value_name = "PREFIX")]
    pub guard_fills: Vec<OsString>,
}

/// The flags that allow or refuse commands.
#[derive(Debug, Args)]
pub struct CommandOptions {
    /// Allow the shutdown command
    #[arg(short = 'A', long)]
    pub enable_shutdown: bool,

    /// Refuse flush_all and delete-prefix
    #[arg(short = 'F', long)]
    pub disable_flush_all: bool,

    /// Refuse the commands that list keys, and why, stats families and stats mrc
    #[arg(short = 'X', long)]
    pub disable_dumping: bool,

    /// Refuse the watch command
    #[arg(short = 'W', long)]
    pub disable_watch: bool,

    /// Show every CAS value as 0, and let none match
    #[arg(short = 'C', long)]
    pub disable_cas: bool,
}

/// The flags for the process itself: its user, its files and its log.
#[derive(Clone, Debug, Args)]
pub struct ProcessOptions {
    /// User to switch to; required when run as root, and ignored otherwise
    #[arg(short, long, value_name = "NAME")]
    pub user: Option<String>,

    /// Go into the background once serving
    #[arg(short, long)]
    pub daemon: bool,

    /// Write the process id to this file
    #[arg(short = 'P', long, value_name = "FILE")]
    pub pidfile: Option<PathBuf>,

    /// Keep the cache's memory out of swap, or fail
    #[arg(short = 'k', long)]
    pub lock_memory: bool,

    /// Raise the limit on core dumps as far as allowed
    #[arg(short = 'r', long)]
    pub enable_coredumps: bool,

    /// Log refused and abandoned connections; twice, every connection
    #[arg(short, long, action = ArgAction::Count)]
    pub verbose: u8,

    /// The form of the lines on standard error
    #[arg(long, value_name = "FORMAT", default_value = "text")]
    pub log_format: LogFormat,
}

/// memcached's flags that have no counterpart. Each is logged or refused.
#[derive(Debug, Args)]
pub struct ForeignOptions {
    #[arg(short = 'f', long, hide = true)]
    pub slab_growth_factor: Option<f64>,
    #[arg(short = 'n', long, hide = true)]
    pub slab_min_size: Option<u32>,
    #[arg(short = 'R', long, hide = true)]
    pub max_reqs_per_event: Option<u32>,
    #[arg(short = 'N', long, hide = true)]
    pub napi_ids: Option<u32>,
    #[arg(short = 'L', long, hide = true)]
    pub enable_largepages: bool,
}

impl Options {
    pub fn from_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let mut options = Self::from_arg_matches(matches)?;
        defaults::apply(&mut options, matches)?;
        Ok(options)
    }
}

/// The values of `--log-format`.
#[derive(Clone, Copy, Debug, clap::ValueEnum)]
pub enum LogFormat {
    /// With no time, which the journal or the container runtime adds
    Text,
    /// One object a line, with time, level and message
    Json,
}
