//! Where the database is and how to log in. No error or text that leaves here has the password.
//!
//! `url.rs` splits a URL, `parameters.rs` gives the parts their meaning, and `verifier.rs` checks
//! the server's certificate.

mod certificate;
mod parameters;
#[cfg(test)]
mod tests;
mod url;
mod verifier;

use std::fmt::{self, Display};
use std::path::PathBuf;
use std::time::Duration;

use super::reach::CurrentServer;
use crate::net::tls::Tls;
pub use certificate::end_point_hash;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Family {
    Mysql,
    Postgres,
}

#[derive(Clone, PartialEq)]
pub struct Database {
    pub family: Family,
    /// In the order in which they are tried.
    pub hosts: Vec<Host>,
    /// Used in place of the host's address.
    pub socket: Option<PathBuf>,
    pub connect_timeout: Duration,
    pub user: String,
    pub password: Option<Vec<u8>>,
    pub name: String,
    pub ssl_mode: SslMode,
    pub tls: Tls,
    pub session: SessionOptions,
    pub slot: String,
    pub publication: String,
    pub server_id: Option<u32>,
    pub(super) current_server: CurrentServer,
}

#[derive(Clone, PartialEq)]
pub struct Host {
    /// A name, an IP address, or the absolute path of a unix socket or of its directory.
    pub name: String,
    pub port: u16,
}

/// From the weakest to the strongest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum SslMode {
    Disable,
    Prefer,
    Require,
    VerifyCa,
    VerifyFull,
}

/// What the URL asks of a session with PostgreSQL.
#[derive(Clone, Default, PartialEq)]
pub struct SessionOptions {
    pub target: TargetSessionAttrs,
    pub channel_binding: ChannelBinding,
    pub application_name: Option<String>,
    pub search_path: Option<String>,
    pub options: String,
}

/// The values of `target_session_attrs`.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum TargetSessionAttrs {
    #[default]
    Any,
    ReadWrite,
    ReadOnly,
    Primary,
    Standby,
    PreferStandby,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum ChannelBinding {
    #[default]
    Disable,
    Prefer,
    Require,
}

impl Host {
    pub fn is_path(&self) -> bool {
        self.name.starts_with('/')
    }
}

impl Display for Host {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let Self { name, port } = self;
        if self.is_path() {
            write!(out, "{}:{port}", name.replace('/', "%2F").escape_debug())
        } else if name.contains(':') {
            write!(out, "[{name}]:{port}")
        } else {
            write!(out, "{name}:{port}")
        }
    }
}

impl Display for Database {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let scheme = if self.family == Family::Mysql { "mysql" } else { "postgres" };
        let hosts = self.hosts.iter().map(Host::to_string).collect::<Vec<_>>().join(",");
        write!(out, "{scheme}://{}@{hosts}/{}", self.user.escape_debug(), self.name.escape_debug())
    }
}
