//! The command line. Short flags and their long names are memcached's.

use std::ffi::{OsStr, OsString};
use std::io;
use std::net::{SocketAddr, ToSocketAddrs};
use std::os::unix::ffi::OsStrExt;
use std::path::{self, PathBuf};
use std::str::FromStr;
use std::time::Duration;

use clap::{Arg, ArgAction, Args, CommandFactory, FromArgMatches, Parser, value_parser};

use super::cpus::CpuList;
use super::extended::Extended;
use super::following::options::FollowOptions;
use super::logging::LogFormat;
use super::routing::options::{RoutingOptions, UNSUPPORTED, WITHOUT_EFFECT};
use super::routing::pass::PassOptions;
use super::security::options::SecurityOptions;
use super::tools::Tool;
use crate::io::DriverKind;

const MAX_LEASE_SECONDS: f64 = 86_400.0;
const MAX_BUSY_POLL: Duration = Duration::from_secs(3600);

/// A thread-per-core, io_uring, memcached-compatible cache
#[derive(Parser)]
#[command(name = "lookaside", version, args_override_self = true, infer_long_args = true)]
#[command(args_conflicts_with_subcommands = true, disable_help_subcommand = true)]
pub struct Options {
    #[command(subcommand)]
    pub tool: Option<Tool>,

    /// TCP port; 0 is off and -1 picks a free one [default: 11211, or that of -U]
    #[arg(short, long, value_name = "PORT", allow_negative_numbers = true)]
    pub port: Option<Port>,

    /// UDP port of the first core; the others count up from it; -1 picks free ones [default: off]
    #[arg(short = 'U', long, value_name = "PORT", allow_negative_numbers = true)]
    pub udp_port: Option<Port>,

    /// Addresses to listen on, as HOST or HOST:PORT, after any notls:, btls: or mtls:; repeat it
    /// or use commas
    #[arg(
        short,
        long,
        alias = "listen-addresses",
        value_name = "ADDRESS",
        value_delimiter = ',',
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

    /// Cores to serve on; more than there are CPUs turns pinning off [default: the usable CPUs]
    #[arg(short, long, alias = "num-proxies", value_name = "COUNT", value_parser = value_parser!(u16).range(1..=1024))]
    pub threads: Option<u16>,

    /// Most connections open at once
    #[arg(short, long, alias = "max-conns", value_name = "COUNT", default_value = "1024", value_parser = value_parser!(u32).range(1..))]
    pub conn_limit: u32,

    /// Most connections waiting to be accepted
    #[arg(short = 'b', long, value_name = "COUNT", default_value = "1024", value_parser = value_parser!(i32).range(0..))]
    pub listen_backlog: i32,

    /// Protocols to speak: ascii (with meta), binary or auto
    #[arg(short = 'B', long, value_name = "NAME", default_value = "auto")]
    pub protocol: String,

    /// Count requests by the part of the key before this character, for `stats detail`
    #[arg(short = 'D', value_name = "CHARACTER", value_parser = byte)]
    pub prefix_delimiter: Option<u8>,

    /// idle_timeout=SECONDS, no_maxconns_fast, ssl_*, and memcached's tuning options, which have no effect
    #[arg(short = 'o', long, value_name = "OPTIONS", value_delimiter = ',')]
    pub extended: Vec<Extended>,

    /// Use this I/O driver or fail [default: io_uring where it works, else epoll]
    #[arg(long)]
    pub driver: Option<DriverKind>,

    /// Do not pin cores to CPUs, as suits a shared machine
    #[arg(long)]
    pub no_pin: bool,

    /// Pin the cores to these CPUs, such as 2-5,8, and have that many unless -t says fewer
    #[arg(long, value_name = "LIST", conflicts_with = "no_pin")]
    pub cpus: Option<CpuList>,

    /// After work, look for more for this long before sleeping, such as 200us; for CPUs of its own
    #[arg(long, value_name = "TIME", value_parser = busy_poll)]
    pub busy_poll: Option<Duration>,

    /// Serve /metrics for Prometheus, /health and /ready by HTTP on this address
    #[arg(long, value_name = "HOST:PORT", value_parser = socket_address)]
    pub metrics: Option<SocketAddr>,

