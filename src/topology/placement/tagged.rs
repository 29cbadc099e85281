//! mcrouter's `Rendezvous` and `WeightedRendezvous`, which know each server by a tag.

use crate::topology::hash::{murmur_64, stable_hash};

const KEY_SEED: u64 = 2_718_281_828;
const PAIR_FACTOR: u64 = 0x9ddf_ea08_eb38_2d69;
const DRAWS: u64 = 1 << f64::MANTISSA_DIGITS;

/// Each key goes to the server that it scores highest with.
#[derive(Debug)]
pub struct TaggedServers {
    seeds: Vec<u64>,
    /// Equal weights do not place keys as no weights do.
    weights: Option<Vec<f64>>,
}

impl TaggedServers {
    pub fn new(tags: &[String], weights: Option<Vec<f64>>) -> Self {
        Self { seeds: tags.iter().map(|tag| stable_hash(tag.as_bytes())).collect(), weights }
    }

    pub fn pick(&self, key: &[u8]) -> usize {
        let hash = murmur_64(key, KEY_SEED);
        let draws = self.seeds.iter().map(|&seed| hash_pair(seed, hash));
        let by_score = |left: &(usize, f64), right: &(usize, f64)| left.1.total_cmp(&right.1);
        // mcrouter gives a tie to the last server without weights, and to the first with them.
        let best = match &self.weights {
            None => draws.map(|draw| draw as f64).enumerate().max_by(by_score),
            Some(weights) => {
                let score = |(draw, weight): (u64, &f64)| {
                    weight * (1.0 / -((draw % DRAWS) as f64 / DRAWS as f64).ln())
                };
                draws.zip(weights).map(score).enumerate().rev().max_by(by_score)
            }
        };
        best.map_or(0, |(server, _)| server)
    }
}

/// CityHash's reduction of 128 bits to 64.
fn hash_pair(upper: u64, lower: u64) -> u64 {
    let stir = |word: u64| {
        let word = (upper ^ word).wrapping_mul(PAIR_FACTOR);
        word ^ word >> 47
    };
    stir(stir(lower)).wrapping_mul(PAIR_FACTOR)
}
