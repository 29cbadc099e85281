//! Copies into a store of another size, while the source goes on changing.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;
use std::time::Duration;

use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};

use super::{Cache, START, key, store};
use crate::base::time::{Moment, UnixTime};
use crate::store::format::layout::HeaderField;
use crate::store::{Attributes, Holders, Kind, Migration, State, Store, Summary};

const NOW: Moment = Moment(START.0 as u64 * 1_000_000);
const KEYS: usize = 20_000;

fn copy(source: &Store, target: &Store) {
    let mut migration = Migration::new(source, target, Duration::ZERO, NOW);
    while migration.pass(NOW).unwrap() > 0 {}
    migration.finish(NOW).unwrap();
}

fn item(cache: &mut Cache, name: &[u8]) -> Option<(Vec<u8>, u32, UnixTime, State, u64)> {
    let (hashed, now) = (cache.store.key(name), cache.now);
    let Summary { flags, expires, state, cas, .. } = cache.owner(name).peek(hashed, now)?;
    Some((cache.get(name)?, flags, expires, state, cas))
}

/// The index grows in some stretches and shrinks in others.
fn change(cache: &mut Cache, random: &mut SmallRng, step: usize) {
    let name = key(random.random_range(0..KEYS));
    let (hashed, later) = (cache.store.key(&name), UnixTime(START.0 + random.random_range(1..99)));
    match random.random_range(0..10) {
        0 => cache.owner(&name).amend(
            hashed,
            State { kind: Kind::Outdated, won: true },
            later,
            START,
        ),
        choice if (choice == 1) == (step / 30_000).is_multiple_of(2) => drop(cache.delete(&name)),
        _ => {
            let value =
                vec![random.random(); [3, 40, 200, 20_000][random.random_range(0..301) / 100]];
            let cas = random.random_ratio(1, 9).then(|| random.random());
            let attributes =
                Attributes { flags: random.random_range(0..3), cas, ..Default::default() };
            cache.write(&name, |shard| shard.set(hashed, &value, attributes, START)).unwrap();
        }
    }
    if step.is_multiple_of(500) {
        cache.maintain();
    }
}

#[test]
fn a_copy_that_races_with_writes_ends_as_its_source_does() {
    for (seed, (from, to)) in [(1, 4), (4, 1), (3, 2), (2, 3), (2, 2)].into_iter().enumerate() {
        let (source, target) = (&store(16 << 10, from), &store(24 << 10, to));
        let (mut random, is_over) = (SmallRng::seed_from_u64(seed as u64), &AtomicBool::new(false));
        let mut cache = Cache::new(source);
        (0..20_000).for_each(|step| change(&mut cache, &mut random, step));
        let (_reader, mut migration) =
            (source.reader(), Migration::new(source, target, Duration::ZERO, NOW));
        thread::scope(|scope| {
            scope.spawn(|| {
                while !is_over.load(Relaxed) {
                    migration.pass(NOW).unwrap();
                }
            });
            (20_000..80_000).for_each(|step| change(&mut cache, &mut random, step));
            is_over.store(true, Relaxed);
        });
        (0..3000).for_each(|step| change(&mut cache, &mut random, step));
        migration.finish(NOW).unwrap();

        let (mut copied, mut highest_cas) = (Cache::new(target), 0);
        for name in (0..KEYS).map(key) {
            assert_eq!(item(&mut copied, &name), item(&mut cache, &name));
            cache.set(&name, b"").unwrap();
            highest_cas = highest_cas.max(item(&mut cache, &name).unwrap().4);
        }
        assert!(target.usage().items > 5000);
        copied.set(b"new", b"").unwrap();
        assert!(item(&mut copied, b"new").unwrap().4 > highest_cas);
    }
}

