//! All that decides where a topology puts keys, in a form that outlives the process.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::address::Address;
use super::{ConfigError, Environment, Format, Topology};

/// The inputs from which a topology can be compiled again. A later release reads it, so a field
/// keeps its name and meaning. The text may have a password.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Recipe {
    text: String,
    format: Format,
    /// As `/REGION/CLUSTER/`.
    home: Option<String>,
    /// What each name resolved to.
    addresses: BTreeMap<String, Vec<String>>,
}

impl Recipe {
    pub(super) fn new(text: &str, format: Format, environment: &Environment) -> Self {
        let home = environment.home.as_ref().map(ToString::to_string);
        Self { text: text.into(), format, home, addresses: BTreeMap::new() }
    }

    pub(super) fn note_answer(&mut self, name: &Address, answer: Vec<Address>) -> Vec<Address> {
        self.addresses.insert(name.to_string(), answer.iter().map(Address::to_string).collect());
        answer
    }

    /// The same topology again, with the timeouts of `environment`.
    pub fn compile(&self, environment: &Environment) -> Result<Topology, ConfigError> {
        let home = self.home.as_ref().and_then(|home| home.parse().ok());
        let resolve = &mut |name: &Address| {
            let answer = self.addresses.get(&name.to_string()).into_iter().flatten();
            answer.filter_map(|address| address.parse().ok()).collect()
        };
        Topology::compile(
            &self.text,
            self.format,
            &Environment { home, ..environment.clone() },
            resolve,
        )
    }
}
