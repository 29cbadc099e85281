//! A router's file and spools, in a directory of their own.

use std::fs;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::path::PathBuf;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use socket2::{Domain, Socket, Type};
use tempfile::TempDir;

use super::{Launch, Server};

pub struct Deployment {
    pub directory: TempDir,
    pub file: PathBuf,
}

impl Deployment {
    /// `$0`, `$1` and so on stand for the servers' addresses.
    pub fn new(text: &str, servers: &[&Server]) -> Self {
        let directory = TempDir::new().unwrap();
        let name =
            if text.trim_start().starts_with('{') { "mcrouter.json" } else { "deployment.toml" };
        let deployment = Self { file: directory.path().join(name), directory };
        deployment.write(text, servers);
        deployment
    }

    pub fn of_one_pool(servers: &[&Server]) -> Self {
        let addresses: Vec<_> = servers.iter().map(|server| server.address().to_string()).collect();
        Self::new(&format!("pool.default.servers = {addresses:?}"), &[])
    }

    pub fn write(&self, text: &str, servers: &[&Server]) {
        let fill = |text: String, (index, server): (usize, &&Server)| {
            text.replace(&format!("${index}"), &server.address().to_string())
        };
        fs::write(&self.file, servers.iter().enumerate().fold(text.into(), fill)).unwrap();
    }

    /// A busy machine makes nothing time out, unless the file has its own timeout.
    pub fn used_by(&self, launch: Launch) -> Launch {
        let spools = self.directory.path().join("spools");
        launch
            .flags("--server-timeout 60000 --probe-timeout-initial 10 --probe-timeout-max 50")
            .arguments([
                "--config",
                self.file.to_str().unwrap(),
                "--async-dir",
                spools.to_str().unwrap(),
            ])
    }
}

/// On a loopback address that nothing else uses, so that it stays free while its server is down.
pub fn private_address() -> SocketAddr {
    static USED: AtomicU32 = AtomicU32::new(1);
    let (process, serial) =
        (std::process::id() % (1 << 11), USED.fetch_add(1, Relaxed) % (1 << 12));
    let ip = Ipv4Addr::from(127 << 24 | 1 << 23 | process << 12 | serial);
    free_address(ip)
}

pub fn free_address(ip: impl Into<IpAddr>) -> SocketAddr {
    // The probe must not listen, since a child that another thread is starting keeps it open for a
    // moment.
    let probe = Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
    probe.set_reuse_address(true).unwrap();
    probe.bind(&SocketAddr::new(ip.into(), 0).into()).unwrap();
    probe.local_addr().unwrap().as_socket().unwrap()
}
