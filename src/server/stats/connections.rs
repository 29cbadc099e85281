//! `stats conns`

use std::net::SocketAddr;
use std::sync::atomic::Ordering::Relaxed;

use super::Lines;
use crate::base::time::UnixTime;
use crate::protocol::printable;
use crate::server::peers::Peer;
use crate::server::shared::Shared;

pub fn report(shared: &Shared, asker: i32, now: UnixTime, lines: &mut Lines) {
    let path = shared.settings.unix_socket.as_deref().unwrap_or("".as_ref()).as_os_str();
    let shown = |address: Option<SocketAddr>| match address {
        Some(address @ SocketAddr::V4(_)) => format!("tcp:{address}"),
        Some(address) => format!("tcp6:{address}"),
        None => format!("unix:{}", printable(path.as_encoded_bytes())),
    };
    for &Peer { descriptor, local_address, .. } in &shared.listeners {
        lines.stat(format!("{descriptor}:addr"), shown(local_address));
        lines.stat(format!("{descriptor}:state"), "conn_listening");
    }
    for (_, peer) in shared.cores.iter().flat_map(|core| core.peers.lock().clone()) {
        let name = |field: &str| format!("{}:{field}", peer.descriptor);
        lines.stat(name("addr"), shown(peer.address));
        lines.stat(name("listen_addr"), shown(peer.local_address));
        lines.stat(
            name("state"),
            if peer.descriptor == asker { "conn_parse_cmd" } else { "conn_waiting" },
        );
        lines.stat(
            name("secs_since_last_cmd"),
            now.0.saturating_sub(peer.last_active.load(Relaxed)),
        );
    }
}