    #[command(flatten, next_help_heading = "Security")]
    pub security: SecurityOptions,
    #[command(flatten, next_help_heading = "Restarts")]
    pub restart: RestartOptions,
    #[command(flatten, next_help_heading = "Routing")]
    pub routing: RoutingOptions,
    #[command(flatten)]
    pub pass: PassOptions,
    #[command(flatten, next_help_heading = "Invalidation")]
    pub following: FollowOptions,
    #[command(flatten, next_help_heading = "Leases")]
    pub leases: LeaseOptions,
    #[command(flatten, next_help_heading = "Commands")]
    pub commands: CommandOptions,
    #[command(flatten, next_help_heading = "Process")]
    pub process: ProcessOptions,
    #[command(flatten)]
    pub foreign: ForeignOptions,
    /// Those of mcrouter's flags with no counterpart that were given.
    #[arg(skip)]
    pub mcrouter_flags: Vec<&'static str>,
}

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
}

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

#[derive(Debug, Args)]
pub struct CommandOptions {
    /// Allow the shutdown command
    #[arg(short = 'A', long)]
    pub enable_shutdown: bool,

    /// Refuse flush_all and delete-prefix
    #[arg(short = 'F', long)]
    pub disable_flush_all: bool,

    /// Refuse the commands that list keys
    #[arg(short = 'X', long)]
    pub disable_dumping: bool,

    /// Refuse the watch command
    #[arg(short = 'W', long)]
    pub disable_watch: bool,

    /// Show every CAS value as 0, and let none match
    #[arg(short = 'C', long)]
    pub disable_cas: bool,
}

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
    pub fn from_command_line() -> Result<Self, clap::Error> {
        let names = WITHOUT_EFFECT.into_iter().chain(UNSUPPORTED.map(|(name, _)| name));
        let hidden = |name| Arg::new(name).long(name).num_args(0..=1).hide(true);
        let command = Self::command().args(names.clone().map(hidden));
        let matches = command.try_get_matches_from(std::env::args_os().flat_map(separate))?;
        let mcrouter_flags = names.filter(|name| matches.contains_id(name)).collect();
        Ok(Self { mcrouter_flags, ..Self::from_arg_matches(&matches)? })
    }
}

/// Helm charts pass a flag, a space and its value as one argument.
fn separate(argument: OsString) -> Vec<OsString> {
    match argument.as_bytes() {
        [b'-', letter, b' ', value @ ..] if letter.is_ascii_alphabetic() => {
            vec![
                OsStr::from_bytes(&[b'-', *letter]).into(),
                OsStr::from_bytes(value.trim_ascii()).into(),
            ]
        }
        _ => vec![argument],
    }
}

/// A daemon leaves its directory, and may read the file again later.
pub fn absolute(text: &str) -> io::Result<PathBuf> {
    path::absolute(text)
}

pub fn megabytes(text: &str) -> Result<u64, &'static str> {
    let digits = text.strip_suffix(['m', 'M']).unwrap_or(text);
    digits.parse().ok().filter(|&megabytes| megabytes > 0).ok_or("it must be a number of megabytes")
}

fn mode(text: &str) -> Result<u32, &'static str> {
    u32::from_str_radix(text, 8)
        .ok()
        .filter(|&mode| mode <= 0o777)
        .ok_or("it must be octal, such as 770")
}

fn byte(text: &str) -> Result<u8, &'static str> {
    <[u8; 1]>::try_from(text.as_bytes())
        .map(|[byte]| byte)
        .or(Err("it must be one ASCII character"))
}

fn seconds(text: &str) -> Result<Duration, String> {
    let seconds = text.parse().ok().filter(|seconds| (0.0..=MAX_LEASE_SECONDS).contains(seconds));
    seconds.map(Duration::from_secs_f64).ok_or(format!("it must be from 0 to {MAX_LEASE_SECONDS}"))
}

fn busy_poll(text: &str) -> Result<Duration, &'static str> {
    let time = humantime::parse_duration(text).ok().filter(|&time| time <= MAX_BUSY_POLL);
    time.ok_or("it must be a time with a unit, such as 200us, and at most 1h")
}

fn socket_address(text: &str) -> io::Result<SocketAddr> {
    text.to_socket_addrs()?.next().ok_or(io::ErrorKind::NotFound.into())
}

pub fn duration(text: &str) -> Result<Duration, &'static str> {
    let seconds = text.parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    seconds
        .or(humantime::parse_duration(text).ok())
        .ok_or("it must be seconds, or a time such as 5m")
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Port {
    Off,
    Any,
    Fixed(u16),
}

impl FromStr for Port {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text.parse() {
            Ok(0) => Ok(Self::Off),
            Ok(port) => Ok(Self::Fixed(port)),
            Err(_) if text == "-1" => Ok(Self::Any),
            Err(_) => Err("a port is a number from -1 to 65535"),
        }
    }
}
