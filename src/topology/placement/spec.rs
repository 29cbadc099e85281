//! From the settings of a pool to its placement.

use super::jump::JumpHash;
use super::ketama::{self, Ring};
use super::key_hash::KeyHash;
use super::modula::Slots;
use super::tagged::TaggedServers;
use super::{MAX_SALT_BYTES, Placement};
use crate::topology::address::Address;
use crate::topology::hash::stable_hash;

const MISSING_CH3_WEIGHT: f64 = 0.5;
const RING_BYTES_PER_SERVER: usize = 2 << 10;

/// A placement as a file asks for it.
#[derive(Default)]
pub struct PlacementSpec<'a> {
    pub function: Option<&'a str>,
    pub salt: Option<&'a str>,
    pub weights: Option<Vec<f64>>,
    /// What the servers are called on a ring, if not by their addresses.
    pub names: Option<Vec<String>>,
    /// mcrouter's names for the servers. They make `rendezvous` mean mcrouter's, and any hash but
    /// its two rendezvous hashes ignores them.
    pub tags: Option<Vec<String>>,
    pub hash_tag: Option<&'a str>,
}

#[derive(Clone, Copy)]
enum Function {
    Ch3,
    WeightedCh3,
    Crc32,
    ConstShard,
    TaggedRendezvous,
    WeightedRendezvous,
    Rendezvous,
    Libmemcached,
    LibmemcachedConsistent,
    Ketama(KeyHash),
    Modula(KeyHash),
    Jump,
}

impl Function {
    /// `name` is in lower case.
    fn named(name: &str, has_tags: bool) -> Result<Self, String> {
        Ok(match name {
            "ch3" => Self::Ch3,
            "weightedch3" | "wch3" => Self::WeightedCh3,
            "crc32" => Self::Crc32,
            "constshard" => Self::ConstShard,
            "rendezvous" if !has_tags => Self::Rendezvous,
            "rendezvous" | "mcrouter-rendezvous" => Self::TaggedRendezvous,
            "weightedrendezvous" => Self::WeightedRendezvous,
            "libmemcached" => Self::Libmemcached,
            "libmemcached-consistent" => Self::LibmemcachedConsistent,
            "memcached-proxy" => Self::Jump,
            _ if name.starts_with("twemproxy") => return Self::of_twemproxy(name),
            _ => {
                return Err(format!(
                    "the hash {name:?} is not one of ch3, WeightedCh3, crc32, ConstShard, \
                     rendezvous, mcrouter-rendezvous, WeightedRendezvous, libmemcached, \
                     libmemcached-consistent, memcached-proxy and twemproxy[-HASH][-modula]"
                ));
            }
        })
    }

    fn of_twemproxy(name: &str) -> Result<Self, String> {
        let modula = name.strip_suffix("-modula");
        let key_hash = match modula.unwrap_or(name) {
            "twemproxy" => Some(KeyHash::Fnv),
            other => other.strip_prefix("twemproxy-").and_then(|wanted| {
                KeyHash::NAMED.iter().find(|(name, _)| *name == wanted).map(|&(_, hash)| hash)
            }),
        };
        key_hash.map(if modula.is_some() { Self::Modula } else { Self::Ketama }).ok_or_else(|| {
            let hashes = KeyHash::NAMED.map(|(name, _)| name).join(", ");
            format!("the hash {name:?} is not twemproxy[-HASH][-modula], with one of {hashes}")
        })
    }

    /// The settings that it takes. Only a hash that goes by the servers' names can have `dns`.
    fn settings(self) -> &'static [&'static str] {
        match self {
            Self::Ch3 | Self::WeightedCh3 => &["salt", "weights"],
            Self::Crc32 | Self::ConstShard => &["salt"],
            Self::TaggedRendezvous => &["salt", "names"],
            Self::WeightedRendezvous => &["salt", "names", "weights"],
            Self::Rendezvous | Self::LibmemcachedConsistent => &["dns", "names"],
            Self::Libmemcached => &["dns", "names", "weights"],
            Self::Ketama(_) => &["dns", "names", "weights", "hash_tag"],
            Self::Modula(_) => &["names", "weights", "hash_tag"],
            Self::Jump => &["salt", "hash_tag"],
        }
    }
}

