//! Keys and their hash, whose bits choose a shard, a tag and a bucket.

use rapidhash::v3::{RapidSecrets, rapidhash_v3_seeded};

use super::bits::Bits;

const BUCKET: Bits = Bits::lowest(33);
const TAG: Bits = BUCKET.then(KeyHash::TAG_BITS);
const SHARD: Bits = TAG.then(20);

/// The number of a shard, and of the core that owns it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ShardId(pub usize);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct KeyHash(u64);

impl KeyHash {
    pub(super) const TAG_BITS: u32 = 11;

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

/// A key with its hash, so that it is hashed once.
#[derive(Clone, Copy, Debug)]
pub struct Key<'k> {
    pub bytes: &'k [u8],
    pub hash: KeyHash,
}

impl<'k> Key<'k> {
    #[inline]
    pub(super) fn new(bytes: &'k [u8], secrets: &RapidSecrets) -> Self {
        // Version 3 is frozen, so a stored index outlives upgrades of the crate.
        let hash = KeyHash(rapidhash_v3_seeded(bytes, secrets));
        Self { bytes, hash }
    }
}
