//! The flash tier, on a disk that finishes every transfer at once.

use std::collections::HashMap;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use rand::rngs::SmallRng;
use rand::{Rng, RngExt, SeedableRng};

use super::{Cache, START, key};
use crate::base::time::Moment;
use crate::base::transfer::{Direction, Transfer};
use crate::store::format::layout::PrivateField;
use crate::store::{Config, FlashCount, FlashTuning, Geometry, Migration, Refusal, Source, Store};

const EXTENT_BYTES: usize = 1 << 20;
const VALUE_BYTES: usize = 2000;

/// A cache with one flash file.
struct Tiered<'m> {
    cache: Cache<'m>,
    disk: Vec<u8>,
    now: Moment,
}

fn store(memory_mb: usize, shards: usize, flash_mb: u64, tuning: FlashTuning) -> Store {
    store_like(Config::default(), (memory_mb, shards, flash_mb), tuning)
}

fn store_like(
    config: Config,
    (memory_mb, shards, flash_mb): (usize, usize, u64),
    tuning: FlashTuning,
) -> Store {
    let sizes = Vec::from_iter((flash_mb > 0).then_some(flash_mb << 20));
    let geometry = Geometry::with_extents_of(EXTENT_BYTES, &sizes);
    let (memory_bytes, flash) = (memory_mb << 20, geometry.shape([].into_iter()));
    let config =
        Config { memory_bytes, shards, max_item_bytes: 256 << 10, seed: 7, flash, ..config };
    let mut store = Store::create(config).unwrap();
    store.use_flash(geometry, tuning);
    store
}

fn value(seed: usize, bytes: usize) -> Vec<u8> {
    let mut value = vec![0; bytes];
    SmallRng::seed_from_u64(seed as u64).fill_bytes(&mut value);
    value
}

impl<'m> Tiered<'m> {
    fn new(store: &'m Store) -> Self {
        Self::on(vec![0; store.config.flash.extents * EXTENT_BYTES], store)
    }

    fn on(disk: Vec<u8>, store: &'m Store) -> Self {
        let mut tiered = Self { cache: Cache::unclaimed(store), disk, now: START.into() };
        tiered.pass(Duration::ZERO);
        tiered
    }

    fn pass(&mut self, time: Duration) {
        self.now = self.now + time;
        self.cache.shards.iter_mut().for_each(|shard| shard.tick_flash(self.now));
    }

    /// The transfers that the shards start once they can do nothing else.
    fn transfers(&mut self) -> Vec<(usize, Transfer)> {
        self.cache.maintain();
        let shards = self.cache.shards.iter_mut().enumerate();
        shards
            .flat_map(|(id, it)| std::iter::from_fn(move || Some((id, it.next_transfer()?))))
            .collect()
    }

    fn finish(&mut self, (shard, mut transfer): (usize, Transfer)) {
        let bytes = &mut self.disk[transfer.offset as usize..][..transfer.buffer.len()];
        match transfer.direction {
            Direction::Read => transfer.buffer.copy_from_slice(bytes),
            Direction::Write => bytes.copy_from_slice(&transfer.buffer),
        }
        self.cache.shards[shard].finish_transfer(transfer, true);
    }

    fn settle(&mut self) {
        while let transfers = self.transfers()
            && !transfers.is_empty()
        {
            transfers.into_iter().for_each(|transfer| self.finish(transfer));
        }
    }

    fn set(&mut self, number: usize, value: &[u8]) {
        for _ in 0..100 {
            match self.cache.set(&key(number), value) {
                Err(Refusal::NotYet) => self.settle(),
                outcome => return outcome.unwrap(),
            }
        }
        panic!("key {number} never gets its memory");
    }

    fn fill(&mut self, count: usize) {
        (0..count).for_each(|number| self.set(number, &value(number, VALUE_BYTES)));
    }

    /// A lap passes over the items that it meets while the log is full, so this takes a few.
    fn fill_flash(&mut self, count: usize) {
        self.fill(count);
        for _ in 0..3 {
            self.pass(Duration::from_secs(1));
            self.settle();
        }
        assert!((0..count).all(|number| self.is_on_flash(number)));
    }

