//! Which servers are reached by TLS, and the name that each one's certificate must have.

use std::collections::HashMap;

use serde::de::Error;
use serde::{Deserialize, Deserializer};

use super::address::Address;

/// The longest name that DNS allows.
const MAX_NAME_BYTES: usize = 253;

/// The `tls` setting of a pool or a file.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(
    untagged,
    expecting = "tls must be true or false, unquoted, or the certificates' host name"
)]
/// The value of a pool's `tls`: on or off, or the name that its servers' certificates must have.
pub enum TlsUse {
    Switch(bool),
    #[serde(deserialize_with = "host_name")]
    Named(String),
}

/// The TLS setting of each server and router.
#[derive(Default)]
pub struct Encryption {
    /// The setting for an address that is in no pool, as a router's is.
    pub(super) otherwise: Option<TlsUse>,
    names: HashMap<Address, Option<String>>,
}

impl Encryption {
    /// `None` for a plain connection.
    pub fn name_for<'a>(&'a self, address: &'a Address) -> Option<&'a str> {
        match self.names.get(address) {
            Some(name) => name.as_deref(),
            None => self.otherwise.as_ref()?.name_for(address),
        }
    }

    pub fn is_used(&self) -> bool {
        !matches!(self.otherwise, None | Some(TlsUse::Switch(false)))
            || self.names.values().any(Option::is_some)
    }

    /// Whether a connection that was made under `old` may now be of the wrong kind.
    pub fn outdates(&self, old: &Self) -> bool {
        let mut addresses = old.names.keys().filter(|&address| self.names.contains_key(address));
        self.otherwise != old.otherwise
            || addresses.any(|address| self.name_for(address) != old.name_for(address))
    }

    /// Whether the address is a server's or a router's here.
    pub fn has(&self, address: &Address) -> bool {
        self.names.contains_key(address)
    }

    pub(super) fn add_router(&mut self, address: &Address, known_as: &Address) {
        if !self.has(address) {
            self.add(address, known_as, self.otherwise.clone().as_ref());
        }
    }

    /// `known_as` is how the file names it. If its pools disagree, TLS wins.
    pub(super) fn add(&mut self, address: &Address, known_as: &Address, tls: Option<&TlsUse>) {
        let name = self.names.entry(address.clone()).or_default();
        *name = name.take().or_else(|| Some(tls?.name_for(known_as)?.into()));
    }
}

impl TlsUse {
    /// `None` unless it is a host name.
    pub fn named(name: &str) -> Option<Self> {
        is_host_name(name).then(|| Self::Named(name.into()))
    }

    fn name_for<'a>(&'a self, address: &'a Address) -> Option<&'a str> {
        match (self, address) {
            (Self::Switch(true), Address::Tcp { host: name, .. })
            | (Self::Named(name), Address::Tcp { .. }) => Some(name),
            _ => None,
        }
    }
}

fn host_name<'de, D: Deserializer<'de>>(deserializer: D) -> Result<String, D::Error> {
    let name = String::deserialize(deserializer)?;
    if is_host_name(&name) { Ok(name) } else { Err(D::Error::custom("it is no host name")) }
}

fn is_host_name(name: &str) -> bool {
    let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"-_.:".contains(&byte);
    name.len() <= MAX_NAME_BYTES
        && name.bytes().all(is_allowed)
        && !["", "true", "false"].contains(&name)
}
