//! A small model of a cache, which holds only the sizes and ranks of some keys.
//!
//! The same [`Evictor`] tunes it as tunes a shard. It has exact queues for probation, which a shard
//! only comes near to.

use std::collections::{BTreeSet, HashMap, VecDeque};
use std::ops::Bound::{Excluded, Unbounded};

use rapidhash::fast::RandomState;

use super::evictor::{Evictor, Held};
use super::ghosts::{ghost_of, must_resize};
use super::policy::{BANDS, Band, FIRST_PROBATION_SHARE, Policy};
use super::sample::EvictionSample;
use crate::base::time::UnixTime;
use crate::store::alloc::chunk::ChunkPlan;
use crate::store::format::layout::SIDE_TABLE_DIVISOR;
use crate::store::format::mapping::WORD_BYTES;
use crate::store::index::Rank;
use crate::store::key::KeyHash;

/// An item's share of the buckets and their overflow lines.
const INDEX_BYTES: usize = 14;
const SAMPLE_ENTRIES: usize = 4096;
/// The main hand passes a bucket for about so many items.
const ITEMS_PER_BUCKET: usize = 6;

/// What a miniature knows of an item.
#[derive(Clone, Copy)]
pub struct SampledItem {
    /// With its header and key.
    pub bytes: u32,
    pub expires: UnixTime,
}

/// The bits of a key's hash that are not its lot.
type Id = u32;

struct Entry {
    item: SampledItem,
    lot: u32,
    /// The number of its last write, which wraps.
    written: u32,
    rank: Rank,
    /// The real cache has missed the key, so the next write is a fill that this one would not get.
    awaits_fill: bool,
    /// It has gone without such a fill, and so may expire before the real item.
    is_older: bool,
}

/// A simulated cache.
pub struct Miniature {
    entries: HashMap<Id, Entry, RandomState>,
    /// For each band, the probationary items in the order of their writes, each with the write's
    /// number. Those that have been rewritten or removed since are skipped.
    probation: [VecDeque<(Id, u32)>; BANDS],
    main: BTreeSet<Id>,
    main_hand: Id,
    ghosts: Vec<u8>,
    evictor: Evictor,
    sample: EvictionSample,
    writes: u32,
    capacity_bytes: usize,
    /// What the items cost, with their rounding and their index.
    used_bytes: usize,
    band_bytes: [usize; BANDS],
    probation_bytes: usize,
    earliest_expiry: UnixTime,
    early_expiries: u32,
    pub evictions: u64,
}

impl Default for Miniature {
    fn default() -> Self {
        Self {
            entries: HashMap::default(),
            probation: Default::default(),
            main: BTreeSet::new(),
            main_hand: 0,
            ghosts: Vec::new(),
            evictor: Evictor::default(),
            sample: EvictionSample::with_entries(SAMPLE_ENTRIES),
            writes: 0,
            capacity_bytes: 0,
            used_bytes: 0,
            band_bytes: [0; BANDS],
            probation_bytes: 0,
            earliest_expiry: UnixTime::NEVER,
            early_expiries: 0,
            evictions: 0,
        }
    }
}

impl Miniature {
    pub fn items(&self) -> usize {
        self.entries.len()
    }

    /// The next write evicts any excess.
    pub fn set_capacity(&mut self, bytes: usize) {
        self.capacity_bytes = bytes;
    }

    /// Returns whether it has the key.
    pub fn read(&mut self, hash: KeyHash, is_real_hit: bool) -> bool {
        let Some(entry) = self.entries.get_mut(&id_of(hash)) else {
            self.sample.record_miss(spread(id_of(hash)));
            return false;
        };
        (entry.rank, entry.awaits_fill) = (entry.rank.hit(), !is_real_hit);
        true
    }

