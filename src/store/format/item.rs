//! The bytes of an item.
//!
//! ```text
//! 8 bytes  key length, short value length, state bits, sequence number
//! 4 bytes  expiry time
//! 4 bytes  value length and two bits for flash, if the value is not short or has been on flash
//! 4 bytes  client flags, if they are not zero
//! 8 bytes  CAS value, if the client chose one
//! 12 bytes the pointer to a copy of the value on flash, if it has one
//!          key, value, and padding to a whole word
//! ```
//!
//! A 20-byte key with a 32-byte value thus fills one cache line. A *stub* leaves the value out, and
//! has only the pointer.

use std::sync::atomic::Ordering::Relaxed;

use super::bits::Bits;
use super::mapping::{LINE_WORDS, Memory, Offset, WORD_BYTES, Word, load_words};
use super::pointer::{POINTER_BYTES, Pointer};
use crate::base::time::UnixTime;
use crate::store::alloc::chunk::{self, ChunkPlan};
use crate::store::alloc::class::{Class, PAGE_BYTES};
use crate::store::index::Recency;

pub const MAX_KEY_BYTES: usize = 250;
pub const SEQUENCE_BITS: u32 = 44;

const KEY_BYTES: Bits = Bits::lowest(8);
/// At its maximum, the length follows the expiry time instead.
const SHORT_VALUE_BYTES: Bits = KEY_BYTES.then(7);
const HAS_FLAGS: Bits = SHORT_VALUE_BYTES.then(1);
const HAS_CAS: Bits = HAS_FLAGS.then(1);
const KIND: Bits = HAS_CAS.then(2);
const WON: Bits = KIND.then(1);
const SEQUENCE: Bits = WON.then(SEQUENCE_BITS);

const EXPIRES: Bits = Bits::lowest(32);
const LONG_VALUE_BYTES: Bits = EXPIRES.then(30);
const IS_STUB: Bits = LONG_VALUE_BYTES.then(1);
const HAS_POINTER: Bits = IS_STUB.then(1);

pub const MAX_VALUE_BYTES: usize = LONG_VALUE_BYTES.max() as usize;
/// With every optional field.
const MAX_HEADER_WORDS: usize = 5;

const FIXED_BYTES: usize = 12;
const OPTIONAL_FIELD_BYTES: usize = 4;

/// What an item's value is good for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Kind {
    #[default]
    Current,
    /// Still served, but due to be replaced.
    Outdated,
    /// An empty value that stands in for one being computed.
    Placeholder,
    /// No longer an item: only a stale value for leases.
    Deleted,
}

/// The part of an item's header that meta commands and deletes change in place.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct State {
    pub kind: Kind,
    /// A client has been told to replace it.
    pub won: bool,
}

/// What a writer says about a value.
#[derive(Clone, Copy, Debug)]
pub struct Attributes {
    pub flags: u32,
    pub expires: UnixTime,
    pub state: State,
    /// A CAS value that the client chose, in place of the store's own.
    pub cas: Option<u64>,
}

impl Default for Attributes {
    #[inline]
    fn default() -> Self {
        Self { flags: 0, expires: UnixTime::NEVER, state: State::default(), cas: None }
    }
}

/// All about an item but its key and value.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Summary {
    pub flags: u32,
    pub expires: UnixTime,
    pub state: State,
    pub cas: u64,
    pub value_bytes: usize,
    /// The item's size in memory, with its header and key.
    pub stored_bytes: usize,
    /// The value is not in memory.
    pub is_on_flash: bool,
    pub recency: Recency,
}

impl Summary {
    #[inline]
    pub fn class(&self) -> Class {
        ChunkPlan::first_class(self.stored_bytes / WORD_BYTES)
    }
}

/// The class that a plain item would have.
pub fn class_of(key: &[u8], value: &[u8]) -> Class {
    let is_long = value.len() as u64 >= SHORT_VALUE_BYTES.max();
    let header_bytes = FIXED_BYTES + usize::from(is_long) * OPTIONAL_FIELD_BYTES;
    ChunkPlan::first_class((header_bytes + key.len() + value.len()).div_ceil(WORD_BYTES))
}

/// A copy of an item.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Item<'a> {
    pub value: &'a [u8],
    pub summary: Summary,
}

/// The first two words of an item. Any bits make a header whose parts are in
/// bounds of each other, so one that was torn by a race does no harm.
#[derive(Clone, Copy)]
pub struct ItemHeader([u64; 2]);

/// What an item with a pointer keeps of its value.
#[derive(Clone, Copy)]
pub enum Kept<'v> {
    Value(&'v [u8]),
    Length(usize),
}