    /// With its CAS value.
    fn get(&mut self, number: usize) -> Option<(Vec<u8>, u64)> {
        let name = key(number);
        let hashed = self.cache.store.key(&name);
        while self.cache.owner(&name).fetch_value(hashed, START).is_err() {
            self.settle();
        }
        let shard = self.cache.owner(&name);
        shard.peek(hashed, START)?;
        let found = shard.copy(hashed, START).map(|item| (item.value.to_vec(), item.summary.cas));
        shard.record_hit(hashed, START);
        shard.release_values(|_| false);
        found
    }

    /// How many of the keys that `fill` has stored are left. It checks their values.
    fn count_kept(&mut self, count: usize) -> usize {
        let is_kept = |&number: &usize| {
            let found = self.get(number);
            found.inspect(|(found, _)| assert!(*found == value(number, VALUE_BYTES))).is_some()
        };
        (0..count).filter(is_kept).count()
    }

    fn is_on_flash(&mut self, number: usize) -> bool {
        let name = key(number);
        let hashed = self.cache.store.key(&name);
        self.cache.owner(&name).is_on_flash(hashed)
    }

    fn count(&self, count: FlashCount) -> u64 {
        self.cache.store.flash_count(count)
    }
}

fn at_once() -> FlashTuning {
    FlashTuning { item_age: Some(0), ..FlashTuning::default() }
}

#[test]
fn ten_times_the_memory_is_kept_and_written_once() {
    let store = store(4, 2, 64, FlashTuning::default());
    let mut tiered = Tiered::new(&store);
    tiered.fill(20_000);
    assert_eq!((tiered.count_kept(20_000), store.usage().evictions), (20_000, 0));
    assert!(tiered.count(FlashCount::BytesWritten) < 20_000 * VALUE_BYTES as u64 * 103 / 100);
}

#[test]
fn values_of_any_size_outlast_their_overwritten_neighbours() {
    let store = store(4, 2, 40, FlashTuning::default());
    let (mut tiered, mut random) = (Tiered::new(&store), SmallRng::seed_from_u64(1));
    let mut model = HashMap::new();
    for step in 0..25_000 {
        // The upper keys are seldom written, so only compaction can keep them.
        let keys = if step < 4000 || random.random_ratio(1, 20) { 4000 } else { 1000 };
        let number = random.random_range(0..keys);
        match random.random_range(0..10) {
            0 => assert_eq!(tiered.cache.delete(&key(number)), model.remove(&number).is_some()),
            1..4 => assert!(tiered.get(number).as_ref() == model.get(&number), "step {step}"),
            _ => {
                let most = [100, 1000, 5000, 30_000, 200_000][random.random_range(0..81) / 20];
                let value = value(step, random.random_range(0..most));
                tiered.set(number, &value);
                let name = key(number);
                let cas = tiered.cache.owner(&name).peek(store.key(&name), START).unwrap().cas;
                model.insert(number, (value, cas));
            }
        }
    }
    assert!(tiered.count(FlashCount::Rescued) > 0 && tiered.count(FlashCount::Recached) > 0);
    model.keys().for_each(|&number| assert!(tiered.cache.delete(&key(number))));
    let usage = store.flash_usage();
    assert_eq!((usage.items, usage.item_bytes), (0, 0));
}

#[test]
fn a_full_flash_loses_its_oldest_values_and_their_keys() {
    let store = store(2, 1, 8, FlashTuning::default());
    let mut tiered = Tiered::new(&store);
    tiered.fill(30_000);
    tiered.settle();
    let (items, kept) = (store.usage().items as usize, tiered.count_kept(30_000));
    assert!(kept > 4000 && items < kept * 5 / 4, "{kept} of {items}");
    assert!(tiered.get(0).is_none() && tiered.get(27_000).is_some());
    assert_eq!(tiered.count(FlashCount::BadChecksums), 0);
}

#[test]
fn stubs_are_evicted_once_they_fill_the_memory() {
    let store = store(1, 1, 64, FlashTuning::default());
    let mut tiered = Tiered::new(&store);
    (0..40_000).for_each(|number| tiered.set(number, &[1; 600]));
    let usage = store.usage();
    assert!(usage.evictions > 0 && usage.items > 9000, "{usage:?}");
    assert!((39_900..40_000).all(|number| tiered.get(number).is_some()));
}

