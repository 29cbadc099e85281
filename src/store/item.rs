//! The bytes of an item.
//!
//! ```text
//! 8 bytes  key length, short value length, state bits, sequence number
//! 4 bytes  expiry time
//! 4 bytes  value length, if it is not short
//! 4 bytes  client flags, if they are not zero
//!          key, value, and padding to a whole word
//! ```
//!
//! A 20-byte key with a 32-byte value thus fills one cache line.

use std::sync::atomic::Ordering::Relaxed;

use super::bits::Bits;
use super::chunk::{self, Word};
use super::mapping::{Memory, Offset, WORD_BYTES};

pub const MAX_KEY_BYTES: usize = 250;
pub const SEQUENCE_BITS: u32 = 44;

const KEY_BYTES: Bits = Bits::lowest(8);
/// At its maximum, the length follows the expiry time instead.
const SHORT_VALUE_BYTES: Bits = KEY_BYTES.then(7);
const HAS_FLAGS: Bits = SHORT_VALUE_BYTES.then(1);
/// Zero. Kept for the meta protocol's states and for a CAS chosen by the client.
const RESERVED: Bits = HAS_FLAGS.then(4);
const SEQUENCE: Bits = RESERVED.then(SEQUENCE_BITS);

const EXPIRES: Bits = Bits::lowest(32);
const LONG_VALUE_BYTES: Bits = EXPIRES.then(32);

const FIXED_BYTES: usize = 12;
const OPTIONAL_FIELD_BYTES: usize = 4;

/// Seconds since 1970. Unsigned, so it lasts until 2106.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct UnixTime(pub u32);

impl UnixTime {
    pub const LONG_AGO: Self = Self(0);
    pub const NEVER: Self = Self(u32::MAX);
}

/// A copy of a live item.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Item<'a> {
    pub value: &'a [u8],
    pub flags: u32,
    pub expires: UnixTime,
    pub cas: u64,
}

/// The first two words of an item. Any bits make a header whose parts are in
/// bounds of each other, so one that was torn by a race does no harm.
#[derive(Clone, Copy)]
pub struct Header([u64; 2]);

impl Header {
    #[inline]
    pub fn read(memory: Memory, first_chunk: Offset) -> Option<Self> {
        let words = memory.try_words(chunk::item_start(memory, first_chunk)?, 2)?;
        Some(Self([words[0].load(Relaxed), words[1].load(Relaxed)]))
    }

    /// The low bits of the write's place in its shard's order.
    #[inline]
    pub fn short_sequence(self) -> u64 {
        SEQUENCE.get(self.0[0])
    }

    pub fn writes_before(self, sequence: u64) -> u64 {
        sequence.wrapping_sub(self.short_sequence()) & SEQUENCE.max()
    }

    #[inline]
    pub fn expires(self) -> UnixTime {
        UnixTime(EXPIRES.get(self.0[1]) as u32)
    }

    #[inline]
    pub fn words(self) -> usize {
        (self.value_at() + self.value_bytes()).div_ceil(WORD_BYTES)
    }

    #[inline]
    pub fn bytes(self) -> usize {
        self.words() * WORD_BYTES
    }

    #[inline]
    fn is_long(self) -> bool {
        SHORT_VALUE_BYTES.get(self.0[0]) == SHORT_VALUE_BYTES.max()
    }

    #[inline]
    fn value_bytes(self) -> usize {
        if self.is_long() {
            LONG_VALUE_BYTES.get(self.0[1]) as usize
        } else {
            SHORT_VALUE_BYTES.get(self.0[0]) as usize
        }
    }

    #[inline]
    fn flags_at(self) -> usize {
        FIXED_BYTES + usize::from(self.is_long()) * OPTIONAL_FIELD_BYTES
    }

    #[inline]
    fn key_at(self) -> usize {
        self.flags_at() + HAS_FLAGS.get(self.0[0]) as usize * OPTIONAL_FIELD_BYTES
    }

