//! Named bit fields of a 64-bit word.

/// A bit field: its position and width in a word.
#[derive(Clone, Copy)]
pub struct Bits {
    shift: u32,
    width: u32,
}

impl Bits {
    pub const fn lowest(width: u32) -> Self {
        Self { shift: 0, width }
    }

    /// The field just above this one. It fails to compile if the word is full.
    pub const fn then(self, width: u32) -> Self {
        let shift = self.shift + self.width;
        assert!(shift + width <= u64::BITS);
        Self { shift, width }
    }

    #[inline]
    pub const fn max(self) -> u64 {
        (1 << self.width) - 1
    }

    #[inline]
    pub const fn get(self, word: u64) -> u64 {
        (word >> self.shift) & self.max()
    }

    /// A word that holds the low bits of `value` in this field, and nothing else.
    #[inline]
    pub const fn of(self, value: u64) -> u64 {
        (value & self.max()) << self.shift
    }

    #[inline]
    pub const fn replace(self, word: u64, value: u64) -> u64 {
        (word & !self.of(u64::MAX)) | self.of(value)
    }
}
