//! A number of bytes that all cores draw on, a slice at a time, so that most turns touch no shared line.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use crossbeam::utils::CachePadded;

/// Bytes that go to whoever asks first.
pub struct Share {
    drawn: CachePadded<AtomicUsize>,
    max_bytes: usize,
    /// What a core draws beyond its need. All cores' slices come to a quarter of the share.
    slice_bytes: usize,
}

/// What one core has drawn from a [`Share`], and how much of that its connections use.
pub struct Credit {
    share: &'static Share,
    drawn: usize,
    used: usize,
}

impl Share {
    pub fn new(max_bytes: usize, cores: usize) -> Self {
        Self { drawn: CachePadded::default(), max_bytes, slice_bytes: max_bytes / 4 / cores.max(1) }
    }
}

impl Credit {
    pub fn new(share: &'static Share) -> Self {
        Self { share, drawn: 0, used: 0 }
    }

    /// Raises a connection's `claim` to at least `bytes`, if the share has room.
    #[inline]
    pub fn try_raise(&mut self, claim: &mut usize, bytes: usize) -> bool {
        let more = bytes.saturating_sub(*claim);
        let missing = (self.used + more).saturating_sub(self.drawn);
        let has_room = missing == 0 || self.draw(missing);
        if has_room {
            (self.used, *claim) = (self.used + more, *claim + more);
        }
        has_room
    }

    /// Makes `claim` what the connection already holds, even if that overdraws the share.
    #[inline]
    pub fn set(&mut self, claim: &mut usize, bytes: usize) {
        (self.used, *claim) = (self.used - *claim + bytes, bytes);
        if self.used > self.drawn {
            self.share.drawn.fetch_add(self.used - self.drawn, Relaxed);
            self.drawn = self.used;
        }
    }

    /// How far all cores together have overdrawn the share.
    #[inline]
    pub fn overdrawn_bytes(&self) -> usize {
        self.share.drawn.load(Relaxed).saturating_sub(self.share.max_bytes)
    }

    #[inline]
    pub fn return_spare(&mut self) {
        let spare = (self.drawn - self.used).saturating_sub(self.share.slice_bytes);
        if spare > 0 {
            self.share.drawn.fetch_sub(spare, Relaxed);
            self.drawn -= spare;
        }
    }

    fn draw(&mut self, bytes: usize) -> bool {
        let Share { drawn, max_bytes, slice_bytes } = self.share;
        let after = |before: usize| (before + bytes + slice_bytes).min(*max_bytes);
        let outcome = drawn.fetch_update(Relaxed, Relaxed, |before| {
            (before + bytes <= *max_bytes).then(|| after(before))
        });
        outcome.map(|before| self.drawn += after(before) - before).is_ok()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_one_core_gives_back_another_can_take() {
        let share = Box::leak(Box::new(Share::new(800, 2)));
        let (mut first, mut second) = (Credit::new(share), Credit::new(share));
        let (mut early, mut late) = (0, 0);
        assert!(first.try_raise(&mut early, 600) && !second.try_raise(&mut late, 101));
        second.set(&mut late, 300);
        assert_eq!(first.overdrawn_bytes(), 200);
        first.set(&mut early, 0);
        first.return_spare();
        assert!(second.try_raise(&mut late, 700) && !second.try_raise(&mut late, 701));
    }
}