impl PlacementSpec<'_> {
    /// Roughly what the placement takes for each server.
    pub fn bytes_per_server(&self) -> usize {
        let function = self.function.unwrap_or_default().to_ascii_lowercase();
        let is_ring = function.starts_with("libmemcached") || function.starts_with("twemproxy");
        if is_ring { RING_BYTES_PER_SERVER } else { size_of::<u64>() }
    }

    /// For `count` children. If they are servers, `addresses` has theirs.
    pub fn place(
        self,
        count: usize,
        addresses: &[Address],
        is_dns: bool,
    ) -> Result<Placement, String> {
        let default = if is_dns { "rendezvous" } else { "ch3" };
        let name = self.function.unwrap_or(default).to_ascii_lowercase();
        let function = Function::named(&name, self.tags.is_some())?;
        if let Some(setting) = self.unfit_setting(function, is_dns) {
            return Err(format!("the hash {name:?} cannot have {setting}"));
        }
        let one_each = |list: Option<Vec<String>>, what: &str| {
            list.filter(|list| list.len() == count).ok_or_else(|| {
                format!("the hash {name:?} needs {what} for each of {count} servers")
            })
        };
        let by_address = || Some(addresses.iter().map(ketama::label).collect());
        let labels = || one_each(self.names.clone().or_else(by_address), "a name");
        let tags = || one_each(self.tags.clone().or(self.names.clone()), "a tag or name");
        let tag = self.hash_tag.map(|tag| tag.as_bytes().try_into()).transpose();
        let tag = tag.or(Err("a hash_tag is two characters, such as \"{}\""))?;
        let ring = |key_hash| -> Result<_, String> {
            Ok(Placement::Ketama(Ring::weighted(&labels()?, &self.shares(count)?, key_hash, tag)))
        };
        let salt = self.salt.unwrap_or("").as_bytes().to_vec();
        Ok(match function {
            Function::Ch3 if self.weights.is_none() => Placement::Ch3 { salt },
            Function::Ch3 | Function::WeightedCh3 => {
                Placement::WeightedCh3 { salt, weights: self.ch3_weights(count)? }
            }
            Function::Crc32 => Placement::Crc32 { salt },
            Function::ConstShard => Placement::ConstShard { salt },
            Function::TaggedRendezvous => {
                Placement::TaggedRendezvous { salt, servers: TaggedServers::new(&tags()?, None) }
            }
            Function::WeightedRendezvous => {
                let servers = TaggedServers::new(&tags()?, Some(self.rendezvous_weights(count)?));
                Placement::TaggedRendezvous { salt, servers }
            }
            Function::Rendezvous => Placement::Rendezvous(
                labels()?.iter().map(|label| stable_hash(label.as_bytes())).collect(),
            ),
            Function::Libmemcached => ring(KeyHash::Md5)?,
            Function::LibmemcachedConsistent => Placement::Ketama(Ring::unweighted(&labels()?)),
            Function::Ketama(key_hash) => ring(key_hash)?,
            Function::Modula(key_hash) => {
                Placement::Modula(Slots::new(&labels()?, &self.shares(count)?, key_hash, tag))
            }
            Function::Jump => Placement::Jump(JumpHash::new(self.salt, tag)),
        })
    }

    fn unfit_setting(&self, function: Function, is_dns: bool) -> Option<&'static str> {
        let lacks = |setting| !function.settings().contains(&setting);
        let (has_weights, has_names) = (self.weights.is_some(), self.names.is_some());
        [
            (
                is_dns && lacks("dns"),
                "a DNS name, since the loss of a server would renumber the others",
            ),
            (is_dns && (has_weights || has_names), "weights or names with a DNS name"),
            (has_names && lacks("names"), "names"),
            (self.salt.is_some() && lacks("salt"), "a salt"),
            (self.hash_tag.is_some() && lacks("hash_tag"), "a hash_tag"),
            (has_weights && lacks("weights"), "weights"),
            (self.salt.is_some_and(|it| it.len() > MAX_SALT_BYTES), "a salt of over 250 bytes"),
        ]
        .into_iter()
        .find_map(|(is_unfit, setting)| is_unfit.then_some(setting))
    }

    /// As in mcrouter, surplus weights are dropped unread.
    fn ch3_weights(&self, count: usize) -> Result<Vec<f64>, &'static str> {
        let mut weights = self.weights.clone().ok_or("WeightedCh3 needs weights")?;
        weights.resize(count, MISSING_CH3_WEIGHT);
        let is_usable = weights.iter().all(|weight| (0.0..=1.0).contains(weight));
        is_usable.then_some(weights).ok_or("WeightedCh3 cannot have weights outside 0 to 1")
    }

    fn rendezvous_weights(&self, count: usize) -> Result<Vec<f64>, &'static str> {
        let is_usable = |weight: &f64| (0.0..f64::INFINITY).contains(weight);
        let weights = self.weights.clone();
        weights
            .filter(|weights| weights.len() == count && weights.iter().all(is_usable))
            .ok_or("WeightedRendezvous needs a weight for each server, 0 or more")
    }

    /// The weights of a ring or of `modula`.
    fn shares(&self, count: usize) -> Result<Vec<u32>, &'static str> {
        let Some(weights) = &self.weights else { return Ok(vec![1; count]) };
        let is_usable = |weight: &f64| (1.0..=1e6).contains(weight) && weight.fract() == 0.0;
        if weights.len() != count || !weights.iter().all(is_usable) {
            return Err(
                "this hash needs a weight for each server, a whole number from 1 to a million",
            );
        }
        Ok(weights.iter().map(|&weight| weight as u32).collect())
    }
}
