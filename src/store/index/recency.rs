//! What a slot remembers of its item's use.
//!
//! The time of the last access has twelve bits, which count seconds and wrap in about an hour. The
//! crawler comes by sooner than that, and changes an old time to a coarse one that lasts for weeks.

use crate::base::time::UnixTime;
use crate::store::format::bits::Bits;

const RANK: Bits = Bits::lowest(3);
const FETCHED: Bits = RANK.then(1);
const IS_COARSE: Bits = FETCHED.then(1);
const TIME: Bits = IS_COARSE.then(12);

const COARSE_SECONDS: u64 = 1 << 11;
/// Past half of its range, a time is made coarse, or kept from ageing further.
const OLD: u64 = TIME.max() / 2;
/// Another core's clock may be this far ahead.
const SKEW: u64 = 8;
/// As in memcached, a hit leaves a time as recent as this alone.
const REFRESH_SECONDS: u64 = 60;

/// How far an item is from eviction. The first four ranks are probationary, and count hits. In the
/// main ones, a hit raises the rank and the hand lowers it. Only the owner promotes an item.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Rank {
    /// Means the same as `New`. Only memory files of format 1 hold it.
    Due,
    New,
    HitOnce,
    HitTwice,
    Cold,
    Cool,
    Warm,
    Hot,
}

impl Rank {
    #[inline]
    pub fn is_probationary(self) -> bool {
        self <= Self::HitTwice
    }

    #[inline]
    pub fn hit(self) -> Self {
        match self {
            Self::Due | Self::New => Self::HitOnce,
            Self::HitOnce | Self::HitTwice => Self::HitTwice,
            Self::Cold => Self::Cool,
            Self::Cool => Self::Warm,
            Self::Warm | Self::Hot => Self::Hot,
        }
    }

    /// A main item's rank after the hand has spared it.
    pub fn cooled(self) -> Self {
        match self {
            Self::Hot => Self::Warm,
            Self::Warm => Self::Cool,
            Self::Cool => Self::Cold,
            rank => rank,
        }
    }

    /// A write starts probation afresh, and lets a main item outlast the next visit of the hand.
    #[inline]
    pub fn renewed(self) -> Self {
        if self.is_probationary() { Self::New } else { self.max(Self::Cool) }
    }
}

/// An item's eviction rank, whether it has been read, and the time of its last access.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Recency(pub(super) u64);

impl Recency {
    pub(super) const BITS: u32 = 17;

    #[inline]
    pub fn new(now: UnixTime) -> Self {
        Self(TIME.of(now.0.into())).with_rank(Rank::New)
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

    /// Higher for an item that is more worth keeping when a cache shrinks. It is at most 5.
    pub fn worth(self) -> u8 {
        match self.rank() {
            Rank::Due | Rank::New => 0,
            Rank::Cold => 1,
            Rank::HitOnce => 2,
            Rank::Cool => 3,
            Rank::HitTwice | Rank::Warm => 4,
            Rank::Hot => 5,
        }
    }

    #[inline]
    pub(crate) fn rank(self) -> Rank {
        use Rank::{Cold, Cool, Due, HitOnce, HitTwice, Hot, New, Warm};
        [Due, New, HitOnce, HitTwice, Cold, Cool, Warm, Hot][RANK.get(self.0) as usize]
    }

    #[inline]
    pub(crate) fn is_probationary(self) -> bool {
        RANK.get(self.0) <= Rank::HitTwice as u64
    }

    #[inline]
    pub(crate) fn with_rank(self, rank: Rank) -> Self {
        Self(RANK.replace(self.0, rank as u64))
    }

    /// Unchanged for an item that is hot, so that its line is not written.
    #[inline]
    pub(crate) fn after_hit(self, now: UnixTime) -> Self {
        let rank = self.rank().hit();
        let settled = RANK.of(rank as u64) | FETCHED.of(1);
        if TIME.replace(self.0, 0) == settled && self.idle_units(now) < REFRESH_SECONDS {
            return self;
        }
        Self(settled | TIME.of(now.0.into()))
    }

    #[inline]
    pub(crate) fn after_write(self, now: UnixTime) -> Self {
        Self::new(now).with_rank(self.rank().renewed())
    }

    pub(crate) fn warmed(self) -> Self {
        self.with_rank(self.rank().hit())
    }

    /// The same recency, in a form that will not wrap before the crawler's next pass.
    pub(crate) fn aged(self, now: UnixTime) -> Self {
        if self.idle_units(now) <= OLD {
            return self;
        }
        let idle_seconds = u64::from(self.idle_seconds(now)).min(OLD * COARSE_SECONDS);
        let time = u64::from(now.0).saturating_sub(idle_seconds) / COARSE_SECONDS;
        Self(TIME.replace(self.0, time) | IS_COARSE.of(1))
    }

    /// The same idle time, by a clock that shows `to` when this one's shows `from`.
    pub(crate) fn moved_in_time(self, from: UnixTime, to: UnixTime) -> Self {
        let now = u64::from(to.0) / self.unit_seconds();
        Self(TIME.replace(self.0, now.wrapping_sub(self.idle_units(from))))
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
        let mut recency = Recency::new(UnixTime(start));
        assert_eq!(recency.idle_seconds(UnixTime(start - 1)), 0);
        for idle in (0..200 * 86_400).step_by(1200) {
            recency = recency.aged(UnixTime(start + idle));
            let reported = recency.idle_seconds(UnixTime(start + idle));
            let tolerance = if idle < 2000 { 0 } else { COARSE_SECONDS as u32 };
            let expected = idle.min((OLD * COARSE_SECONDS) as u32);
            assert!(reported.abs_diff(expected) <= tolerance, "{reported} for {idle}");
        }
    }
}
