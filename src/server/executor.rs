//! What each command does, on the core that is entitled to do it.

use super::counters::{Counter, Counters};
use super::mail::{Batch, Errand};
use super::shared::Shared;
use super::{logging, stats};
use crate::protocol::text::encode;
use crate::protocol::{Command, Direction, Exptime, Failure, Hit, Reply, Request, StoreMode};
use crate::store::{
    Condition, End, Item, Key, Lookup, PREFETCH_KEYS, Reader, Refusal, Shard, ShardId, UnixTime,
    Value,
};

const MIN_MEMORY_LIMIT_MB: u32 = 8;

pub struct Executor {
    pub shared: &'static Shared,
    pub id: ShardId,
    pub counters: &'static Counters,
    pub shard: Shard<'static>,
    pub reader: Reader<'static>,
    now: UnixTime,
}

/// How a read of any shard went.
pub enum Read {
    Answered,
    /// Answered as a miss. The owner could free the item.
    Dead,
    NeedsOwner,
}

impl Executor {
    /// `None` if the shard already has one.
    pub fn new(shared: &'static Shared, id: ShardId) -> Option<Self> {
        Some(Self {
            shared,
            id,
            counters: &shared.cores[id.0].counters,
            shard: shared.store.claim(id)?,
            reader: shared.store.reader(),
            now: shared.clock.started(),
        })
    }

    pub fn now(&self) -> UnixTime {
        self.now
    }

    pub fn advance_to(&mut self, now: UnixTime) {
        self.now = self.now.max(now);
    }

    /// A plain get, of any key.
    #[inline]
    pub fn read(&mut self, request: &Request, key: Key, out: &mut Vec<u8>) -> Read {
        let (item, read) = match self.reader.get(key, self.now) {
            Lookup::Hit(item) => (Some(item), Read::Answered),
            Lookup::Miss => (None, Read::Answered),
            Lookup::Dead => (None, Read::Dead),
            Lookup::AskOwner => return Read::NeedsOwner,
        };
        self.counters.count(if item.is_some() { Counter::GetHits } else { Counter::GetMisses });
        encode(request, item.map_or(Reply::Miss, hit), out);
        read
    }

    /// Any command whose key, if it has one, belongs to this core. One about
    /// the whole cache acts on this core's shard.
    #[inline]
    pub fn execute(&mut self, request: &Request, key: Key, out: &mut Vec<u8>) {
        let now = self.now;
        let reply = match request.command {
            Command::Get { touch, .. } => return self.get(request, key, touch, out),
            Command::EndOfGet => Reply::End,
            Command::Store { mode, flags, exptime } => self.store(
                key,
                mode,
                Value { bytes: request.value, flags, expires: self.expires(exptime) },
            ),
            Command::StoreTooLarge(mode) => {
                self.counters.count(Counter::StoresTooLarge);
                // The client meant to replace the old value, so that is stale.
                if mode == StoreMode::Set {
                    self.shard.delete(key, now);
                }
                Reply::Failed(Failure::TooLarge)
            }
            Command::Delete => {
                let found = self.shard.delete(key, now);
                self.counters.count(if found {
                    Counter::DeleteHits
                } else {
                    Counter::DeleteMisses
                });
                if found { Reply::Deleted } else { Reply::NotFound }
            }
            Command::Adjust { direction, delta } => self.adjust(key, direction, delta),
            Command::Touch(exptime) => {
                let found = self.shard.touch(key, self.expires(exptime), now);
                self.counters.count(if found { Counter::TouchHits } else { Counter::TouchMisses });
                if found { Reply::Touched } else { Reply::NotFound }
            }
            Command::FlushAll(delay) => {
                self.shard.flush(delay.deadline(now.0).map_or(now, UnixTime), now);
                Reply::Ok
            }
            Command::Crawl => {
                self.shard.start_sweep();
                Reply::Ok
            }
            Command::Stats(group) => {
                return stats::report(self.shared, group, now, &mut |line| {
                    encode(request, line, out)
                });
            }
            Command::Version => Reply::Version,
            Command::Verbosity(level) => {
                logging::set_verbosity(level);
                Reply::Ok
            }
            Command::MemoryLimit { megabytes } => self.limit_memory(megabytes),
            Command::Tune => Reply::Ok,
            Command::Shutdown => Reply::Failed(Failure::ShutdownDisabled),
            Command::Fail(failure) => Reply::Failed(failure),
            Command::Quit | Command::Abandon(_) => return,
        };
        encode(request, reply, out);
    }