    pub fn write(&mut self, hash: KeyHash, item: SampledItem) {
        let id = id_of(hash);
        if let Some(entry) = self.entries.get_mut(&id).filter(|entry| entry.awaits_fill) {
            (entry.awaits_fill, entry.is_older) = (false, true);
            return;
        }
        let old_rank = self.take(id).map(|old| old.rank.renewed());
        let cost = cost_of(item);
        if cost > self.capacity_bytes {
            return;
        }
        while self.used_bytes + cost > self.capacity_bytes {
            self.eviction_step();
        }
        let rank = old_rank.unwrap_or_else(|| self.admit(spread(id), item.bytes as usize));
        self.writes = self.writes.wrapping_add(1);
        let (lot, written) = (hash.lot(), self.writes);
        self.put(id, Entry { item, lot, written, rank, awaits_fill: false, is_older: false });
    }

    pub fn touch(&mut self, hash: KeyHash, expires: UnixTime) {
        if let Some(entry) = self.entries.get_mut(&id_of(hash)) {
            entry.item.expires = expires;
            self.earliest_expiry = self.earliest_expiry.min(expires);
        }
    }

    pub fn delete(&mut self, hash: KeyHash) {
        self.take(id_of(hash));
    }

    /// Has all items expire by then.
    pub fn flush(&mut self, at: UnixTime) {
        self.entries.values_mut().for_each(|entry| entry.item.expires = entry.item.expires.min(at));
        self.earliest_expiry = self.earliest_expiry.min(at);
    }

    /// Whether an item has expired before the real one, and no miss has been put down to that.
    pub fn take_early_expiry(&mut self) -> bool {
        self.early_expiries.checked_sub(1).map(|left| self.early_expiries = left).is_some()
    }

    #[inline]
    pub fn expire(&mut self, now: UnixTime) {
        if self.earliest_expiry <= now {
            let early = self.entries.values().filter(|it| it.is_older && it.item.expires <= now);
            self.early_expiries = self.early_expiries.saturating_add(early.count() as u32);
            self.remove_where(|entry| entry.item.expires <= now);
            let expiries = self.entries.values().map(|entry| entry.item.expires);
            self.earliest_expiry = expiries.min().unwrap_or(UnixTime::NEVER);
        }
    }

    /// Drops the keys that have left the sample.
    pub fn keep_lots_below(&mut self, limit: u32) {
        self.remove_where(|entry| entry.lot >= limit);
    }

    fn remove_where(&mut self, goes: impl Fn(&Entry) -> bool) {
        let ids = self.entries.iter().filter(|(_, entry)| goes(entry)).map(|(&id, _)| id);
        for id in Vec::from_iter(ids) {
            self.take(id);
        }
    }

    fn put(&mut self, id: Id, entry: Entry) {
        let (bytes, written) = (entry.item.bytes as usize, entry.written);
        let is_probationary = entry.rank.is_probationary();
        self.used_bytes += cost_of(entry.item);
        self.band_bytes[Band::of(bytes).0] += bytes;
        self.earliest_expiry = self.earliest_expiry.min(entry.item.expires);
        self.entries.insert(id, entry);
        if !is_probationary {
            self.main.insert(id);
            return;
        }
        self.probation_bytes += bytes;
        self.probation[Band::of(bytes).0].push_back((id, written));
        let queued: usize = self.probation.iter().map(VecDeque::len).sum();
        if queued > 2 * self.entries.len() {
            for queue in &mut self.probation {
                queue.retain(|&(id, written)| is_queued(&self.entries, id, written));
                queue.shrink_to(2 * queue.len());
            }
        }
    }

    fn take(&mut self, id: Id) -> Option<Entry> {
        let entry = self.entries.remove(&id)?;
        let bytes = entry.item.bytes as usize;
        self.used_bytes -= cost_of(entry.item);
        self.band_bytes[Band::of(bytes).0] -= bytes;
        if entry.rank.is_probationary() {
            self.probation_bytes -= bytes;
        } else {
            self.main.remove(&id);
        }
        Some(entry)
    }

    fn admit(&mut self, hash: KeyHash, bytes: usize) -> Rank {
        let held_bytes = self.bytes() as u64;
        self.evictor.intake.count(bytes, self.sample.includes(hash), held_bytes);
        let line = hash.side_line(self.ghosts.len());
        match self.ghosts.get_mut(line) {
            Some(ghost) if *ghost == ghost_of(hash) && !self.evictor.intake.is_mostly_unasked() => {
                *ghost = 0;
                Rank::Cool
            }
            _ => Rank::New,
        }
    }

