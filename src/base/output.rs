//! The bytes of one send, which need not lie together.

use std::mem;

use bytes::Bytes;

/// Below this size, copying a value costs less than sharing its buffer.
pub const MIN_SHARED_BYTES: usize = 32 << 10;

/// A buffer to which more can be appended, and segments that are sent from where they lie.
///
/// Most outputs are only the buffer.
#[derive(Debug, Default)]
pub struct Output {
    pub buffer: Vec<u8>,
    /// In order.
    segments: Vec<Segment>,
    segment_bytes: usize,
    is_pinned: bool,
}

/// Bytes that belong at a position in some buffer, and have not been copied there.
#[derive(Clone, Debug)]
pub struct Segment {
    pub position: usize,
    pub bytes: Bytes,
}

/// The buffer that is being parsed, if its large values may be kept without a copy.
#[derive(Clone, Default)]
pub struct SharedBuffer(pub Option<Bytes>);

impl SharedBuffer {
    /// `None` unless the value is large, and lies in this buffer.
    #[inline]
    pub fn share(&self, value: &[u8]) -> Option<Bytes> {
        let buffer = self.0.as_ref().filter(|_| value.len() >= MIN_SHARED_BYTES)?;
        buffer.as_ptr_range().contains(&value.as_ptr()).then(|| buffer.slice_ref(value))
    }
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

    #[inline]
    pub fn has_segments(&self) -> bool {
        !self.segments.is_empty()
    }

    /// The position must not be before that of any earlier segment.
    pub fn insert(&mut self, segment: Segment) {
        self.segment_bytes += segment.bytes.len();
        self.segments.push(segment);
    }

    /// The same for bytes that pin the cache's memory. Whoever holds such an output must send it or
    /// [unpin](Self::unpin) it within the turn.
    pub fn insert_pinned(&mut self, segment: Segment) {
        self.is_pinned = true;
        self.insert(segment);
    }

    /// Appends it without a copy.
    pub fn push_segment(&mut self, bytes: Bytes) {
        self.insert(Segment { position: self.buffer.len(), bytes });
    }

    /// If it pins memory, replaces it by a copy of what is left after `sent` bytes. Returns how many
    /// of its bytes now count as sent.
    #[inline]
    pub fn unpin(&mut self, sent: usize) -> usize {
        if !self.is_pinned {
            return sent;
        }
        *self = Vec::from_iter(self.slices_from(sent)).concat().into();
        0
    }

    /// Drops all its bytes, and keeps the buffer's room.
    pub fn clear(&mut self) {
        *self = mem::take(&mut self.buffer).into();
        self.buffer.clear();
    }

    /// None is empty.
    pub fn slices(&self) -> impl Iterator<Item = &[u8]> {
        self.slices_from(0)
    }

    pub fn slices_from(&self, mut skipped: usize) -> impl Iterator<Item = &[u8]> {
        let (mut start, last) = (0, self.segments.last().map_or(0, |segment| segment.position));
        let pairs = self.segments.iter().flat_map(move |Segment { position, bytes }| {
            [&self.buffer[mem::replace(&mut start, *position)..*position], &bytes[..]]
        });
        pairs.chain([&self.buffer[last..]]).filter_map(move |slice| {
            let rest = slice.get(skipped..).filter(|rest| !rest.is_empty());
            skipped = skipped.saturating_sub(slice.len());
            rest
        })
    }

    /// The longest run of bytes that starts at this position.
    #[inline]
    pub fn slice_at(&self, position: usize) -> &[u8] {
        if self.has_segments() {
            return self.slices_from(position).next().unwrap_or_default();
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
        let is_pinned = self.is_pinned || last.is_pinned;
        let mut rest = Self { is_pinned, ..Self::default() };
        let mut push = |part: Bytes| {
            let skipped = sent.min(part.len());
            sent -= skipped;
            if skipped < part.len() {
                rest.push_segment(part.slice(skipped..));
            }
        };
        let (buffer, mut start) = (Bytes::from(self.buffer), 0);
        for Segment { position, bytes } in self.segments {
            push(buffer.slice(mem::replace(&mut start, position)..position));
            push(bytes);
        }
        push(buffer.slice(start..));
        rest.buffer = last.buffer;
        last.segments.into_iter().for_each(|segment| rest.insert(segment));
        rest
    }

    /// Copies only if there are segments.
    #[inline]
    pub fn into_vec(self) -> Vec<u8> {
        if self.has_segments() { Vec::from_iter(self.slices()).concat() } else { self.buffer }
    }
}

impl From<Vec<u8>> for Output {
    #[inline]
    fn from(buffer: Vec<u8>) -> Self {
        Self { buffer, ..Self::default() }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn abcdefg() -> Output {
        let mut output = Output::from(b"beg".to_vec());
        for (position, bytes) in [(0, "a"), (1, "c"), (1, "d"), (2, "f")] {
            output.insert_pinned(Segment { position, bytes: bytes.into() });
        }
        output
    }

    #[test]
    fn the_rest_of_an_output_is_the_same_wherever_it_is_cut() {
        for sent in 0..=7 {
            let (rest, mut unpinned) = (&b"abcdefg"[sent..], abcdefg());
            assert_eq!(abcdefg().rest_and(sent, abcdefg()).into_vec(), [rest, b"abcdefg"].concat());
            assert_eq!(abcdefg().slice_at(sent), &rest[..rest.len().min(1)]);
            assert_eq!((unpinned.unpin(sent), &unpinned.buffer[..]), (0, rest));
            assert!(!unpinned.has_segments());
        }
    }
}
