//! The settings of eviction that follow the load, and their stored form.

use std::array;

use crate::store::format::layout::PolicyField;
use crate::store::format::mapping::Record;

pub const BANDS: usize = 8;

/// Leaves a hot set of half the cache safe from a scan, before anything is known of the load.
pub const FIRST_PROBATION_SHARE: f32 = 0.45;
/// What memcached leaves to items with under two hits.
pub const MEMCACHED_PROBATION_SHARE: f32 = 0.6;
pub const MIN_PROBATION_SHARE: f32 = 0.1;
pub const MAX_PROBATION_SHARE: f32 = 0.99;
/// Some items that were read once are always evicted, to show whether they come back.
pub const MAX_PROMOTION_CHANCE: f32 = 0.9;
pub const MAX_SIZE_BOOST: f32 = 4.0;

/// The stored units of a share or a chance, and of a boost.
const SHARE_UNIT: f32 = 1.0 / 65536.0;
const BOOST_UNIT: f32 = 1.0 / 16.0;

/// A range of item sizes that eviction treats alike.
#[derive(Clone, Copy)]
pub struct Band(pub usize);

impl Band {
    /// The bands end at 64, 128, 256 and 512 bytes, and at 1, 4 and 16 KiB.
    #[inline]
    pub fn of(bytes: usize) -> Self {
        const BY_BITS: [u8; 10] = [0, 1, 2, 3, 4, 5, 5, 6, 6, 7];
        let bits = (bytes / 32).max(1).ilog2() as usize;
        Self(BY_BITS[bits.min(BY_BITS.len() - 1)].into())
    }

    pub fn all() -> impl Iterator<Item = Self> {
        (0..BANDS).map(Self)
    }
}

/// What a shard has learned of its load.
#[derive(Clone, Copy, Debug, Default)]
pub struct Policy {
    /// The part of the memory that probationary items may keep.
    pub probation_share: f32,
    /// The chance that a single hit on probation promotes an item.
    pub promotion_chance: f32,
    /// Items stay twice as long for each unit of their band's boost.
    pub size_boosts: [f32; BANDS],
}

impl Policy {
    pub fn load(record: Record<PolicyField>) -> Self {
        let share = |field| record.get(field) as i64 as f32 * SHARE_UNIT;
        let boosts = record.get(PolicyField::SizeBoosts).to_le_bytes();
        let policy = Self {
            probation_share: FIRST_PROBATION_SHARE + share(PolicyField::ProbationShare),
            promotion_chance: share(PolicyField::PromotionChance),
            size_boosts: boosts.map(|boost| f32::from(boost as i8) * BOOST_UNIT),
        };
        policy.clamped()
    }

    pub fn save(&self, record: Record<PolicyField>) {
        let stored = |share: f32| (share / SHARE_UNIT) as i64 as u64;
        let boosts = self.size_boosts.map(|boost| (boost / BOOST_UNIT) as i8 as u8);
        record
            .set(PolicyField::ProbationShare, stored(self.probation_share - FIRST_PROBATION_SHARE));
        record.set(PolicyField::PromotionChance, stored(self.promotion_chance));
        record.set(PolicyField::SizeBoosts, u64::from_le_bytes(boosts));
    }

    pub fn clamped(self) -> Self {
        Self {
            probation_share: self.probation_share.clamp(MIN_PROBATION_SHARE, MAX_PROBATION_SHARE),
            promotion_chance: self.promotion_chance.clamp(0.0, MAX_PROMOTION_CHANCE),
            size_boosts: self.size_boosts.map(|boost| boost.clamp(-MAX_SIZE_BOOST, MAX_SIZE_BOOST)),
        }
    }

    /// How fast the items of each band age, where the typical byte's rate is 1.
    pub fn ageing_rates(&self, further_boosts: [f32; BANDS]) -> [f32; BANDS] {
        let boost = |band: usize| self.size_boosts[band] + further_boosts[band];
        array::from_fn(|band| (-boost(band).clamp(-MAX_SIZE_BOOST / 2.0, MAX_SIZE_BOOST)).exp2())
    }
}
