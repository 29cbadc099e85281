//! The miss-ratio curve: how the live traffic would miss in caches of other sizes.
//!
//! Keys are sampled by their hash, as in SHARDS (Waldspurger et al., FAST 2015). Eviction here is
//! no LRU, so each size has a scaled-down simulation of the real policy, as in "Cache Modeling and
//! Optimization using Miniature Simulations" (Waldspurger et al., USENIX ATC 2017).
//!
//! Each core's [`CurveFeed`] puts the requests for sampled keys in one queue. Now and then a core
//! plays the queue to the `Simulation`, unless another core is doing that.

mod feed;
mod model;
mod repeats;
mod simulation;

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use crossbeam::queue::ArrayQueue;
use crossbeam::utils::CachePadded;
use parking_lot::Mutex;

use super::Config;
use super::key::KeyHash;
use super::reclaim::eviction::SampledItem;
use crate::base::time::{Moment, UnixTime};
pub use feed::CurveFeed;
use simulation::Simulation;

const QUEUED_EVENTS: usize = 2048;
/// So many take some tens of microseconds.
const EVENTS_AT_ONCE: usize = 256;

/// What has happened to a sampled key.
#[derive(Clone, Copy)]
enum Event {
    Hit(SampledItem),
    Miss,
    Write(SampledItem),
    Touch(UnixTime),
    Delete,
    /// It concerns all keys.
    Flush(UnixTime),
}

/// The real cache's reads, of all keys.
#[derive(Clone, Copy, Debug, Default)]
pub struct ReadTotals {
    pub reads: u64,
    pub misses: u64,
}

/// The curve over a recent stretch of time.
#[derive(Debug)]
pub struct Curve {
    pub seconds: u64,
    pub totals: ReadTotals,
    /// The smallest first.
    pub points: Vec<CurvePoint>,
}

/// The estimate for one size.
#[derive(Debug)]
pub struct CurvePoint {
    /// The size as a multiple of the real cache's.
    pub factor: f64,
    pub memory_bytes: usize,
    /// `None` if nothing has been read.
    pub miss_ratio: Option<f64>,
    /// The part of all keys that is sampled for it.
    pub sample_rate: f64,
}

/// What all cores share of the curve. No core that serves a request waits for its lock.
pub struct MissCurve {
    /// Keys whose lot is below this are sampled. It seldom changes.
    limit: CachePadded<AtomicU32>,
    /// Each with its time. An event that finds it full is lost.
    events: ArrayQueue<(KeyHash, Event, UnixTime)>,
    simulation: Mutex<Simulation>,
}

impl MissCurve {
    pub(super) fn new(config: &Config) -> Self {
        Self {
            limit: CachePadded::new(u32::MAX.into()),
            events: ArrayQueue::new(QUEUED_EVENTS),
            simulation: Mutex::new(Simulation::new(config)),
        }
    }

    /// Call this about once a second, with the size of the real cache.
    pub fn tick(&self, memory_bytes: usize, totals: impl FnOnce() -> ReadTotals, now: Moment) {
        if let Some(mut simulation) = self.simulation.try_lock() {
            simulation.tick(memory_bytes, totals, now);
            self.publish_limit(&simulation);
        }
    }

    pub fn report(&self, totals: ReadTotals, now: Moment) -> Curve {
        let mut simulation = self.simulation.lock();
        self.play_to(&mut simulation, QUEUED_EVENTS, now);
        simulation.report(totals, now)
    }

    /// Starts the counts again. The simulated caches keep their items.
    pub fn reset(&self, totals: ReadTotals, now: Moment) {
        let mut simulation = self.simulation.lock();
        self.play_to(&mut simulation, QUEUED_EVENTS, now);
        (0..2).for_each(|_| simulation.begin_period(totals, now));
    }

    /// Plays some of the queue, unless another thread is doing that.
    pub fn play(&self, now: Moment) {
        if !self.events.is_empty()
            && let Some(mut simulation) = self.simulation.try_lock()
        {
            self.play_to(&mut simulation, EVENTS_AT_ONCE, now);
        }
    }

    /// A flush or a prefix delete has removed the key's item.
    pub(super) fn note_swept(&self, hash: KeyHash, now: UnixTime) {
        if hash.lot() < self.limit.load(Relaxed) {
            let _ = self.events.push((hash, Event::Delete, now));
        }
    }

    fn play_to(&self, simulation: &mut Simulation, max_events: usize, now: Moment) {
        simulation.play((0..max_events).map_while(|_| self.events.pop()), now);
        self.publish_limit(simulation);
    }

    /// An equal limit is not written, so that the cores keep their copies of its line.
    fn publish_limit(&self, simulation: &Simulation) {
        if self.limit.load(Relaxed) != simulation.limit() {
            self.limit.store(simulation.limit(), Relaxed);
        }
    }
}
