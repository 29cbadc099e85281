//! What a database's URL means.

use std::fmt::{self, Display};
use std::path::PathBuf;
use std::time::Duration;

use super::server::{CurrentServer, Host};
use crate::net::tls::Tls;

/// A parsed database URL: the hosts, the login, and the options of TLS and replication.
#[derive(Clone, PartialEq)]
pub struct Database {
    pub family: Family,
    /// In the order in which they are tried.
    pub hosts: Vec<Host>,
    /// A unix socket to use in place of the host's address.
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

/// The kind of database. MariaDB counts as MySQL.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Family {
    Mysql,
    Postgres,
}

/// The values of `sslmode`, from the weakest to the strongest.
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

/// The values of `channel_binding`, which ties a SCRAM login to its TLS connection.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum ChannelBinding {
    #[default]
    Disable,
    Prefer,
    Require,
}

impl Database {
    /// The parameter by which a stream of this database would shut out one of the other.
    pub fn conflict_with(&self, other: &Self) -> Option<&'static str> {
        let is_same_server =
            (self.family, &self.hosts, &self.socket) == (other.family, &other.hosts, &other.socket);
        let conflict = match self.family {
            Family::Postgres => (self.slot == other.slot).then_some("slot"),
            Family::Mysql => {
                self.server_id.filter(|&id| other.server_id == Some(id)).map(|_| "server_id")
            }
        };
        conflict.filter(|_| is_same_server)
    }
}

impl Display for Database {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let scheme = if self.family == Family::Mysql { "mysql" } else { "postgres" };
        let hosts = self.hosts.iter().map(Host::to_string).collect::<Vec<_>>().join(",");
        write!(out, "{scheme}://{}@{hosts}/{}", self.user.escape_debug(), self.name.escape_debug())
    }
}
