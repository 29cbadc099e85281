//! Leases and hold-offs, in virtual time.

use std::time::Duration;

use super::START;
use crate::base::time::{Moment, UnixTime};
use crate::store::consistency::lease::{Grant, Holders, LeaseTerms, Token};
use crate::store::key::ShardId;
use crate::store::shard::Shard;
use crate::store::{Config, Source, Store};

fn store(interval_seconds: u64) -> Store {
    let interval = Duration::from_secs(interval_seconds);
    let lease_terms = LeaseTerms { interval, ..Config::default().lease_terms };
    Store::create(Config { memory_bytes: 2 << 20, lease_terms, ..Config::default() }).unwrap()
}

fn at(milliseconds: u64) -> Moment {
    Moment::from(START) + Duration::from_millis(milliseconds)
}

struct Leases<'m>(&'m Store, Shard<'m>);

impl<'m> Leases<'m> {
    fn new(store: &'m Store) -> Self {
        Self(store, store.claim(ShardId(0)).unwrap())
    }

    fn take(&mut self, key: &str, milliseconds: u64) -> Option<Token> {
        let (key, mut reader) = (self.0.key(key.as_bytes()), self.0.reader());
        let grant = reader.lease(key, Holders::One, at(milliseconds)).1;
        grant.unwrap_or_else(|| self.1.lease(key, Holders::One, at(milliseconds))).token()
    }

    fn accepts(&mut self, key: &str, token: Token, milliseconds: u64) -> bool {
        self.1.accepts(self.0.key(key.as_bytes()), Holders::One, token, at(milliseconds))
    }

    fn void(&mut self, key: &str) {
        self.1.void_leases(self.0.key(key.as_bytes()));
    }
}

#[test]
fn an_old_token_works_until_the_next_is_given() {
    let store = store(0);
    let mut leases = Leases::new(&store);
    let first = leases.take("k", 0).unwrap();
    assert_eq!(leases.take("k", 9_999), None);
    assert!(leases.accepts("k", first, 60_000));
    let second = leases.take("k", 60_000).unwrap();
    assert!(!leases.accepts("k", first, 60_000) && leases.accepts("k", second, 60_000));
}

#[test]
fn tokens_never_repeat_and_fit_no_other_key_or_store() {
    let store = store(0);
    let other_store = Store::create(Config { seed: 1, ..Config::default() }).unwrap();
    let (mut leases, mut other) = (Leases::new(&store), Leases::new(&other_store));
    let mut earlier = Vec::new();
    for _ in 0..200 {
        let token = leases.take("k", 0).unwrap();
        leases.take("neighbour", 0);
        other.take("k", 0);
        assert!(token.0 > 1 && leases.accepts("k", token, 0));
        assert!(!leases.accepts("neighbour", token, 0) && !other.accepts("k", token, 0));
        assert!(earlier.iter().all(|&token| !leases.accepts("k", token, 0)));
        earlier.push(token);
        leases.void("k");
        other.void("k");
    }
}

#[test]
fn a_flush_voids_tokens_at_its_deadline() {
    let store = store(0);
    let mut leases = Leases::new(&store);
    leases.1.flush(UnixTime(START.0 + 2), Source::UNKNOWN, START);
    let before = leases.take("k", 1000).unwrap();
    assert!(leases.accepts("k", before, 1999));
    let after = leases.take("k", 2000).unwrap();
    assert!(!leases.accepts("k", before, 2000) && leases.accepts("k", after, 2000));
}

#[test]
fn a_prefix_delete_voids_its_own_leases_for_good_and_spares_others() {
    let store = store(0);
    let mut leases = Leases::new(&store);
    let [doomed, other] = ["user:1", "feed:1"].map(|key| leases.take(key, 0).unwrap());
    leases.1.delete_prefix(b"user:", Source::UNKNOWN, at(1)).unwrap();
    let later = leases.take("user:2", 1).unwrap();
    for second in 0..30 {
        (0..20).for_each(|_| leases.1.maintain(UnixTime(START.0 + second)));
        let now = u64::from(second) * 1000 + 2;
        assert!(!leases.accepts("user:1", doomed, now) && leases.accepts("user:2", later, now));
        assert!(leases.accepts("feed:1", other, now));
    }
    for number in 0..1000u32 {
        while leases.1.delete_prefix(&number.to_be_bytes(), Source::UNKNOWN, at(30_000)).is_err() {
            leases.1.maintain(UnixTime(START.0 + 30));
        }
    }
    assert!(!leases.accepts("user:1", doomed, 30_000));
}

#[test]
fn the_strict_interval_holds_across_deletes_and_flushes() {
    let store = store(3);
    let mut leases = Leases::new(&store);
    leases.take("k", 0).unwrap();
    leases.void("k");
    leases.1.flush(START, Source::UNKNOWN, START);
    assert_eq!(leases.take("k", 2999), None);
    assert!(leases.take("k", 3001).is_some());
}

#[test]
fn a_slow_fill_outlasts_many_quick_ones_and_a_full_table_only_loses_leases() {
    let store = store(0);
    let mut leases = Leases::new(&store);
    let slow = leases.take("slow", 0).unwrap();
    for key in (0..50_000).map(|number| number.to_string()) {
        leases.take(&key, 1);
        leases.void(&key);
    }
    assert!(leases.accepts("slow", slow, 2));
    let given = (0..50_000).filter_map(|number| leases.take(&number.to_string(), 2)).count();
    assert!(given > 49_950, "{given}");
    assert!(!leases.accepts("slow", slow, 3));
}

#[test]
fn all_who_miss_share_a_guard_which_a_fill_does_not_void() {
    let store = store(0);
    let (mut shard, key) = (store.claim(ShardId(0)).unwrap(), store.key(b"k"));
    let Grant::New(guard) = shard.lease(key, Holders::Many, at(0)) else { panic!() };
    assert_eq!(shard.lease(key, Holders::Many, at(1)), Grant::Shared(guard));
    let Grant::New(sole) = shard.lease(key, Holders::One, at(1)) else { panic!() };
    assert!(!shard.accepts(key, Holders::One, guard, at(2)));
    shard.mark_filled(key);
    assert!(shard.accepts(key, Holders::Many, guard, at(2)));
    assert!(!shard.accepts(key, Holders::One, sole, at(2)));
    shard.void_leases(key);
    assert!(!shard.accepts(key, Holders::Many, guard, at(2)));
}

#[test]
fn no_hold_off_is_forgotten_or_shortened_however_many_there_are() {
    let store = store(0);
    let mut shard = store.claim(ShardId(0)).unwrap();
    let keys: Vec<_> = (0..20_000u32).map(u32::to_le_bytes).collect();
    for until in [5000, 1000] {
        keys.iter().for_each(|key| shard.hold_off(store.key(key), at(until), at(0)));
    }
    assert!(store.usage().hold_off_overflows > 0);
    assert!(keys.iter().all(|key| shard.is_held_off(store.key(key), at(4999))));
    assert!(!keys.iter().any(|key| shard.is_held_off(store.key(key), at(5020))));
}