#[test]
fn a_flush_or_a_prefix_delete_at_any_stage_holds_in_the_copy() {
    for (stage, flushes) in (0..3).flat_map(|stage| [(stage, false), (stage, true)]) {
        let (source, target) = (store(4 << 10, 2), store(4 << 10, 3));
        let mut cache = Cache::new(&source);
        (0..2000).for_each(|number| cache.set(&key(number), b"old").unwrap());
        let reach = |cache: &mut Cache, reached| match reached == stage {
            true if flushes => cache.flush(START),
            true => cache.delete_prefix(&key(1000)[..17]),
            false if reached == 2 => cache.set(&key(1999), b"new").unwrap(),
            false => {}
        };
        reach(&mut cache, 0);
        let mut migration = Migration::new(&source, &target, Duration::ZERO, NOW);
        migration.pass(NOW).unwrap();
        reach(&mut cache, 1);
        migration.pass(NOW).unwrap();
        reach(&mut cache, 2);
        migration.finish(NOW).unwrap();
        let mut copied = Cache::new(&target);
        for number in 0..1999 {
            assert_eq!(copied.get(&key(number)).is_some(), number < 1000 && !flushes);
        }
        // A later write may be lost, since the copy cannot always tell it from an earlier one.
        let later = copied.get(&key(1999));
        assert!(
            later == Some(b"new".into()) || (later.is_none() && stage > 0),
            "{stage} {flushes}"
        );
    }
}

#[test]
fn more_prefix_deletes_than_the_target_can_remember_all_hold() {
    let (source, target) = (store(64 << 10, 1), store(1 << 10, 1));
    let mut cache = Cache::new(&source);
    (0..1000).for_each(|number| cache.set(&key(number), b"old").unwrap());
    let mut migration = Migration::new(&source, &target, Duration::ZERO, NOW);
    for half in [0..300, 300..600] {
        migration.pass(NOW).unwrap();
        half.for_each(|number| cache.delete_prefix(&key(number)));
    }
    migration.finish(NOW).unwrap();
    let mut copied = Cache::new(&target);
    (0..1000).for_each(|number| assert_eq!(copied.get(&key(number)).is_some(), number >= 600));
}

#[test]
fn a_lease_that_was_voided_after_one_copy_is_not_revived_by_the_next() {
    let [first, second, third] = [store(4 << 10, 1), store(32 << 10, 4), store(4 << 10, 1)];
    let name = first.key(b"k");
    let token = Cache::new(&first).owner(b"k").lease(name, Holders::One, NOW).token().unwrap();
    copy(&first, &second);
    Cache::new(&second).owner(b"k").void_leases(name);
    copy(&second, &third);
    assert!(!Cache::new(&third).owner(b"k").accepts(name, Holders::One, token, NOW));
}

#[test]
fn an_overwrite_is_copied_even_in_a_shard_that_is_far_behind_the_others() {
    let (source, target) = (store(1 << 10, 1), store(1 << 10, 1));
    source.header().set(HeaderField::CasCeiling, 1 << 50);
    let (mut cache, mut migration) =
        (Cache::new(&source), Migration::new(&source, &target, Duration::ZERO, NOW));
    cache.set(b"k", b"old").unwrap();
    migration.pass(NOW).unwrap();
    cache.set(b"k", b"new").unwrap();
    migration.finish(NOW).unwrap();
    assert_eq!(item(&mut Cache::new(&target), b"k"), item(&mut cache, b"k"));
}

