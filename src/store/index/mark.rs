//! What a slot remembers of its item's use.
//!
//! The time of the last access has twelve bits, which count seconds and wrap
//! in about an hour. The patrol comes by sooner than that, and changes an old
//! time to a coarse one that lasts for weeks.

use crate::store::bits::Bits;
use crate::store::time::UnixTime;

/// Recent hits, which eviction wears down.
const HEAT: Bits = Bits::lowest(2);
const FETCHED: Bits = HEAT.then(1);
const IS_COARSE: Bits = FETCHED.then(1);
const TIME: Bits = IS_COARSE.then(12);

const COARSE_SECONDS: u64 = 1 << 11;
/// Past half of its range, a time is made coarse, or kept from ageing further.
const OLD: u64 = TIME.max() / 2;
/// Another core's clock may be this far ahead.
const SKEW: u64 = 8;
/// As in memcached, a hit leaves a time as recent as this alone.
const REFRESH_SECONDS: u64 = 60;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Mark(pub(super) u64);

impl Mark {
    pub(super) const BITS: u32 = 16;

    #[inline]
    pub fn new(now: UnixTime) -> Self {
        Self(TIME.of(now.0.into()))
    }

    /// Whether the item has been read since it was written.
    #[inline]
    pub fn was_fetched(self) -> bool {
        FETCHED.get(self.0) != 0
    }

    #[inline]
    pub fn idle_seconds(self, now: UnixTime) -> u32 {
        (self.idle_units(now) * self.unit_seconds()) as u32
    }

    #[inline]
    pub(crate) fn is_cold(self) -> bool {
        HEAT.get(self.0) == 0
    }

    /// Unchanged for an item that is hot, so that its line is not written.
    #[inline]
    pub(crate) fn after_hit(self, now: UnixTime) -> Self {
        let hottest = HEAT.of(HEAT.max()) | FETCHED.of(1);
        if TIME.replace(self.0, 0) == hottest && self.idle_units(now) < REFRESH_SECONDS {
            return self;
        }
        Self(Self::new(now).0 | FETCHED.of(1) | HEAT.of(HEAT.max().min(HEAT.get(self.0) + 1)))
    }

    /// The key keeps its heat, and gets some: its chunk may be just ahead of the hand.
    #[inline]
    pub(crate) fn after_write(self, now: UnixTime) -> Self {
        Self(Self::new(now).0 | HEAT.of(HEAT.get(self.0).max(1)))
    }

    pub(crate) fn warmed(self) -> Self {
        Self(HEAT.replace(self.0, HEAT.get(self.0).max(1)))
    }

    pub(crate) fn cooler(self) -> Self {
        Self(HEAT.replace(self.0, HEAT.get(self.0).saturating_sub(1)))
    }

    /// The same, in a form that will not wrap before the next patrol.
    pub(crate) fn aged(self, now: UnixTime) -> Self {
        if self.idle_units(now) <= OLD {
            return self;
        }
        let idle_seconds = u64::from(self.idle_seconds(now)).min(OLD * COARSE_SECONDS);
        let time = u64::from(now.0).saturating_sub(idle_seconds) / COARSE_SECONDS;
        Self(TIME.replace(self.0, time) | IS_COARSE.of(1))
    }

    #[inline]
    fn unit_seconds(self) -> u64 {
        if IS_COARSE.get(self.0) == 0 { 1 } else { COARSE_SECONDS }
    }

    #[inline]
    fn idle_units(self, now: UnixTime) -> u64 {
        let now = u64::from(now.0) >> self.unit_seconds().trailing_zeros();
        ((now + SKEW).wrapping_sub(TIME.get(self.0)) & TIME.max()).saturating_sub(SKEW)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_idle_time_is_exact_at_first_and_then_coarse_for_weeks() {
        let start = 1_800_000_123;
        let mut mark = Mark::new(UnixTime(start));
        assert_eq!(mark.idle_seconds(UnixTime(start - 1)), 0);
        for idle in (0..200 * 86_400).step_by(1200) {
            mark = mark.aged(UnixTime(start + idle));
            let reported = mark.idle_seconds(UnixTime(start + idle));
            let tolerance = if idle < 2000 { 0 } else { COARSE_SECONDS as u32 };
            let expected = idle.min((OLD * COARSE_SECONDS) as u32);
            assert!(reported.abs_diff(expected) <= tolerance, "{reported} for {idle}");
        }
    }
}
