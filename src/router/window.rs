//! Bounds one core's requests in flight, so that their replies do not all arrive at once.
//!
//! It grows by one for each windowful of replies, and a timeout halves it.

const MIN_SIZE: usize = 32;
/// The limit on the values in flight, whatever the window's size.
const MAX_BYTES: usize = 64 << 20;

/// The requests in flight, and the bytes that they hold.
#[derive(Clone, Copy, Default)]
pub struct Load {
    pub requests: usize,
    pub bytes: usize,
}

/// A limit on the load that adapts as TCP's congestion window does.
pub struct Window {
    size: usize,
    min_size: usize,
    max_size: usize,
    replies_since_growth: usize,
    load: Load,
}

impl Window {
    pub fn new(max_size: usize, is_fixed: bool) -> Self {
        let min_size = if is_fixed { max_size } else { MIN_SIZE.min(max_size) };
        let size = (max_size / 4).max(min_size);
        Self { size, min_size, max_size, replies_since_growth: 0, load: Load::default() }
    }

    pub fn size(&self) -> usize {
        self.size
    }

    #[inline]
    pub fn has_room(&self) -> bool {
        self.load.requests < self.size && self.load.bytes < MAX_BYTES
    }

    #[inline]
    pub fn admit(&mut self, bytes: usize) {
        self.load = Load { requests: self.load.requests + 1, bytes: self.load.bytes + bytes };
    }

    /// Room is freed only once a turn, so that it goes to the clients that have been waiting.
    pub fn recount(&mut self, load: Load) {
        self.load = load;
    }

    #[inline]
    pub fn grow(&mut self) {
        self.replies_since_growth += 1;
        if self.replies_since_growth >= self.size {
            (self.size, self.replies_since_growth) = (self.max_size.min(self.size + 1), 0);
        }
    }

    pub fn shrink(&mut self) {
        self.size = (self.size / 2).max(self.min_size);
    }
}
