//! The size classes of chunks.

use crate::store::format::mapping::WORD_BYTES;

/// Small, so that every class of many shards fits in a small cache.
pub const PAGE_BYTES: usize = 16 << 10;
pub const PAGE_WORDS: usize = PAGE_BYTES / WORD_BYTES;

const SMALLEST_WORDS: usize = 3;
const GROWTH_PERCENT: usize = 107;
const ROUNDING_PERCENT: usize = 9;

/// One growth step up, then widened to use up the end of the page.
const fn next_size(words: usize) -> usize {
    let grown = (words * GROWTH_PERCENT + ROUNDING_PERCENT) / 100;
    let at_least = if grown > words { grown } else { words + 1 };
    PAGE_WORDS / (PAGE_WORDS / at_least)
}

pub const CLASS_COUNT: usize = {
    let (mut count, mut words) = (1, SMALLEST_WORDS);
    while words < PAGE_WORDS {
        (count, words) = (count + 1, next_size(words));
    }
    count
};

// Tools made for memcached expect classes numbered from 1 to 63.
const _: () = assert!(CLASS_COUNT <= 63);

static CHUNK_WORDS: [u16; CLASS_COUNT] = {
    let mut sizes = [SMALLEST_WORDS as u16; CLASS_COUNT];
    let mut index = 1;
    while index < CLASS_COUNT {
        sizes[index] = next_size(sizes[index - 1] as usize) as u16;
        index += 1;
    }
    sizes
};

static CLASS_BY_WORDS: [u8; PAGE_WORDS + 1] = {
    let mut classes = [0; PAGE_WORDS + 1];
    let (mut words, mut class) = (0, 0);
    while words <= PAGE_WORDS {
        if words > CHUNK_WORDS[class] as usize {
            class += 1;
        }
        classes[words] = class as u8;
        words += 1;
    }
    classes
};

/// A size class: all its chunks have one size.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Class(u8);

impl Class {
    /// The class whose chunk is a whole page.
    pub const LARGEST: Self = Self(CLASS_COUNT as u8 - 1);

    pub fn all() -> impl Iterator<Item = Self> {
        (0..=Self::LARGEST.0).map(Self)
    }

    /// The smallest class that holds `words`, which must not exceed a page.
    #[inline]
    pub fn holding(words: usize) -> Self {
        Self(CLASS_BY_WORDS[words])
    }

    #[inline]
    pub fn from_index(index: u64) -> Self {
        Self(index as u8)
    }

    #[inline]
    pub fn index(self) -> usize {
        usize::from(self.0)
    }

    /// The class's number in `stats`, which counts from 1.
    pub fn number(self) -> usize {
        self.index() + 1
    }

    pub fn chunk_bytes(self) -> usize {
        self.chunk_words() * WORD_BYTES
    }

    pub fn next_smaller(self) -> Option<Self> {
        self.0.checked_sub(1).map(Self)
    }

    #[inline]
    pub fn chunk_words(self) -> usize {
        usize::from(CHUNK_WORDS[self.index()])
    }

    #[inline]
    pub fn chunks_per_page(self) -> usize {
        (PAGE_WORDS as u32 / self.chunk_words() as u32) as usize
    }
}
