//! Turns an owner's large reply into a segment, which reaches the socket with no further copy.

use std::mem;
use std::sync::Arc;

use bytes::Bytes;
use crossbeam::queue::ArrayQueue;

use crate::base::output::Segment;

const MIN_SEGMENT_BYTES: usize = 256 << 10;
const SPARE_BUFFERS: usize = 4;

/// One owner's spare buffers. A segment's buffer comes back here once it is sent, because a fresh one
/// of that size would cost a page fault for every 4 KB.
pub struct Segments {
    spare: Arc<ArrayQueue<Vec<u8>>>,
    max_buffer_bytes: usize,
}

struct LentBuffer {
    buffer: Vec<u8>,
    home: Arc<ArrayQueue<Vec<u8>>>,
}

impl Segments {
    pub fn new(max_buffer_bytes: usize) -> Self {
        Self { spare: Arc::new(ArrayQueue::new(SPARE_BUFFERS)), max_buffer_bytes }
    }

    /// Takes the reply that begins at `start` off the end of `replies`, if it is large. It keeps the
    /// buffer, and the replies before it are copied to another, so those must be few.
    #[inline]
    pub fn split_off(&self, replies: &mut Vec<u8>, start: usize) -> Option<Segment> {
        if replies.len() - start < MIN_SEGMENT_BYTES || start > MIN_SEGMENT_BYTES / 4 {
            return None;
        }
        let buffer = mem::replace(replies, self.spare.pop().unwrap_or_default());
        replies.extend_from_slice(&buffer[..start]);
        let segment = if buffer.capacity() <= self.max_buffer_bytes {
            Bytes::from_owner(LentBuffer { buffer, home: Arc::clone(&self.spare) })
        } else {
            Bytes::from(buffer)
        };
        Some(Segment { position: 0, bytes: segment.slice(start..) })
    }

    pub fn shed(&self) {
        while self.spare.pop().is_some() {}
    }
}

impl AsRef<[u8]> for LentBuffer {
    fn as_ref(&self) -> &[u8] {
        &self.buffer
    }
}

impl Drop for LentBuffer {
    fn drop(&mut self) {
        self.buffer.clear();
        let _ = self.home.push(mem::take(&mut self.buffer));
    }
}