    #[inline]
    fn value_at(self) -> usize {
        self.key_at() + KEY_BYTES.get(self.0[0]) as usize
    }
}

/// Changes a stored item's expiry time. Call it inside a write of its bucket.
pub fn set_expires(memory: Memory, first_chunk: Offset, expires: UnixTime) {
    if let Some(start) = chunk::item_start(memory, first_chunk) {
        let word = EXPIRES.replace(memory.load(start + 1), expires.0.into());
        memory.store(start + 1, word);
    }
}

/// Private room for one item, on its way into or out of the mapping.
#[derive(Default)]
pub struct Scratch {
    words: Vec<Word>,
}

impl Scratch {
    /// What is kept between uses: enough for the largest item by default.
    const KEEP_WORDS: usize = (1 << 20) / WORD_BYTES;

    /// Copies an item as far as the end of its key, and returns the key.
    #[inline]
    pub fn load_key(
        &mut self,
        memory: Memory,
        first_chunk: Offset,
        header: Header,
    ) -> Option<&[u8]> {
        chunk::read(memory, first_chunk, self.room(header.value_at().div_ceil(WORD_BYTES)))?;
        Some(self.key(header))
    }

    /// Copies a whole item, and returns its key.
    #[inline]
    pub fn load(&mut self, memory: Memory, first_chunk: Offset, header: Header) -> Option<&[u8]> {
        chunk::read(memory, first_chunk, self.room(header.words()))?;
        Some(self.key(header))
    }

    /// The item that [`Self::load`] copied.
    #[inline]
    pub fn item(&self, header: Header, cas: u64) -> Item<'_> {
        let bytes = self.words.as_flattened();
        let flags = bytes[header.flags_at()..header.key_at()].first_chunk();
        Item {
            value: &bytes[header.value_at()..][..header.value_bytes()],
            flags: flags.copied().map_or(0, u32::from_le_bytes),
            expires: header.expires(),
            cas,
        }
    }

    /// Lays out a new item whose value is the two `parts` joined. The key must
    /// be 1 to 250 bytes long, and the value under 4 GiB.
    #[inline]
    pub fn compose(
        &mut self,
        key: &[u8],
        parts: [&[u8]; 2],
        flags: u32,
        expires: UnixTime,
        sequence: u64,
    ) -> Header {
        let value_bytes = (parts[0].len() + parts[1].len()) as u64;
        let header = Header([
            KEY_BYTES.of(key.len() as u64)
                | SHORT_VALUE_BYTES.of(value_bytes.min(SHORT_VALUE_BYTES.max()))
                | HAS_FLAGS.of(u64::from(flags != 0))
                | SEQUENCE.of(sequence),
            EXPIRES.of(expires.0.into()) | LONG_VALUE_BYTES.of(value_bytes),
        ]);
        let words = self.room(header.words());
        words[words.len() - 1] = Word::default();
        words[..2].copy_from_slice(&header.0.map(u64::to_le_bytes));
        let bytes = words.as_flattened_mut();
        if flags != 0 {
            bytes[header.flags_at()..][..OPTIONAL_FIELD_BYTES]
                .copy_from_slice(&flags.to_le_bytes());
        }
        let mut at = header.key_at();
        for part in [key, parts[0], parts[1]] {
            bytes[at..][..part.len()].copy_from_slice(part);
            at += part.len();
        }
        header
    }

    /// The item that [`Self::compose`] laid out.
    #[inline]
    pub fn words(&self, header: Header) -> &[Word] {
        &self.words[..header.words()]
    }

    /// Gives up the room that an unusually large item needed.
    pub fn trim(&mut self) {
        if self.words.len() > Self::KEEP_WORDS {
            self.words = Vec::new();
        }
    }

    #[inline]
    fn key(&self, header: Header) -> &[u8] {
        &self.words.as_flattened()[header.key_at()..header.value_at()]
    }

    #[inline]
    fn room(&mut self, words: usize) -> &mut [Word] {
        if self.words.len() < words {
            self.words.resize(words, Word::default());
        }
        &mut self.words[..words]
    }
}
