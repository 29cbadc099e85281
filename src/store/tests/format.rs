//! The stored format, and what a later process makes of it.

use std::fs::File;
use std::io::{self, Read, Seek};
use std::time::Duration;

use lzma_rust2::XzReader;
use rapidhash::v3::rapidhash_v3;

use super::{Cache, START, key};
use crate::base::time::{Moment, UnixTime};
use crate::store::consistency::lease::Holders;
use crate::store::format::header::{FORMAT_VERSION, HEADER_BYTES, Mismatch, SavedHeader};
use crate::store::format::item::Attributes;
use crate::store::format::layout::{HeaderField, PrivateField};
use crate::store::key::ShardId;
use crate::store::{Config, Migration, PAGE_BYTES, Store};

/// What [`fill`] left under each version of the format, the first one first.
const SAMPLES: [&[u8]; FORMAT_VERSION as usize] =
    [include_bytes!("format-1.xz"), include_bytes!("format-2.xz")];
const KEYS: usize = 3000;
const FLUSH_AT: UnixTime = UnixTime(START.0 + 5000);

fn config() -> Config {
    Config {
        memory_bytes: 2 << 20,
        shards: 2,
        max_item_bytes: 1 << 18,
        seed: 7,
        ..Config::default()
    }
}

fn value(number: usize) -> Vec<u8> {
    let bytes = if number % 500 == 1 { 40_000 } else { number % 200 };
    key(number).into_iter().cycle().take(bytes).collect()
}

fn attributes(number: usize) -> Attributes {
    Attributes {
        flags: number as u32 % 3,
        expires: if number % 5 == 2 { UnixTime(START.0 + 100) } else { UnixTime::NEVER },
        cas: (number % 11 == 3).then_some(number as u64),
        ..Attributes::default()
    }
}

fn is_deleted(number: usize) -> bool {
    number.is_multiple_of(10) || number / 100 == 12
}

/// Leaves a mark in every part of the mapping.
fn fill(file: &File) -> Store {
    file.set_len(config().memory_bytes as u64).unwrap();
    let store = Store::create_in(file, config()).unwrap();
    let (mut cache, now) = (Cache::new(&store), Moment::from(START));
    (KEYS..KEYS + 9000).for_each(|number| cache.set(&key(number), &[0; 300]).unwrap());
    cache.flush(START);
    cache.maintain();
    for number in 0..KEYS {
        let name = key(number);
        let (name, value) = (store.key(&name), value(number));
        cache
            .write(name.bytes, |shard| shard.set(name, &value, attributes(number), START))
            .unwrap();
    }
    (0..KEYS).step_by(10).for_each(|number| assert!(cache.delete(&key(number))));
    (0..KEYS).step_by(7).for_each(|number| drop(cache.get(&key(number))));
    cache.delete_prefix(&key(1200)[..18]);
    cache.owner(b"held").hold_off(store.key(b"held"), now + Duration::from_secs(60), now);
    cache.owner(b"leased").lease(store.key(b"leased"), Holders::One, now);
    cache.flush(FLUSH_AT);
    cache.shards.iter().for_each(|shard| shard.note_alive(now));
    store
}

fn contents(mut file: &File) -> Vec<u8> {
    let mut bytes = Vec::new();
    file.rewind().and_then(|()| file.read_to_end(&mut bytes)).unwrap();
    bytes
}

fn unpacked(sample: &[u8]) -> File {
    let mut file = tempfile::tempfile().unwrap();
    io::copy(&mut XzReader::new(sample, false), &mut file).unwrap();
    file
}

/// Of the shards that `is_kept` chooses, it has all; of the others, nothing.
fn check(store: &Store, is_kept: impl Fn(ShardId) -> bool) {
    let mut cache = Cache::new(store);
    assert!(cache.owner(b"held").is_held_off(store.key(b"held"), START.into()));
    for now in [START, UnixTime(START.0 + 100), FLUSH_AT] {
        cache.now = now;
        for number in 0..KEYS {
            let (name, expected) = (key(number), attributes(number));
            let is_alive = !is_deleted(number) && now < expected.expires.min(FLUSH_AT);
            let is_there = is_alive && is_kept(store.shard_of(store.key(&name).hash));
            assert_eq!(cache.get(&name), is_there.then(|| value(number)), "{number}");
            if let Some(found) = cache.owner(&name).peek(store.key(&name), now) {
                assert_eq!(
                    (found.flags, found.cas),
                    (expected.flags, expected.cas.unwrap_or(found.cas))
                );
            }
        }
        cache.maintain();
    }
    // Every page can be used again.
    (0..40_000).for_each(|number| cache.set(&key(number), &value(number)).unwrap());
    assert!(store.usage().items > 5000);
}

