//! Random operations, held against a hash map.

use std::collections::{HashMap, HashSet};

use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

use super::{Cache, store};
use crate::base::time::UnixTime;
use crate::store::format::item::{Attributes, Kind};
use crate::store::index::reader::Lookup;
use crate::store::write::{Change, End, Refusal};

const MAX_VALUE_BYTES: usize = 60_000;

#[derive(Clone, Debug)]
enum Operation {
    Store {
        bytes: usize,
        flags: u32,
        ttl: Option<u32>,
        own_cas: bool,
    },
    StoreNumber(u64),
    Extend(End, usize),
    Increment(u64),
    Touch(Option<u32>),
    Delete,
    /// Of the key, less this many bytes.
    DeletePrefix(usize),
    Flush {
        delay: u32,
    },
    Wait,
    Maintain,
}

fn operation() -> impl Strategy<Value = Operation> {
    let bytes = || prop_oneof![4 => 0..200usize, 2 => 0..20_000usize, 1 => 0..MAX_VALUE_BYTES];
    let ttl = || proptest::option::weighted(0.3, 0..14u32);
    let flags = prop_oneof![Just(0), any::<u32>()];
    let end = prop_oneof![Just(End::Front), Just(End::Back)];
    prop_oneof![
        100 => (bytes(), flags, ttl(), any::<bool>())
            .prop_map(|(bytes, flags, ttl, own_cas)| Operation::Store { bytes, flags, ttl, own_cas }),
        10 => any::<u64>().prop_map(Operation::StoreNumber),
        15 => (end, bytes()).prop_map(|(end, bytes)| Operation::Extend(end, bytes)),
        15 => any::<u64>().prop_map(Operation::Increment),
        10 => ttl().prop_map(Operation::Touch),
        15 => Just(Operation::Delete),
        6 => (0..3usize).prop_map(Operation::DeletePrefix),
        1 => (0..3u32).prop_map(|delay| Operation::Flush { delay }),
        15 => Just(Operation::Wait),
        5 => Just(Operation::Maintain),
    ]
}

#[derive(Clone, Debug, PartialEq)]
struct Modelled {
    value: Vec<u8>,
    flags: u32,
    expires: UnixTime,
    is_deleted: bool,
}

struct Check<'m> {
    cache: Cache<'m>,
    may_evict: bool,
    items: HashMap<Vec<u8>, Modelled>,
    flush_at: Option<UnixTime>,
    cas_values: HashSet<u64>,
}

