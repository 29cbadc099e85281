mod curve;
mod eviction;
mod flash;
mod format;
mod history;
mod leases;
mod limits;
mod memory;
mod migration;
mod model;
mod page_sizes;
mod pins;
mod races;
mod shrinking;

use super::format::item::{Attributes, Kind};
use super::index::reader::{Lookup, Reader};
use super::shard::Shard;
use super::write::Refusal;
use super::{Config, Source, Store};
use crate::base::time::UnixTime;

const START: UnixTime = UnixTime(1_800_000_000);

fn store(memory_kb: usize, shards: usize) -> Store {
    let memory_bytes = memory_kb << 10;
    let max_item_bytes = (memory_bytes / 4).min(1 << 20);
    Store::create(Config { memory_bytes, shards, max_item_bytes, seed: 7, ..Config::default() })
        .unwrap()
}

fn key(number: usize) -> Vec<u8> {
    format!("{number:020}").into()
}

/// Every shard of a store, in one thread.
struct Cache<'m> {
    store: &'m Store,
    shards: Vec<Shard<'m>>,
    reader: Reader<'m>,
    now: UnixTime,
}

impl<'m> Cache<'m> {
    fn new(store: &'m Store) -> Self {
        let shards = store.shard_ids().map(|id| store.claim(id).unwrap()).collect();
        Self { store, shards, reader: store.reader(), now: START }
    }

    /// For a store whose shards an earlier `Cache` has claimed.
    fn unclaimed(store: &'m Store) -> Self {
        let shards = store.shard_ids().map(|id| Shard::new(store, id)).collect();
        Self { store, shards, reader: store.reader(), now: START }
    }

    fn owner(&mut self, key: &[u8]) -> &mut Shard<'m> {
        &mut self.shards[self.store.shard_of(self.store.key(key).hash).0]
    }

    /// Waits for pages as a server does.
    fn write<T>(
        &mut self,
        key: &[u8],
        write: impl Fn(&mut Shard) -> Result<T, Refusal>,
    ) -> Result<T, Refusal> {
        match write(self.owner(key)) {
            Err(Refusal::NotYet) => {
                self.maintain();
                write(self.owner(key))
            }
            result => result,
        }
    }

    fn set(&mut self, key: &[u8], bytes: &[u8]) -> Result<(), Refusal> {
        let (hashed, now) = (self.store.key(key), self.now);
        self.write(key, |shard| shard.set(hashed, bytes, Attributes::default(), now).map(drop))
    }

    fn delete(&mut self, key: &[u8]) -> bool {
        let (hashed, now) = (self.store.key(key), self.now);
        self.owner(key).delete(hashed, now).is_some()
    }

    fn get(&mut self, key: &[u8]) -> Option<Vec<u8>> {
        match self.reader.get(self.store.key(key), self.now) {
            Lookup::Found(item, visit) if item.summary.state.kind != Kind::Deleted => {
                visit.record_hit(self.now);
                Some(item.value.to_vec())
            }
            Lookup::Miss => {
                self.reader.record_miss(self.store.key(key).hash);
                None
            }
            Lookup::Found(..) | Lookup::Dead(_) => None,
            Lookup::OnFlash(_) => panic!("there is no flash"),
            Lookup::AskOwner => panic!("nothing is racing"),
        }
    }

    fn delete_prefix(&mut self, prefix: &[u8]) {
        for shard in &mut self.shards {
            while shard.delete_prefix(prefix, Source::UNKNOWN, self.now.into()).is_err() {
                shard.maintain(self.now);
            }
        }
    }

    fn flush(&mut self, at: UnixTime) {
        self.shards.iter_mut().for_each(|shard| shard.flush(at, Source::UNKNOWN, self.now));
    }

    fn maintain(&mut self) {
        for shard in &mut self.shards {
            shard.maintain(self.now);
            self.reader.wake();
            while shard.needs_maintenance() {
                shard.maintain(self.now);
                self.reader.wake();
            }
        }
    }
}
