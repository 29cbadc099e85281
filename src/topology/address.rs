//! The name of a server.

use std::fmt::{self, Display};
use std::net::{IpAddr, Ipv6Addr, SocketAddr};
use std::str::FromStr;

use super::hash::stable_hash;

const MAX_HOST_BYTES: usize = 200;
const MAX_PATH_BYTES: usize = 107;

/// Where a server listens, as a file names it or as that name resolves.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Address {
    Tcp {
        host: String,
        port: u16,
    },
    Unix(String),
    /// This process's own store.
    Local,
}

impl Address {
    /// `None` unless it has a host that must be looked up.
    pub fn host_name(&self) -> Option<&str> {
        match self {
            Self::Tcp { host, .. } if host.parse::<IpAddr>().is_err() => Some(host),
            _ => None,
        }
    }

    /// A hash of the address, which is the same in every process.
    pub fn id(&self) -> u64 {
        stable_hash(self.to_string().as_bytes())
    }

    /// An IP address has many spellings, and this gives one.
    pub(super) fn canonical(&self) -> Self {
        match self {
            Self::Tcp { host, port } if let Ok(ip) = host.parse() => {
                SocketAddr::new(ip, *port).into()
            }
            _ => self.clone(),
        }
    }
}

impl From<SocketAddr> for Address {
    fn from(address: SocketAddr) -> Self {
        Self::Tcp { host: address.ip().to_canonical().to_string(), port: address.port() }
    }
}

impl Display for Address {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Tcp { host, port } if host.contains(':') => write!(out, "[{host}]:{port}"),
            Self::Tcp { host, port } => write!(out, "{host}:{port}"),
            Self::Unix(path) => write!(out, "unix:{path}"),
            Self::Local => out.write_str("local"),
        }
    }
}

/// `local`, `unix:PATH`, or `HOST:PORT` with what mcrouter allows after that.
impl FromStr for Address {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let text = text.trim();
        if text == "local" {
            return Ok(Self::Local);
        }
        if let Some(path) = text.strip_prefix("unix:") {
            let is_usable =
                (1..=MAX_PATH_BYTES).contains(&path.len()) && !path.contains(char::is_control);
            let problem = || format!("{text:?} needs a path of 1 to {MAX_PATH_BYTES} bytes");
            return is_usable.then(|| Self::Unix(path.into())).ok_or_else(problem);
        }
        let malformed = || format!("{text:?} is not HOST:PORT, [IPV6]:PORT, unix:PATH or local");
        let (host, rest) = match text.strip_prefix('[') {
            Some(rest) => {
                rest.split_once("]:").filter(|(host, _)| Ipv6Addr::from_str(host).is_ok())
            }
            None => text.split_once(':').filter(|(host, _)| is_host_name(host)),
        }
        .ok_or_else(malformed)?;
        if host.len() > MAX_HOST_BYTES {
            return Err(format!("{text:?} has a host's name of over {MAX_HOST_BYTES} bytes"));
        }
        let mut parts = rest.split(':');
        let port = parts.next().and_then(|port| port.parse().ok()).filter(|&port| port > 0);
        let port = port.ok_or_else(malformed)?;
        match parts.find(|part| !matches!(*part, "ascii" | "plain" | "notcompressed")) {
            Some(part) => Err(format!("{text:?} asks for {part:?}, which is not supported")),
            None => Ok(Self::Tcp { host: host.into(), port }),
        }
    }
}

fn is_host_name(host: &str) -> bool {
    !host.is_empty()
        && host.bytes().all(|byte| byte.is_ascii_alphanumeric() || b".-_".contains(&byte))
}
