//! The Internet checksum. It comes out the same in either byte order, so words are added as the CPU
//! loads them.

/// A ones' complement sum of less than 16 GB.
#[derive(Clone, Copy, Default)]
pub struct Sum(u64);

impl Sum {
    /// Only the last bytes of a sum may be odd in number.
    #[inline]
    pub fn with(self, bytes: &[u8]) -> Self {
        let (words, rest) = bytes.as_chunks();
        let last = match *rest {
            [first] => [first, 0, 0, 0],
            [first, second] => [first, second, 0, 0],
            [first, second, third] => [first, second, third, 0],
            _ => [0; 4],
        };
        let value = |word: &[u8; 4]| u64::from(u32::from_ne_bytes(*word));
        Self(self.0 + words.iter().map(value).sum::<u64>() + value(&last))
    }

    /// The sum in 16 bits, as they go on the wire.
    #[inline]
    pub fn folded(self) -> [u8; 2] {
        let (sum, carry) = (self.0 as u32).overflowing_add((self.0 >> 32) as u32);
        let sum = sum + u32::from(carry);
        let (sum, carry) = (sum as u16).overflowing_add((sum >> 16) as u16);
        (sum + u16::from(carry)).to_ne_bytes()
    }

    /// The field that makes the sum right.
    #[inline]
    pub fn checksum(self) -> [u8; 2] {
        self.folded().map(|byte| !byte)
    }

    /// Whether bytes that include their checksum are intact.
    #[inline]
    pub fn is_right(self) -> bool {
        self.folded() == [0xff; 2]
    }
}
