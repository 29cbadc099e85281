//! What eviction keeps, on loads that favour recency and on loads that favour frequency.

use std::ops::Range;

use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};
use rand_distr::Zipf;

use super::{Cache, key, store};
use crate::store::format::layout::{PolicyField, PrivateField};
use crate::store::key::ShardId;

const MEMORY_KB: usize = 8 << 10;
/// How many values of 1,000 bytes memcached holds in that memory.
const ROOM: usize = 7080;
/// Where the keys of a second load start.
const OTHERS: usize = 1 << 30;

impl Cache<'_> {
    fn put(&mut self, number: usize, value_bytes: usize) {
        self.set(&key(number), &vec![0; value_bytes]).unwrap();
        self.maintain_if_needed();
    }

    fn misses(&mut self, number: usize) -> bool {
        self.get(&key(number)).is_none()
    }

    /// Writes each key, and reads it after each of the lags. Returns how many reads missed.
    fn pass_tokens(&mut self, numbers: Range<usize>, lags: &[usize], value_bytes: usize) -> usize {
        let mut misses = 0;
        for number in numbers {
            self.put(number, value_bytes);
            let earlier = lags.iter().filter_map(|&lag| number.checked_sub(lag));
            misses += earlier.filter(|&earlier| self.misses(earlier)).count();
        }
        misses
    }

    /// Returns how many reads missed.
    fn read_zipf(&mut self, reads: usize, value_bytes: fn(usize) -> usize) -> usize {
        let (ranks, mut random) = (Zipf::new(100_000.0, 0.99).unwrap(), SmallRng::seed_from_u64(1));
        let numbers = (0..reads).map(|_| OTHERS + random.sample::<f64, _>(ranks) as usize);
        numbers.filter(|&number| self.look_aside(number, value_bytes(number))).count()
    }
}

#[test]
fn a_new_cache_keeps_unread_keys_as_long_as_memcached() {
    for (value_bytes, room) in [(32, 69_900), (1000, ROOM), (10_000, 736)] {
        let store = store(MEMORY_KB, 2);
        let misses = Cache::new(&store).pass_tokens(0..4 * room, &[room * 85 / 100], value_bytes);
        assert!(misses <= room / 1000, "{misses} misses of {value_bytes} bytes");
    }
}

#[test]
fn keys_that_have_been_read_twice_do_not_crowd_out_unread_ones() {
    let store = store(MEMORY_KB, 2);
    assert_eq!(Cache::new(&store).pass_tokens(0..5 * ROOM, &[ROOM / 5, 2 * ROOM / 5], 1000), 0);
}

#[test]
fn misses_that_are_never_filled_take_memory_from_an_earlier_load() {
    let store = store(MEMORY_KB, 2);
    let mut cache = Cache::new(&store);
    (0..4 * ROOM).for_each(|step| _ = cache.look_aside(OTHERS + step % ROOM, 1000));
    let lags = [ROOM * 85 / 100];
    assert!(cache.pass_tokens(0..2 * ROOM, &lags, 1000) < ROOM / 2);
    assert!(cache.pass_tokens(2 * ROOM..5 * ROOM, &lags, 1000) < 10);
}

#[test]
fn keys_of_every_size_outlast_a_load_that_favoured_small_ones() {
    let store = store(MEMORY_KB, 2);
    let mut cache = Cache::new(&store);
    let size = |number: usize| [50, 200, 750, 3000][number % 4];
    cache.read_zipf(200_000, size);
    let mut misses = 0;
    for number in 0..3 * ROOM {
        cache.put(number, size(number));
        misses +=
            usize::from(number.checked_sub(ROOM * 2 / 5).is_some_and(|old| cache.misses(old)));
    }
    assert!(misses < ROOM / 50, "{misses}");
}

#[test]
fn keys_that_are_filled_and_read_later_hit_right_after_a_load_of_popular_keys() {
    let store = store(MEMORY_KB, 2);
    let mut cache = Cache::new(&store);
    cache.read_zipf(400_000, |_| 1000);
    let mut misses = 0;
    for number in 0..2 * ROOM {
        cache.look_aside(number, 1000);
        misses += usize::from(number.checked_sub(ROOM / 2).is_some_and(|old| cache.misses(old)));
    }
    assert!(misses < ROOM / 20, "{misses}");
}

#[test]
fn a_few_small_keys_outlast_many_large_ones() {
    let store = store(MEMORY_KB, 2);
    let mut cache = Cache::new(&store);
    for number in 0..4000 {
        cache.put(OTHERS + number, 10_000);
        cache.put(number, 50);
        assert!(number < 1500 || !cache.misses(number - 1500), "{number}");
    }
}

