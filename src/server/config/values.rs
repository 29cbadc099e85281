//! Parsers for the values of flags.

use std::io;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, ToSocketAddrs};
use std::path::{self, PathBuf};
use std::str::FromStr;
use std::time::Duration;

use socket2::{Domain, Socket, Type};

const MAX_LEASE_SECONDS: f64 = 86_400.0;
const MAX_BUSY_POLL: Duration = Duration::from_secs(3600);

/// A daemon leaves its directory, and may read the file again later.
pub fn absolute(text: &str) -> io::Result<PathBuf> {
    path::absolute(text)
}

/// memcached ignores what follows the digits. Other units are refused, as `1G` is 1 MB there.
pub fn megabytes(text: &str) -> Result<u64, &'static str> {
    let text = text.to_ascii_lowercase();
    let digits = ["m", "mb", "mi", "mib"].iter().find_map(|unit| text.strip_suffix(unit));
    let digits = digits.unwrap_or(&text).trim();
    digits.parse().ok().filter(|&megabytes| megabytes > 0).ok_or("it must be a number of megabytes")
}

pub fn mode(text: &str) -> Result<u32, &'static str> {
    u32::from_str_radix(text, 8)
        .ok()
        .filter(|&mode| mode <= 0o777)
        .ok_or("it must be octal, such as 770")
}

pub fn byte(text: &str) -> Result<u8, &'static str> {
    <[u8; 1]>::try_from(text.as_bytes())
        .map(|[byte]| byte)
        .or(Err("it must be one ASCII character"))
}

pub fn seconds(text: &str) -> Result<Duration, String> {
    let seconds = text.parse().ok().filter(|seconds| (0.0..=MAX_LEASE_SECONDS).contains(seconds));
    seconds.map(Duration::from_secs_f64).ok_or(format!("it must be from 0 to {MAX_LEASE_SECONDS}"))
}

pub fn busy_poll(text: &str) -> Result<Duration, &'static str> {
    let time = humantime::parse_duration(text).ok().filter(|&time| time <= MAX_BUSY_POLL);
    time.ok_or("it must be a time with a unit, such as 200us, and at most 1h")
}

/// The addresses that the host `*` stands for: that of each family which the kernel has.
pub fn wildcard(port: u16) -> Vec<SocketAddr> {
    let has_ipv6 = Socket::new(Domain::IPV6, Type::STREAM, None).is_ok();
    let ipv6 = has_ipv6.then_some((Ipv6Addr::UNSPECIFIED, port).into());
    [(Ipv4Addr::UNSPECIFIED, port).into()].into_iter().chain(ipv6).collect()
}

pub fn duration(text: &str) -> Result<Duration, &'static str> {
    let seconds = text.parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    seconds
        .or(humantime::parse_duration(text).ok())
        .ok_or("it must be seconds, or a time such as 5m")
}

/// The value of `--metrics`: one address, or those of the wildcard.
#[derive(Clone, Debug)]
pub struct Addresses(pub Vec<SocketAddr>);

impl FromStr for Addresses {
    type Err = io::Error;

    fn from_str(text: &str) -> io::Result<Self> {
        Ok(Self(match text.strip_prefix("*:").and_then(|port| port.parse().ok()) {
            Some(port) => wildcard(port),
            None => vec![text.to_socket_addrs()?.next().ok_or(io::ErrorKind::NotFound)?],
        }))
    }
}

/// The value of `-p` or `--ssl-port`, without those that are off.
#[derive(Clone, Debug, Default)]
pub struct Ports(pub Vec<Port>);

impl FromStr for Ports {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let ports = text.split(',').map(|port| port.trim().parse());
        ports.filter(|port| *port != Ok(Port::Off)).collect::<Result<_, _>>().map(Self)
    }
}

/// One port of a flag.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Port {
    Off,
    Any,
    Fixed(u16),
}

impl Port {
    /// What to bind, unless it is off.
    pub fn number(self) -> Option<u16> {
        match self {
            Self::Off => None,
            Self::Any => Some(0),
            Self::Fixed(number) => Some(number),
        }
    }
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
