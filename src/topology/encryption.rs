//! Which servers are reached by TLS, and the name that each one's certificate must have.

use std::collections::HashMap;

use serde::Deserialize;

use super::Address;

/// The setting of a pool or a file.
#[derive(Clone, Debug, Deserialize)]
#[serde(untagged, expecting = "tls must be true, false, or the name in the certificates")]
pub enum TlsUse {
    Switch(bool),
    Named(String),
}

#[derive(Default)]
pub struct Encryption {
    /// For an address that is in no pool, as a router's is.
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

    /// `known_as` is how the file names it. If its pools disagree, TLS wins.
    pub(super) fn add(&mut self, address: &Address, known_as: &Address, tls: Option<&TlsUse>) {
        let name = self.names.entry(address.clone()).or_default();
        *name = name.take().or_else(|| Some(tls?.name_for(known_as)?.into()));
    }
}

impl TlsUse {
    fn name_for<'a>(&'a self, address: &'a Address) -> Option<&'a str> {
        match (self, address) {
            (Self::Switch(true), Address::Tcp { host: name, .. })
            | (Self::Named(name), Address::Tcp { .. }) => Some(name),
            _ => None,
        }
    }
}
