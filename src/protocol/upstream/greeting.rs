//! The start of a connection: what a server is asked, and what its answer says about it.

use crate::protocol::tokens::{number, words};

const FIRST_WITH_META: [u32; 3] = [1, 6, 10];

/// Which commands a server understands.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Dialect {
    Lookaside,
    Memcached,
    /// Has no meta commands, or their early syntax.
    #[default]
    Classic,
    /// A proxy with the classic commands, except `gat`, which only some releases have.
    Mcrouter,
    /// The same without `flush_all`. It closes the connection on any command that it lacks.
    Twemproxy,
}

impl Dialect {
    #[inline]
    pub fn lacks_meta(self) -> bool {
        !matches!(self, Self::Lookaside | Self::Memcached)
    }

    /// Whether it is another program's router, which has keys that it cannot list.
    #[inline]
    pub fn is_proxy(self) -> bool {
        matches!(self, Self::Mcrouter | Self::Twemproxy)
    }
}

/// What a connection asks first.
///
/// twemproxy shows itself only by closing the connection on `stats`, which a dying server does
/// too. So it takes three connections to be sure, each with the next of these.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Opening {
    #[default]
    Stats,
    /// The server has closed on `stats`. A get shows that it is alive before it is asked again.
    GetThenStats,
    /// The server has answered a get, and then closed on `stats`.
    Get,
}

impl Opening {
    pub(super) fn request(self) -> &'static [u8] {
        match self {
            Self::Stats => b"stats\r\n",
            Self::GetThenStats | Self::Get => b"get __lookaside__:greeting\r\n",
        }
    }
}

/// What a server has said of itself at the start of a connection.
#[derive(Debug, Default)]
pub struct Greeting {
    pub(super) dialect: Dialect,
    pub udp_ports: Vec<u16>,
    /// Whether it guards any keys of its own accord. `None` unless it knows the command `guard`.
    pub guards_keys: Option<bool>,
    /// It runs a pipeline.
    pub follows_database: bool,
    /// The server passes requests on, so it cannot list the keys that it serves.
    pub is_router: bool,
    /// How many items the server has, if it says.
    pub items: Option<u64>,
    pub uptime_seconds: u64,
    /// The server began with the items of the process before it.
    pub started_warm: bool,
    /// It knows `why`, and takes the origin of a delete.
    pub(super) explains: bool,
    pid: u64,
    unix_time: u64,
}

impl Greeting {
    /// Tells one run of the server from another.
    pub fn process(&self) -> u64 {
        self.pid << 32 ^ self.unix_time.wrapping_sub(self.uptime_seconds)
    }

    /// `rest` is the line after the stat's name.
    pub(super) fn note(&mut self, name: &[u8], rest: &[u8]) {
        let value = words(rest).next().unwrap_or_default();
        match name {
            // Its own version number would pass for that of a recent memcached.
            b"version" if words(rest).any(|word| word == b"mcrouter") => {
                self.dialect = Dialect::Mcrouter
            }
            b"lookaside_version" => self.dialect = Dialect::Lookaside,
            b"version" => {
                let parts = value.split(|byte| !byte.is_ascii_digit()).map_while(number::<u32>);
                if parts.ge(FIRST_WITH_META) && self.dialect == Dialect::Classic {
                    self.dialect = Dialect::Memcached;
                }
            }
            b"udp_ports" => {
                self.udp_ports = value.split(|&byte| byte == b',').filter_map(number).collect();
            }
            b"guarded_families" => self.guards_keys = Some(value != b"0"),
            b"pipeline_connected" => self.follows_database = true,
            b"explains" => self.explains = true,
            b"num_servers" => self.is_router = true,
            b"curr_items" => self.items = number(value),
            b"pid" => self.pid = number(value).unwrap_or(0),
            b"uptime" => self.uptime_seconds = number(value).unwrap_or(0),
            b"time" => self.unix_time = number(value).unwrap_or(0),
            b"started_warm" => self.started_warm = value == b"1",
            _ => {}
        }
    }
}