#[test]
fn a_few_quiet_keys_outlast_a_burst_of_another_size() {
    for (quiet_bytes, count, burst_bytes) in [(300, 2500, 10_000), (10_000, 50, 300)] {
        let store = store(MEMORY_KB, 2);
        let mut cache = Cache::new(&store);
        (0..count).for_each(|number| cache.put(number, quiet_bytes));
        let burst = 4 * (MEMORY_KB << 10) / burst_bytes;
        (OTHERS..OTHERS + burst).for_each(|number| cache.put(number, burst_bytes));
        let misses = (0..count).filter(|&number| cache.misses(number)).count();
        assert!(misses <= count / 100, "{misses} of {count}");
    }
}

#[test]
fn unread_small_keys_of_an_earlier_load_do_not_linger() {
    let store = store(MEMORY_KB, 2);
    let mut cache = Cache::new(&store);
    cache.pass_tokens(OTHERS..OTHERS + 120_000, &[], 32);
    cache.pass_tokens(0..5000, &[], 4000);
    assert!(cache.count_present(OTHERS..OTHERS + 120_000) < 1000);
}

#[test]
fn sessions_that_are_rewritten_stay_until_they_end() {
    let store = store(MEMORY_KB, 2);
    let mut cache = Cache::new(&store);
    for number in 0..4 * ROOM {
        cache.put(number, 1000);
        for session in (1..=3).filter_map(|visit| number.checked_sub(visit * ROOM / 5)) {
            assert!(!cache.misses(session), "{session}");
            cache.put(session, 1000);
        }
    }
}

#[test]
fn a_hot_set_that_shifts_misses_hardly_more_than_once_a_key() {
    let store = store(MEMORY_KB, 2);
    let (mut cache, mut random) = (Cache::new(&store), SmallRng::seed_from_u64(1));
    let keys = ROOM * 6 / 10;
    for first in (0..8).map(|set| set * keys) {
        let misses = (0..8 * keys)
            .filter(|_| cache.look_aside(first + random.random_range(0..keys), 1000))
            .count();
        assert!(misses < keys * 105 / 100, "{misses} of {keys}, from {first}");
    }
}

#[test]
fn popular_keys_miss_less_than_in_an_lru_and_small_ones_less_still() {
    let misses_with = |value_bytes| {
        let store = store(MEMORY_KB, 2);
        Cache::new(&store).read_zipf(400_000, value_bytes)
    };
    // An LRU of as many items misses about 125,000 times.
    let alike = misses_with(|_| 1000);
    let mixed = misses_with(|number| [50, 200, 750, 3000][number % 4]);
    assert!(alike < 112_000 && mixed < alike * 95 / 100, "{alike} and {mixed}");
}

#[test]
fn a_scan_of_cold_keys_of_any_size_leaves_the_hot_set() {
    for value_bytes in [32, 3000, 100_000] {
        let store = store(MEMORY_KB, 2);
        let mut cache = Cache::new(&store);
        for _ in 0..3 {
            (0..40_000).for_each(|number| _ = cache.look_aside(number, 32));
        }
        let scanned = (32 << 20) / (value_bytes + 50);
        (0..scanned).for_each(|number| _ = cache.look_aside(OTHERS + number, value_bytes));
        let kept = cache.count_present(0..40_000);
        assert!(kept > 39_200, "{kept} are left by values of {value_bytes}");
    }
}

#[test]
fn of_keys_that_nobody_reads_the_newest_stay() {
    let store = store(4 << 10, 2);
    let mut cache = Cache::new(&store);
    (0..200_000).for_each(|number| _ = cache.look_aside(number, 32));
    assert_eq!(cache.count_present(170_000..200_000), 30_000);
    // One key in 255 is taken for another's ghost.
    assert!(cache.count_present(0..100_000) < 400);
}

#[test]
fn items_written_very_long_ago_go_first_and_in_order() {
    let store = store(MEMORY_KB, 1);
    let mut cache = Cache::new(&store);
    for number in 0..ROOM {
        cache.put(OTHERS + number, 1000);
        cache.shards[0].private.add(PrivateField::NextSequence, (1 << 41) / ROOM);
    }
    cache.shards[0].private.add(PrivateField::NextSequence, 1 << 36);
    cache.pass_tokens(0..ROOM / 2, &[], 1000);
    let newer = OTHERS + ROOM * 6 / 10..OTHERS + ROOM;
    assert_eq!(cache.count_present(newer.clone()), newer.len());
    assert_eq!(cache.pass_tokens(ROOM / 2..3 * ROOM, &[ROOM * 8 / 10], 1000), 0);
}

#[test]
fn the_next_owner_of_a_shard_goes_on_with_its_policy() {
    let store = store(MEMORY_KB, 1);
    let mut cache = Cache::new(&store);
    cache.read_zipf(300_000, |_| 1000);
    let record = store.layout.policy(store.mapping.memory(), ShardId(0));
    let learned = record.get(PolicyField::ProbationShare) as i64;
    cache.shards[0].evictor = Default::default();
    cache.pass_tokens(0..50, &[], 1000);
    assert!(learned < 0 && record.get(PolicyField::ProbationShare) as i64 == learned);
}
