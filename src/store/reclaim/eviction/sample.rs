//! A sample of a shard's evicted keys, which shows what eviction costs.
//!
//! The owner lists the keys, and any core that misses one counts a *regret*: a miss that keeping
//! the item a little longer would have saved. The sample lies outside the mapping, because a new
//! process soon has another.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use super::policy::{BANDS, Band};
use crate::store::Config;
use crate::store::format::bits::Bits;
use crate::store::key::KeyHash;

/// Eviction's clock ticks this many times while it evicts as many bytes as the shard holds.
pub const TICKS_PER_TURNOVER: u32 = 32;
/// Regrets are counted by how many ticks after the eviction they come, up to each of these.
pub const HORIZONS: [u32; 8] = [2, 4, 8, 12, 17, 24, 32, 96];

const FINGERPRINT: Bits = Bits::lowest(16);
const SOURCE: Bits = FINGERPRINT.then(2);
const BAND: Bits = SOURCE.then(BANDS.ilog2());
const TICK: Bits = BAND.then(11);

/// The bits of a key's hash that decide whether it is sampled.
const LOT_BITS: u32 = 20;
const SHARD_BYTES_PER_ENTRY: usize = 1024;
const MIN_ENTRIES: usize = 512;
const MAX_ENTRIES: usize = 16 << 10;
/// An entry is overwritten after about this many turnovers.
const ENTRY_TURNOVERS: u64 = 2;
/// More misses in one tick say nothing new, and are not worth a write to a shared line.
const MAX_MISSES: u32 = 1024;

/// What an item was when it was evicted.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Source {
    Unread,
    ReadOnce,
    Main,
}

pub const SOURCES: [Source; 3] = [Source::Unread, Source::ReadOnce, Source::Main];

/// Keeps what many cores write away from what they all read.
#[derive(Default)]
#[repr(align(64))]
struct Counts {
    misses: AtomicU32,
    regrets: [[[AtomicU32; HORIZONS.len()]; BANDS]; SOURCES.len()],
}

/// One shard's sample.
pub struct EvictionSample {
    /// Keys whose lot is below this are sampled. It is 0 until something is evicted.
    lots: AtomicU32,
    tick: AtomicU32,
    entries: Box<[AtomicU32]>,
    counts: Counts,
}

impl EvictionSample {
    pub fn new(config: &Config) -> Self {
        Self::with_entries(config.memory_bytes / config.shards / SHARD_BYTES_PER_ENTRY)
    }

    pub(super) fn with_entries(entries: usize) -> Self {
        Self {
            lots: AtomicU32::new(0),
            tick: AtomicU32::new(0),
            entries: (0..entries.clamp(MIN_ENTRIES, MAX_ENTRIES)).map(|_| 0.into()).collect(),
            counts: Counts::default(),
        }
    }

    /// Any core may call this.
    #[inline]
    pub fn record_miss(&self, hash: KeyHash) {
        if self.includes(hash) {
            self.count_miss(hash);
        }
    }

    fn count_miss(&self, hash: KeyHash) {
        if self.counts.misses.load(Relaxed) < MAX_MISSES {
            self.counts.misses.fetch_add(1, Relaxed);
        }
        let (word, fingerprint) = self.entry(hash);
        let entry = word.load(Relaxed);
        if FINGERPRINT.get(entry.into()) != fingerprint
            || word.compare_exchange(entry, 0, Relaxed, Relaxed).is_err()
        {
            return;
        }
        let [source, band, tick] = [SOURCE, BAND, TICK].map(|bits| bits.get(entry.into()));
        let delay = u64::from(self.tick.load(Relaxed)).wrapping_sub(tick) & TICK.max();
        if let Some(horizon) = HORIZONS.iter().position(|&ticks| delay < ticks.into()) {
            self.counts.regrets[source as usize][band as usize][horizon].fetch_add(1, Relaxed);
        }
    }

    #[inline]
    pub(super) fn record_eviction(&self, hash: KeyHash, source: Source, band: Band) {
        if self.includes(hash) {
            let (word, fingerprint) = self.entry(hash);
            let entry = fingerprint
                | SOURCE.of(source as u64)
                | BAND.of(band.0 as u64)
                | TICK.of(self.tick.load(Relaxed).into());
            word.store(entry as u32, Relaxed);
        }
    }

    /// Starts a tick, in which the sample suits a shard of that many items.
    pub(super) fn start_tick(&self, items: u64) {
        let lots = ((self.entries.len() as u64) << LOT_BITS) / (ENTRY_TURNOVERS * items).max(1);
        self.lots.store(lots.clamp(1, 1 << LOT_BITS) as u32, Relaxed);
        self.tick.fetch_add(1, Relaxed);
    }

    /// The part of all keys that is sampled.
    pub(super) fn rate(&self) -> f32 {
        self.lots.load(Relaxed) as f32 / (1 << LOT_BITS) as f32
    }

    /// The misses of sampled keys since the last call.
    pub(super) fn take_misses(&self) -> u32 {
        take(&self.counts.misses)
    }

    /// The regrets since the last call, by the first horizon that includes them.
    pub(super) fn take_regrets(&self, source: Source, band: Band) -> [u32; HORIZONS.len()] {
        self.counts.regrets[source as usize][band.0].each_ref().map(take)
    }

    #[inline]
    pub(super) fn includes(&self, hash: KeyHash) -> bool {
        // The hands go by the low bits, so a sample by those would come in bursts.
        let lot = hash.bits().wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (u64::BITS - LOT_BITS);
        lot < self.lots.load(Relaxed).into()
    }

    fn entry(&self, hash: KeyHash) -> (&AtomicU32, u64) {
        let fingerprint = hash.fingerprint(FINGERPRINT.max().count_ones()).max(1);
        (&self.entries[hash.side_line(self.entries.len())], fingerprint)
    }
}

fn take(count: &AtomicU32) -> u32 {
    if count.load(Relaxed) == 0 { 0 } else { count.swap(0, Relaxed) }
}
