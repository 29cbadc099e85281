//! `stats conns`

use std::net::SocketAddr;
use std::sync::atomic::Ordering::Relaxed;

use super::lines::Lines;
use super::sources::StatSources;
use crate::base::time::UnixTime;
use crate::protocol::printable;
use crate::server::observe::connection_info::ConnectionInfo;

pub fn report(sources: &StatSources, asker: i32, now: UnixTime, lines: &mut Lines) {
    let path = sources.settings.unix_socket.as_deref().unwrap_or("".as_ref()).as_os_str();
    let shown = |address: Option<SocketAddr>| match address {
        Some(address @ SocketAddr::V4(_)) => format!("tcp:{address}"),
        Some(address) => format!("tcp6:{address}"),
        None => format!("unix:{}", printable(path.as_encoded_bytes())),
    };
    for &ConnectionInfo { descriptor, local_address, .. } in &sources.listening.listeners {
        lines.stat(format!("{descriptor}:addr"), shown(local_address));
        lines.stat(format!("{descriptor}:state"), "conn_listening");
    }
    for (_, peer) in sources.telemetry.cores.iter().flat_map(|core| core.connections.lock().clone())
    {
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
