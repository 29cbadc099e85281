//! What a shard can say about a key that is gone.

use super::{Cache, START, key, store};
use crate::base::time::UnixTime;
use crate::store::{Attributes, Cause, Fate, Source};

fn after(seconds: u32) -> UnixTime {
    UnixTime(START.0 + seconds)
}

impl Cache<'_> {
    fn set_until(&mut self, key: &[u8], expires: UnixTime) {
        let (hashed, now) = (self.store.key(key), self.now);
        self.owner(key)
            .set(hashed, b"v", Attributes { expires, ..Attributes::default() }, now)
            .unwrap();
    }

    fn cause(&mut self, key: &[u8]) -> Option<(Cause, UnixTime)> {
        let (hashed, now) = (self.store.key(key), self.now);
        match self.owner(key).fate(hashed, now) {
            Fate::Stored(..) => panic!("it is stored"),
            Fate::Removed(removal) => Some((removal.cause, removal.at)),
            Fate::Unknown { .. } => None,
        }
    }
}

#[test]
fn the_cause_is_whatever_came_first_whether_or_not_the_item_has_been_freed() {
    for is_freed in [false, true] {
        let store = store(4 << 10, 2);
        let mut cache = Cache::new(&store);
        for (key, seconds) in [("a:early", 1), ("a:late", 5), ("b:early", 3), ("b:late", 9)] {
            cache.set_until(key.as_bytes(), after(seconds));
        }
        cache.flush(after(4));
        cache.now = after(2);
        cache.delete_prefix(b"a:");
        cache.now = after(3);
        cache.delete_prefix(b"a:l");
        cache.now = after(20);
        if is_freed {
            cache.maintain();
        }
        assert_eq!(cache.cause(b"a:early"), Some((Cause::Expired, after(1))));
        assert_eq!(cache.cause(b"a:late"), Some((Cause::PrefixDeleted { bytes: 2 }, after(2))));
        assert_eq!(cache.cause(b"b:early"), Some((Cause::Expired, after(3))));
        assert_eq!(cache.cause(b"b:late"), Some((Cause::Flushed, after(4))));
        assert_eq!(cache.cause(b"a:never"), None);
    }
}

#[test]
fn an_old_record_never_stands_for_a_later_removal_and_a_lost_one_is_admitted() {
    let store = store(2 << 10, 1);
    let mut cache = Cache::new(&store);
    let hashed = store.key(b"k");
    cache.set(b"k", b"v").unwrap();
    cache.delete(b"k");
    cache.owner(b"k").note_removal(hashed, Cause::Deleted, Source::UNKNOWN, START);
    cache.now = after(1);
    cache.set(b"k", &[0; 500]).unwrap();
    let mut causes = Vec::new();
    for number in 0..8000 {
        cache.set(&key(number), &[0; 500]).unwrap();
        if number % 50 == 0 && cache.owner(b"k").peek(hashed, after(1)).is_none() {
            causes.push(cache.cause(b"k"));
        }
    }
    causes.dedup();
    assert_eq!(causes, [Some((Cause::Evicted { was_fetched: false }, after(1))), None]);
    let unknown = Fate::Unknown { records_from: after(1), covered_by: None };
    assert_eq!(cache.owner(b"k").fate(hashed, after(1)), unknown);
}

#[test]
fn asking_does_not_count_as_a_use_and_tells_when_the_item_was_written() {
    let store = store(2 << 10, 1);
    let mut cache = Cache::new(&store);
    for number in 0..3 {
        cache.now = after(10 * number as u32);
        cache.set(&key(number), b"v").unwrap();
    }
    let key = key(1);
    let before = cache.owner(&key).peek(store.key(&key), after(100)).unwrap();
    for _ in 0..3 {
        let Fate::Stored(item, written) = cache.owner(&key).fate(store.key(&key), after(100))
        else {
            panic!("it is gone");
        };
        assert_eq!((item, written.from, written.until), (before, Some(after(10)), Some(after(10))));
    }
}
