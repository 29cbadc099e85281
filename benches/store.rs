//! The index and the allocator, on one shard, in time per key.

use std::hint::black_box;

use criterion::{Criterion, Throughput, criterion_group, criterion_main};
use lookaside::base::time::UnixTime;
use lookaside::store::{Attributes, Config, Shard, ShardId, Store};
use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};

const NOW: UnixTime = UnixTime(1);
const KEYS: u64 = 1_000_000;
const BATCH: usize = 24;

fn store(memory_mb: usize) -> Store {
    Store::create(Config { memory_bytes: memory_mb << 20, ..Config::default() }).unwrap()
}

fn key(number: u64) -> [u8; 20] {
    let mut key = [b'k'; 20];
    key[..8].copy_from_slice(&number.to_le_bytes());
    key
}

fn set(store: &Store, shard: &mut Shard, number: u64, bytes: &[u8]) {
    shard.set(store.key(&key(number)), bytes, Attributes::default(), NOW).unwrap();
}

fn index(criterion: &mut Criterion) {
    let store = store(128);
    let mut shard = store.claim(ShardId(0)).unwrap();
    (0..KEYS).for_each(|number| set(&store, &mut shard, number, &[0; 32]));
    let (mut reader, mut random) = (store.reader(), SmallRng::seed_from_u64(1));

    let mut group = criterion.benchmark_group("index");
    group.throughput(Throughput::Elements(BATCH as u64));
    let cases = [("hits", 0, true), ("hits without prefetch", 0, false), ("misses", KEYS, true)];
    for (name, first, prefetch) in cases {
        group.bench_function(name, |bencher| {
            bencher.iter(|| {
                let names = [(); BATCH].map(|()| key(first + random.random_range(0..KEYS)));
                let keys = names.each_ref().map(|name| store.key(name));
                if prefetch {
                    reader.prefetch(keys.iter().map(|key| key.hash));
                }
                for key in keys {
                    black_box(reader.get(key, NOW));
                }
            });
        });
    }
}

/// Every set is of a new key into a full cache, so it evicts.
fn allocator(criterion: &mut Criterion) {
    let bytes = vec![0; 500_000];
    let cases = [("32 B", 32..33), ("500 KB", 500_000..500_001), ("0 to 20 KB", 0..20_000)];
    let mut group = criterion.benchmark_group("allocator");
    for (name, sizes) in cases {
        let store = store(64);
        let mut shard = store.claim(ShardId(0)).unwrap();
        let (mut number, mut random) = (0, SmallRng::seed_from_u64(1));
        let mut set_next = || {
            number += 1;
            set(&store, &mut shard, number, &bytes[..random.random_range(sizes.clone())]);
        };
        while store.usage().evictions == 0 {
            set_next();
        }
        group.bench_function(name, |bencher| bencher.iter(&mut set_next));
    }
}

criterion_group!(benches, index, allocator);
criterion_main!(benches);
