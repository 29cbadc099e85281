//! One core's way into the curve. A key that is not sampled costs one comparison.

use std::cell::Cell;
use std::sync::atomic::Ordering::Relaxed;

use super::{Event, MissCurve};
use crate::base::time::{Moment, UnixTime};
use crate::store::format::item::Summary;
use crate::store::key::KeyHash;
use crate::store::reclaim::eviction::SampledItem;

/// A core plays the queue after adding so many events.
const EVENTS_PER_PLAY: u32 = 64;
/// So many hits in a row give an item its highest rank. More say nothing, and a hot key that
/// happens to be sampled would have many.
const USEFUL_HITS: u32 = 4;

/// Tells the [`MissCurve`] what one core's clients do.
pub struct CurveFeed<'m> {
    curve: &'m MissCurve,
    /// This core's copy.
    limit: u32,
    pub now: Moment,
    events: Cell<u32>,
    /// The key of the last events, and how many hits those were.
    hits_in_a_row: Cell<(KeyHash, u32)>,
}

impl<'m> CurveFeed<'m> {
    pub fn new(curve: &'m MissCurve, now: Moment) -> Self {
        let (events, hits_in_a_row) = Default::default();
        Self { curve, limit: curve.limit.load(Relaxed), now, events, hits_in_a_row }
    }

    /// Call this before a run of requests.
    #[inline]
    pub fn refresh(&mut self) {
        self.limit = self.curve.limit.load(Relaxed);
    }

    #[inline(always)]
    pub fn note_hit(&self, hash: KeyHash, item: &Summary) {
        if hash.lot() < self.limit {
            self.add_hit(hash, item.stored_bytes, item.expires);
        }
    }

    #[inline]
    pub fn note_miss(&self, hash: KeyHash) {
        self.note(hash, Event::Miss);
    }

    #[inline]
    pub fn note_write(&self, hash: KeyHash, item: &Summary) {
        let item = SampledItem { bytes: item.stored_bytes as u32, expires: item.expires };
        self.note(hash, Event::Write(item));
    }

    #[inline]
    pub fn note_touch(&self, hash: KeyHash, expires: UnixTime) {
        self.note(hash, Event::Touch(expires));
    }

    /// Even a delete that finds nothing, since a larger cache may have the key.
    #[inline]
    pub fn note_delete(&self, hash: KeyHash) {
        self.note(hash, Event::Delete);
    }

    pub fn note_flush(&self, at: UnixTime) {
        self.add(KeyHash::default(), Event::Flush(at));
    }

    #[inline]
    fn note(&self, hash: KeyHash, event: Event) {
        if hash.lot() < self.limit {
            self.add(hash, event);
        }
    }

    #[cold]
    #[inline(never)]
    fn add_hit(&self, hash: KeyHash, bytes: usize, expires: UnixTime) {
        let (last, hits) = self.hits_in_a_row.get();
        let hits = if last == hash { hits } else { 0 };
        if hits < USEFUL_HITS {
            self.add(hash, Event::Hit(SampledItem { bytes: bytes as u32, expires }));
            self.hits_in_a_row.set((hash, hits + 1));
        }
    }

    #[cold]
    #[inline(never)]
    fn add(&self, hash: KeyHash, event: Event) {
        let _ = self.curve.events.push((hash, event, self.now.seconds()));
        self.hits_in_a_row.take();
        self.events.set((self.events.get() + 1) % EVENTS_PER_PLAY);
        if self.events.get() == 0 {
            self.curve.play(self.now);
        }
    }
}
