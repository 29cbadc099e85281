//! A veth pair between a clients' network and a server's.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::thread;
use std::time::Duration;

use nix::sys::socket::sockopt::RcvBufForce;

use crate::harness::{Client, Launch, Network, Server, UdpClient, wait_until};

pub const SERVER_MAC: [u8; 6] = [2, 0, 0, 0, 0, 1];
pub const CLIENT_MAC: [u8; 6] = [2, 0, 0, 0, 0, 2];
/// No other server is in its network.
pub const PORT: u16 = 11211;
pub const IPV4: &str = "10.9.0.1:11211";
pub const IPV6: &str = "[fd09::1]:11211";

/// Both ends are called `wire`. The clients also have an address outside the server's subnets.
pub struct Link {
    pub clients: Network,
    pub server: Network,
}

impl Link {
    pub fn new() -> Self {
        Self::with("numrxqueues 1 numtxqueues 1")
    }

    /// These options of `ip link` apply to both ends.
    pub fn with(options: &str) -> Self {
        let (clients, server) = (Network::new(), Network::new());
        clients.shell(&format!(
            "ip link add wire address 02:00:00:00:00:02 {options} type veth \
                peer name wire address 02:00:00:00:00:01 {options} netns {}
            ip link set wire up
            ip address add 10.9.0.2/24 dev wire; ip address add fd09::2/64 dev wire nodad
            ip address add 10.8.0.2/32 dev wire; ip address add fd08::2/128 dev wire nodad",
            server.path()
        ));
        server.shell(
            "ip link set wire up
            ip address add 10.9.0.1/24 dev wire; ip address add fd09::1/64 dev wire nodad
            ip address add 10.9.0.3/24 dev wire label wire:1
            ip route add default via 10.9.0.2; ip route add default via fd09::2",
        );
        let is_up = |end: &Network| end.shell("ip link show wire").contains("state UP");
        wait_until("the link is up", || is_up(&clients) && is_up(&server));
        Self { clients, server }
    }

    /// Starts it with `--xdp` and [`usual`] flags.
    pub fn serve(&self, launch: Launch) -> Server {
        self.start(usual(launch).flags("--xdp wire"))
    }

    /// The kernel serves a queue until its core has begun, which can be after the start-up line.
    pub fn start(&self, launch: Launch) -> Server {
        let server = self.server.enter(|| launch.start());
        await_sleep(&server);
        server
    }

    pub fn udp(&self, server: &str) -> UdpClient {
        let server: SocketAddr = server.parse().unwrap();
        let own: IpAddr = match server {
            SocketAddr::V4(_) => Ipv4Addr::new(10, 9, 0, 2).into(),
            SocketAddr::V6(_) => Ipv6Addr::new(0xfd09, 0, 0, 0, 0, 0, 0, 2).into(),
        };
        let client = self.clients.enter(|| UdpClient::between(own, server));
        nix::sys::socket::setsockopt(&client.socket, RcvBufForce, &(8 << 20)).unwrap();
        client
    }

    /// A connection by the server's own loopback device, which works while the link is down.
    pub fn observer(&self) -> Client {
        self.server.enter(|| Client::tcp((Ipv4Addr::LOCALHOST, PORT).into()))
    }

    /// The frames received, sent and dropped.
    pub fn frames(&self) -> [u64; 3] {
        let stats = self.observer().stats("");
        ["received", "sent", "dropped"]
            .map(|it| stats[&format!("xdp_{it}_frames")].parse().unwrap())
    }

    /// Whether this client's request, which must be answered, goes by AF_XDP.
    #[track_caller]
    pub fn is_redirected(&self, client: &mut UdpClient) -> bool {
        let [before, ..] = self.frames();
        assert_eq!(client.ask("get absent|"), "END|");
        self.frames()[0] > before
    }

    pub fn has_program(&self) -> bool {
        self.server.shell("ip link show wire").contains("prog/xdp")
    }
}

/// Two cores, on all addresses.
pub fn usual(launch: Launch) -> Launch {
    let launch = launch.flags(&format!("-l * -p {PORT} -U {PORT} --no-pin"));
    launch.flags("-t 2 -u nobody")
}

/// Returns once no core has run between two looks.
pub fn await_sleep(server: &Server) {
    let look = || ["State", "voluntary_ctxt_switches"].map(|field| server.core_status(field));
    wait_until("the cores sleep", || {
        let first = look();
        thread::sleep(Duration::from_millis(50));
        first[0].iter().all(|state| state.starts_with('S')) && look() == first
    });
}
