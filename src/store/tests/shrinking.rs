//! An index that has more buckets than its items need.

use std::collections::BTreeSet;

use super::{Cache, START, key, store};
use crate::store::{PAGE_BYTES, Scan};

fn tiny_key(number: usize) -> Vec<u8> {
    format!("{number:x}").into()
}

fn fill_with_large_values(cache: &mut Cache, memory_kb: usize) -> u64 {
    for number in 0..memory_kb / 2 {
        cache.set(&key(number), &[7; 10_000]).unwrap();
        cache.maintain();
    }
    cache.store.usage().item_bytes
}

#[test]
fn a_cache_that_was_full_of_tiny_items_holds_as_much_as_a_new_one() {
    let [new, used] = [(); 2].map(|()| store(16 << 10, 2));
    let mut cache = Cache::new(&used);
    (0..600_000).for_each(|number| cache.set(&tiny_key(number), b"x").unwrap());
    assert!(used.usage().index_bytes > 4 << 20);
    let held = fill_with_large_values(&mut cache, 16 << 10);
    let possible = fill_with_large_values(&mut Cache::new(&new), 16 << 10);
    assert!(held * 100 >= possible * 97, "{held} of {possible}: {:?}", used.usage());
}

#[test]
fn any_store_takes_a_value_of_half_its_size_after_tiny_items() {
    for memory_kb in [1 << 10, 2 << 10, 3 << 10] {
        let config = super::Config { max_item_bytes: memory_kb << 9, ..store(memory_kb, 1).config };
        let store = super::Store::create(config).unwrap();
        let mut cache = Cache::new(&store);
        (0..memory_kb * 40).for_each(|number| cache.set(&tiny_key(number), b"x").unwrap());
        assert_eq!(cache.set(b"large", &vec![1; (memory_kb << 9) - 100]), Ok(()));
    }
}

#[test]
fn eviction_goes_on_where_the_index_has_shrunk_under_it() {
    let store = store(8 << 10, 1);
    let mut cache = Cache::new(&store);
    for tiny_items in [300_000, 350_000, 400_000] {
        (0..tiny_items).for_each(|number| cache.set(&tiny_key(number), b"x").unwrap());
        cache.flush(START);
        cache.maintain();
        assert!(fill_with_large_values(&mut cache, 8 << 10) > 7 << 20);
        assert!((0..4096).filter_map(|number| cache.get(&key(number))).all(|it| it == [7; 10_000]));
    }
}

#[test]
fn no_page_of_the_index_is_reused_while_a_reader_may_be_in_it() {
    let store = store(8 << 10, 1);
    let (mut cache, mut slow) = (Cache::new(&store), store.reader());
    (0..100_000).for_each(|number| cache.set(&tiny_key(number), b"x").unwrap());
    let full = store.usage().index_bytes;
    cache.flush(START);
    cache.maintain();
    assert_eq!(store.usage().index_bytes, full);
    slow.sleep();
    cache.maintain();
    assert_eq!(store.usage().index_bytes, 2 * PAGE_BYTES as u64);
}

#[test]
fn merges_hide_no_key_from_a_scan_and_none_from_a_sweep() {
    let store = store(32 << 10, 1);
    let mut cache = Cache::new(&store);
    let lasting: BTreeSet<_> = (0..2000).map(|number| format!("lasting:{number}")).collect();
    lasting.iter().for_each(|name| cache.set(name.as_bytes(), b"x").unwrap());
    (0..300).for_each(|number| cache.set(format!("doomed:{number}").as_bytes(), b"x").unwrap());
    (0..200_000).for_each(|number| cache.set(&tiny_key(number), b"x").unwrap());
    cache.delete_prefix(b"doomed:");

    let (mut scan, mut seen, mut brief) = (Scan::default(), Vec::new(), 0..200_000);
    while let Some(items) = scan.step(&store, START) {
        seen.extend(items.map(|(name, _)| String::from_utf8(name.into()).unwrap()));
        for number in brief.by_ref().take(50) {
            assert!(cache.delete(&tiny_key(number)));
        }
        cache.maintain();
    }
    seen.retain(|name| name.contains(':'));
    seen.sort();
    assert!(store.usage().index_bytes < 400 << 10, "{:?}", store.usage());
    assert!(seen.iter().eq(&lasting));
    // These push the first prefix out of its table.
    (0..2000).for_each(|number| cache.delete_prefix(format!("other:{number}").as_bytes()));
    assert!((0..300).all(|number| cache.get(format!("doomed:{number}").as_bytes()).is_none()));
}

#[test]
fn one_sweep_serves_many_prefix_deletes() {
    let store = store(16 << 10, 1);
    let mut cache = Cache::new(&store);
    (0..200_000).for_each(|number| cache.set(&tiny_key(number), b"x").unwrap());
    cache.maintain();
    let (before, buckets) = (cache.shards[0].effort, cache.shards[0].index.table.len());
    for number in 0..1000 {
        cache.delete_prefix(format!("user:{number}:").as_bytes());
        cache.maintain();
    }
    let passes = (cache.shards[0].effort - before) / buckets;
    assert!((4..=12).contains(&passes), "{passes}");
}
