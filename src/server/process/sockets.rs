//! Binds the listeners and each core's UDP ports, or finds them among those of a predecessor.
//!
//! No socket has `SO_REUSEPORT`, and no UDP socket has `SO_REUSEADDR`: with
//! them, a second server would silently take a share of this one's requests.

use std::net::{IpAddr, Shutdown, SocketAddr, ToSocketAddrs};
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::sync::Arc;
use std::{fmt, fs, io};

use socket2::{Domain, SockAddr, Socket, Type};

use crate::base::retry::retry_while_in_use;
use crate::base::time::UnixTime;
use crate::io::xdp::Xdp;
use crate::net::unix;
use crate::server::config::{Port, Settings, Transport, wildcard};
use crate::server::error::StartError;
use crate::server::mailbox::CoreId;
use crate::server::observe::{ConnectionInfo, Listening};
use crate::server::worker::CoreSockets;

/// The kernel trims this to `net.core.rmem_max` and `wmem_max`.
const UDP_BUFFER_BYTES: usize = 4 << 20;

/// Every socket on which the process listens.
pub struct Sockets {
    pub listeners: Vec<Socket>,
    /// By core.
    ports: Vec<Vec<Socket>>,
    pub tcp_addresses: Vec<(SocketAddr, Transport)>,
    /// For each host, by core.
    pub udp_addresses: Vec<Vec<SocketAddr>>,
    pub metrics: Vec<(Socket, SocketAddr)>,
    pub xdp: Option<Arc<Xdp>>,
    /// As it was given, and as it is from any directory.
    unix_path: Option<(PathBuf, PathBuf)>,
}

impl Sockets {
    pub fn bind_network(
        settings: &Settings,
        inherited: &mut Vec<Socket>,
    ) -> Result<Self, StartError> {
        let mut sockets = Self {
            listeners: Vec::new(),
            ports: (0..settings.cores).map(|_| Vec::new()).collect(),
            tcp_addresses: Vec::new(),
            udp_addresses: Vec::new(),
            metrics: Vec::new(),
            xdp: None,
            unix_path: None,
        };
        for (address, transport) in tcp_addresses(settings)? {
            let (socket, bound) = obtain(address, Type::STREAM, settings, inherited)
                .map_err(cannot_listen("tcp", address))?;
            sockets.listeners.push(socket);
            sockets.tcp_addresses.push((bound, transport));
        }
        for (first, _) in resolve_all(&settings.hosts, &[settings.udp_port])? {
            let mut addresses = Vec::new();
            for (core, ports) in sockets.ports.iter_mut().enumerate() {
                let address = port_of_core(first, core)?;
                let (socket, bound) = obtain(address, Type::DGRAM, settings, inherited)
                    .map_err(cannot_listen("udp", address))?;
                ports.push(socket);
                addresses.push(bound);
            }
            sockets.udp_addresses.push(addresses);
        }
        for &address in &settings.metrics {
            let obtained = obtain(address, Type::STREAM, settings, inherited);
            sockets.metrics.push(obtained.map_err(cannot_listen("metrics", address))?);
        }
        if let Some(interface) = &settings.xdp.interface {
            let addresses = sockets.udp_addresses.concat();
            let xdp = Xdp::open(interface, &addresses, &settings.xdp.allowed_senders, inherited);
            let failure = |source| StartError::Xdp { interface: interface.clone(), source };
            sockets.xdp = Some(Arc::new(xdp.map_err(failure)?));
        }
        Ok(sockets)
    }

    pub fn bind_unix(
        &mut self,
        settings: &Settings,
        inherited: &mut Vec<Socket>,
    ) -> Result<(), StartError> {
        let Some(path) = &settings.unix_socket else { return Ok(()) };
        let failure = || cannot_listen("unix", path.display());
        // Its file may have been removed, or be in another working directory.
        let suits = |bound: SockAddr| bound.as_pathname() == Some(path) && unix::is_socket(path);
        let socket = take_inherited(inherited, Type::STREAM, suits).map_or_else(
            || {
                retry_while_in_use(|| {
                    unix::listen(path, settings.unix_mode, settings.worker.backlog)
                })
            },
            Ok,
        );
        self.listeners.push(socket.map_err(failure())?);
        self.unix_path = Some((path.clone(), std::path::absolute(path).map_err(failure())?));
        Ok(())
    }

