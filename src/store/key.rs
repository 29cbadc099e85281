//! Keys and their hash, whose bits choose a shard, a tag and a bucket.

use std::ops::Range;

use rapidhash::v3::{RapidSecrets, rapidhash_v3_nano_inline, rapidhash_v3_seeded};
use serde::{Deserialize, Serialize};

use super::format::bits::Bits;

const BUCKET_BITS: u32 = 33;
const BUCKET: Bits = Bits::lowest(BUCKET_BITS);
const TAG: Bits = BUCKET.then(KeyHash::TAG_BITS);
const SHARD: Bits = TAG.then(20);

const SIDE_LINE_BITS: u32 = 26;
const SIDE_LINE: Bits = Bits::lowest(SIDE_LINE_BITS);

/// The number of a shard.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ShardId(pub usize);

/// A key's 64-bit hash, keyed by the store's secret.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct KeyHash(u64);

impl KeyHash {
    pub(super) const TAG_BITS: u32 = 10;
    pub(super) const INDEX_BITS: u32 = BUCKET_BITS + Self::TAG_BITS;

    /// A hash with only its bucket and tag bits, which find a slot in a known shard.
    pub(super) fn from_index_bits(index_bits: u64) -> Self {
        Self(index_bits)
    }

    pub(super) fn bits(self) -> u64 {
        self.0
    }

    pub(super) fn index_bits(self) -> u64 {
        Bits::lowest(Self::INDEX_BITS).get(self.0)
    }

    /// Keys with a low lot are in the miss-ratio curve's sample. It takes no arithmetic, because
    /// every get compares it.
    #[inline(always)]
    pub(super) fn lot(self) -> u32 {
        self.0 as u32
    }

    /// Which line of a side table is the key's. The fingerprint uses other bits.
    #[inline]
    pub fn side_line(self, lines: usize) -> usize {
        ((SIDE_LINE.get(self.0) * lines as u64) >> SIDE_LINE_BITS) as usize
    }

    #[inline]
    pub(super) fn fingerprint(self, bits: u32) -> u64 {
        SIDE_LINE.then(bits).get(self.0)
    }

    /// A hash of the hash, which can be shown to clients. They must not learn the hash itself.
    pub(super) fn rehash(self, secrets: &RapidSecrets) -> u64 {
        rapidhash_v3_seeded(&self.0.to_le_bytes(), secrets)
    }

    #[inline]
    pub(super) fn shard(self, shards: usize) -> ShardId {
        ShardId(SHARD.get(self.0) as usize * shards / (SHARD.max() as usize + 1))
    }

    /// Never 0, so that it matches no empty slot.
    #[inline]
    pub(super) fn tag(self) -> u64 {
        TAG.get(self.0).max(1)
    }

    #[inline]
    pub(super) fn bucket_bits(self) -> usize {
        BUCKET.get(self.0) as usize
    }
}

/// Shards, and the lines of a side table, each divide a range of hashes evenly. This gives the
/// parts of a division into `to` that overlap part `index` of a division into `from`.
pub(super) fn overlapping(index: usize, from: usize, to: usize) -> Range<usize> {
    index * to / from..((index + 1) * to).div_ceil(from)
}

/// A key with its hash, so that it is hashed once.
#[derive(Clone, Copy, Debug, Default)]
pub struct Key<'k> {
    pub bytes: &'k [u8],
    pub hash: KeyHash,
}

impl<'k> Key<'k> {
    #[inline]
    pub(super) fn new(bytes: &'k [u8], secrets: &RapidSecrets) -> Self {
        // Version 3 is frozen, so a stored index outlives upgrades of the crate.
        let hash = match bytes.len() {
            // The same result, by code that is short enough to inline.
            ..=48 => rapidhash_v3_nano_inline::<true, false>(bytes, secrets),
            _ => rapidhash_v3_seeded(bytes, secrets),
        };
        Self { bytes, hash: KeyHash(hash) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_key_of_any_length_has_the_hash_that_stored_indexes_use() {
        let (secrets, bytes) = (RapidSecrets::seed(7), Vec::from_iter(0..250));
        for key in (0..=bytes.len()).map(|length| &bytes[..length]) {
            assert_eq!(Key::new(key, &secrets).hash.0, rapidhash_v3_seeded(key, &secrets));
        }
    }
}