#[test]
fn the_layout_is_that_of_this_version_of_the_format() {
    let file = tempfile::NamedTempFile::new().unwrap();
    fill(file.as_file());
    let sample = unpacked(SAMPLES[FORMAT_VERSION as usize - 1]);
    if rapidhash_v3(&contents(file.as_file())) != rapidhash_v3(&contents(&sample)) {
        let path = file.keep().unwrap().1;
        panic!(
            "the stored bytes have changed. Raise FORMAT_VERSION, and add {path:?} to SAMPLES, packed by xz"
        );
    }
}

#[test]
fn a_file_of_every_version_opens_whole() {
    for file in SAMPLES.map(unpacked) {
        let bytes = contents(&file);
        let header = SavedHeader::parse(&bytes[..HEADER_BYTES]).unwrap();
        let found = header.check(Config::default(), bytes.len() as u64).unwrap();
        let store = Store::attach(&file, Config { max_item_bytes: 1 << 18, ..found }).unwrap();
        assert_eq!(store.recover(START.into(), || true), 0);
        assert_eq!(store.header().get(HeaderField::FormatVersion), FORMAT_VERSION);
        check(&store, |_| true);
        // No page of the old index is stranded.
        let mut cache = Cache::unclaimed(&store);
        cache.flush(START);
        cache.maintain();
        assert_eq!(store.usage().page_bytes, 2 * 2 * PAGE_BYTES as u64);
    }
}

#[test]
fn a_file_of_every_version_is_copied_whole_to_another_size() {
    for (file, shards) in SAMPLES.map(unpacked).iter().flat_map(|file| [(file, 1), (file, 3)]) {
        let source = Store::attach(file, config()).unwrap();
        let target = Store::create(Config { memory_bytes: 3 << 20, shards, ..config() }).unwrap();
        Migration::new(&source, &target, Duration::ZERO, START.into())
            .finish(START.into())
            .unwrap();
        check(&target, |_| true);
    }
}

#[test]
fn a_shard_that_was_in_mid_write_is_emptied_and_the_other_is_kept() {
    let file = tempfile::tempfile().unwrap();
    let store = fill(&file);
    let memory = store.mapping.memory();
    store.layout.private(memory, ShardId(1)).set(PrivateField::ChangesUnderWay, 1);
    for word in store.layout.shard_tables(memory, ShardId(1)) {
        word.store(u64::MAX / 3, std::sync::atomic::Ordering::Relaxed);
    }
    let store = Store::attach(&file, config()).unwrap();
    assert_eq!(store.recover(START.into(), || true), 1);
    check(&store, |shard| shard == ShardId(0));
}

#[test]
fn wrong_counts_of_pages_in_the_header_are_put_right() {
    use HeaderField::{FreePages, IndexPages, PagesInUse, PagesTouched};
    for field in [PagesInUse, PagesTouched, FreePages, IndexPages] {
        let store = Store::attach(&unpacked(SAMPLES[0]), config()).unwrap();
        let counts = || [PagesInUse, IndexPages].map(|field| store.header().get(field));
        let sound = counts();
        store.header().set(field, store.layout.first_page.0 as u64 + 1);
        assert_eq!((store.recover(START.into(), || true), counts()), (0, sound));
        check(&store, |_| true);
    }
}

#[test]
fn a_header_with_a_time_past_the_clocks_end_is_damaged() {
    for field in [HeaderField::AliveAt, HeaderField::BootedAt] {
        let file = unpacked(SAMPLES[0]);
        Store::attach(&file, config()).unwrap().header().set(field, 1 << 60);
        let bytes = contents(&file);
        let header = SavedHeader::parse(&bytes[..HEADER_BYTES]).unwrap();
        assert_eq!(header.check(config(), bytes.len() as u64).err(), Some(Mismatch::Damaged));
    }
}
