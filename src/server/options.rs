//! The command line. Short flags and their long names are memcached's.

use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::str::FromStr;

use clap::{ArgAction, Parser};

use crate::io::DriverKind;

/// A thread-per-core, io_uring, memcached-compatible cache
#[derive(Debug, Parser)]
#[command(name = "lookaside", version, args_override_self = true, infer_long_args = true)]
pub struct Options {
    /// TCP port; 0 is off and -1 picks a free one [default: 11211, or that of -U]
    #[arg(short, long, value_name = "PORT", allow_negative_numbers = true)]
    pub port: Option<Port>,

    /// UDP port of the first core; the others count up from it; -1 picks free ones [default: off]
    #[arg(short = 'U', long, value_name = "PORT", allow_negative_numbers = true)]
    pub udp_port: Option<Port>,

    /// Listen on this unix socket, and not on the network
    #[arg(short = 's', long, value_name = "FILE")]
    pub unix_socket: Option<PathBuf>,

    /// Addresses to listen on, as HOST or HOST:PORT; repeat it or use commas
    #[arg(short, long, value_name = "ADDRESS", value_delimiter = ',', default_value = "127.0.0.1")]
    pub listen: Vec<String>,

    /// Memory for items and their index, in megabytes
    #[arg(short, long, value_name = "MB", default_value = "64")]
    pub memory_limit: NonZeroUsize,

    /// Cores to serve on; more than there are CPUs turns pinning off [default: the usable CPUs]
    #[arg(short, long, value_name = "COUNT")]
    pub threads: Option<NonZeroUsize>,

    /// Most connections open at once
    #[arg(short, long, value_name = "COUNT", default_value = "1024")]
    pub conn_limit: NonZeroUsize,

    /// Largest item, from 1k to 1024m and at most half of -m
    #[arg(short = 'I', long, value_name = "SIZE", default_value = "1m")]
    pub max_item_size: String,

    /// User to switch to; required when run as root, and ignored otherwise
    #[arg(short, long, value_name = "NAME")]
    pub user: Option<String>,

    /// Log refused and abandoned connections; twice, every connection
    #[arg(short, long, action = ArgAction::Count)]
    pub verbose: u8,

    /// Use this I/O driver or fail [default: io_uring where it works, else epoll]
    #[arg(long)]
    pub driver: Option<DriverKind>,

    /// Do not pin cores to CPUs, as suits a shared machine
    #[arg(long)]
    pub no_pin: bool,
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
