//! Which of a pool's servers has a key. Stored data depends on every bit of this.

mod ch3;
mod jump;
mod ketama;
mod key_hash;
mod modula;
mod spec;
mod spooky;
mod tagged;

#[cfg(test)]
mod tests;

use arrayvec::ArrayVec;

use super::hash::{mix, stable_hash};
use crate::protocol::MAX_KEY_BYTES;
use jump::JumpHash;
use ketama::Ring;
use modula::Slots;
use tagged::TaggedServers;

pub use key_hash::fnv1_64;
pub use spec::PlacementSpec;
pub use spooky::hash_64 as spooky_hash_64;

const MAX_SALT_BYTES: usize = 250;
/// mcrouter hashes only what comes before this.
const HASH_STOP: &[u8] = b"|#|";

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
    /// A key such as `name:2:rest` goes to server 2. Any other is placed by Ch3.
    ConstShard {
        salt: Vec<u8>,
    },
    TaggedRendezvous {
        salt: Vec<u8>,
        servers: TaggedServers,
    },
    Modula(Slots),
    Jump(JumpHash),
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
            Self::ConstShard { salt } => {
                let key = salted(key, salt);
                let shard = shard_of(&key).filter(|&shard| shard < count);
                shard.unwrap_or_else(|| ch3::pick(&key, count))
            }
            Self::TaggedRendezvous { salt, servers } => servers.pick(&salted(key, salt)),
            Self::Modula(slots) => slots.pick(key),
            Self::Jump(jump) => jump.pick(key, count),
        }
    }

    pub fn name(&self) -> &'static str {
        match self {
            Self::Ch3 { .. } => "Ch3",
            Self::WeightedCh3 { .. } => "WeightedCh3",
            Self::Crc32 { .. } => "Crc32",
            Self::Ketama(_) => "Ketama",
            Self::Rendezvous(_) | Self::TaggedRendezvous { .. } => "Rendezvous",
            Self::ConstShard { .. } => "ConstShard",
            Self::Modula(_) => "Modula",
            Self::Jump(_) => "Jump",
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

/// The number between a key's first two colons.
fn shard_of(key: &[u8]) -> Option<usize> {
    let mut colons = memchr::memchr_iter(b':', key);
    let digits = &key[colons.next()? + 1..colons.next()?];
    str::from_utf8(digits).ok().filter(|digits| !digits.starts_with('+'))?.parse().ok()
}

fn salted(key: &[u8], salt: &[u8]) -> Salted {
    routing_key(key).iter().take(MAX_KEY_BYTES).chain(salt).copied().collect()
}
