//! Which of a pool's servers has a key. Stored data depends on every bit of this.

mod ch3;
mod ketama;
mod spooky;

#[cfg(test)]
mod tests;

use arrayvec::ArrayVec;

use super::address::Address;
use super::hash::{mix, stable_hash};
use crate::protocol::MAX_KEY_BYTES;
use ketama::{KeyHash, Ring};

const MAX_SALT_BYTES: usize = 250;
/// mcrouter hashes only what comes before this.
const HASH_STOP: &[u8] = b"|#|";
const MISSING_CH3_WEIGHT: f64 = 0.5;
const RING_BYTES_PER_SERVER: usize = 2 << 10;

/// Room for a key, a salt, and the number of an attempt.
type Salted = ArrayVec<u8, { MAX_KEY_BYTES + MAX_SALT_BYTES + 2 }>;

/// A hash function from keys to a pool's servers. Its `Debug` text goes into the ids of layouts,
/// which routers of different releases compare, so the names in it must not change.
#[derive(Debug)]
pub enum Placement {
    Ch3 {
        salt: Vec<u8>,
    },
    WeightedCh3 {
        salt: Vec<u8>,
        weights: Vec<f64>,
    },
    Crc32 {
        salt: Vec<u8>,
    },
    Ketama(Ring),
    /// Each key goes to the server that it scores highest with. These are their seeds.
    Rendezvous(Vec<u64>),
}

/// A placement as a file asks for it.
#[derive(Default)]
pub struct PlacementSpec<'a> {
    pub function: Option<&'a str>,
    pub salt: Option<&'a str>,
    pub weights: Option<Vec<f64>>,
    /// What the servers are called on a ring, if not by their addresses.
    pub names: Option<Vec<String>>,
    pub hash_tag: Option<&'a str>,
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
        let function = self.function.unwrap_or(default).to_ascii_lowercase();
        let refuse = |is_given: bool, what: &str| match is_given {
            true => Err(format!("the hash {function:?} cannot have {what}")),
            false => Ok(()),
        };
        let is_mcrouters = matches!(&function[..], "ch3" | "weightedch3" | "crc32");
        refuse(
            is_mcrouters && is_dns,
            "a DNS name, since the loss of a server would renumber the others",
        )?;
        refuse(
            is_dns && (self.weights.is_some() || self.names.is_some()),
            "weights or names with a DNS name",
        )?;
        refuse(is_mcrouters && self.names.is_some(), "names")?;
        refuse(!is_mcrouters && self.salt.is_some(), "a salt")?;
        refuse(!function.starts_with("twemproxy") && self.hash_tag.is_some(), "a hash_tag")?;
        let is_unweighted =
            matches!(&function[..], "crc32" | "rendezvous" | "libmemcached-consistent");
        refuse(is_unweighted && self.weights.is_some(), "weights")?;
        let salt = self.salt.unwrap_or("").as_bytes().to_vec();
        refuse(salt.len() > MAX_SALT_BYTES, "a salt of over 250 bytes")?;

        let labels = || match self
            .names
            .clone()
            .unwrap_or_else(|| addresses.iter().map(ketama::label).collect())
        {
            labels if labels.len() == count => Ok(labels),
            _ => Err(format!("the hash {function:?} needs a name for each of {count} servers")),
        };
        let ring =
            |key_hash| Ring::weighted(&labels()?, self.weights.as_deref(), key_hash, self.hash_tag);
        Ok(match (&function[..], &self.weights) {
            ("ch3", None) => Placement::Ch3 { salt },
            ("ch3" | "weightedch3", Some(weights)) => {
                refuse(
                    !weights.iter().all(|weight| (0.0..=1.0).contains(weight)),
                    "weights outside 0 to 1",
                )?;
                let mut weights = weights.clone();
                weights.resize(count, MISSING_CH3_WEIGHT);
                Placement::WeightedCh3 { salt, weights }
            }
            ("weightedch3", None) => return Err("WeightedCh3 needs weights".into()),
            ("crc32", _) => Placement::Crc32 { salt },
            ("libmemcached" | "twemproxy-md5", _) => Placement::Ketama(ring(KeyHash::Md5)?),
            ("twemproxy", _) => Placement::Ketama(ring(KeyHash::Fnv)?),
            ("libmemcached-consistent", _) => Placement::Ketama(Ring::unweighted(&labels()?)),
            ("rendezvous", _) => Placement::Rendezvous(
                labels()?.iter().map(|label| stable_hash(label.as_bytes())).collect(),
            ),
            _ => {
                return Err(format!(
                    "the hash {function:?} is not one of ch3, crc32, libmemcached, libmemcached-consistent, \
                     twemproxy, twemproxy-md5 and rendezvous"
                ));
            }
        })
    }
}

impl Placement {
    /// An index below `count`, which is the number that it was made for.
    #[inline]
    pub fn pick(&self, key: &[u8], count: usize) -> usize {
        match self {
            Self::Ch3 { salt } if salt.is_empty() => ch3::pick(routing_key(key), count),
            Self::Ch3 { salt } => ch3::pick(&salted(key, salt), count),
            Self::WeightedCh3 { salt, weights } => ch3::pick_weighted(salted(key, salt), weights),
            Self::Crc32 { salt } => {
                (crc32fast::hash(&salted(key, salt)) & 0x7fff_ffff) as usize % count
            }
            Self::Ketama(ring) => ring.pick(key),
            Self::Rendezvous(seeds) => {
                let hash = stable_hash(routing_key(key));
                (0..count).max_by_key(|&index| mix(hash ^ seeds[index])).unwrap_or(0)
            }
        }
    }

    pub fn name(&self) -> &'static str {
        match self {
            Self::Ch3 { .. } => "Ch3",
            Self::WeightedCh3 { .. } => "WeightedCh3",
            Self::Crc32 { .. } => "Crc32",
            Self::Ketama(_) => "Ketama",
            Self::Rendezvous(_) => "Rendezvous",
        }
    }
}

/// Where the key lies from 0 to 1, as mcrouter's shadows see it.
pub fn key_fraction(key: &[u8]) -> f64 {
    f64::from(key_hash(key)) / f64::from(u32::MAX)
}

/// The hash by which mcrouter picks keys for shadows, and staggers a migration.
pub fn key_hash(key: &[u8]) -> u32 {
    spooky::hash(routing_key(key), 0)
}

#[inline]
fn routing_key(key: &[u8]) -> &[u8] {
    let mut bars = memchr::memchr_iter(HASH_STOP[0], key);
    &key[..bars.find(|&at| key[at..].starts_with(HASH_STOP)).unwrap_or(key.len())]
}

fn salted(key: &[u8], salt: &[u8]) -> Salted {
    routing_key(key).iter().take(MAX_KEY_BYTES).chain(salt).copied().collect()
}
