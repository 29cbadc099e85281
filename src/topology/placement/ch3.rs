//! mcrouter's consistent hash. A pool that grows at its end moves keys only to the new server.

use super::{Salted, spooky};
use crate::topology::hash::stable_hash;

const SPOOKY_SEED: u64 = 0xface_2014;
const ATTEMPTS: usize = 32;
/// The bits that one decision draws lie this far apart, whatever the size of the pool.
const STRIDE: usize = 23;

/// The endless bits of a key: its hash, the hash of that, and so on.
struct Bits {
    first: u64,
    latest: u64,
    latest_number: usize,
}

impl Bits {
    /// Beyond the first word, reading moves on from the start or from the last bit read.
    #[inline]
    fn get(&mut self, index: usize) -> usize {
        if index / 64 < self.latest_number {
            (self.latest, self.latest_number) = (self.first, 0);
        }
        while self.latest_number < index / 64 {
            self.latest = stable_hash(&self.latest.to_le_bytes());
            self.latest_number += 1;
        }
        (self.latest >> (index % 64) & 1) as usize
    }
}

#[inline]
pub fn pick(key: &[u8], count: usize) -> usize {
    if count <= 1 {
        return 0;
    }
    let first = stable_hash(key);
    let mut bits = Bits { first, latest: first, latest_number: 0 };
    let mut depth = (count - 1).ilog2() as usize + 1;
    let mut cursor = depth;
    for _ in 0..ATTEMPTS {
        // A clear bit sends the key to the lower half of the servers.
        while bits.get(cursor) == 0 {
            depth -= 1;
            if depth == 0 {
                return 0;
            }
            cursor = depth;
        }
        let candidate =
            (1..depth).fold(1, |high, step| high << 1 | bits.get(cursor + STRIDE * step));
        if candidate < count {
            return candidate;
        }
        cursor += STRIDE * depth;
    }
    0
}

/// A server turns a key away with a chance of one minus its weight.
pub fn pick_weighted(mut key: Salted, weights: &[f64]) -> usize {
    let (key_bytes, mut index) = (key.len(), 0);
    for attempt in 0..ATTEMPTS {
        index = pick(&key, weights.len());
        if spooky::hash(&key, SPOOKY_SEED) < (weights[index] * f64::from(u32::MAX)) as u32 {
            break;
        }
        key.truncate(key_bytes);
        key.extend(itoa::Buffer::new().format(attempt).bytes().rev());
    }
    index
}
