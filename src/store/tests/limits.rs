//! The store at the edges of its memory and its counters.

use std::collections::HashMap;

use super::{Cache, key, store};
use crate::store::consistency::watermarks::MAX_LIVE_SPAN;
use crate::store::format::item::SEQUENCE_BITS;
use crate::store::format::layout::PrivateField;
use crate::store::index::reader::Lookup;
use crate::store::index::scan::Scan;
use crate::store::write::Refusal;

#[test]
fn a_small_item_costs_at_most_85_bytes_whatever_the_size_of_the_index() {
    let store = store(64 << 10, 2);
    let mut cache = Cache::new(&store);
    for number in 1..=600_000 {
        cache.set(&key(number), &[b'v'; 32]).unwrap();
        if number >= 100_000 && number % 10_000 == 0 {
            let usage = store.usage();
            assert_eq!(usage.items, number as u64);
            assert!(usage.page_bytes <= 85 * usage.items, "{usage:?}");
        }
    }
}

#[test]
fn keys_in_use_outlive_a_stream_of_new_ones() {
    let store = store(2 << 10, 1);
    let mut cache = Cache::new(&store);
    let mut misses = 0;
    for number in 0..200_000 {
        cache.set(&key(number), &[b'v'; 32]).unwrap();
        if cache.get(&key(number % 1000)).is_none() {
            cache.set(&key(number % 1000), &[b'v'; 32]).unwrap();
            misses += 1;
        }
    }
    assert!(misses < 100, "{misses}");
    assert!(store.usage().evictions > 150_000);
}

#[test]
fn a_cache_full_of_small_items_takes_the_largest_on_every_shard() {
    let store = store(8 << 10, 8);
    let mut cache = Cache::new(&store);
    for number in 0..200_000 {
        cache.set(&key(number), &[b'v'; 32]).unwrap();
    }
    let large = vec![b'L'; 1_040_000];
    for number in 0..40 {
        cache.set(&key(number), &large).unwrap();
        assert!(cache.get(&key(number)).unwrap() == large);
    }
}

#[test]
fn a_set_that_cannot_fit_evicts_nothing() {
    let store = store(1 << 10, 1);
    let mut cache = Cache::new(&store);
    cache.set(b"key", b"old").unwrap();
    cache.set(b"bystander", b"kept").unwrap();
    assert_eq!(cache.set(b"key", &vec![0; 2 << 20]), Err(Refusal::OutOfMemory));
    assert_eq!(cache.get(b"key").unwrap(), b"old");
    assert_eq!(cache.get(b"bystander").unwrap(), b"kept");
}

#[test]
fn a_lowered_limit_is_reached_by_maintenance() {
    let store = store(16 << 10, 2);
    let mut cache = Cache::new(&store);
    for number in 0..20_000 {
        cache.set(&key(number), &[b'v'; 1000]).unwrap();
    }
    assert!(store.set_limit_bytes(8 << 20));
    cache.maintain();
    assert!((7 << 20..=8 << 20).contains(&store.usage().page_bytes), "{:?}", store.usage());
    assert!(!store.set_limit_bytes(17 << 20));
}

#[test]
fn a_flushed_item_stays_dead_and_cas_keeps_rising_as_the_sequence_wraps() {
    let store = store(1 << 10, 1);
    let mut cache = Cache::new(&store);
    cache.set(b"flushed", b"value").unwrap();
    cache.flush(cache.now);
    let mut last_cas = 0;
    while cache.shards[0].sequence() < 3 << SEQUENCE_BITS {
        cache.shards[0].private.add(PrivateField::NextSequence, MAX_LIVE_SPAN as usize / 4);
        cache.set(b"new", b"value").unwrap();
        let Lookup::Found(item, _) = cache.reader.get(store.key(b"new"), cache.now) else {
            panic!("a new item is missing");
        };
        assert!(item.summary.cas > last_cas);
        last_cas = item.summary.cas;
        assert_eq!(cache.get(b"flushed"), None);
        cache.maintain();
    }
}

#[test]
fn a_limit_that_the_index_would_fill_is_refused() {
    let store = store(32 << 10, 2);
    let mut cache = Cache::new(&store);
    (0..700_000).for_each(|number: u32| cache.set(&number.to_le_bytes(), b"").unwrap());
    assert!(!store.set_limit_bytes(10 << 20));
}

#[test]
fn deleted_values_are_no_items_and_go_before_any_live_one() {
    let store = store(4 << 10, 1);
    let mut cache = Cache::new(&store);
    (0..3000).for_each(|number| cache.set(&key(number), &[b'v'; 1000]).unwrap());
    (0..3000).step_by(2).for_each(|number| assert!(cache.delete(&key(number))));
    assert_eq!((store.usage().items, store.usage().deleted_values), (1500, 1500));
    (3000..5000).for_each(|number| cache.set(&key(number), &[b'v'; 1000]).unwrap());
    assert_eq!((store.usage().items, store.usage().evictions), (3500, 0));

    assert!(store.usage().deleted_values > 0);
    cache.now.0 += 10;
    cache.maintain();
    assert_eq!((store.usage().items, store.usage().deleted_values), (3500, 0));
}

#[test]
fn a_scan_sees_each_item_once_while_the_index_grows() {
    let store = store(32 << 10, 2);
    let mut cache = Cache::new(&store);
    (0..5000).for_each(|number| cache.set(&key(number), b"").unwrap());
    let (mut scan, mut seen, mut next) = (Scan::default(), HashMap::new(), 5000);
    while let Some(items) = scan.step(&store, cache.now) {
        items.for_each(|(key, _)| *seen.entry(key.to_vec()).or_insert(0) += 1);
        (next..100_000).take(20).for_each(|number| cache.set(&key(number), b"").unwrap());
        next += 20;
    }
    assert!((0..5000).all(|number| seen.contains_key(&key(number))));
    assert!(seen.values().all(|&count| count == 1));
}
