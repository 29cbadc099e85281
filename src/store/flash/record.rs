//! The bytes of a value on flash.
//!
//! ```text
//! 8 bytes  key length, value length, the extent's generation
//!          key and value
//! ```
//!
//! Records follow each other with no gap. Each write starts at a block, and ends with zeros.

use std::ops::Range;

use crate::store::format::bits::Bits;
use crate::store::format::item::ItemHeader;
use crate::store::format::pointer::Pointer;

pub const HEADER_BYTES: usize = 8;

const KEY_BYTES: Bits = Bits::lowest(8);
const VALUE_BYTES: Bits = KEY_BYTES.then(30);
const GENERATION: Bits = VALUE_BYTES.then(26);

/// Where the parts of a record lie, counted from its start.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Lengths {
    key_bytes: usize,
    value_bytes: usize,
}

pub fn bytes_of(header: ItemHeader) -> usize {
    Lengths::of(header).bytes()
}

/// Returns the record's checksum.
pub fn write(key: &[u8], value: &[u8], generation: u64, out: &mut [u8]) -> u32 {
    let lengths = Lengths { key_bytes: key.len(), value_bytes: value.len() };
    let header = KEY_BYTES.of(key.len() as u64)
        | VALUE_BYTES.of(value.len() as u64)
        | GENERATION.of(generation);
    out[..HEADER_BYTES].copy_from_slice(&header.to_le_bytes());
    out[lengths.key()].copy_from_slice(key);
    out[lengths.value()].copy_from_slice(value);
    crc32fast::hash(&out[HEADER_BYTES..lengths.bytes()])
}

impl Lengths {
    pub fn of(header: ItemHeader) -> Self {
        Self { key_bytes: header.key_bytes(), value_bytes: header.value_bytes() }
    }

    /// `None` for the zeros that end a write, and for most of what an earlier generation has left.
    pub fn read(record: &[u8], generation: u64) -> Option<Self> {
        let header = u64::from_le_bytes(*record.first_chunk()?);
        let [key_bytes, value_bytes] = [KEY_BYTES, VALUE_BYTES].map(|it| it.get(header) as usize);
        (key_bytes > 0 && GENERATION.get(header) == generation)
            .then_some(Self { key_bytes, value_bytes })
    }

    pub fn bytes(self) -> usize {
        self.value().end
    }

    pub fn key(self) -> Range<usize> {
        HEADER_BYTES..HEADER_BYTES + self.key_bytes
    }

    pub fn value(self) -> Range<usize> {
        self.key().end..self.key().end + self.value_bytes
    }

    /// Whether these bytes start with just the record that was written for this key and pointer.
    pub fn match_record(self, record: &[u8], key: &[u8], pointer: Pointer) -> bool {
        Self::read(record, pointer.generation) == Some(self)
            && record.get(self.key()) == Some(key)
            && record.get(HEADER_BYTES..self.bytes()).map(crc32fast::hash) == Some(pointer.checksum)
    }
}