    /// There must be an item.
    fn eviction_step(&mut self) {
        let total_bytes = self.bytes().max(1) as f32;
        let probation_share = self.probation_bytes as f32 / total_bytes;
        if self.evictor.bytes_until_tick == 0 {
            let held = Held {
                items: self.entries.len() as u64,
                bytes: self.bytes() as u64,
                probation_share,
                band_shares: self.band_bytes.map(|bytes| bytes as f32 / total_bytes),
            };
            let first = Policy { probation_share: FIRST_PROBATION_SHARE, ..Policy::default() };
            self.evictor.tick(first, &self.sample, &held);
        }
        let next_main = self.main.range((Excluded(self.main_hand), Unbounded)).next();
        match next_main.or(self.main.first()) {
            Some(&id) if !self.evictor.is_probations_turn(probation_share) => self.clock_step(id),
            _ => self.probation_step(),
        }
    }

    fn probation_step(&mut self) {
        for queue in &mut self.probation {
            while queue.pop_front_if(|(id, at)| !is_queued(&self.entries, *id, *at)).is_some() {}
        }
        let age = |band: usize| {
            let &(_, written) = self.probation[band].front()?;
            Some((band, self.writes.wrapping_sub(written) as f32 * self.evictor.ageing_rates[band]))
        };
        let oldest =
            (0..BANDS).filter_map(age).max_by(|first, second| first.1.total_cmp(&second.1));
        let due = oldest.and_then(|(band, _)| self.probation[band].pop_front());
        let Some((id, entry)) = due.and_then(|(id, _)| Some((id, self.take(id)?))) else { return };
        if self.evictor.promotes(entry.rank) {
            return self.put(id, Entry { rank: Rank::Cool, ..entry });
        }
        if !self.evictor.intake.is_mostly_unasked() {
            self.leave_ghost(spread(id));
        }
        self.count_eviction(id, &entry);
    }

    fn clock_step(&mut self, id: Id) {
        self.main_hand = id;
        self.evictor.turn_steps += self.entries.len() / (ITEMS_PER_BUCKET * self.main.len());
        let Some(entry) = self.entries.get_mut(&id) else { return };
        if self.evictor.only_cools(entry.rank) {
            entry.rank = entry.rank.cooled();
        } else if self.evictor.evicts_cold(entry.item.bytes as usize) {
            self.take(id).inspect(|entry| self.count_eviction(id, entry));
        }
    }

    fn count_eviction(&mut self, id: Id, entry: &Entry) {
        self.evictions += 1;
        self.evictor.count_eviction(
            &self.sample,
            spread(id),
            entry.rank,
            entry.item.bytes as usize,
        );
    }

    fn leave_ghost(&mut self, hash: KeyHash) {
        let fitting = self.entries.len().min(self.capacity_bytes / SIDE_TABLE_DIVISOR).max(1);
        if must_resize(self.ghosts.len() as u64, fitting as u64) {
            self.ghosts = vec![0; fitting];
        }
        let line = hash.side_line(self.ghosts.len());
        self.ghosts[line] = ghost_of(hash);
    }

    fn bytes(&self) -> usize {
        self.band_bytes.iter().sum()
    }
}

fn is_queued(entries: &HashMap<Id, Entry, RandomState>, id: Id, written: u32) -> bool {
    entries.get(&id).is_some_and(|entry| entry.written == written && entry.rank.is_probationary())
}

fn cost_of(item: SampledItem) -> usize {
    ChunkPlan::new(item.bytes as usize / WORD_BYTES).bytes() + INDEX_BYTES
}

fn id_of(hash: KeyHash) -> Id {
    (hash.bits() >> u32::BITS) as Id
}

/// A hash for the ghosts and the sample of evictions, whose bits do not depend on the lot.
fn spread(id: Id) -> KeyHash {
    KeyHash::from_index_bits(u64::from(id).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 16)
}
