//! Loads on which recency matters more than frequency. Their lengths are in *rooms*: the number of
//! their items that memcached holds.

use std::fmt;

use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};
use rand_distr::Zipf;

use super::Access;
use super::shapes::POPULAR;

/// Keys that an earlier load has left behind start here.
const EARLIER: u32 = POPULAR + (1 << 28);
/// The Zipf keys of a mixed load number this many rooms.
const ZIPF_ROOMS: f64 = 20.0;

/// What happens to each new key.
#[derive(Clone, Copy, Debug)]
pub enum Pattern {
    /// Written, and read `reads` times, `lag` apart. A miss is not filled.
    Tokens { lag: f64, reads: u32 },
    /// Filled after a miss, and read `reads` more times, `lag` apart.
    Fills { lag: f64, reads: u32 },
    /// Written, and four times read and rewritten, with `lag` of writes in between.
    Sessions { lag: f64 },
    /// Read about `reads` times, at random, while it is among the newest.
    Window { width: f64, reads: u32 },
    /// Part of a set that is read at random, about `reads` times each, and then replaced.
    Shifts { width: f64, reads: u32 },
    /// YCSB's workload D: written, and then read by a Zipf law of its age.
    Latest,
    /// Part of a set that is read in order, again and again.
    Loop { width: f64 },
}

impl fmt::Display for Pattern {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let percent = |rooms: f64| format!("{:.0}%", 100.0 * rooms);
        out.write_str(&match *self {
            Self::Tokens { lag, reads } => {
                format!("Set, then {reads} × get after {}", percent(lag))
            }
            Self::Fills { lag, reads } => {
                format!("Fill, then {reads} × get after {}", percent(lag))
            }
            Self::Sessions { lag } => format!("Sessions rewritten after {}", percent(lag)),
            Self::Window { width, .. } => format!("A sliding window of {}", percent(width)),
            Self::Shifts { width, .. } => format!("A shifting hot set of {}", percent(width)),
            Self::Latest => "YCSB's latest".into(),
            Self::Loop { width } => format!("A loop of {}", percent(width)),
        })
    }
}

/// A seeded source of accesses.
pub struct Generator {
    room: f64,
    random: SmallRng,
    accesses: Vec<Access>,
}

impl Generator {
    pub fn new(room: usize) -> Self {
        Self { room: room as f64, random: SmallRng::seed_from_u64(1), accesses: Vec::new() }
    }

    /// Fills the cache with keys that are read a few times, and never again.
    pub fn earlier_load(&mut self) -> Vec<Access> {
        let keys = self.keys(1.0);
        (0..4 * keys).map(|_| Access::Read(EARLIER + self.random.random_range(0..keys))).collect()
    }

    /// Takes `rooms` of steps, each with one new key and `zipf_reads` reads of popular keys.
    pub fn load(&mut self, pattern: Pattern, zipf_reads: u32, rooms: f64) -> Vec<Access> {
        let ranks = Zipf::new(self.keys(ZIPF_ROOMS).into(), 0.99).expect("there is a key");
        for step in 0..self.keys(rooms) {
            self.step(pattern, step, ranks);
            for _ in 0..zipf_reads {
                self.accesses.push(Access::Read(POPULAR + self.random.sample(ranks) as u32));
            }
        }
        std::mem::take(&mut self.accesses)
    }

    fn step(&mut self, pattern: Pattern, step: u32, ranks: Zipf<f64>) {
        let earlier = |lag, count| (1..=count).filter_map(move |n| step.checked_sub(n * lag));
        match pattern {
            Pattern::Tokens { lag, reads } => {
                self.accesses.push(Access::Write(step));
                self.accesses.extend(earlier(self.keys(lag), reads).map(Access::ReadOnly));
            }
            Pattern::Fills { lag, reads } => {
                self.accesses.push(Access::Read(step));
                self.accesses.extend(earlier(self.keys(lag), reads).map(Access::Read));
            }
            Pattern::Sessions { lag } => {
                // A step has five writes.
                self.accesses.push(Access::Write(step));
                for key in earlier(self.keys(lag / 5.0), 4) {
                    self.accesses.extend([Access::ReadOnly(key), Access::Write(key)]);
                }
            }
            Pattern::Window { width, reads } => self.read_among(step, self.keys(width), reads),
            Pattern::Shifts { width, reads } => {
                let width = self.keys(width);
                self.read_among(step / width * width, width, reads);
            }
            Pattern::Latest => {
                self.accesses.push(Access::Write(step));
                for _ in 0..19 {
                    let age = self.random.sample(ranks) as u32 - 1;
                    self.accesses.extend(step.checked_sub(age).map(Access::Read));
                }
            }
            Pattern::Loop { width } => self.accesses.push(Access::Read(step % self.keys(width))),
        }
    }

    fn read_among(&mut self, first: u32, width: u32, reads: u32) {
        for _ in 0..reads {
            self.accesses.push(Access::Read(first + self.random.random_range(0..width)));
        }
    }

    fn keys(&self, rooms: f64) -> u32 {
        ((rooms * self.room) as u32).max(1)
    }
}
