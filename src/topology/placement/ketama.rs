//! The rings of libmemcached and twemproxy. A key belongs to the first point at or after its hash.

use super::key_hash::{KeyHash, md5_words, tagged_part};
use crate::topology::address::Address;

const DEFAULT_PORT: u16 = 11211;
const WEIGHTED_POINTS: f32 = 160.0;
const POINTS_PER_DIGEST: f32 = 4.0;
const UNWEIGHTED_POINTS: usize = 100;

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
        weights: &[u32],
        key_hash: KeyHash,
        tag: Option<[u8; 2]>,
    ) -> Self {
        let total = weights.iter().copied().map(f64::from).sum::<f64>() as f32;
        let mut points = Vec::new();
        for (server, (label, &weight)) in (0..).zip(labels.iter().zip(weights)) {
            // The rounding of 32-bit floats, in this order, is part of the placement.
            let digests =
                weight as f32 / total * WEIGHTED_POINTS / POINTS_PER_DIGEST * labels.len() as f32;
            for number in 0..digests as usize {
                points.extend(
                    md5_words(format!("{label}-{number}").as_bytes()).map(|point| (point, server)),
                );
            }
        }
        Self::new(points, key_hash, tag)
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
        let part = tagged_part(key, self.tag).filter(|part| !part.is_empty());
        let hash = self.key_hash.of(part.unwrap_or(key));
        let later = &self.points[self.arcs[arc_of(hash, self.arcs.len())] as usize..];
        let next = later.iter().find(|&&(point, _)| point >= hash);
        next.or(self.points.first()).map_or(0, |&(_, server)| server as usize)
    }
}

#[inline]
fn arc_of(hash: u32, arcs: usize) -> usize {
    ((u64::from(hash) * arcs as u64) >> 32) as usize
}
