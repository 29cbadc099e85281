//! One size of the curve: its miniature, its rate of sampling, and its count of misses.
//!
//! It counts only how it differs from the real cache on the same keys. The real misses are known
//! exactly, so most of the sample's noise cancels, and so does that of a hot key.

use super::Event;
use crate::base::time::UnixTime;
use crate::store::Config;
use crate::store::alloc::class::PAGE_BYTES;
use crate::store::format::layout::{MIN_SHARD_BYTES, MemoryLayout};
use crate::store::key::KeyHash;
use crate::store::reclaim::eviction::{Miniature, SampledItem};

/// Past this, fewer keys are sampled. Twice as many would need a hash table of twice the size.
const MAX_ITEMS: usize = 3500;
/// The pages of a shard that are in reserve, or are its index's and not yet full.
const SPARE_PAGES: f64 = 2.0;
/// The work of a write with its eviction, where a lookup is 1.
const WRITE_WORK: u32 = 8;

/// The part of all keys whose lot is below `limit`.
pub fn rate_of(limit: u32) -> f64 {
    f64::from(limit) / f64::from(u32::MAX)
}

/// A cache of another size.
pub struct Model {
    pub factor: f64,
    pub limit: u32,
    /// How many more misses it has had than the real cache, as if all keys were sampled. The
    /// present period is first.
    pub extra_misses: [f64; 2],
    miniature: Miniature,
    /// What the whole cache would have for items and their index.
    room_bytes: f64,
    /// The miniature's evictions when keys last joined the sample.
    evictions_at_start: u64,
}

impl Model {
    pub fn new(factor: f64) -> Self {
        let (extra_misses, miniature, room_bytes, evictions_at_start) = Default::default();
        Self { factor, limit: u32::MAX, extra_misses, miniature, room_bytes, evictions_at_start }
    }

    /// Takes the real cache's size, and how many size classes its items have.
    pub fn resize(&mut self, real_bytes: usize, classes: u32, cores: usize) {
        let bytes = ((real_bytes as f64 * self.factor) as usize).max(MIN_SHARD_BYTES);
        let shards = Config::shards_for(bytes, cores);
        let pages = MemoryLayout::new(bytes, shards, 0).pages_within(bytes) as f64;
        // On average, each class of each shard has half a page of free chunks. In a cache with only
        // one page for each class, it is three quarters.
        let classes = f64::from(classes.max(1));
        let free_part = 0.5 + (2.0 - pages / classes).clamp(0.0, 1.0) / 4.0;
        let unused_pages = shards as f64 * (classes * free_part + SPARE_PAGES);
        self.room_bytes = (pages - unused_pages).max(1.0) * PAGE_BYTES as f64;
        self.set_limit(self.limit);
    }

    pub fn set_limit(&mut self, limit: u32) {
        if limit < self.limit {
            self.miniature.keep_lots_below(limit);
        } else if limit > self.limit {
            self.evictions_at_start = self.miniature.evictions;
        }
        self.limit = limit.max(1);
        self.miniature.set_capacity((self.room_bytes * rate_of(self.limit)) as usize);
    }

    /// Whether it could hold twice the keys.
    pub fn has_room(&self) -> bool {
        self.miniature.items() < MAX_ITEMS / 3
    }

    /// Takes so many real misses of the key.
    pub fn apply_misses(&mut self, hash: KeyHash, count: u32) {
        if hash.lot() < self.limit && self.miniature.read(hash, false) {
            self.extra_misses[0] -= f64::from(count) / rate_of(self.limit);
        }
    }

    /// Returns the work that it took.
    pub fn apply(&mut self, hash: KeyHash, event: Event, now: UnixTime) -> u32 {
        if hash.lot() >= self.limit {
            return 0;
        }
        self.miniature.expire(now);
        let written = match event {
            Event::Hit(_) if self.miniature.read(hash, true) => None,
            Event::Hit(item) => {
                // Until it has been full, it lacks only the items that have expired sooner than the
                // real ones, and those from before their keys were sampled, which it would have.
                if self.miniature.take_early_expiry()
                    || self.miniature.evictions > self.evictions_at_start
                {
                    self.extra_misses[0] += 1.0 / rate_of(self.limit);
                }
                // The client that had missed would fill the key.
                Some(item)
            }
            Event::Miss => {
                self.apply_misses(hash, 1);
                None
            }
            // If the item stayed, its expiry would cost the next event a pass over all items.
            Event::Write(SampledItem { expires, .. }) | Event::Touch(expires) if expires <= now => {
                self.miniature.delete(hash);
                None
            }
            Event::Write(item) => Some(item),
            Event::Touch(expires) => {
                self.miniature.touch(hash, expires);
                None
            }
            Event::Delete => {
                self.miniature.delete(hash);
                None
            }
            Event::Flush(at) => {
                self.miniature.flush(at);
                None
            }
        };
        let Some(item) = written else { return 1 };
        self.miniature.write(hash, item);
        if self.miniature.items() > MAX_ITEMS {
            self.set_limit(self.limit - self.limit / 8);
        }
        WRITE_WORK
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_write_or_touch_with_a_past_time_removes_the_item_at_once() {
        let (mut model, hash, now) = (Model::new(2.0), KeyHash::default(), UnixTime(10));
        model.resize(64 << 20, 1, 1);
        let write = |expires| Event::Write(SampledItem { bytes: 64, expires });
        for event in [write(now), Event::Touch(UnixTime(1))] {
            model.apply(hash, write(UnixTime::NEVER), now);
            assert_eq!(model.miniature.items(), 1);
            model.apply(hash, event, now);
            assert_eq!(model.miniature.items(), 0);
        }
    }
}
