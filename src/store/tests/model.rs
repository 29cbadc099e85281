//! Random operations, held against a hash map.

use std::collections::{HashMap, HashSet};

use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

use super::{Cache, store};
use crate::store::{Condition, End, Lookup, Refusal, UnixTime, Value};

const MAX_VALUE_BYTES: usize = 60_000;

#[derive(Clone, Debug)]
enum Operation {
    Store { condition: Condition, bytes: usize, flags: u32, ttl: Option<u32> },
    StoreIfUnchanged,
    StoreNumber(u64),
    Extend(End, usize),
    Increment(u64),
    Touch(Option<u32>),
    Delete,
    Flush { delay: u32 },
    Wait,
    Tidy,
}

fn operation() -> impl Strategy<Value = Operation> {
    let bytes = || prop_oneof![4 => 0..200usize, 2 => 0..20_000usize, 1 => 0..MAX_VALUE_BYTES];
    let ttl = || proptest::option::weighted(0.3, 0..4u32);
    let flags = prop_oneof![Just(0), any::<u32>()];
    let condition = prop_oneof![
        5 => Just(Condition::Always),
        1 => Just(Condition::Absent),
        1 => Just(Condition::Present),
        1 => Just(Condition::Unchanged(0)),
    ];
    let end = prop_oneof![Just(End::Front), Just(End::Back)];
    prop_oneof![
        100 => (condition, bytes(), flags, ttl())
            .prop_map(|(condition, bytes, flags, ttl)| Operation::Store { condition, bytes, flags, ttl }),
        10 => Just(Operation::StoreIfUnchanged),
        10 => any::<u64>().prop_map(Operation::StoreNumber),
        15 => (end, bytes()).prop_map(|(end, bytes)| Operation::Extend(end, bytes)),
        15 => any::<u64>().prop_map(Operation::Increment),
        10 => ttl().prop_map(Operation::Touch),
        15 => Just(Operation::Delete),
        1 => (0..3u32).prop_map(|delay| Operation::Flush { delay }),
        5 => Just(Operation::Wait),
        5 => Just(Operation::Tidy),
    ]
}

#[derive(Clone, Debug, PartialEq)]
struct Modelled {
    value: Vec<u8>,
    flags: u32,
    expires: UnixTime,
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
        if let Lookup::Hit(item) = self.cache.reader.get(self.cache.store.key(key), now) {
            let found =
                Modelled { value: item.value.to_vec(), flags: item.flags, expires: item.expires };
            assert!(expected == Some(&found), "a wrong or forgotten item is served");
            return Some(item.cas);
        }
        assert!(self.may_evict || expected.is_none(), "an item is lost");
        self.items.remove(key);
        None
    }

    fn apply(&mut self, key: &[u8], operation: Operation, step: usize) {
        let cas = self.observe(key);
        let old = self.items.get(key).cloned();
        let (hashed, now) = (self.cache.store.key(key), self.cache.now);
        let deadline = |ttl: Option<u32>| ttl.map_or(UnixTime::NEVER, |ttl| UnixTime(now.0 + ttl));
        let letters =
            |bytes: usize| (step..step + bytes).map(|at| b'a' + (at % 26) as u8).collect();
        let lasting = |value| Modelled { value, flags: 0, expires: UnixTime::NEVER };
        let shard = self.cache.owner(key);
        match operation {
            Operation::Store { condition, bytes, flags, ttl } => {
                let new = Modelled { value: letters(bytes), flags, expires: deadline(ttl) };
                self.store(key, new, condition, cas);
            }
            Operation::StoreIfUnchanged => {
                self.store(key, lasting(letters(9)), Condition::Unchanged(cas.unwrap_or(1)), cas);
            }
            Operation::StoreNumber(number) => {
                self.store(key, lasting(number.to_string().into()), Condition::Always, cas);
            }
            Operation::Extend(end, bytes) => {
                let added: Vec<u8> = letters(bytes);
                let result = shard.extend(hashed, end, &added, MAX_VALUE_BYTES as u32, now);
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
                let result = shard.adjust(hashed, |number| number.wrapping_add(delta), now);
                let expected = old.ok_or(Refusal::Absent).and_then(|old| {
                    let number = str::from_utf8(&old.value).unwrap().parse::<u64>();
                    let number = number.or(Err(Refusal::NotANumber))?.wrapping_add(delta);
                    assert_eq!(result, Ok(number));
                    Ok(Modelled { value: number.to_string().into(), ..old })
                });
                self.written(key, result.map(drop), expected);
            }
            Operation::Touch(ttl) => {
                assert_eq!(shard.touch(hashed, deadline(ttl), now), old.is_some());
                self.items.entry(key.to_vec()).and_modify(|item| item.expires = deadline(ttl));
                assert_eq!(self.observe(key), cas.filter(|_| ttl != Some(0)));
            }
            Operation::Delete => {
                assert_eq!(shard.delete(hashed, now), old.is_some());
                self.items.remove(key);
            }
            Operation::Flush { delay } => {
                self.flush_at = Some(UnixTime(now.0 + delay));
                self.cache.flush(UnixTime(now.0 + delay));
            }
            Operation::Wait => self.cache.now.0 += 1,
            Operation::Tidy => self.cache.tidy(),
        }
        self.observe(key);
    }

    fn store(&mut self, key: &[u8], new: Modelled, condition: Condition, cas: Option<u64>) {
        let (hashed, now) = (self.cache.store.key(key), self.cache.now);
        let value = Value { bytes: &new.value, flags: new.flags, expires: new.expires };
        let result = self.cache.owner(key).store(hashed, value, condition, now);
        let expected = match (condition, cas) {
            (Condition::Absent, Some(_)) => Err(Refusal::Present),
            (Condition::Present | Condition::Unchanged(_), None) => Err(Refusal::Absent),
            (Condition::Unchanged(given), Some(cas)) if given != cas => Err(Refusal::Present),
            _ => Ok(new),
        };
        self.written(key, result, expected);
    }

    fn written(&mut self, key: &[u8], result: Result<(), Refusal>, new: Result<Modelled, Refusal>) {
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

    check.cache.flush(check.cache.now);
    check.cache.tidy();
    let usage = store.usage();
    assert_eq!((usage.items, usage.item_bytes), (0, 0));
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
