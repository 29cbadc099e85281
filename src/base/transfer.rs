//! One read or write of a file, as the store asks for it and a driver does it.

use std::ops::{Deref, DerefMut};

/// Direct I/O on any device works in multiples of this, from and to addresses that are too.
pub const BLOCK_BYTES: usize = 4096;

/// Which way the bytes of a [`Transfer`] go.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    Read,
    Write,
}

/// It covers the whole buffer, which goes to the driver and comes back with the outcome.
pub struct Transfer {
    /// Unique among one core's transfers that are under way.
    pub id: usize,
    pub direction: Direction,
    /// The file's number.
    pub file: usize,
    pub offset: u64,
    pub buffer: BlockBuffer,
}

/// Bytes on the heap that start at a block boundary. They never move, even when this does.
#[derive(Default)]
pub struct BlockBuffer {
    storage: Vec<u8>,
    start: usize,
    bytes: usize,
}

impl BlockBuffer {
    pub fn with_capacity(bytes: usize) -> Self {
        let storage = vec![0; bytes + BLOCK_BYTES];
        let start = storage.as_ptr().addr().wrapping_neg() % BLOCK_BYTES;
        Self { storage, start, bytes }
    }

    pub fn capacity(&self) -> usize {
        self.storage.len().saturating_sub(BLOCK_BYTES)
    }

    /// Up to its capacity. What it gains holds what it held before.
    pub fn resize(&mut self, bytes: usize) {
        self.bytes = bytes.min(self.capacity());
    }
}

impl Deref for BlockBuffer {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.storage[self.start..][..self.bytes]
    }
}

impl DerefMut for BlockBuffer {
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut self.storage[self.start..][..self.bytes]
    }
}
