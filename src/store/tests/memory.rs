//! How pages move, and what goes before a live item.

use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};

use super::{Cache, key, store};
use crate::base::time::UnixTime;
use crate::store::format::item::Attributes;
use crate::store::format::layout::PrivateField;
use crate::store::key::ShardId;
use crate::store::write::Refusal;
use crate::store::{Config, Store};

impl Cache<'_> {
    /// Returns whether it missed.
    pub(super) fn look_aside(&mut self, number: usize, value_bytes: usize) -> bool {
        let misses = self.get(&key(number)).is_none();
        if misses {
            self.set(&key(number), &vec![number as u8; value_bytes]).unwrap();
        }
        self.maintain_if_needed();
        misses
    }

    pub(super) fn maintain_if_needed(&mut self) {
        self.shards
            .iter_mut()
            .filter(|shard| shard.needs_maintenance())
            .for_each(|shard| shard.maintain(self.now));
    }

    fn set_for(&mut self, number: usize, value_bytes: usize, ttl_seconds: u32) {
        let (name, now) = (key(number), self.now);
        let attributes =
            Attributes { expires: UnixTime(now.0 + ttl_seconds), ..Attributes::default() };
        let hashed = self.store.key(&name);
        self.write(&name, |shard| shard.set(hashed, &vec![0; value_bytes], attributes, now))
            .unwrap();
    }

    pub(super) fn count_present(&mut self, numbers: impl Iterator<Item = usize>) -> usize {
        numbers.filter(|&number| self.get(&key(number)).is_some()).count()
    }

    fn pages_by_shard(&self) -> Vec<u64> {
        self.shards.iter().map(|shard| shard.private.get(PrivateField::Pages)).collect()
    }
}

#[test]
fn pages_follow_a_new_size_and_then_stay() {
    let store = store(16 << 10, 2);
    let (mut cache, mut random) = (Cache::new(&store), SmallRng::seed_from_u64(1));
    (0..600_000).for_each(|step| _ = cache.look_aside(step / 2, 32));
    let mut misses_in = |reads| {
        (0..reads)
            .filter(|_| cache.look_aside(1_000_000 + random.random_range(0..3500), 2500))
            .count()
    };
    misses_in(30_000);
    assert!(misses_in(5000) < 100);
    misses_in(50_000);
    let moved = store.usage().pages_moved;
    assert!(moved > 100);
    assert_eq!((misses_in(20_000), store.usage().pages_moved), (0, moved));
}

#[test]
fn moving_pages_loses_and_alters_no_item() {
    let store = store(16 << 10, 1);
    let mut cache = Cache::new(&store);
    let size = |number: usize| [10, 300, 1500, 9000, 40_000][number % 5] + number % 7;
    (0..1400).for_each(|number| _ = cache.look_aside(number, size(number)));
    (0..1400).step_by(2).for_each(|number| assert!(cache.delete(&key(number))));
    (2000..11_000).for_each(|number| _ = cache.look_aside(number, 700));
    assert!(store.usage().pages_moved > 20 && store.usage().evictions == 0, "{:?}", store.usage());
    assert!(
        (1..1400)
            .step_by(2)
            .all(|number| cache.get(&key(number)) == Some(vec![number as u8; size(number)]))
    );
}

#[test]
fn a_busier_shard_gets_more_pages_and_equal_ones_hold_steady() {
    let store = store(16 << 10, 2);
    let mut cache = Cache::new(&store);
    let mut numbers = 0..;
    let mut fill = |cache: &mut Cache, count, keeps: &dyn Fn(usize) -> bool| {
        numbers
            .by_ref()
            .filter(|&number| keeps(number))
            .take(count)
            .for_each(|number| _ = cache.look_aside(number, 1000));
    };
    fill(&mut cache, 40_000, &|_| true);
    let settled = cache.pages_by_shard();
    for _ in 0..20 {
        fill(&mut cache, 3000, &|_| true);
        assert!(
            cache.pages_by_shard()[0].abs_diff(settled[0]) <= 12,
            "{settled:?} {:?}",
            cache.pages_by_shard()
        );
    }
    fill(&mut cache, 60_000, &|number| {
        store.shard_of(store.key(&key(number)).hash) == ShardId(0) || number % 10 == 0
    });
    let pages = cache.pages_by_shard();
    assert!(pages[0] > 3 * pages[1], "{pages:?}");
}

#[test]
fn items_are_freed_in_the_second_that_they_expire() {
    let store = store(32 << 10, 2);
    let mut cache = Cache::new(&store);
    // Enough that the crawler cannot be what finds them.
    (0..100_000)
        .for_each(|number| cache.set_for(number, 32 + number % 3 * 100, 1 + number as u32 % 1000));
    for second in 1..=1000 {
        cache.now.0 += 1;
        cache.maintain();
        assert_eq!(store.usage().items, 100_000 - 100 * second);
    }
    assert_eq!(store.usage().page_bytes, store.usage().index_bytes);
}

#[test]
fn expired_items_of_any_size_go_before_a_live_one_even_without_maintenance() {
    let store = store(16 << 10, 1);
    let mut cache = Cache::new(&store);
    (0..100_000).for_each(|number| {
        cache.set_for(number, 100, if number % 2 == 0 { 5000 } else { 100_000 })
    });
    cache.now.0 += 5000;
    (100_000..101_500).for_each(|number| cache.set(&key(number), &[0; 4000]).unwrap());
    assert_eq!(store.usage().evictions, 0);
}

#[test]
fn what_a_prefix_delete_has_killed_goes_before_a_live_item_or_a_refusal() {
    for evicts in [true, false] {
        let store =
            Store::create(Config { memory_bytes: 16 << 20, evicts, ..Config::default() }).unwrap();
        let mut cache = Cache::new(&store);
        for number in 0..110_000 {
            cache.set(format!("{}:{number}", number % 2).as_bytes(), &[0; 100]).unwrap();
        }
        cache.delete_prefix(b"0:");
        for number in 0..6 {
            let (name, now) = (key(number), cache.now);
            let mut set =
                || cache.shards[0].set(store.key(&name), &[0; 900_000], Attributes::default(), now);
            assert!(
                std::iter::repeat_with(&mut set)
                    .find(|result| *result != Err(Refusal::NotYet))
                    .unwrap()
                    .is_ok()
            );
        }
        assert_eq!(store.usage().evictions, 0);
    }
}

#[test]
fn any_number_of_prefix_deletes_take_effect_at_once_and_are_swept() {
    let store = store(8 << 10, 2);
    let mut cache = Cache::new(&store);
    let name = |user: usize, part: usize| format!("user:{user}:{part}").into_bytes();
    (0..20_000).for_each(|number| cache.set(&name(number / 10, number % 10), b"old").unwrap());
    for user in 0..1000 {
        cache.delete_prefix(format!("user:{user}:").as_bytes());
        cache.set(&name(user, 0), b"new").unwrap();
        assert_eq!(cache.get(&name(user, 1)), None);
    }
    cache.maintain();
    assert_eq!(store.usage().items, 11_000);
    assert!((0..1000).all(|user| cache.get(&name(user, 0)).unwrap() == b"new"));
}
