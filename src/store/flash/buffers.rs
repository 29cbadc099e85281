//! A shard's spare buffers for transfers. A fresh one would be cleared, and cost its page faults.

use std::mem;
use std::sync::Arc;

use bytes::Bytes;
use crossbeam::queue::SegQueue;

use crate::base::transfer::{BLOCK_BYTES, BlockBuffer};

/// Any core may drop a [`Loan`], which sends its buffer back here.
pub struct Buffers {
    spare: Vec<BlockBuffer>,
    spare_bytes: usize,
    max_spare_bytes: usize,
    /// Bounded by the budget for the replies that held them.
    returned: Arc<SegQueue<BlockBuffer>>,
    is_in_use: bool,
}

struct Loan {
    buffer: BlockBuffer,
    home: Arc<SegQueue<BlockBuffer>>,
}

/// Few sizes are made, so that a spare buffer is likely to fit. A short record may cross a block.
pub fn capacity_for(bytes: usize) -> usize {
    bytes.next_multiple_of((bytes.next_power_of_two() / 8).max(2 * BLOCK_BYTES))
}

impl Buffers {
    pub fn new(max_spare_bytes: usize) -> Self {
        let (spare, spare_bytes, returned, is_in_use) = Default::default();
        Self { spare, spare_bytes, max_spare_bytes, returned, is_in_use }
    }

    /// It holds anything.
    pub fn take(&mut self, bytes: usize) -> BlockBuffer {
        self.collect_returned();
        self.is_in_use = true;
        let capacity = capacity_for(bytes);
        let mut buffer = match self.spare.iter().rposition(|it| it.capacity() == capacity) {
            Some(index) => {
                self.spare_bytes -= capacity;
                self.spare.remove(index)
            }
            None => BlockBuffer::with_capacity(capacity),
        };
        buffer.resize(bytes);
        buffer
    }

    /// If there are too many, the one that has lain here longest goes.
    pub fn give_back(&mut self, buffer: BlockBuffer) {
        self.spare_bytes += buffer.capacity();
        self.spare.push(buffer);
        while self.spare_bytes > self.max_spare_bytes {
            self.spare_bytes -= self.spare.remove(0).capacity();
        }
    }

    pub fn lend(&self, buffer: BlockBuffer) -> Bytes {
        Bytes::from_owner(Loan { buffer, home: Arc::clone(&self.returned) })
    }

    /// Frees them all, if none has been taken since the last call.
    pub fn shed(&mut self) {
        self.collect_returned();
        if !mem::take(&mut self.is_in_use) {
            (self.spare, self.spare_bytes) = Default::default();
        }
    }

    fn collect_returned(&mut self) {
        while let Some(buffer) = self.returned.pop() {
            self.give_back(buffer);
        }
    }
}

impl AsRef<[u8]> for Loan {
    fn as_ref(&self) -> &[u8] {
        &self.buffer
    }
}

impl Drop for Loan {
    fn drop(&mut self) {
        self.home.push(mem::take(&mut self.buffer));
    }
}