impl Check<'_> {
    /// Compares a key with the model, and returns its CAS value.
    fn observe(&mut self, key: &[u8]) -> Option<u64> {
        let now = self.cache.now;
        if self.flush_at.take_if(|at| *at <= now).is_some() {
            self.items.clear();
        }
        let expected = self.items.get(key).filter(|item| item.expires > now);
        if let Lookup::Found(item, visit) = self.cache.reader.get(self.cache.store.key(key), now) {
            visit.record_hit(now);
            let (flags, expires) = (item.summary.flags, item.summary.expires);
            let is_deleted = item.summary.state.kind == Kind::Deleted;
            let found = Modelled { value: item.value.to_vec(), flags, expires, is_deleted };
            assert!(expected == Some(&found), "a wrong or forgotten item is served");
            return (!is_deleted).then_some(item.summary.cas);
        }
        assert!(self.may_evict || expected.is_none(), "an item is lost");
        self.items.remove(key);
        None
    }

    fn apply(&mut self, key: &[u8], operation: Operation, step: usize) {
        let cas = self.observe(key);
        let old = self.items.get(key).cloned().filter(|old| !old.is_deleted);
        let (hashed, now) = (self.cache.store.key(key), self.cache.now);
        let deadline = |ttl: Option<u32>| ttl.map_or(UnixTime::NEVER, |ttl| UnixTime(now.0 + ttl));
        let letters =
            |bytes: usize| (step..step + bytes).map(|at| b'a' + (at % 26) as u8).collect();
        let change = Change::default();
        match operation {
            Operation::Store { bytes, flags, ttl, own_cas } => {
                let new = Modelled {
                    value: letters(bytes),
                    flags,
                    expires: deadline(ttl),
                    is_deleted: false,
                };
                self.store(key, new, own_cas.then_some(u64::MAX - step as u64));
            }
            Operation::StoreNumber(number) => {
                let value = number.to_string().into();
                self.store(
                    key,
                    Modelled { value, flags: 0, expires: UnixTime::NEVER, is_deleted: false },
                    None,
                );
            }
            Operation::Extend(end, bytes) => {
                let added: Vec<u8> = letters(bytes);
                let result = self.cache.write(key, |shard| {
                    shard
                        .extend(hashed, (end, &added), MAX_VALUE_BYTES as u32, change, now)
                        .map(drop)
                });
                let expected = old.ok_or(Refusal::Absent).and_then(|old| {
                    let value = match end {
                        End::Front => [added, old.value].concat(),
                        End::Back => [old.value, added].concat(),
                    };
                    let fits = value.len() <= MAX_VALUE_BYTES;
                    fits.then_some(Modelled { value, ..old }).ok_or(Refusal::BadLength)
                });
                self.written(key, result, expected);
            }
            Operation::Increment(delta) => {
                let result = self.cache.write(key, |shard| {
                    shard
                        .adjust(hashed, |number| number.wrapping_add(delta), change, now)
                        .map(|done| done.0)
                });
                let expected = old.ok_or(Refusal::Absent).and_then(|old| {
                    let number = str::from_utf8(&old.value).unwrap().parse::<u64>();
                    let number = number.or(Err(Refusal::NotANumber))?.wrapping_add(delta);
                    assert!(result.is_err() || result == Ok(number));
                    Ok(Modelled { value: number.to_string().into(), ..old })
                });
                self.written(key, result.map(drop), expected);
            }
            Operation::Touch(ttl) => {
                self.cache.owner(key).amend(hashed, Default::default(), deadline(ttl), now);
                self.items.extend(
                    old.map(|old| (key.to_vec(), Modelled { expires: deadline(ttl), ..old })),
                );
                assert_eq!(self.observe(key), cas.filter(|_| ttl != Some(0)));
            }
            Operation::Delete => {
                assert_eq!(self.cache.delete(key), old.is_some());
                if let Some(old) = old {
                    let expires = old.expires.min(deadline(Some(10)));
                    self.items.insert(key.to_vec(), Modelled { expires, is_deleted: true, ..old });
                }
            }
            Operation::DeletePrefix(cut) => {
                let prefix = &key[..key.len().saturating_sub(cut).max(1)];
                self.cache.delete_prefix(prefix);
                self.items.retain(|key, _| !key.starts_with(prefix));
            }
            Operation::Flush { delay } => {
                self.flush_at = Some(UnixTime(now.0 + delay));
                self.cache.flush(UnixTime(now.0 + delay));
            }
            Operation::Wait => self.cache.now.0 += 1,
            Operation::Maintain => self.cache.maintain(),
        }
        self.observe(key);
    }

    fn store(&mut self, key: &[u8], new: Modelled, cas: Option<u64>) {
        let (hashed, now) = (self.cache.store.key(key), self.cache.now);
        let attributes =
            Attributes { flags: new.flags, expires: new.expires, cas, ..Attributes::default() };
        let result = self.cache.write(key, |shard| shard.set(hashed, &new.value, attributes, now));
        self.written(key, result.map(drop), Ok(new));
        assert!(self.observe(key).is_none_or(|seen| seen == cas.unwrap_or(result.unwrap().cas)));
    }

    fn written(&mut self, key: &[u8], result: Result<(), Refusal>, new: Result<Modelled, Refusal>) {
        // The old item was evicted while the write waited for pages.
        if self.may_evict && result == Err(Refusal::Absent) {
            return assert_eq!(self.observe(key), None);
        }
        assert_eq!(result.err(), new.as_ref().err().copied());
        if let Ok(new) = new {
            let is_alive = new.expires > self.cache.now;
            self.items.insert(key.to_vec(), new);
            let cas = self.observe(key);
            assert_eq!(cas.is_some(), is_alive, "what was just written must be there");
            assert!(cas.is_none_or(|cas| self.cas_values.insert(cas)), "a CAS value repeats");
        }
    }
}

fn check(memory_kb: usize, may_evict: bool, steps: Vec<(usize, Operation)>) {
    let store = store(memory_kb, 2);
    let mut check = Check {
        cache: Cache::new(&store),
        may_evict,
        items: HashMap::new(),
        flush_at: None,
        cas_values: HashSet::new(),
    };
    let key = |number: usize| format!("{number:0width$}", width = 1 + number * number % 250);
    for (step, (number, operation)) in steps.iter().cloned().enumerate() {
        check.apply(key(number).as_bytes(), operation, step);
    }
    for (number, _) in steps {
        check.observe(key(number).as_bytes());
    }

    // Whatever has moved or been touched, the wheel still knows when it expires.
    check.cache.now.0 += 20;
    for shard in &mut check.cache.shards {
        while shard.expiry_step(check.cache.now) {}
    }
    check.cache.shards.iter_mut().for_each(|shard| while shard.free_oldest_deleted(None) {});
    let reclaimed = store.usage().reclaimed;
    let expired = |item: &Modelled| item.expires != UnixTime::NEVER;
    for (key, _) in check.items.clone().iter().filter(|(_, item)| expired(item)) {
        let (hashed, now) = (store.key(key), check.cache.now);
        check.cache.owner(key).peek(hashed, now);
    }
    assert_eq!(store.usage().reclaimed, reclaimed);

    check.cache.flush(check.cache.now);
    check.cache.maintain();
    let usage = store.usage();
    assert_eq!((usage.items, usage.item_bytes, usage.deleted_values), (0, 0, 0));
    assert_eq!(usage.page_bytes, usage.index_bytes, "pages leak");
}

proptest! {
    #![proptest_config(Config { cases: 100, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

    #[test]
    fn a_roomy_store_is_exactly_a_map(
        steps in prop::collection::vec((0..40usize, operation()), 0..600),
    ) {
        check(16 << 10, false, steps);
    }

    #[test]
    fn a_full_store_may_forget_but_never_lies(
        steps in prop::collection::vec((0..150usize, operation()), 0..1200),
    ) {
        check(640, true, steps);
    }
}
