//! The miss-ratio curve, against real stores of its sizes.

use std::time::Duration;

use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};
use rand_distr::Zipf;

use super::{Cache, START, key, store};
use crate::base::time::UnixTime;
use crate::store::{Attributes, Curve, CurveFeed, ReadTotals, Store};

/// A look-aside client, whose requests reach the curve as they do in a server.
struct Client<'m> {
    cache: Cache<'m>,
    feed: CurveFeed<'m>,
    totals: ReadTotals,
    ttl_seconds: Option<u32>,
}

impl<'m> Client<'m> {
    fn new(store: &'m Store) -> Self {
        let feed = CurveFeed::new(store.curve(), START.into());
        Self { cache: Cache::new(store), feed, totals: ReadTotals::default(), ttl_seconds: None }
    }

    fn read(&mut self, number: usize, value_bytes: usize) {
        let (key, now) = (key(number), self.cache.now);
        let hashed = self.cache.store.key(&key);
        self.feed.refresh();
        self.totals.reads += 1;
        if self.cache.get(&key).is_some() {
            return self
                .feed
                .note_hit(hashed.hash, &self.cache.owner(&key).peek(hashed, now).unwrap());
        }
        self.totals.misses += 1;
        self.feed.note_miss(hashed.hash);
        let expires = self.ttl_seconds.map_or(UnixTime::NEVER, |ttl| UnixTime(now.0 + ttl));
        let (value, attributes) =
            (vec![0; value_bytes], Attributes { expires, ..Attributes::default() });
        let item = self.cache.write(&key, |shard| shard.set(hashed, &value, attributes, now));
        self.feed.note_write(hashed.hash, &item.unwrap());
    }

    fn pass(&mut self, time: Duration) {
        self.feed.now = self.feed.now + time;
        self.cache.now = self.feed.now.seconds();
    }

    fn curve(&self) -> Curve {
        self.cache.store.curve().report(self.totals, self.feed.now)
    }

    fn percents(&self) -> Vec<f64> {
        self.curve().points.iter().map(|point| 100.0 * point.miss_ratio.unwrap()).collect()
    }
}

#[test]
fn on_zipf_each_point_is_near_a_real_run() {
    let run = |memory_mb: usize| {
        let (store, mut random) = (store(memory_mb << 10, 1), SmallRng::seed_from_u64(1));
        let (mut client, ranks) = (Client::new(&store), Zipf::new(30_000.0, 0.9).unwrap());
        for _ in 0..50_000 {
            let number = random.sample::<f64, _>(ranks) as usize;
            client.read(number, 500 << (number % 3));
            client.pass(Duration::from_micros(100));
        }
        client.percents()
    };
    let runs = [2, 4, 8, 16, 32].map(run);
    let real = runs.each_ref().map(|percents| percents[2]);
    assert!(real[0] > real[4] + 15.0, "{real:?}");
    let errors = runs[2].iter().zip(real).map(|(estimate, real)| (estimate - real).abs());
    assert!(errors.fold(0.0, f64::max) < 2.0, "{:?} for {real:?}", runs[2]);
}

#[test]
fn no_size_saves_a_miss_that_an_expiry_or_a_flush_causes() {
    let store = store(8 << 10, 1);
    let mut client = Client::new(&store);
    client.ttl_seconds = Some(2);
    for round in 0..20 {
        (0..100).for_each(|number| client.read(number, 10));
        if round == 10 {
            client.cache.flush(client.cache.now);
            client.feed.note_flush(client.cache.now);
        }
        client.pass(Duration::from_secs(1));
    }
    assert!(client.curve().points.iter().all(|point| point.miss_ratio == Some(0.55)));
}

#[test]
fn items_from_before_the_sample_began_are_not_taken_for_misses() {
    let store = store(8 << 10, 1);
    let mut client = Client::new(&store);
    (0..100).for_each(|number| client.cache.set(&key(number), b"v").unwrap());
    (0..100).for_each(|number| client.read(number, 1));
    assert_eq!(client.percents(), [0.0; 5]);
}

#[test]
fn a_heavy_load_shrinks_the_sample_and_later_periods_restore_it_and_forget_its_misses() {
    let store = store(8 << 10, 1);
    let mut client = Client::new(&store);
    (0..1000).for_each(|number| client.read(number, 1));
    let item = client.cache.owner(b"").peek(store.key(&key(0)), START).unwrap();
    let hashes = Vec::from_iter((0..1000).map(|number| store.key(&key(number)).hash));
    for _ in 0..500 {
        client.feed.refresh();
        hashes.iter().for_each(|&hash| client.feed.note_hit(hash, &item));
    }
    assert!(client.curve().points.iter().all(|point| point.sample_rate < 0.2));
    for _ in 0..20 {
        client.pass(Duration::from_secs(600));
        store.curve().tick(8 << 20, || client.totals, client.feed.now);
    }
    (0..1000).for_each(|number| client.read(number, 1));
    assert!(client.curve().points.iter().all(|point| point.sample_rate == 1.0));
    assert_eq!((client.percents(), client.curve().seconds), (vec![0.0; 5], 600));
}