    /// Runs another core's batch, and writes the replies into it.
    pub fn answer(&mut self, batch: &mut Batch) {
        self.advance_to(batch.now);
        batch.now = self.now;
        for entries in batch.entries.chunks_mut(PREFETCH_KEYS) {
            self.reader.prefetch(entries.iter().map(|entry| entry.hash));
            for entry in entries {
                let key = Key { bytes: &batch.requests[entry.key.clone()], hash: entry.hash };
                let start = batch.replies.len();
                match entry.errand {
                    Errand::Execute { command, quiet, .. } => {
                        let value = &batch.requests[entry.value.clone()];
                        self.execute(
                            &Request { command, key: key.bytes, value, quiet },
                            key,
                            &mut batch.replies,
                        );
                    }
                    Errand::Reap => self.shard.reap(key, self.now),
                }
                entry.reply = start..batch.replies.len();
            }
        }
    }

    fn get(&mut self, request: &Request, key: Key, touch: Option<Exptime>, out: &mut Vec<u8>) {
        let item = self.shard.get(key, self.now);
        self.counters.count(match (touch, item) {
            (None, Some(_)) => Counter::GetHits,
            (None, None) => Counter::GetMisses,
            (Some(_), Some(_)) => Counter::TouchHits,
            (Some(_), None) => Counter::TouchMisses,
        });
        encode(request, item.map_or(Reply::Miss, hit), out);
        if let Some(exptime) = touch {
            self.shard.touch(key, self.expires(exptime), self.now);
        }
    }

    #[inline]
    fn store(&mut self, key: Key, mode: StoreMode, value: Value) -> Reply<'static> {
        let max_bytes = self.shared.settings.item_limit.max_value_bytes(key.bytes, 0);
        let (shard, now) = (&mut self.shard, self.now);
        let result = match mode {
            StoreMode::Set => shard.store(key, value, Condition::Always, now),
            StoreMode::Add => shard.store(key, value, Condition::Absent, now),
            StoreMode::Replace => shard.store(key, value, Condition::Present, now),
            StoreMode::Cas(cas) => shard.store(key, value, Condition::Unchanged(cas), now),
            StoreMode::Append => shard.extend(key, End::Back, value.bytes, max_bytes, now),
            StoreMode::Prepend => shard.extend(key, End::Front, value.bytes, max_bytes, now),
        };
        let (reply, counters): (_, &[_]) = match (result, mode) {
            (Ok(()), StoreMode::Cas(_)) => {
                (Reply::Stored, &[Counter::ItemsStored, Counter::CasHits])
            }
            (Ok(()), _) => (Reply::Stored, &[Counter::ItemsStored]),
            (Err(Refusal::OutOfMemory), _) => {
                (Reply::Failed(Failure::OutOfMemory), &[Counter::StoresWithoutMemory])
            }
            (Err(Refusal::Absent), StoreMode::Cas(_)) => (Reply::NotFound, &[Counter::CasMisses]),
            (Err(Refusal::Present), StoreMode::Cas(_)) => {
                (Reply::Exists, &[Counter::CasMismatches])
            }
            (Err(_), _) => (Reply::NotStored, &[]),
        };
        self.counters.count(Counter::Sets);
        counters.iter().for_each(|&counter| self.counters.count(counter));
        reply
    }

    fn adjust(&mut self, key: Key, direction: Direction, delta: u64) -> Reply<'static> {
        let (change, hits, misses): (fn(u64, u64) -> u64, _, _) = match direction {
            Direction::Increment => {
                (u64::wrapping_add, Counter::IncrementHits, Counter::IncrementMisses)
            }
            Direction::Decrement => {
                (u64::saturating_sub, Counter::DecrementHits, Counter::DecrementMisses)
            }
        };
        match self.shard.adjust(key, |number| change(number, delta), self.now) {
            Ok(number) => {
                self.counters.count(hits);
                Reply::Number(number)
            }
            Err(Refusal::Absent) => {
                self.counters.count(misses);
                Reply::NotFound
            }
            Err(Refusal::OutOfMemory) => Reply::Failed(Failure::OutOfMemory),
            Err(_) => Reply::Failed(Failure::NotANumber),
        }
    }

    fn limit_memory(&self, megabytes: u32) -> Reply<'static> {
        let bytes = (megabytes as usize) << 20;
        let holds_largest_item = bytes / 2 >= self.shared.settings.item_limit.bytes as usize;
        if megabytes < MIN_MEMORY_LIMIT_MB {
            Reply::Failed(Failure::LimitTooSmall)
        } else if holds_largest_item && self.shared.store.set_limit_bytes(bytes) {
            Reply::Ok
        } else {
            Reply::Failed(Failure::LimitOutOfBounds)
        }
    }

    #[inline]
    fn expires(&self, exptime: Exptime) -> UnixTime {
        exptime.deadline(self.now.0).map_or(UnixTime::NEVER, UnixTime)
    }
}

#[inline]
fn hit(item: Item) -> Reply {
    Reply::Hit(Hit { value: item.value, flags: item.flags, cas: item.cas })
}