#[test]
fn leases_and_hold_offs_are_carried_over_and_void_ones_stay_void() {
    for (from, to) in [((8 << 10, 2), (32 << 10, 3)), ((32 << 10, 4), (8 << 10, 1))] {
        let (source, target) = (store(from.0, from.1), store(to.0, to.1));
        let (mut cache, names) = (Cache::new(&source), Vec::from_iter((0..300).map(key)));
        let mut tokens = Vec::new();
        for (number, name) in names.iter().enumerate() {
            let (shard, hashed) = (cache.owner(name), source.key(name));
            tokens.push(shard.lease(hashed, Holders::One, NOW).token().unwrap());
            if number % 3 == 0 {
                shard.void_leases(hashed);
                shard.hold_off(hashed, NOW + Duration::from_secs(5), NOW);
            }
        }
        cache.delete_prefix(&key(200)[..18]);
        copy(&source, &target);
        let mut copied = Cache::new(&target);
        for (number, (name, token)) in names.iter().zip(tokens).enumerate() {
            let (shard, hashed) = (copied.owner(name), target.key(name));
            let is_good = number % 3 != 0 && number < 200;
            assert_eq!(shard.accepts(hashed, Holders::One, token, NOW), is_good, "{number}");
            assert_eq!(shard.is_held_off(hashed, NOW), number % 3 == 0);
            assert_eq!(shard.lease(hashed, Holders::One, NOW).token().is_none(), is_good);
        }
    }
}

#[test]
fn a_smaller_store_is_filled_with_the_items_that_were_read_and_then_the_newest() {
    let (source, target) = (store(16 << 10, 2), store(4 << 10, 1));
    let mut cache = Cache::new(&source);
    (0..14_000).for_each(|number| cache.set(&key(number), &[0; 1000]).unwrap());
    (0..3).flat_map(|_| (0..14_000).step_by(10)).for_each(|number| drop(cache.get(&key(number))));
    copy(&source, &target);
    let mut copied = Cache::new(&target);
    let mut kept = |numbers: &mut dyn Iterator<Item = usize>| {
        numbers.filter(|&number| copied.get(&key(number)).is_some()).count()
    };
    assert!(kept(&mut (0..14_000).step_by(10)) > 1380);
    assert!(kept(&mut (13_000..14_000)) > 950 && target.usage().items > 3500);
}

#[test]
fn a_full_store_keeps_its_items_and_their_cas_values_through_many_copies() {
    let mut source = store(4 << 10, 1);
    let mut cache = Cache::new(&source);
    (0..50_000).for_each(|number| cache.set(&key(number), &[0; 32]).unwrap());
    let first = item(&mut cache, &key(49_999));
    drop(cache);
    for round in 0..40 {
        let target = store(if round < 30 { 4 << 10 } else { 8 << 10 }, 1 + round % 2);
        copy(&source, &target);
        assert!(target.usage().items > 49_000);
        source = target;
    }
    assert_eq!(item(&mut Cache::new(&source), &key(49_999)), first);
}

#[test]
fn a_copy_with_a_corrected_clock_keeps_the_time_that_was_left() {
    let (source, target, error) =
        (store(1 << 10, 1), store(1 << 10, 1), Duration::from_secs(86_400));
    let (mut cache, name) = (Cache::new(&source), source.key(b"brief"));
    let attributes = Attributes { expires: UnixTime(START.0 + 10), ..Attributes::default() };
    cache.shards[0].set(name, b"v", attributes, UnixTime(START.0 - 7)).unwrap();
    cache.shards[0].hold_off(name, NOW + Duration::from_secs(5), NOW);
    cache.flush(UnixTime(START.0 + 20));
    cache.set(b"lasting", b"v").unwrap();
    let now = NOW - error;
    Migration::new(&source, &target, error, now).finish(now).unwrap();

    let mut copied = Cache::new(&target);
    let recency = copied.shards[0].peek(name, now.seconds()).unwrap().recency;
    assert_eq!((recency.idle_seconds(now.seconds()), target.alive_at()), (7, now));
    let expected =
        [(4, [true; 3]), (6, [false, true, true]), (10, [false, false, true]), (20, [false; 3])];
    for (seconds, expected) in expected {
        let later = now + Duration::from_secs(seconds);
        copied.now = later.seconds();
        let is_held = copied.shards[0].is_held_off(name, later);
        assert_eq!(
            [is_held, copied.get(b"brief").is_some(), copied.get(b"lasting").is_some()],
            expected
        );
    }
}
