//! The real twemproxy.

use std::fs;
use std::net::{SocketAddr, TcpStream};
use std::process::{Child, Command};

use tempfile::TempDir;

use crate::harness::{Client, Server, private_address, wait_until};

pub struct Twemproxy {
    process: Child,
    /// One for each pool.
    addresses: Vec<SocketAddr>,
    _directory: TempDir,
}

impl Twemproxy {
    /// Each pool has its own lines of YAML, and all of the servers.
    pub fn start(pools: &[String], servers: &[String]) -> Self {
        Self::at(pools.iter().map(|_| private_address()).collect(), pools, servers)
    }

    /// One pool of one server.
    pub fn in_front_of(server: &Server, address: SocketAddr) -> Self {
        Self::at(vec![address], &[String::new()], &[format!("{}:1", server.address())])
    }

    fn at(addresses: Vec<SocketAddr>, pools: &[String], servers: &[String]) -> Self {
        let servers: String = servers.iter().map(|server| format!("    - {server}\n")).collect();
        let section = |(number, (settings, address))| {
            format!("p{number}:\n  listen: {address}\n  {settings}\n  servers:\n{servers}")
        };
        let text: String = pools.iter().zip(&addresses).enumerate().map(section).collect();
        let (directory, stats) = (TempDir::new().unwrap(), private_address());
        let file = directory.path().join("yml");
        fs::write(&file, text).unwrap();
        let process = Command::new("/usr/sbin/nutcracker")
            .args(["-v", "0", "-a", &stats.ip().to_string(), "-s", &stats.port().to_string(), "-c"])
            .arg(file)
            .spawn()
            .expect("nutcracker, which scripts/test installs");
        let proxy = Self { process, addresses, _directory: directory };
        let listens = |address| TcpStream::connect(address).is_ok();
        wait_until("it listens", || proxy.addresses.iter().all(listens));
        proxy
    }

    pub fn connect(&self, pool: usize) -> Client {
        Client::tcp(self.addresses[pool])
    }
}

impl Drop for Twemproxy {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}
