//! The addresses of the host names in a topology. Looking one up blocks.

use std::collections::{BTreeSet, HashMap};
use std::io;
use std::net::{IpAddr, SocketAddr, ToSocketAddrs};

use crate::base::warnings::Warnings;
use crate::topology::Address;

/// A cache of DNS answers, which changes only when a name is refreshed.
#[derive(Default)]
pub struct Resolver {
    /// The last answer for each name, with the address in use first. Empty if there has been none.
    answers: HashMap<String, Vec<IpAddr>>,
    warnings: Warnings,
}

impl Resolver {
    /// All the addresses of a name, which is looked up if it is new.
    pub fn resolve(&mut self, name: &Address) -> Vec<Address> {
        let Address::Tcp { host, port } = name else { return Vec::new() };
        if !self.answers.contains_key(host) {
            self.refresh(host);
        }
        self.of(host).iter().map(|&ip| SocketAddr::new(ip, *port).into()).collect()
    }

    pub fn keep_only(&mut self, used: &BTreeSet<String>) {
        self.answers.retain(|host, _| used.contains(host));
    }

    pub fn all(&self) -> impl Iterator<Item = &String> {
        self.answers.keys()
    }

    pub fn of(&self, host: &str) -> &[IpAddr] {
        self.answers.get(host).map_or(&[], Vec::as_slice)
    }

    /// Looks a name up again, and returns whether its addresses have changed. After a failure, the
    /// last ones stand.
    pub fn refresh(&mut self, host: &str) -> bool {
        let known = self.answers.entry(host.into()).or_default();
        match look_up(host) {
            Ok(mut addresses) => {
                // A server keeps its address for as long as that is among the answers.
                addresses.sort_by_key(|address| Some(address) != known.first());
                std::mem::replace(known, addresses) != *known
            }
            Err(error) => {
                self.warnings.warn(format!("cannot look up {host}, and will keep trying: {error}"));
                false
            }
        }
    }
}

/// The addresses of one family, IPv4 if there are any. Otherwise a server with both would be in its
/// pool twice.
fn look_up(host: &str) -> io::Result<Vec<IpAddr>> {
    let all: BTreeSet<_> = (host, 0).to_socket_addrs()?.map(|address| address.ip()).collect();
    let has_ipv4 = all.iter().any(IpAddr::is_ipv4);
    Ok(all.into_iter().filter(|ip| ip.is_ipv4() == has_ipv4).collect())
}