#[test]
fn a_value_that_is_read_often_comes_back_and_leaves_again_with_no_write() {
    let store = store(4, 1, 16, at_once());
    let mut tiered = Tiered::new(&store);
    tiered.fill(100);
    tiered.pass(Duration::from_secs(1));
    tiered.settle();
    let (first, written) = (tiered.get(5), tiered.count(FlashCount::BytesWritten));
    assert!(tiered.is_on_flash(5));
    assert!(tiered.get(5) == first && !tiered.is_on_flash(5));
    for _ in 0..5 {
        tiered.pass(Duration::from_secs(1));
        tiered.settle();
    }
    assert!(tiered.is_on_flash(5) && tiered.get(5) == first);
    assert_eq!(tiered.count(FlashCount::BytesWritten), written);
}

#[test]
fn a_change_during_a_write_or_a_read_wins() {
    type Change = fn(&mut Tiered) -> Option<Vec<u8>>;
    let changes: [Change; 4] = [
        |tiered| tiered.cache.delete(&key(0)).then_some(None).unwrap(),
        |tiered| Some(value(9, VALUE_BYTES)).inspect(|value| tiered.set(0, value)),
        |tiered| (tiered.cache.shards[0].flush(START, Source::UNKNOWN, START), None).1,
        |tiered| (tiered.cache.delete_prefix(b"0"), None).1,
    ];
    for (change, is_read) in changes.into_iter().flat_map(|it| [(it, false), (it, true)]) {
        let store = store(4, 1, 16, at_once());
        let mut tiered = Tiered::new(&store);
        tiered.fill(1);
        tiered.pass(Duration::from_secs(1));
        if is_read {
            tiered.settle();
            assert!(tiered.cache.shards[0].fetch_value(store.key(&key(0)), START).is_err());
        }
        let transfer = tiered.transfers().pop().unwrap();
        let expected = change(&mut tiered);
        tiered.finish(transfer);
        tiered.settle();
        assert!(tiered.get(0).map(|(value, _)| value) == expected);
    }
}

#[test]
fn a_disk_that_never_answers_delays_nothing_for_long() {
    let store = store(2, 1, 64, FlashTuning::default());
    let mut tiered = Tiered::new(&store);
    tiered.fill(3000);
    tiered.settle();
    let (name, large) = (key(0), value(0, VALUE_BYTES));
    let fetch = |tiered: &mut Tiered| tiered.cache.shards[0].fetch_value(store.key(&name), START);
    assert_eq!(fetch(&mut tiered), Err(Refusal::NotYet));
    let stuck = (3000..).find(|&number| tiered.cache.set(&key(number), &large).is_err()).unwrap();
    let unanswered = tiered.transfers();

    // The process may have been stopped for that long, with a healthy disk.
    tiered.pass(Duration::from_secs(60));
    assert_eq!(fetch(&mut tiered), Err(Refusal::NotYet));
    tiered.pass(Duration::from_millis(500));
    assert_eq!(fetch(&mut tiered), Ok(None));
    (stuck..stuck + 1000).for_each(|number| tiered.cache.set(&key(number), &large).unwrap());
    assert!(tiered.count(FlashCount::ReadErrors) > 0 && tiered.count(FlashCount::WriteErrors) > 0);

    unanswered.into_iter().for_each(|transfer| tiered.finish(transfer));
    let written = tiered.count(FlashCount::ItemsWritten);
    tiered.fill(3000);
    assert!(tiered.count(FlashCount::ItemsWritten) > written + 1000);
}

#[test]
fn a_copy_keeps_the_values_on_flash_only_if_it_has_the_same_flash() {
    for (shards, flash_mb) in [(1, 32), (3, 32), (2, 48), (2, 0)] {
        let (source, target) = (
            store(4, 2, 32, FlashTuning::default()),
            store(8, shards, flash_mb, FlashTuning::default()),
        );
        let mut tiered = Tiered::new(&source);
        tiered.fill(4000);
        let mut migration = Migration::new(&source, &target, Duration::ZERO, tiered.now);
        migration.pass(tiered.now).unwrap();
        // This fills the flash more than once, so that extents are freed during the copy.
        (0..3).for_each(|_| tiered.fill(8000));
        migration.finish(tiered.now).unwrap();

        let in_memory = (0..8000).filter(|&number| !tiered.is_on_flash(number)).count();
        let items_on_flash = if flash_mb == 32 { source.flash_usage().items } else { 0 };
        assert_eq!(target.flash_usage().items, items_on_flash);
        let mut copied = Tiered::on(tiered.disk, &target);
        assert_eq!(copied.count_kept(8000), if flash_mb == 32 { 8000 } else { in_memory });
        assert_eq!(copied.count(FlashCount::Misses), 0);
    }
}

