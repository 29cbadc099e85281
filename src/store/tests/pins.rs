//! Large values that are read from where they lie.

use super::{Cache, START, key, store};
use crate::store::alloc::class::PAGE_BYTES;
use crate::store::{Config, PinnedRun, Refusal, Store};

fn value(number: usize, bytes: usize) -> Vec<u8> {
    (0..bytes).map(|index| (index % 251 + number) as u8).collect()
}

/// The pinned part of a value, and a copy of the rest.
fn pin<'m>(cache: &mut Cache<'m>, key: &[u8]) -> Option<(Vec<PinnedRun<'m>>, Vec<u8>)> {
    let pinned = cache.reader.pin(cache.store.key(key), usize::MAX, START)?;
    Some((pinned.runs, pinned.item.value.into()))
}

fn whole((runs, rest): &(Vec<PinnedRun>, Vec<u8>)) -> Vec<u8> {
    Vec::from_iter(runs.iter().map(PinnedRun::as_ref).chain([&rest[..]])).concat()
}

#[test]
fn a_pinned_value_is_whole_at_every_length_around_the_ends_of_pages() {
    let store = store(4 << 10, 1);
    let mut cache = Cache::new(&store);
    for bytes in (1..=3).flat_map(|pages| pages * PAGE_BYTES - 100..pages * PAGE_BYTES + 20) {
        cache.set(b"key", &value(0, bytes)).unwrap();
        match pin(&mut cache, b"key") {
            Some(pinned) => assert!(whole(&pinned) == value(0, bytes), "{bytes}"),
            None => assert!(bytes < PAGE_BYTES),
        }
    }
}

#[test]
fn a_pinned_value_outlasts_its_item_and_its_pages_then_come_back() {
    let store = store(4 << 10, 2);
    let mut cache = Cache::new(&store);
    let empty_bytes = store.usage().page_bytes;
    cache.set(b"pinned", &value(0, 500_000)).unwrap();
    let pinned = pin(&mut cache, b"pinned").unwrap();
    cache.set(b"pinned", &value(1, 500_000)).unwrap();
    let later = pin(&mut cache, b"pinned").unwrap();
    cache.delete(b"pinned");
    drop(later);
    (2..100).for_each(|number| cache.set(&key(number), &value(number, 200_000)).unwrap());
    cache.flush(START);
    cache.shards.iter_mut().for_each(|shard| shard.start_sweep());
    cache.maintain();
    assert!(whole(&pinned) == value(0, 500_000));
    assert!((480_000..600_000).contains(&(store.usage().page_bytes - empty_bytes)));
    drop(pinned);
    cache.maintain();
    assert!(store.usage().page_bytes < empty_bytes + 100_000);
}

#[test]
fn a_write_that_lacks_only_pinned_pages_waits_for_them_even_with_no_evictions() {
    let config = Config { memory_bytes: 2 << 20, evicts: false, ..Config::default() };
    let store = Store::create(config).unwrap();
    let mut cache = Cache::new(&store);
    cache.set(b"old", &value(0, 1_000_000)).unwrap();
    let pinned = pin(&mut cache, b"old").unwrap();
    cache.delete(b"old");
    assert_eq!(cache.set(b"new", &value(1, 1_040_000)), Err(Refusal::NotYet));
    drop(pinned);
    assert_eq!(cache.set(b"new", &value(1, 1_040_000)), Ok(()));
}
