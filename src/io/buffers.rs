//! Reusable buffers, so that serving allocates nothing and an idle
//! connection holds nothing.

use bytes::Bytes;

pub const MAX_POOLED_BYTES: usize = 8 << 20;
/// How many of the latest buffers are searched for one that fits.
const SEARCH_DEPTH: usize = 16;
/// A larger free buffer is shed even if it was taken lately, or a trickle of small requests would keep it.
const MAX_LASTING_BYTES: usize = 256 << 10;

/// One core's free buffers.
pub struct BufferPool<T = u8> {
    /// A stack, so that the buffer taken is the one most likely to be cached.
    free: Vec<Vec<T>>,
    /// Buffers that others may still be reading.
    shared: Vec<Bytes>,
    pooled_bytes: usize,
    max_bytes: usize,
    /// How many at the bottom have not been taken since the last shedding.
    unused: usize,
}

impl<T> Default for BufferPool<T> {
    fn default() -> Self {
        Self::new(MAX_POOLED_BYTES)
    }
}

impl<T> BufferPool<T> {
    pub fn new(max_bytes: usize) -> Self {
        Self { free: Vec::new(), shared: Vec::new(), pooled_bytes: 0, max_bytes, unused: 0 }
    }

    /// An empty buffer.
    #[inline]
    pub fn take(&mut self) -> Vec<T> {
        let buffer = self.free.pop().unwrap_or_default();
        self.pooled_bytes -= room_in(&buffer);
        self.unused = self.unused.min(self.free.len());
        buffer
    }

    /// Gives `buffer` some room if it has none.
    #[inline]
    pub fn ensure_allocated(&mut self, buffer: &mut Vec<T>) {
        if buffer.capacity() == 0 {
            *buffer = self.take();
        }
    }

    #[inline]
    pub fn give_back(&mut self, mut buffer: Vec<T>) {
        let bytes = room_in(&buffer);
        if bytes > 0 && self.pooled_bytes + bytes <= self.max_bytes {
            buffer.clear();
            self.pooled_bytes += bytes;
            self.free.push(buffer);
        }
    }

    /// Frees the large ones, and those that have not been taken since the last call.
    pub fn shed(&mut self) {
        self.shared.clear();
        self.free.drain(..self.unused);
        self.free.retain(|buffer| room_in(buffer) <= MAX_LASTING_BYTES);
        self.pooled_bytes = self.free.iter().map(room_in).sum();
        self.unused = self.free.len();
    }
}

impl BufferPool {
    /// An empty buffer with room for so many bytes, and for at most twice as many.
    pub fn take_fitting(&mut self, bytes: usize) -> Vec<u8> {
        let returned = self.shared.extract_if(.., |buffer| buffer.is_unique());
        // Clearing the `Bytes` would free its memory.
        self.free.extend(returned.map(Vec::from).map(|mut buffer| {
            buffer.clear();
            buffer
        }));
        let fits =
            |buffer: &Vec<u8>| (bytes..=bytes.saturating_mul(2)).contains(&buffer.capacity());
        let Some(depth) = self.free.iter().rev().take(SEARCH_DEPTH).position(fits) else {
            // A little more, so that it also fits the next value of about this size.
            return Vec::with_capacity(bytes + bytes / 64);
        };
        let top = self.free.len() - 1;
        self.free.swap(top - depth, top);
        self.take()
    }

    /// Takes back a buffer that was made from a `Vec` with this much room. It is reused once nobody
    /// else has a part of it.
    pub fn give_back_shared(&mut self, buffer: Bytes, room: usize) {
        if self.pooled_bytes + room <= self.max_bytes {
            self.pooled_bytes += room;
            self.shared.push(buffer);
        }
    }
}

/// In bytes.
#[inline]
fn room_in<T>(buffer: &Vec<T>) -> usize {
    buffer.capacity() * size_of::<T>()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_shared_buffer_is_reused_only_once_its_parts_are_gone() {
        let mut pool = BufferPool::default();
        let mut buffer = pool.take_fitting(1000);
        buffer.resize(1000, 1);
        let (address, room, shared) = (buffer.as_ptr(), buffer.capacity(), Bytes::from(buffer));
        let part = shared.slice(10..20);
        pool.give_back_shared(shared, room);
        let other = pool.take_fitting(1000);
        assert_ne!(other.as_ptr(), address);
        drop(part);
        let buffer = pool.take_fitting(1000);
        assert_eq!((buffer.as_ptr(), buffer.len(), pool.pooled_bytes), (address, 0, 0));
    }

    #[test]
    fn a_pool_sheds_only_large_buffers_and_those_that_it_has_done_without() {
        let mut pool = BufferPool::<u8>::default();
        [30, 20, 10].into_iter().for_each(|bytes| pool.give_back(Vec::with_capacity(bytes)));
        pool.give_back(Vec::with_capacity(MAX_LASTING_BYTES + 1));
        pool.shed();
        assert_eq!(pool.pooled_bytes, 60);

        let in_use = [pool.take(), pool.take()];
        in_use.into_iter().for_each(|buffer| pool.give_back(buffer));
        pool.shed();
        assert_eq!(pool.pooled_bytes, 30);

        pool.shed();
        assert_eq!((pool.pooled_bytes, pool.take().capacity()), (0, 0));
    }
}
