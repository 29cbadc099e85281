//! Keys and values. A value starts with its key's id and has a length that
//! the id decides, so every reply can be checked without remembering any.

use std::borrow::Cow;
use std::sync::LazyLock;

use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};

pub const ID_BYTES: usize = 8;
/// So many that values which are stored side by side seldom share any.
const NOISE_OFFSETS: usize = 32 << 20;
const MAX_NOISE_VALUE_BYTES: usize = 1 << 20;

/// The random bytes that incompressible values are cut from.
static NOISE: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let mut noise = vec![0; NOISE_OFFSETS + MAX_NOISE_VALUE_BYTES];
    SmallRng::seed_from_u64(0).fill_bytes(&mut noise);
    noise
});

/// A key's number in hexadecimal, which is how the key ends.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Id(pub [u8; ID_BYTES]);

impl Id {
    /// The key in every reply of a null server with `--fixed-reply`.
    pub const FIXED: Self = Self([b'0'; ID_BYTES]);

    #[inline]
    pub fn new(number: u32) -> Self {
        let digit = |index: usize| b"0123456789abcdef"[(number >> (28 - 4 * index)) as usize & 15];
        Self(std::array::from_fn(digit))
    }
}

#[derive(Clone, Copy)]
pub struct Sizes {
    pub least: u32,
    pub most: u32,
}

pub struct Data {
    key_prefix: Vec<u8>,
    sizes: Sizes,
    /// Every value, but for its first bytes.
    pattern: Cow<'static, [u8]>,
    /// How many places in the pattern a value may start at.
    offsets: u64,
}

impl Data {
    pub fn new(key_bytes: usize, sizes: Sizes) -> Self {
        Self {
            key_prefix: b"bench:".iter().copied().cycle().take(key_bytes - ID_BYTES).collect(),
            sizes,
            pattern: (b'A'..=b'w').cycle().take(sizes.most as usize).collect(),
            offsets: 1,
        }
    }

    /// Values are at most 1 MiB.
    pub fn incompressible(key_bytes: usize, sizes: Sizes) -> Self {
        let limit = |bytes: u32| bytes.min(MAX_NOISE_VALUE_BYTES as u32);
        let sizes = Sizes { least: limit(sizes.least), most: limit(sizes.most) };
        let pattern = Cow::Borrowed(NOISE.as_slice());
        Self { pattern, offsets: NOISE_OFFSETS as u64, ..Self::new(key_bytes, sizes) }
    }

    pub fn key_bytes(&self) -> usize {
        self.key_prefix.len() + ID_BYTES
    }

    pub fn key_prefix(&self) -> &[u8] {
        &self.key_prefix
    }

    #[inline]
    pub fn write_key(&self, id: Id, out: &mut Vec<u8>) {
        out.extend_from_slice(&self.key_prefix);
        out.extend_from_slice(&id.0);
    }

    /// The value, in two parts.
    #[inline]
    pub fn value<'a>(&'a self, id: &'a Id) -> [&'a [u8]; 2] {
        let Sizes { least, most } = self.sizes;
        let scrambled = u64::from_le_bytes(id.0).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 32;
        let bytes = least as usize + ((scrambled * u64::from(most - least + 1)) >> 32) as usize;
        let (head, offset) = (bytes.min(ID_BYTES), ((scrambled * self.offsets) >> 32) as usize);
        [&id.0[..head], &self.pattern[offset + head..offset + bytes]]
    }

    /// The value's length, a line end, and the value as a data block.
    #[inline]
    pub fn write_block(&self, id: Id, out: &mut Vec<u8>) {
        let [head, tail] = self.value(&id);
        out.extend_from_slice(itoa::Buffer::new().format(head.len() + tail.len()).as_bytes());
        out.extend_from_slice(b"\r\n");
        out.extend_from_slice(head);
        out.extend_from_slice(tail);
        out.extend_from_slice(b"\r\n");
    }

    #[inline]
    pub fn write_set(&self, id: Id, out: &mut Vec<u8>) {
        out.extend_from_slice(b"set ");
        self.write_key(id, out);
        out.extend_from_slice(b" 0 0 ");
        self.write_block(id, out);
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use flate2::Compression;
    use flate2::write::DeflateEncoder;

    use super::*;

    #[test]
    fn incompressible_values_do_not_shrink_even_side_by_side() {
        let data = Data::incompressible(20, Sizes { least: 1024, most: 1024 });
        let mut encoder = DeflateEncoder::new(Vec::new(), Compression::default());
        for id in (0..100).map(Id::new) {
            encoder.write_all(&data.value(&id).concat()).unwrap();
        }
        assert!(encoder.finish().unwrap().len() > 99 * 1024);
    }
}
