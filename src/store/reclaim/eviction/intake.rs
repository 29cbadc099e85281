//! What has lately been added to a shard, which says how to treat it before any of it is regretted.
//!
//! A key is *unasked* if it is written with no miss before it, as tokens, sessions and job results
//! are. The keys of a scan come after misses.

use std::array;

use super::policy::{BANDS, Band, MAX_SIZE_BOOST, MEMCACHED_PROBATION_SHARE};
use super::yields::fade;

/// The part of the memory that small items may take beyond their part of the intake.
const SMALL_ITEMS_SHARE: f32 = 0.03;
/// Small items get at most this boost for each band between them and the typical new byte.
const BOOST_PER_BAND: f32 = 1.5;
/// The bytes by band are halved each time that they come to this fraction of the shard.
const WINDOW_DIVISOR: u64 = 16;
/// The usual share of unasked keys is that of about this many ticks.
const USUAL_TICKS: f32 = 8.0;
/// A rise of that share by this much is taken for another load.
const NEW_LOAD_RISE: f32 = 0.4;
/// Quiet bands that hold more of the memory than this are what is left of an earlier load.
const MAX_QUIET_SHARE: f32 = 0.2;
/// How much of their highest share is remembered at each tick. It halves in about two turnovers.
const QUIET_PEAK_MEMORY: f32 = 0.99;
const MOSTLY: f32 = 0.75;

/// One shard's new keys.
#[derive(Default)]
pub struct Intake {
    bytes: [u64; BANDS],
    total_bytes: u64,
    /// How many sampled keys have been added, and missed. Both halve with each tick.
    sampled_keys: u32,
    sampled_misses: u32,
    unasked_share: f32,
    usual_unasked_share: f32,
    /// The bands that would not grow even with the highest boost, and their highest recent share of
    /// the memory.
    is_quiet: [bool; BANDS],
    quiet_peak: f32,
}

impl Intake {
    #[inline]
    pub fn count(&mut self, bytes: usize, is_sampled: bool, shard_bytes: u64) {
        self.sampled_keys = self.sampled_keys.saturating_add(is_sampled.into());
        self.bytes[Band::of(bytes).0] += bytes as u64;
        self.total_bytes += bytes as u64;
        if self.total_bytes > shard_bytes / WINDOW_DIVISOR {
            self.bytes = self.bytes.map(|bytes| bytes / 2);
            self.total_bytes = self.bytes.iter().sum();
        }
    }

    pub fn tick(&mut self, sampled_misses: u32) {
        self.sampled_misses += sampled_misses;
        let unasked = self.sampled_keys.saturating_sub(self.sampled_misses);
        self.unasked_share = unasked as f32 / self.sampled_keys.max(1) as f32;
        self.usual_unasked_share += (self.unasked_share - self.usual_unasked_share) / USUAL_TICKS;
        (self.sampled_keys, self.sampled_misses) = (self.sampled_keys / 2, self.sampled_misses / 2);
    }

    /// Takes the part of the memory that each band holds.
    pub fn find_quiet_bands(&mut self, held: [f32; BANDS]) {
        let total_bytes = self.total_bytes as f32;
        self.is_quiet = array::from_fn(|band| {
            self.bytes[band] as f32 * MAX_SIZE_BOOST.exp2() < held[band] * total_bytes
        });
        let quiet_share = (0..BANDS).filter(|&band| self.is_quiet[band]).map(|band| held[band]);
        self.quiet_peak = fade(self.quiet_peak, QUIET_PEAK_MEMORY).max(quiet_share.sum());
    }

    pub fn is_of_a_new_load(&self) -> bool {
        self.unasked_share - self.usual_unasked_share > NEW_LOAD_RISE
    }

    #[inline]
    pub fn is_mostly_unasked(&self) -> bool {
        self.unasked_share > MOSTLY
    }

    /// An unasked key is there to be read later, and a regret would come too late to say how much
    /// later. So such keys get the room that memcached gives them.
    pub fn least_probation_share(&self) -> f32 {
        MEMCACHED_PROBATION_SHARE * self.unasked_share
    }

    /// Small items that are a small part of the intake can stay much longer at little cost to the
    /// rest, and so can a few items of a size that no longer comes. In memcached they do, because their classes keep their pages.
    pub fn size_boosts(&self) -> [f32; BANDS] {
        let mut bytes_so_far = 0;
        let shares: [f32; BANDS] = self.bytes.map(|bytes| {
            bytes_so_far += bytes;
            bytes_so_far as f32 / self.total_bytes.max(1) as f32
        });
        let median = shares.iter().position(|&share| share >= 0.5).unwrap_or(0);
        array::from_fn(|band| {
            if self.is_quiet[band] && self.quiet_peak <= MAX_QUIET_SHARE {
                return MAX_SIZE_BOOST;
            }
            // What is left of an earlier load has no claim.
            if self.bytes[band] == 0 {
                return 0.0;
            }
            let most = median.saturating_sub(band + 1) as f32 * BOOST_PER_BAND;
            (1.0 + SMALL_ITEMS_SHARE / shares[band]).log2().min(most).min(MAX_SIZE_BOOST)
        })
    }
}
