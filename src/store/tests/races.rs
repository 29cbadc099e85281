//! Readers against writers, on a cache that is growing, full and evicting.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::thread;

use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};

use super::{Cache, START, store};
use crate::store::format::item::{Attributes, Item, Kind};
use crate::store::index::reader::{Lookup, PinnedItem, Probes};
use crate::store::key::ShardId;
use crate::store::shard::Shard;
use crate::store::write::Refusal;
use crate::store::{Source, Store};

const SHARDS: usize = 4;
const READERS: usize = 4;

fn key(number: usize) -> Vec<u8> {
    format!("key:{number};").into()
}

/// Every word depends on key and version, so that any mixture shows.
fn value(number: usize, version: u64, max_words: u64) -> Vec<u8> {
    let mut random = SmallRng::seed_from_u64((number as u64) << 32 | version);
    let bound = if random.random_ratio(1, 50) { max_words } else { 8 };
    let filler = (0..random.random_range(0..bound)).map(|_| random.random());
    [version].into_iter().chain(filler).flat_map(u64::to_le_bytes).collect()
}

struct Race<'m> {
    store: &'m Store,
    /// By key: the version of the last write or delete that has returned.
    acknowledged: Vec<AtomicU64>,
    max_words: u64,
    /// Whether a key that was written may be missing.
    loses_keys: bool,
    over: AtomicBool,
    pins: AtomicU64,
}

impl Race<'_> {
    fn run(store: &Store, keys: usize, writes: u64, max_words: u64, loses_keys: bool) {
        let acknowledged = (0..keys).map(|_| AtomicU64::new(0)).collect();
        let race = &Race {
            store,
            acknowledged,
            max_words,
            loses_keys,
            over: false.into(),
            pins: 0.into(),
        };
        thread::scope(|scope| {
            let readers: Vec<_> =
                (0..READERS).map(|seed| scope.spawn(move || race.read(seed as u64))).collect();
            let writers: Vec<_> =
                store.shard_ids().map(|id| scope.spawn(move || race.write(id, writes))).collect();
            let results: Vec<_> = writers.into_iter().map(|writer| writer.join()).collect();
            race.over.store(true, Relaxed);
            assert!(results.iter().all(Result::is_ok));
            let hits: u64 = readers.into_iter().map(|reader| reader.join().unwrap()).sum();
            assert!(hits > 1000, "only {hits} reads raced with the writes");
            assert!(max_words < 4000 || race.pins.load(Relaxed) > 100, "few values were pinned");
        });
    }

    /// Half of the picks go to a few keys, so that readers and writers meet.
    fn pick(&self, random: &mut SmallRng) -> usize {
        let bound = if random.random() { 16 } else { self.acknowledged.len() };
        random.random_range(0..bound)
    }

    fn write(&self, id: ShardId, writes: u64) {
        let mut shard: Shard = self.store.claim(id).unwrap();
        let mut random = SmallRng::seed_from_u64(100 + id.0 as u64);
        for version in 1..=writes {
            let number = self.pick(&mut random);
            let key = key(number);
            let key = self.store.key(&key);
            if self.store.shard_of(key.hash) != id {
                continue;
            }
            if self.loses_keys && random.random_ratio(1, 10) {
                if !random.random_ratio(1, 20)
                    || shard.delete_prefix(key.bytes, Source::UNKNOWN, START.into()).is_err()
                {
                    shard.delete(key, START);
                }
            } else {
                let bytes = &value(number, version, self.max_words);
                let attributes = Attributes { flags: number as u32, ..Attributes::default() };
                match shard.set(key, bytes, attributes, START) {
                    Err(Refusal::NotYet) => continue,
                    result => drop(result.unwrap()),
                }
            }
            self.acknowledged[number].store(version, Release);
            if shard.needs_maintenance() {
                shard.maintain(START);
            }
        }
    }

    #[track_caller]
    fn check(&self, item: Item, number: usize, acknowledged: u64) {
        assert_eq!(item.summary.flags, number as u32, "another key's item");
        let version = u64::from_le_bytes(*item.value.first_chunk().unwrap());
        let is_deleted = item.summary.state.kind == Kind::Deleted;
        assert!(is_deleted || version >= acknowledged, "older than an acknowledged write");
        assert!(item.value == value(number, version, self.max_words), "a torn value");
    }

    fn read(&self, seed: u64) -> u64 {
        let (mut reader, mut hits) = (self.store.reader(), 0);
        let mut random = SmallRng::seed_from_u64(seed);
        while !self.over.load(Relaxed) {
            reader.wake();
            let number = self.pick(&mut random);
            let acknowledged = self.acknowledged[number].load(Acquire);
            let name = key(number);
            let key = self.store.key(&name);
            let check = |item: Item| self.check(item, number, acknowledged);
            let mut probes = Probes::new();
            reader.probe([key.hash].into_iter(), &mut probes);
            reader.get_probed(&probes[0], key.bytes, usize::MAX, START).inspect(|it| check(it.0));
            if let Some(PinnedItem { runs, item, .. }) = reader.pin(key, usize::MAX, START) {
                // The owner gets its chance to replace the item and to reuse the pages.
                thread::yield_now();
                let parts = runs.iter().map(AsRef::as_ref).chain([item.value]);
                check(Item { value: &Vec::from_iter(parts).concat(), ..item });
                self.pins.fetch_add(1, Relaxed);
            }
            match reader.get(key, START) {
                Lookup::Found(item, visit) => {
                    visit.record_hit(START);
                    check(item);
                    hits += 1;
                }
                Lookup::Miss | Lookup::Dead(_) => {
                    assert!(self.loses_keys || acknowledged == 0, "a false miss")
                }
                Lookup::OnFlash(_) | Lookup::AskOwner => {}
            }
        }
        hits
    }
}

