//! The owner's summary of its prefix deletes, for asking about many keys in a row.
//!
//! A table that is half full takes a mispredicted branch or two for each length of prefix. This
//! rules out nearly every key with one hash and one bit for each length.

use super::prefixes::{Lengths, PrefixDelete, PrefixDeletes, lengths_in};

const BITS: usize = 1 << 16;

/// A Bloom filter with one hash function, of the prefixes that may still have items.
pub struct PrefixFilter {
    lengths: Lengths,
    /// The same, in order.
    listed_lengths: Vec<usize>,
    names: Box<[u64; BITS / 64]>,
}

impl PrefixFilter {
    pub fn of(prefixes: PrefixDeletes) -> Self {
        let names = Box::new([0; _]);
        let mut filter = Self { lengths: Lengths::default(), listed_lengths: Vec::new(), names };
        prefixes.all().filter(|delete| delete.watermark > 0).for_each(|delete| filter.add(delete));
        filter
    }

    pub fn add(&mut self, delete: PrefixDelete) {
        let lengths = std::array::from_fn(|word| self.lengths[word] | delete.lengths[word]);
        if lengths != self.lengths {
            (self.lengths, self.listed_lengths) = (lengths, lengths_in(lengths).collect());
        }
        let bit = delete.name as usize % BITS;
        self.names[bit / 64] |= 1 << (bit % 64);
    }

    #[inline]
    pub fn may_match(&self, prefixes: &PrefixDeletes, key: &[u8]) -> bool {
        self.listed_lengths.iter().map_while(|&length| key.get(..length)).any(|prefix| {
            let bit = prefixes.name(prefix) as usize % BITS;
            self.names[bit / 64] >> (bit % 64) & 1 != 0
        })
    }
}