#[test]
fn a_smaller_copy_gives_up_values_in_memory_and_keeps_those_on_flash() {
    for (memory_mb, shards) in [(15, 2), (12, 3), (6, 1)] {
        let source = store(16, 2, 64, FlashTuning::default());
        let target = store(memory_mb, shards, 64, FlashTuning::default());
        let mut tiered = Tiered::new(&source);
        tiered.fill(16_000);
        let mut migration = Migration::new(&source, &target, Duration::ZERO, tiered.now);
        migration.pass(tiered.now).unwrap();
        (16_000..18_000).for_each(|number| tiered.set(number, &value(number, VALUE_BYTES)));
        migration.finish(tiered.now).unwrap();

        assert_eq!(target.flash_usage().items, source.flash_usage().items, "{memory_mb} MB");
        assert!(target.usage().page_bytes as usize > (memory_mb << 20) * 3 / 4, "{memory_mb} MB");
    }
}

#[test]
fn a_lower_limit_moves_values_and_evicts_none() {
    let store = store(16, 2, 64, FlashTuning::default());
    let mut tiered = Tiered::new(&store);
    tiered.fill(7000);
    assert!(store.set_limit_bytes(4 << 20));
    tiered.settle();
    assert!(store.usage().page_bytes <= 4 << 20);
    assert_eq!(tiered.count_kept(7000), 7000);
}

#[test]
fn without_eviction_a_full_flash_refuses_writes_and_loses_nothing() {
    let config = Config { evicts: false, ..Config::default() };
    let store = store_like(config, (2, 1, 4), FlashTuning::default());
    let (mut tiered, mut stored) = (Tiered::new(&store), 0);
    loop {
        match tiered.cache.set(&key(stored), &value(stored, VALUE_BYTES)) {
            Ok(()) => stored += 1,
            Err(Refusal::NotYet) => tiered.settle(),
            Err(_) => break,
        }
        assert!(stored < 4000);
    }
    assert!(stored > 2500 && tiered.count_kept(stored) == stored, "{stored}");
}

#[test]
fn a_torn_shard_keeps_its_live_values_on_flash_unless_it_is_condemned() {
    let store = store(4, 2, 16, at_once());
    let mut tiered = Tiered::new(&store);
    tiered.fill_flash(1000);
    let before = tiered.get(500);
    tiered.cache.delete(&key(100));
    let prefix = &key(0)[..19];
    for shard in &mut tiered.cache.shards {
        shard.delete_prefix(prefix, Source::UNKNOWN, tiered.now).unwrap();
        shard.private.set(PrivateField::ChangesUnderWay, 1);
    }

    assert_eq!(store.recover(tiered.now, || true), 2);
    let mut tiered = Tiered::on(tiered.disk, &store);
    assert!(tiered.get(500) == before && tiered.get(100).is_none() && tiered.get(9).is_none());
    assert_eq!((tiered.count_kept(1000), store.flash_usage().items), (989, 989));

    store.condemn();
    store.recover(tiered.now, || true);
    assert_eq!((store.usage().items, store.flash_usage().used_extents), (0, 0));
}

#[test]
fn a_torn_shard_is_only_emptied_if_time_is_short_or_its_index_is_damaged() {
    for is_damaged in [false, true] {
        let store = store(4, 2, 16, at_once());
        let mut tiered = Tiered::new(&store);
        tiered.fill_flash(1000);
        let torn = &tiered.cache.shards[0];
        torn.private.set(PrivateField::ChangesUnderWay, 1);
        if is_damaged {
            store.layout.directory(store.mapping.memory(), torn.id)[0].store(1 << 40, Relaxed);
        }

        assert_eq!(store.recover(tiered.now, || is_damaged), 1);
        let kept = Tiered::on(tiered.disk, &store).count_kept(1000);
        assert!((400..600).contains(&kept), "{kept}");
    }
}
