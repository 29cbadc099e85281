//! The bytes of one send, which need not lie together.

use std::mem;

use bytes::Bytes;

/// Segments that are sent from where they lie, and then a buffer to which more can be appended.
///
/// Most outputs are only the buffer. A segment is dropped once the kernel is done with the send, so
/// whatever owns its memory can release that in its `Drop`.
#[derive(Default)]
pub struct Output {
    segments: Vec<Bytes>,
    segment_bytes: usize,
    pub buffer: Vec<u8>,
}

impl Output {
    #[inline]
    pub fn len(&self) -> usize {
        self.segment_bytes + self.buffer.len()
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Appends it without a copy.
    pub fn push_segment(&mut self, segment: Bytes) {
        self.segment_bytes = self.len() + segment.len();
        if !self.buffer.is_empty() {
            self.segments.push(mem::take(&mut self.buffer).into());
        }
        self.segments.push(segment);
    }

    pub fn slices(&self) -> impl Iterator<Item = &[u8]> {
        self.segments.iter().map(|segment| &segment[..]).chain([&self.buffer[..]])
    }

    /// The longest run of bytes that starts at this position.
    #[inline]
    pub fn slice_at(&self, mut position: usize) -> &[u8] {
        for segment in &self.segments {
            match position.checked_sub(segment.len()) {
                Some(later) => position = later,
                None => return &segment[position..],
            }
        }
        &self.buffer[position..]
    }

    /// The memory that it holds.
    #[inline]
    pub fn capacity(&self) -> usize {
        self.segment_bytes + self.buffer.capacity()
    }

    /// What is left after the first `sent` bytes, and then `last`. Nothing is copied.
    pub fn rest_and(self, mut sent: usize, last: Self) -> Self {
        let mut rest = Self::default();
        for part in self.segments.into_iter().chain([self.buffer.into()]).chain(last.segments) {
            let skipped = sent.min(part.len());
            sent -= skipped;
            if skipped < part.len() {
                rest.push_segment(part.slice(skipped..));
            }
        }
        rest.buffer = last.buffer;
        rest
    }

    /// Copies only if there are segments.
    #[inline]
    pub fn into_vec(self) -> Vec<u8> {
        if self.segments.is_empty() { self.buffer } else { Vec::from_iter(self.slices()).concat() }
    }
}

impl From<Vec<u8>> for Output {
    #[inline]
    fn from(buffer: Vec<u8>) -> Self {
        Self { buffer, ..Self::default() }
    }
}
