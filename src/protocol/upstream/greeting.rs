//! What a server's `stats` say about it.

use crate::protocol::tokens::number;

const FIRST_WITH_META: [u32; 3] = [1, 6, 10];

/// Which commands a server understands.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Dialect {
    Lookaside,
    Memcached,
    /// Has no meta commands, or their early syntax.
    #[default]
    Classic,
}

/// What a server has said of itself at the start of a connection.
#[derive(Debug, Default)]
pub struct Greeting {
    pub(super) dialect: Dialect,
    pub udp_ports: Vec<u16>,
    /// Whether it guards any keys of its own accord. `None` unless it knows the command `guard`.
    pub guards_keys: Option<bool>,
    /// The server passes requests on, so it cannot list the keys that it serves.
    pub is_router: bool,
    /// How many items the server has, if it says.
    pub items: Option<u64>,
    pub uptime_seconds: u64,
    /// The server began with the items of the process before it.
    pub started_warm: bool,
    pid: u64,
    unix_time: u64,
}

impl Greeting {
    /// Tells one run of the server from another.
    pub fn process(&self) -> u64 {
        self.pid << 32 ^ self.unix_time.wrapping_sub(self.uptime_seconds)
    }

    pub(super) fn note(&mut self, name: &[u8], value: &[u8]) {
        match name {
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