/// An item that a [`Scratch`] has laid out, with the part of its value that is not in there.
#[derive(Clone, Copy)]
pub struct Composed<'v> {
    pub header: ItemHeader,
    pub body: &'v [Word],
}

impl ItemHeader {
    #[inline]
    fn new(key: &[u8], value_bytes: usize, attributes: Attributes, sequence: u64) -> Self {
        let first = KEY_BYTES.of(key.len() as u64)
            | SHORT_VALUE_BYTES.of(SHORT_VALUE_BYTES.max().min(value_bytes as u64))
            | HAS_FLAGS.of(u64::from(attributes.flags != 0))
            | HAS_CAS.of(attributes.cas.is_some().into())
            | SEQUENCE.of(sequence);
        Self([first, LONG_VALUE_BYTES.of(value_bytes as u64)])
            .with(attributes.state, attributes.expires)
    }

    fn with_pointer(self, value_bytes: usize, is_stub: bool) -> Self {
        let long = LONG_VALUE_BYTES.of(value_bytes as u64) | IS_STUB.of(is_stub.into());
        let second = EXPIRES.of(self.expires().0.into()) | long | HAS_POINTER.of(1);
        Self([SHORT_VALUE_BYTES.replace(self.0[0], SHORT_VALUE_BYTES.max()), second])
    }

    #[inline]
    pub fn read(memory: Memory, first_chunk: Offset) -> Option<Self> {
        let words = memory.try_words(chunk::item_start(memory, first_chunk)?, 2)?;
        Some(Self([words[0].load(Relaxed), words[1].load(Relaxed)]))
    }

    pub fn read_pointer(self, memory: Memory, first_chunk: Offset) -> Option<Pointer> {
        let mut words = [Word::default(); MAX_HEADER_WORDS];
        let words = &mut words[..self.has_pointer().then(|| self.key_at().div_ceil(WORD_BYTES))?];
        chunk::read(memory, first_chunk, words)?;
        words.as_flattened()[self.pointer_at()..].first_chunk().copied().map(Pointer::from_bytes)
    }

    /// Call it inside a write of the seqlock of the item's bucket.
    pub fn write(self, memory: Memory, first_chunk: Offset) {
        if let Some(start) = chunk::item_start(memory, first_chunk) {
            chunk::overwrite(memory, start, &self.0.map(u64::to_le_bytes));
        }
    }

    #[inline]
    pub fn with(self, state: State, expires: UnixTime) -> Self {
        let first = WON.replace(KIND.replace(self.0[0], state.kind as u64), state.won.into());
        Self([first, EXPIRES.replace(self.0[1], expires.0.into())])
    }

    #[inline]
    pub fn state(self) -> State {
        let kinds = [Kind::Current, Kind::Outdated, Kind::Placeholder, Kind::Deleted];
        State { kind: kinds[KIND.get(self.0[0]) as usize], won: WON.get(self.0[0]) != 0 }
    }

