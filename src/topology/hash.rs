//! Hashes that are the same in every process and release. Placements and ids depend on every bit.

const MURMUR_SEED: u64 = 4_193_360_111;
const MURMUR_FACTOR: u64 = 0xc6a4_a793_5bd1_e995;

/// MurmurHash64A, with mcrouter's seed.
#[inline]
pub fn stable_hash(bytes: &[u8]) -> u64 {
    murmur_64(bytes, MURMUR_SEED)
}

#[inline]
pub fn murmur_64(bytes: &[u8], seed: u64) -> u64 {
    let fold = |word: u64| word ^ word >> 47;
    let (words, tail) = bytes.as_chunks();
    let mut hash = seed ^ (bytes.len() as u64).wrapping_mul(MURMUR_FACTOR);
    for &bytes in words {
        let stirred =
            fold(u64::from_le_bytes(bytes).wrapping_mul(MURMUR_FACTOR)).wrapping_mul(MURMUR_FACTOR);
        hash = (hash ^ stirred).wrapping_mul(MURMUR_FACTOR);
    }
    if !tail.is_empty() {
        hash = (hash ^ word(tail)).wrapping_mul(MURMUR_FACTOR);
    }
    fold(fold(hash).wrapping_mul(MURMUR_FACTOR))
}

/// The finaliser of SplitMix64.
#[inline]
pub fn mix(mut word: u64) -> u64 {
    word = (word ^ word >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    word = (word ^ word >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    word ^ word >> 31
}

/// Up to eight bytes, little-endian, padded with zeros.
#[inline]
pub fn word(bytes: &[u8]) -> u64 {
    bytes.iter().rev().fold(0, |word, &byte| word << 8 | u64::from(byte))
}
