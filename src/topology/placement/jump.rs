//! The default of memcached's own proxy: XXH3, then Lamping and Veach's jump consistent hash.

use twox_hash::XxHash3_64;

use super::key_hash::tagged_part;

const GENERATOR_FACTOR: u64 = 2_862_933_555_777_941_757;

/// A pool that grows at its end moves keys only to the new server.
#[derive(Debug)]
pub struct JumpHash {
    seed: u64,
    /// Unlike twemproxy, the proxy hashes a tag with nothing in it.
    tag: Option<[u8; 2]>,
}

impl JumpHash {
    pub fn new(seed: Option<&str>, tag: Option<[u8; 2]>) -> Self {
        Self { seed: seed.map_or(0, |seed| XxHash3_64::oneshot(seed.as_bytes())), tag }
    }

    pub fn pick(&self, key: &[u8], count: usize) -> usize {
        let part = tagged_part(key, self.tag).unwrap_or(key);
        let (mut state, mut server) = (XxHash3_64::oneshot_with_seed(self.seed, part), 0);
        loop {
            state = state.wrapping_mul(GENERATOR_FACTOR).wrapping_add(1);
            let stretch = (1_u64 << 31) as f64 / ((state >> 33) + 1) as f64;
            match ((server + 1) as f64 * stretch) as usize {
                next if next < count => server = next,
                _ => return server,
            }
        }
    }
}
