//! What other cores can see of a connection.

use std::net::SocketAddr;
use std::os::fd::AsRawFd;
use std::sync::atomic::AtomicU32;

use socket2::Socket;

use crate::base::time::UnixTime;

/// A connection or a listener, as `stats conns` and `watch` show it.
pub struct ConnectionInfo {
    pub descriptor: i32,
    /// Both are `None` on a unix socket.
    pub address: Option<SocketAddr>,
    pub local_address: Option<SocketAddr>,
    /// The unix time of its last input.
    pub last_active: AtomicU32,
}

impl ConnectionInfo {
    pub fn of(socket: &Socket, now: UnixTime) -> Self {
        Self {
            descriptor: socket.as_raw_fd(),
            address: socket.peer_addr().ok().and_then(|address| address.as_socket()),
            local_address: socket.local_addr().ok().and_then(|address| address.as_socket()),
            last_active: now.0.into(),
        }
    }
}
