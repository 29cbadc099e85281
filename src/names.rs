//! The addresses of the host names in a topology. Looking one up blocks.

use std::collections::{BTreeSet, HashMap};
use std::io;
use std::net::{IpAddr, SocketAddr, ToSocketAddrs};

use crate::topology::{Address, Topology};

#[derive(Default)]
pub struct Names {
    /// The last answer for each. Empty if there has been none.
    answers: HashMap<String, Vec<IpAddr>>,
    failing: BTreeSet<String>,
}

impl Names {
    /// All the addresses of a pool's name.
    pub fn members(&mut self, name: &Address) -> Vec<Address> {
        let Address::Tcp { host, port } = name else { return Vec::new() };
        self.learn(host);
        self.of(host).iter().map(|&ip| SocketAddr::new(ip, *port).into()).collect()
    }

    /// Looks up the names that are new, and forgets those that are gone.
    pub fn keep_to(&mut self, topology: &Topology) {
        self.forget_unused(topology);
        used_by(topology).into_iter().for_each(|host| self.learn(host));
    }

    pub fn forget_unused(&mut self, topology: &Topology) {
        let used = used_by(topology);
        self.answers.retain(|host, _| used.contains(&host[..]));
    }

    pub fn all(&self) -> impl Iterator<Item = &String> {
        self.answers.keys()
    }

    pub fn of(&self, host: &str) -> &[IpAddr] {
        self.answers.get(host).map_or(&[], Vec::as_slice)
    }

    /// Returns whether its addresses have changed. After a failure, the last ones stand.
    pub fn refresh(&mut self, host: &str) -> bool {
        let known = self.answers.entry(host.into()).or_default();
        match look_up(host) {
            Ok(addresses) => {
                self.failing.remove(host);
                std::mem::replace(known, addresses) != *known
            }
            Err(error) => {
                if self.failing.insert(host.into()) {
                    tracing::warn!("cannot look up {host}, and will keep trying: {error}");
                }
                false
            }
        }
    }

    fn learn(&mut self, host: &str) {
        if !self.answers.contains_key(host) {
            self.refresh(host);
        }
    }
}

fn used_by(topology: &Topology) -> BTreeSet<&str> {
    let pools = topology.pools.iter().filter_map(|pool| pool.dns.as_ref());
    let servers = topology.destinations.iter().map(|server| &server.address);
    pools.chain(servers).filter_map(name_in).collect()
}

fn name_in(address: &Address) -> Option<&str> {
    match address {
        Address::Tcp { host, .. } if host.parse::<IpAddr>().is_err() => Some(host),
        _ => None,
    }
}

/// Of one family, or a server with both would be in its pool twice.
fn look_up(host: &str) -> io::Result<Vec<IpAddr>> {
    let all: BTreeSet<_> = (host, 0).to_socket_addrs()?.map(|address| address.ip()).collect();
    let has_ipv4 = all.iter().any(IpAddr::is_ipv4);
    Ok(all.into_iter().filter(|ip| ip.is_ipv4() == has_ipv4).collect())
}