    /// Applies `-b` and `-a` to a predecessor's sockets, once they are this process's.
    pub fn adopt(&self, settings: &Settings) -> io::Result<()> {
        self.listeners.iter().try_for_each(|listener| listener.listen(settings.worker.backlog))?;
        let mode = fs::Permissions::from_mode(settings.unix_mode & 0o777);
        self.unix_path.as_ref().map_or(Ok(()), |(_, path)| fs::set_permissions(path, mode))
    }

    /// The first core gets the listeners, and accepts for all.
    pub fn for_core(&self, core: CoreId) -> io::Result<CoreSockets> {
        let copy =
            |sockets: &[Socket]| sockets.iter().map(Socket::try_clone).collect::<io::Result<_>>();
        Ok(CoreSockets {
            listeners: copy(if core.0 == 0 { &self.listeners } else { &[] })?,
            ports: copy(&self.ports[core.0])?,
        })
    }

    pub fn listening(&self, now: UnixTime) -> Listening {
        Listening {
            listeners: self
                .listeners
                .iter()
                .map(|socket| ConnectionInfo::of(socket, now))
                .collect(),
            tcp_port: self.tcp_addresses.first().map_or(0, |(address, _)| address.port()),
            udp_ports: self.udp_addresses.iter().take(1).flatten().map(SocketAddr::port).collect(),
            xdp: self.xdp.clone(),
        }
    }

    pub fn all(&self) -> impl Iterator<Item = &Socket> {
        let metrics = self.metrics.iter().map(|(socket, _)| socket);
        let xdp_link = self.xdp.as_deref().map(Xdp::link);
        self.listeners.iter().chain(self.ports.iter().flatten()).chain(metrics).chain(xdp_link)
    }

    /// Frees the addresses, so that any program can have them at once.
    pub fn release(&self) {
        for listener in &self.listeners {
            let _ = listener.shutdown(Shutdown::Both);
        }
        if let Some((_, path)) = &self.unix_path {
            let _ = fs::remove_file(path);
        }
    }
}

impl fmt::Display for Sockets {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let tcp = self.tcp_addresses.iter().map(|(address, transport)| match transport {
            Transport::Plain => format!("tcp {address}"),
            Transport::Tls(_) => format!("tls {address}"),
        });
        let udp = self.udp_addresses.iter().flat_map(|by_core| {
            let runs = by_core.chunk_by(|a, b| a.port().checked_add(1) == Some(b.port()));
            runs.map(|run| match run {
                [first, .., last] => format!("udp {first}-{}", last.port()),
                _ => format!("udp {}", run[0]),
            })
        });
        let unix = self.unix_path.iter().map(|(path, _)| format!("unix {}", path.display()));
        let metrics = self.metrics.iter().map(|(_, address)| format!("metrics {address}"));
        formatter
            .write_str(&tcp.chain(udp).chain(unix).chain(metrics).collect::<Vec<_>>().join(", "))
    }
}

fn obtain(
    address: SocketAddr,
    kind: Type,
    settings: &Settings,
    inherited: &mut Vec<Socket>,
) -> io::Result<(Socket, SocketAddr)> {
    let suits = |bound: SocketAddr| {
        bound.ip() == address.ip() && [0, bound.port()].contains(&address.port())
    };
    let socket = take_inherited(inherited, kind, |bound| bound.as_socket().is_some_and(suits))
        .map_or_else(|| retry_while_in_use(|| bind(address, kind, settings)), Ok)?;
    let bound = socket.local_addr()?.as_socket().unwrap_or(address);
    Ok((socket, bound))
}

