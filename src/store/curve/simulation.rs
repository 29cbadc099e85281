//! All sizes of the curve, the periods that they count over, and the limit on their CPU time.

use std::time::Duration;

use super::model::{Model, rate_of};
use super::repeats::Repeats;
use super::{Curve, CurvePoint, Event, ReadTotals};
use crate::base::time::{Moment, UnixTime};
use crate::store::Config;
use crate::store::alloc::chunk::ChunkPlan;
use crate::store::format::mapping::WORD_BYTES;
use crate::store::key::KeyHash;

/// The real cache itself is the point at 1.
const FACTORS: [f64; 4] = [0.25, 0.5, 2.0, 4.0];
/// The curve covers the present period and the one before it.
const PERIOD: Duration = Duration::from_secs(600);

/// The work that all cores together may do. A unit is one lookup in a miniature, so this is under a
/// hundredth of one core. If the requests for sampled keys take more, fewer keys are sampled.
const WORK_PER_SECOND: f64 = 300_000.0;
const MAX_SAVED_WORK: f64 = 4.0 * WORK_PER_SECOND;
/// What a smaller sample gets, to show whether it is small enough.
const TRIAL_WORK: f64 = WORK_PER_SECOND / 4.0;
/// The work of passing an event through the queue.
const EVENT_WORK: u32 = 3;

#[derive(Clone, Copy, Default)]
struct Period {
    began: Moment,
    totals_before: ReadTotals,
    /// The misses that [`Repeats`] has excused, as if all keys were sampled.
    repeated_misses: f64,
    work: f64,
}

/// The state behind the curve's lock.
pub struct Simulation {
    models: [Model; FACTORS.len()],
    repeats: Repeats,
    /// The present one is first.
    periods: [Period; 2],
    memory_bytes: usize,
    cores: usize,
    /// A bit for each size class that a sampled item has had.
    classes: u64,
    saved_work: f64,
    played_at: Option<Moment>,
}

impl Simulation {
    pub fn new(config: &Config) -> Self {
        let mut simulation = Self {
            models: FACTORS.map(Model::new),
            repeats: Repeats::default(),
            periods: Default::default(),
            memory_bytes: config.memory_bytes,
            cores: config.cores,
            classes: 0,
            saved_work: MAX_SAVED_WORK,
            played_at: None,
        };
        simulation.resize();
        simulation
    }

    /// No model samples a key whose lot is this or higher.
    pub fn limit(&self) -> u32 {
        self.models.iter().map(|model| model.limit).max().unwrap_or(0)
    }

    pub fn play(&mut self, events: impl Iterator<Item = (KeyHash, Event, UnixTime)>, now: Moment) {
        self.advance_to(now);
        let work: u32 =
            events.map(|(hash, event, at)| EVENT_WORK + self.apply(hash, event, at)).sum();
        self.periods[0].work += f64::from(work);
        self.saved_work -= f64::from(work);
        if self.saved_work < 0.0 {
            let limit = self.limit() - self.limit() / 4;
            self.models.iter_mut().for_each(|model| model.set_limit(model.limit.min(limit)));
            self.saved_work = TRIAL_WORK;
        }
    }

    pub fn tick(&mut self, memory_bytes: usize, totals: impl FnOnce() -> ReadTotals, now: Moment) {
        self.advance_to(now);
        self.release_repeats();
        if std::mem::replace(&mut self.memory_bytes, memory_bytes) != memory_bytes {
            self.resize();
        }
        if now.since(self.periods[0].began) < PERIOD {
            return;
        }
        // After a burst of load, or of small items, the sample grows again.
        if self.periods[0].work < WORK_PER_SECOND * PERIOD.as_secs_f64() / 3.0 {
            for model in self.models.iter_mut().filter(|model| model.has_room()) {
                model.set_limit(model.limit.saturating_mul(2));
            }
        }
        self.begin_period(totals(), now);
    }

    pub fn begin_period(&mut self, totals_before: ReadTotals, began: Moment) {
        self.periods = [Period { began, totals_before, ..Period::default() }, self.periods[0]];
        self.models.iter_mut().for_each(|model| model.extra_misses = [0.0, model.extra_misses[0]]);
    }

    pub fn report(&self, totals: ReadTotals, now: Moment) -> Curve {
        let [present, earlier] = self.periods;
        let totals = ReadTotals {
            reads: totals.reads.saturating_sub(earlier.totals_before.reads),
            misses: totals.misses.saturating_sub(earlier.totals_before.misses),
        };
        let misses = totals.misses as f64 - present.repeated_misses - earlier.repeated_misses;
        let point = |factor: f64, extra_misses: f64, limit| CurvePoint {
            factor,
            memory_bytes: (self.memory_bytes as f64 * factor) as usize,
            miss_ratio: (totals.reads > 0)
                .then(|| ((misses + extra_misses) / totals.reads as f64).clamp(0.0, 1.0)),
            sample_rate: rate_of(limit),
        };
        let of_model = |it: &Model| point(it.factor, it.extra_misses.iter().sum(), it.limit);
        let mut points = Vec::from_iter(self.models.iter().map(of_model));
        points.push(point(1.0, 0.0, self.limit()));
        points.sort_by(|first, second| first.factor.total_cmp(&second.factor));
        Curve { seconds: now.since(earlier.began).as_secs(), totals, points }
    }

    fn advance_to(&mut self, now: Moment) {
        let Some(earlier) = self.played_at else {
            self.periods.iter_mut().for_each(|period| period.began = now);
            return self.played_at = Some(now);
        };
        // Each core has its own time.
        self.played_at = Some(now.max(earlier));
        let earned = now.since(earlier).as_secs_f64() * WORK_PER_SECOND;
        self.saved_work = (self.saved_work + earned).min(MAX_SAVED_WORK);
    }

    /// Returns the work that it took.
    fn apply(&mut self, hash: KeyHash, event: Event, at: UnixTime) -> u32 {
        match event {
            Event::Miss if self.repeats.is_full() => {
                self.release_repeats();
                self.repeats.hold(hash);
            }
            Event::Miss if self.repeats.hold(hash) => return 0,
            Event::Write(item) => {
                let repeats = f64::from(self.repeats.fill(hash));
                self.periods[0].repeated_misses += repeats / rate_of(self.limit());
                self.note_size(item.bytes);
            }
            Event::Hit(item) => self.note_size(item.bytes),
            _ => {}
        }
        self.models.iter_mut().map(|model| model.apply(hash, event, at)).sum()
    }

    fn release_repeats(&mut self) {
        for (hash, count) in self.repeats.release() {
            self.models.iter_mut().for_each(|model| model.apply_misses(hash, count));
        }
    }

    fn note_size(&mut self, bytes: u32) {
        let class = 1 << ChunkPlan::first_class(bytes as usize / WORD_BYTES).index();
        if self.classes & class == 0 {
            self.classes |= class;
            self.resize();
        }
    }

    fn resize(&mut self) {
        for model in &mut self.models {
            model.resize(self.memory_bytes, self.classes.count_ones(), self.cores);
        }
    }
}