#[test]
fn a_full_cache_serves_no_torn_foreign_or_outdated_value() {
    let store = store(4 << 10, SHARDS);
    Race::run(&store, 200_000, 1_500_000, 5000, true);
    let usage = store.usage();
    assert!(usage.evictions > 10_000 && usage.pages_moved > 1000, "{usage:?}");
    assert!(usage.index_bytes > 2 * (16 << 10) * SHARDS as u64, "{usage:?}");
}

#[test]
fn a_growing_index_never_hides_a_key() {
    let store = store(256 << 10, SHARDS);
    Race::run(&store, 400_000, 1_500_000, 100, false);
    assert!(store.usage().items > 300_000);
}

#[test]
fn an_index_that_grows_and_shrinks_never_hides_a_key_or_harms_an_item() {
    let (store, keys) = (&store(8 << 10, 1), 500);
    let acknowledged = (0..keys).map(|_| AtomicU64::new(1)).collect();
    let race = &Race {
        store,
        acknowledged,
        max_words: 100,
        loses_keys: false,
        over: false.into(),
        pins: 0.into(),
    };
    let mut cache = Cache::new(store);
    for number in 0..keys {
        let (name, attributes) =
            (key(number), Attributes { flags: number as u32, ..Default::default() });
        cache.shards[0].set(store.key(&name), &value(number, 1, 100), attributes, START).unwrap();
    }
    thread::scope(|scope| {
        let readers = [0, 1].map(|seed| scope.spawn(move || race.read(seed)));
        let writer = scope.spawn(move || {
            let mut shard = Shard::new(store, ShardId(0));
            for _ in 0..20 {
                for name in (0..30_000).map(|number| format!("brief:{number}")) {
                    let _ =
                        shard.set(store.key(name.as_bytes()), b"", Attributes::default(), START);
                }
                shard.delete_prefix(b"brief:", Source::UNKNOWN, START.into()).unwrap();
                shard.start_sweep();
                while store.usage().index_bytes > 64 << 10 {
                    shard.maintain(START);
                }
            }
        });
        cache.reader.sleep();
        let outcome = writer.join();
        race.over.store(true, Relaxed);
        assert!(outcome.is_ok() && readers.into_iter().all(|it| it.join().unwrap() > 1000));
    });
}