fn take_inherited(
    inherited: &mut Vec<Socket>,
    kind: Type,
    suits: impl Fn(SockAddr) -> bool,
) -> Option<Socket> {
    let found = inherited.iter().position(|socket| {
        socket.r#type().is_ok_and(|own| own == kind) && socket.local_addr().is_ok_and(&suits)
    });
    found.map(|index| inherited.remove(index))
}

fn cannot_listen(kind: &str, address: impl fmt::Display) -> impl FnOnce(io::Error) -> StartError {
    move |source| StartError::Listen { address: format!("{kind} {address}"), source }
}

/// Those of `-p`, and then those of `--ssl-port`, which replaces any port that `-l` gives a host.
fn tcp_addresses(settings: &Settings) -> Result<Vec<(SocketAddr, Transport)>, StartError> {
    let mut addresses = resolve_all(&settings.hosts, &settings.tcp_ports)?;
    let Some(tls) = &settings.security.tls else { return Ok(addresses) };
    for port in settings.security.tls_ports.iter().filter_map(|port| port.number()) {
        for (mut address, _) in resolve_all(&settings.hosts, &[Port::Any])? {
            address.set_port(port);
            if !addresses.contains(&(address, tls.transport)) {
                addresses.push((address, tls.transport));
            }
        }
    }
    Ok(addresses)
}

fn resolve_all(
    hosts: &[(String, Transport)],
    ports: &[Port],
) -> Result<Vec<(SocketAddr, Transport)>, StartError> {
    let mut addresses = Vec::new();
    for port in ports.iter().filter_map(|port| port.number()) {
        for (host, transport) in hosts {
            for address in resolve(host, port).map_err(cannot_listen("host", host))? {
                if !addresses.contains(&(address, *transport)) {
                    addresses.push((address, *transport));
                }
            }
        }
    }
    Ok(addresses)
}

fn resolve(host: &str, default_port: u16) -> io::Result<Vec<SocketAddr>> {
    match host.split_once(':') {
        None if host == "*" => return Ok(wildcard(default_port)),
        Some(("*", port)) => {
            return port.parse().map(wildcard).map_err(|_| io::Error::other("invalid port value"));
        }
        _ => {}
    }
    let unbracketed = host.strip_prefix('[').and_then(|rest| rest.strip_suffix(']'));
    Ok(match unbracketed.unwrap_or(host).parse::<IpAddr>() {
        Ok(ip) => vec![SocketAddr::new(ip, default_port)],
        Err(_) if host.contains(':') => host.to_socket_addrs()?.collect(),
        Err(_) => (host, default_port).to_socket_addrs()?.collect(),
    })
}

fn port_of_core(first: SocketAddr, core: usize) -> Result<SocketAddr, StartError> {
    let step = if first.port() == 0 { 0 } else { core };
    match u16::try_from(usize::from(first.port()) + step) {
        Ok(port) => Ok(SocketAddr::new(first.ip(), port)),
        Err(_) => Err(StartError::Usage(format!(
            "UDP port {} leaves no port for core {core}",
            first.port()
        ))),
    }
}

fn bind(address: SocketAddr, kind: Type, settings: &Settings) -> io::Result<Socket> {
    let socket = Socket::new(Domain::for_address(address), kind, None)?;
    if address.is_ipv6() {
        socket.set_only_v6(true)?;
    }
    if kind == Type::STREAM {
        socket.set_reuse_address(true)?;
        // Accepted connections inherit these two.
        socket.set_tcp_nodelay(true)?;
        socket.set_keepalive(true)?;
        socket.bind(&address.into())?;
        socket.listen(settings.worker.backlog)?;
    } else {
        socket.set_recv_buffer_size(UDP_BUFFER_BYTES)?;
        socket.set_send_buffer_size(UDP_BUFFER_BYTES)?;
        socket.bind(&address.into())?;
    }
    Ok(socket)
}