    #[inline]
    pub fn class(self) -> Class {
        ChunkPlan::first_class(self.words())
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
        (self.value_at() + self.kept_bytes()).div_ceil(WORD_BYTES)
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
    pub fn value_bytes(self) -> usize {
        if self.is_long() {
            LONG_VALUE_BYTES.get(self.0[1]) as usize
        } else {
            SHORT_VALUE_BYTES.get(self.0[0]) as usize
        }
    }

    #[inline]
    pub fn key_bytes(self) -> usize {
        KEY_BYTES.get(self.0[0]) as usize
    }

    #[inline]
    pub fn is_stub(self) -> bool {
        self.is_long() && IS_STUB.get(self.0[1]) != 0
    }

    #[inline]
    fn has_pointer(self) -> bool {
        self.is_long() && HAS_POINTER.get(self.0[1]) != 0
    }

    /// How much of the value is in memory.
    #[inline]
    fn kept_bytes(self) -> usize {
        if self.is_stub() { 0 } else { self.value_bytes() }
    }

    #[inline]
    fn flags_at(self) -> usize {
        FIXED_BYTES + usize::from(self.is_long()) * OPTIONAL_FIELD_BYTES
    }

    #[inline]
    fn cas_at(self) -> usize {
        self.flags_at() + HAS_FLAGS.get(self.0[0]) as usize * OPTIONAL_FIELD_BYTES
    }

    #[inline]
    fn pointer_at(self) -> usize {
        self.cas_at() + HAS_CAS.get(self.0[0]) as usize * size_of::<u64>()
    }

    #[inline]
    fn key_at(self) -> usize {
        self.pointer_at() + usize::from(self.has_pointer()) * POINTER_BYTES
    }

    #[inline]
    pub fn value_at(self) -> usize {
        self.key_at() + self.key_bytes()
    }
}

/// A private buffer for one item, on its way into or out of the mapping.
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
        header: ItemHeader,
    ) -> Option<&[u8]> {
        chunk::read(memory, first_chunk, self.reserve(header.value_at().div_ceil(WORD_BYTES)))?;
        Some(self.key(header))
    }

    /// Copies a whole item, and returns its key.
    #[inline(always)]
    pub fn load(
        &mut self,
        memory: Memory,
        first_chunk: Offset,
        header: ItemHeader,
    ) -> Option<&[u8]> {
        chunk::read(memory, first_chunk, self.reserve(header.words()))?;
        Some(self.key(header))
    }

    /// Copies the end of a value from these chunks, and leaves what [`Self::load_key`] has copied.
    pub fn load_rest(
        &mut self,
        memory: Memory,
        header: ItemHeader,
        (chunk, bytes): (Option<Offset>, usize),
    ) -> Option<()> {
        let start = header.value_at().div_ceil(WORD_BYTES);
        chunk::read_pieces(
            memory,
            chunk,
            &mut self.reserve(start + bytes.div_ceil(WORD_BYTES))[start..],
        )
    }

    /// What [`Self::load_rest`] has copied.
    pub fn rest(&self, header: ItemHeader, bytes: usize) -> &[u8] {
        &self.words[header.value_at().div_ceil(WORD_BYTES)..].as_flattened()[..bytes]
    }

    /// Copies an item that takes one chunk and has this key and its value, or else gives `None`.
    #[inline(always)]
    pub fn load_small(
        &mut self,
        memory: Memory,
        chunk: Offset,
        key: &[u8],
        max_bytes: usize,
    ) -> Option<ItemHeader> {
        let first_words = memory.try_words(chunk, 2)?;
        let header = ItemHeader([first_words[0].load(Relaxed), first_words[1].load(Relaxed)]);
        // A piece of a longer item starts with a byte that is no key's length.
        if header.key_bytes() != key.len() || header.bytes() > max_bytes || header.is_stub() {
            return None;
        }
        match (memory.try_words(chunk, LINE_WORDS), self.words.first_chunk_mut::<LINE_WORDS>()) {
            // A fixed number of words needs no loop.
            (Some(line), Some(out)) if header.words() <= LINE_WORDS => load_words(line, out),
            _ => load_words(memory.try_words(chunk, header.words())?, self.reserve(header.words())),
        }
        are_equal(self.key(header), key).then_some(header)
    }

    /// The summary of the item that was last copied or composed.
    #[inline]
    pub fn summary(&self, header: ItemHeader, stores_cas: u64, recency: Recency) -> Summary {
        let Attributes { flags, expires, state, cas } = self.attributes(header);
        Summary {
            flags,
            expires,
            state,
            cas: cas.unwrap_or(stores_cas),
            value_bytes: header.value_bytes(),
            stored_bytes: header.bytes(),
            is_on_flash: header.is_stub(),
            recency,
        }
    }

    #[inline]
    pub fn attributes(&self, header: ItemHeader) -> Attributes {
        let bytes = self.words.as_flattened();
        let flags = bytes[header.flags_at()..header.cas_at()].first_chunk();
        let clients_cas = bytes[header.cas_at()..header.pointer_at()].first_chunk();
        Attributes {
            flags: flags.copied().map_or(0, u32::from_le_bytes),
            expires: header.expires(),
            state: header.state(),
            cas: clients_cas.copied().map(u64::from_le_bytes),
        }
    }

    /// The value of the item that [`Self::load`] copied.
    #[inline]
    pub fn value(&self, header: ItemHeader) -> &[u8] {
        &self.words.as_flattened()[header.value_at()..][..header.kept_bytes()]
    }

    /// Lays out a new item whose value is the two `parts` joined. The key must
    /// be 1 to 250 bytes long, and the value at most [`MAX_VALUE_BYTES`].
    #[inline]
    pub fn compose(
        &mut self,
        key: &[u8],
        parts: [&[u8]; 2],
        attributes: Attributes,
        sequence: u64,
    ) -> ItemHeader {
        let header = ItemHeader::new(key, parts[0].len() + parts[1].len(), attributes, sequence);
        self.lay_out(header, header.words(), key, parts, attributes);
        header
    }

    /// The same, but the *body* of a value that is longer than a page stays where it is, to be copied
    /// only once.
    #[inline]
    pub fn compose_around<'v>(
        &mut self,
        key: &[u8],
        value: &'v [u8],
        attributes: Attributes,
        sequence: u64,
    ) -> Composed<'v> {
        let header = ItemHeader::new(key, value.len(), attributes, sequence);
        self.lay_out_around(header, key, value, attributes)
    }

    /// The same for an item whose value has a copy on flash.
    pub fn compose_with_pointer<'v>(
        &mut self,
        key: &[u8],
        (kept, pointer): (Kept<'v>, Pointer),
        attributes: Attributes,
        sequence: u64,
    ) -> Composed<'v> {
        let plain = ItemHeader::new(key, 0, attributes, sequence);
        let (header, value) = match kept {
            Kept::Value(value) => (plain.with_pointer(value.len(), false), value),
            Kept::Length(bytes) => (plain.with_pointer(bytes, true), &[][..]),
        };
        let composed = self.lay_out_around(header, key, value, attributes);
        pointer.write(&mut self.words.as_flattened_mut()[header.pointer_at()..header.key_at()]);
        composed
    }

    #[inline]
    fn lay_out_around<'v>(
        &mut self,
        header: ItemHeader,
        key: &[u8],
        value: &'v [u8],
        attributes: Attributes,
    ) -> Composed<'v> {
        let to_next_word = header.value_at().next_multiple_of(WORD_BYTES) - header.value_at();
        let (front, rest) =
            value.split_at(if value.len() > PAGE_BYTES { to_next_word } else { value.len() });
        let (body, back) = rest.as_chunks();
        self.lay_out(header, header.words() - body.len(), key, [front, back], attributes);
        Composed { header, body }
    }

    #[inline]
    fn lay_out(
        &mut self,
        header: ItemHeader,
        words: usize,
        key: &[u8],
        parts: [&[u8]; 2],
        Attributes { flags, cas, .. }: Attributes,
    ) {
        let words = self.reserve(words);
        words[words.len() - 1] = Word::default();
        words[..2].copy_from_slice(&header.0.map(u64::to_le_bytes));
        let bytes = words.as_flattened_mut();
        if flags != 0 {
            bytes[header.flags_at()..][..OPTIONAL_FIELD_BYTES]
                .copy_from_slice(&flags.to_le_bytes());
        }
        if let Some(cas) = cas {
            bytes[header.cas_at()..header.pointer_at()].copy_from_slice(&cas.to_le_bytes());
        }
        let mut at = header.key_at();
        for part in [key, parts[0], parts[1]] {
            bytes[at..][..part.len()].copy_from_slice(part);
            at += part.len();
        }
    }

    /// Takes the first of a run of composed items, as if it had just been composed here.
    pub fn take_first(&mut self, items: &mut &[Word]) -> Option<ItemHeader> {
        let header = ItemHeader(items.first_chunk()?.map(u64::from_le_bytes));
        self.reserve(header.words()).copy_from_slice(items.split_off(..header.words())?);
        Some(header)
    }

    /// The words of the item that was last composed. If it fits one chunk, they are all in the first part.
    #[inline]
    pub fn words<'a>(&'a self, Composed { header, body }: Composed<'a>) -> [&'a [Word]; 3] {
        let own = &self.words[..header.words() - body.len()];
        let (front, back) = own.split_at(if body.is_empty() {
            own.len()
        } else {
            header.value_at().div_ceil(WORD_BYTES)
        });
        [front, body, back]
    }

    /// Frees the buffer if an unusually large item has grown it.
    pub fn trim(&mut self) {
        self.trim_to(Self::KEEP_WORDS * WORD_BYTES);
    }

    #[inline]
    pub fn trim_to(&mut self, max_bytes: usize) {
        if self.words.len() * WORD_BYTES > max_bytes {
            self.words = Vec::new();
        }
    }

    #[inline]
    pub fn key(&self, header: ItemHeader) -> &[u8] {
        &self.words.as_flattened()[header.key_at()..header.value_at()]
    }

    #[inline]
    fn reserve(&mut self, words: usize) -> &mut [Word] {
        if self.words.len() < words {
            self.words.resize(words, Word::default());
        }
        &mut self.words[..words]
    }
}

/// For keys of one length. Most are too short to be worth a call.
#[inline(always)]
fn are_equal(first: &[u8], second: &[u8]) -> bool {
    let (Some(first_end), Some(second_end)) = (first.last_chunk::<8>(), second.last_chunk::<8>())
    else {
        return first == second;
    };
    let words = first.as_chunks::<8>().0.iter().zip(second.as_chunks::<8>().0);
    first_end == second_end && words.into_iter().all(|(first, second)| first == second)
}
