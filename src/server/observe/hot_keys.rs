//! The keys that are asked for most, estimated from a sample of each core's requests.
//!
//! A core samples about a thousand requests a second at most, whatever its load. The counts are
//! those of Space-Saving (Metwally, Agrawal and El Abbadi, 2005), in two generations.

use std::collections::HashMap;
use std::mem;
use std::time::Duration;

use parking_lot::Mutex;
use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};

use crate::base::time::Moment;
use crate::protocol::upstream::RESERVED_PREFIX;
use crate::protocol::{MAX_KEY_BYTES, Request};

/// A key with a larger share of a core's samples than one in this many is sure to be found.
const ENTRIES: usize = 128;
const REPORTED: usize = 20;
const GENERATION: Duration = Duration::from_secs(5);
/// After this many samples between two ticks, half as many are taken.
const SAMPLES_AT_ONE_RATE: u32 = 256;

/// One core's counts of sampled keys. That core never waits for the lock.
#[derive(Default)]
pub struct HotKeys(Mutex<[Generation; 2]>);

#[derive(Default)]
struct Generation {
    began: Option<Moment>,
    entries: Vec<Entry>,
}

#[derive(Default)]
struct Entry {
    key: Vec<u8>,
    count: u64,
    /// The part of the count that came from the keys which had the entry before.
    inherited: u64,
}

/// Picks the requests that one core counts in its [`HotKeys`].
pub struct Sampler {
    hot_keys: &'static HotKeys,
    /// How many requests pass before the next sample.
    skip: usize,
    /// One request in this many is taken, on average.
    period: usize,
    samples: u32,
    random: SmallRng,
}

impl Sampler {
    pub fn new(hot_keys: &'static HotKeys) -> Self {
        Self { hot_keys, skip: 0, period: 1, samples: 0, random: SmallRng::seed_from_u64(0) }
    }

    #[inline]
    pub fn pass(&mut self, requests: &[Request], now: Moment) {
        match self.skip.checked_sub(requests.len()) {
            Some(skip) => self.skip = skip,
            None => self.sample(requests, now),
        }
    }

    /// Call this about twice a second.
    pub fn tick(&mut self, now: Moment) {
        (self.period, self.samples) = (self.period.div_ceil(2), 0);
        self.skip = self.skip.min(2 * self.period - 2);
        if let Some([newer, older]) = self.hot_keys.0.try_lock().as_deref_mut()
            && newer.began.is_some_and(|began| now.since(began) >= GENERATION)
        {
            mem::swap(newer, older);
            newer.entries.iter_mut().for_each(|entry| (entry.count, entry.inherited) = (0, 0));
            newer.began = Some(now);
        }
    }

    #[cold]
    fn sample(&mut self, mut requests: &[Request], now: Moment) {
        while let Some([request, rest @ ..]) = requests.get(self.skip..) {
            let mut room = [0; MAX_KEY_BYTES];
            let key = match request.has_encoded_key() {
                true => request.decoded(&mut room).key,
                false => request.key,
            };
            if let Some([newer, _]) = self.hot_keys.0.try_lock().as_deref_mut() {
                newer.began.get_or_insert(now);
                newer.add(key, self.period as u64);
            }
            self.samples += 1;
            if self.samples.is_multiple_of(SAMPLES_AT_ONE_RATE) {
                self.period *= 2;
            }
            // A fixed gap could fall in step with a client's pattern.
            (requests, self.skip) = (rest, self.random.random_range(0..2 * self.period - 1));
        }
        self.skip -= requests.len();
    }
}

impl Generation {
    fn add(&mut self, key: &[u8], weight: u64) {
        // Routers poll their reserved keys, which would top the list of an idle server.
        if key.is_empty() || key.starts_with(RESERVED_PREFIX.as_bytes()) {
            return;
        }
        self.entries.resize_with(ENTRIES, Entry::default);
        if let Some(entry) = self.entries.iter_mut().find(|entry| entry.key == key) {
            entry.count += weight;
        } else if let Some(entry) = self.entries.iter_mut().min_by_key(|entry| entry.count) {
            key.clone_into(&mut entry.key);
            (entry.inherited, entry.count) = (entry.count, entry.count + weight);
        }
    }
}

/// Each with its requests a second in the last 5 to 10 seconds, the busiest first.
pub fn busiest<'a>(cores: impl Iterator<Item = &'a HotKeys>, now: Moment) -> Vec<(Vec<u8>, f64)> {
    let mut rates = HashMap::<Vec<u8>, f64>::new();
    for core in cores {
        let generations = core.0.lock();
        let Some(began) = generations.iter().filter_map(|it| it.began).min() else { continue };
        let seconds = now.since(began).as_secs_f64().max(1.0);
        for Entry { key, count, inherited } in generations.iter().flat_map(|it| &it.entries) {
            if count > inherited {
                *rates.entry(key.clone()).or_default() += (count - inherited) as f64 / seconds;
            }
        }
    }
    let mut rates: Vec<_> = rates.into_iter().collect();
    rates.sort_by(|first, second| second.1.total_cmp(&first.1).then(first.0.cmp(&second.0)));
    rates.truncate(REPORTED);
    rates
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::protocol::Command;

    const TICK: Duration = Duration::from_millis(500);

    #[test]
    fn a_key_with_a_twentieth_of_the_requests_is_found_with_its_rate_and_later_forgotten() {
        let hot_keys: &HotKeys = Box::leak(Box::default());
        let (mut sampler, mut now) = (Sampler::new(hot_keys), Moment::default());
        let mut serve = |hot_key: &str| {
            for tick in 0..24 {
                let key = |n| if n % 20 == 0 { hot_key.into() } else { format!("{tick}:{n}") };
                for keys in (0..20_000).map(key).collect::<Vec<_>>().chunks(20) {
                    let get = |key| Request::keyed(Command::GET, String::as_bytes(key));
                    sampler.pass(&keys.iter().map(get).collect::<Vec<_>>(), now);
                }
                assert!(tick < 4 || sampler.samples < 600, "{} samples", sampler.samples);
                now = now + TICK;
                sampler.tick(now);
            }
            busiest([hot_keys].into_iter(), now)
        };
        let found = serve("first");
        assert_eq!(found[0].0, b"first");
        assert!((1600.0..2400.0).contains(&found[0].1) && found[1].1 < 100.0, "{found:?}");
        assert!(serve("second").iter().all(|(key, _)| key != b"first"));
    }
}
