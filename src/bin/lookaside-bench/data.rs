//! Keys and values. A value starts with its key's id and has a length that
//! the id decides, so every reply can be checked without remembering any.

pub const ID_BYTES: usize = 8;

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
    pattern: Vec<u8>,
}

impl Data {
    pub fn new(key_bytes: usize, sizes: Sizes) -> Self {
        Self {
            key_prefix: b"bench:".iter().copied().cycle().take(key_bytes - ID_BYTES).collect(),
            sizes,
            pattern: (b'A'..=b'w').cycle().take(sizes.most as usize).collect(),
        }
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
        let head = bytes.min(ID_BYTES);
        [&id.0[..head], &self.pattern[head..bytes]]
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
