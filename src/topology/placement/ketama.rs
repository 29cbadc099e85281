//! The rings of libmemcached and twemproxy. A key belongs to the first point at or after its hash.

use md5::{Digest, Md5};

use crate::topology::address::Address;

const DEFAULT_PORT: u16 = 11211;
const WEIGHTED_POINTS: f32 = 160.0;
const POINTS_PER_DIGEST: f32 = 4.0;
const UNWEIGHTED_POINTS: usize = 100;

/// The hash that puts a key on the ring.
#[derive(Clone, Copy, Debug)]
pub enum KeyHash {
    Md5,
    /// twemproxy's `fnv1a_64`, which works in 32 bits.
    Fnv,
    OneAtATime,
}

/// A ketama ring: the servers' points on a circle of 32-bit hashes.
#[derive(Debug)]
pub struct Ring {
    /// Sorted, each with the index of its server.
    points: Vec<(u32, u32)>,
    /// The first point of each of a power of two of equal arcs. It spares a binary search.
    arcs: Vec<u32>,
    key_hash: KeyHash,
    /// Only what a key has between these two is hashed.
    tag: Option<[u8; 2]>,
}

/// What a server is called on the ring.
pub fn label(address: &Address) -> String {
    match address {
        Address::Tcp { host, port: DEFAULT_PORT } => host.clone(),
        Address::Tcp { host, port } => format!("{host}:{port}"),
        other => other.to_string(),
    }
}

impl Ring {
    pub fn weighted(
        labels: &[String],
        weights: Option<&[f64]>,
        key_hash: KeyHash,
        tag: Option<&str>,
    ) -> Result<Self, String> {
        let weights = weights.map_or_else(|| vec![1.0; labels.len()], <[f64]>::to_vec);
        let is_usable = |weight: &f64| (1.0..=1e6).contains(weight) && weight.fract() == 0.0;
        if weights.len() != labels.len() || !weights.iter().all(is_usable) {
            return Err(
                "a ring needs a weight for each server, a whole number from 1 to a million".into(),
            );
        }
        let tag = tag.map(|tag| tag.as_bytes().try_into()).transpose();
        let tag = tag.or(Err("a hash_tag is two characters, such as \"{}\""))?;
        let total = weights.iter().sum::<f64>() as f32;
        let mut points = Vec::new();
        for (server, (label, weight)) in (0..).zip(labels.iter().zip(weights)) {
            // The rounding of 32-bit floats, in this order, is part of the placement.
            let digests =
                weight as f32 / total * WEIGHTED_POINTS / POINTS_PER_DIGEST * labels.len() as f32;
            for number in 0..digests as usize {
                points.extend(
                    md5_words(format!("{label}-{number}").as_bytes()).map(|point| (point, server)),
                );
            }
        }
        Ok(Self::new(points, key_hash, tag))
    }

    pub fn unweighted(labels: &[String]) -> Self {
        let key_hash = KeyHash::OneAtATime;
        let mut points = Vec::new();
        for (server, label) in (0..).zip(labels) {
            let point = |number| (key_hash.of(format!("{label}-{number}").as_bytes()), server);
            points.extend((0..UNWEIGHTED_POINTS).map(point));
        }
        Self::new(points, key_hash, None)
    }

    fn new(mut points: Vec<(u32, u32)>, key_hash: KeyHash, tag: Option<[u8; 2]>) -> Self {
        points.sort_unstable();
        let count = points.len().next_power_of_two();
        let first = |arc| points.partition_point(|&(point, _)| arc_of(point, count) < arc) as u32;
        Self { arcs: (0..count).map(first).collect(), points, key_hash, tag }
    }

    #[inline]
    pub fn pick(&self, key: &[u8]) -> usize {
        let hash = self.key_hash.of(self.tagged_part(key).unwrap_or(key));
        let later = &self.points[self.arcs[arc_of(hash, self.arcs.len())] as usize..];
        let next = later.iter().find(|&&(point, _)| point >= hash);
        next.or(self.points.first()).map_or(0, |&(_, server)| server as usize)
    }

    #[inline]
    fn tagged_part<'k>(&self, key: &'k [u8]) -> Option<&'k [u8]> {
        let [open, close] = self.tag?;
        let rest = &key[memchr::memchr(open, key)? + 1..];
        Some(&rest[..memchr::memchr(close, rest)?]).filter(|part| !part.is_empty())
    }
}

impl KeyHash {
    #[inline]
    pub fn of(self, key: &[u8]) -> u32 {
        // Both programs read the key as C's `char`, which is signed on x86.
        let bytes = key.iter().map(|&byte| byte as i8 as u32);
        match self {
            Self::Md5 => md5_words(key)[0],
            Self::Fnv => bytes.fold(0x8422_2325, |hash, byte| (hash ^ byte).wrapping_mul(0x1b3)),
            Self::OneAtATime => {
                let spread = |hash: u32, bits: u32| hash.wrapping_add(hash << bits);
                let hash = bytes.fold(0_u32, |hash, byte| {
                    let hash = spread(hash.wrapping_add(byte), 10);
                    hash ^ hash >> 6
                });
                let hash = spread(hash, 3);
                spread(hash ^ hash >> 11, 15)
            }
        }
    }
}

#[inline]
fn arc_of(hash: u32, arcs: usize) -> usize {
    ((u64::from(hash) * arcs as u64) >> 32) as usize
}

fn md5_words(bytes: &[u8]) -> [u32; 4] {
    let digest = u128::from_le_bytes(Md5::digest(bytes).into());
    [0, 32, 64, 96].map(|shift| (digest >> shift) as u32)
}
