//! A model of a cache server, as lookaside or as memcached.

use std::collections::{BTreeMap, HashMap};
use std::io::Write;
use std::time::Duration;

use crate::protocol::upstream::ANY_GUARDED_KEY;
use crate::protocol::{
    Command, Direction, Failure, Hit, Reply, Request, StoreCommand, StoreMode, encode,
};

/// A server keeps its items through all of these.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum Condition {
    #[default]
    Well,
    /// Its kernel takes connections and bytes.
    Frozen,
    Dead,
}

#[derive(Clone, Default)]
pub struct Item {
    pub value: Vec<u8>,
    /// The second of its end.
    pub end: u32,
    flags: u32,
    pub cas: u64,
}

#[derive(Default)]
pub struct Server {
    pub condition: Condition,
    pub is_memcached: bool,
    pub refuses_listing: bool,
    /// It refuses to store a new key, as with `-M`.
    pub is_full: bool,
    pub pid: u32,
    pub items: BTreeMap<Vec<u8>, Item>,
    pub connected_at: Vec<Duration>,
    hold_offs: HashMap<Vec<u8>, u32>,
    /// By key, and by whether several may hold it. Each has its token and the second of its end.
    leases: HashMap<(Vec<u8>, bool), (u64, u32)>,
    serial: u64,
}

impl Server {
    pub fn put(&mut self, key: &str, value: &str) {
        self.items
            .insert(key.into(), Item { value: value.into(), end: u32::MAX, flags: 0, cas: 1 });
    }

    pub fn restart_empty(&mut self) {
        (self.items, self.hold_offs, self.leases) = Default::default();
        self.pid += 1;
    }

    pub fn execute(&mut self, request: &Request, now: u32, out: &mut Vec<u8>) {
        let key = request.key;
        if self.items.get(key).is_some_and(|item| item.end <= now) {
            self.items.remove(key);
        }
        let old = self.items.get(key).cloned();
        let (hit, digits);
        hit = old.as_ref().map(|Item { value, end, flags, cas }| {
            let ttl = (*end < u32::MAX).then(|| end - now);
            Hit { value, flags: *flags, cas: *cas, ttl, earlier_ttl: ttl, ..Hit::default() }
        });
        let reply = match (request.command, hit) {
            (Command::Stats(_), _) => return self.greet(out),
            (Command::Quit, _) => return,
            (Command::Dump(_), _) => return self.list(now, out),
            (Command::Inspect, Some(Hit { cas, ttl, value, .. })) => {
                let (ttl, bytes) = (ttl.map_or(-1, i64::from), 63 + key.len() + value.len());
                return write!(out, "ME k exp={ttl} cas={cas} size={bytes}\r\n").unwrap();
            }
            (Command::Inspect, None) => return out.extend(b"EN\r\n"),
            (Command::EndOfGet, _) => Reply::End,
            (Command::Get(fetch), _) => {
                fetch.touch.inspect(|exptime| self.touch(key, exptime.deadline(now), now));
                hit.map_or(Reply::Miss, Reply::Hit)
            }
            (Command::Touch(exptime), _) => {
                self.touch(key, exptime.deadline(now), now);
                hit.map_or(Reply::NotFound, Reply::Touched)
            }
            (Command::LeaseGet, Some(hit)) if !self.is_memcached => Reply::Hit(hit),
            (Command::LeaseGet, None) if !self.is_memcached => {
                let (token, is_new) = self.lease(key, false, now);
                Reply::LeaseMiss { token: is_new.then_some(token), stale_value: &[], flags: 0 }
            }
            (Command::Guard { .. }, _) if key == ANY_GUARDED_KEY => Reply::NotFound,
            (Command::Guard { .. }, _) if !self.is_memcached => {
                Reply::Number(self.lease(key, true, now).0, Hit::default())
            }
            (Command::Store(store), _) => self.store(request, store, old.as_ref(), now),
            (Command::Arithmetic(arithmetic), Some(hit)) => {
                match str::from_utf8(hit.value).unwrap().parse::<u64>() {
                    Ok(number) => {
                        let number = match arithmetic.direction {
                            Direction::Increment => number + arithmetic.delta,
                            Direction::Decrement => number.saturating_sub(arithmetic.delta),
                        };
                        digits = number.to_string();
                        self.write(
                            key,
                            Item { value: digits.clone().into(), ..old.clone().unwrap() },
                        );
                        Reply::Number(number, Hit { value: digits.as_bytes(), ..hit })
                    }
                    Err(_) => Reply::Failed(Failure::NotANumber),
                }
            }
            (Command::Arithmetic(_), None) => {
                self.void_leases(key);
                Reply::NotFound
            }
            (Command::Delete(delete), Some(hit))
                if delete.compare.is_some_and(|it| it != hit.cas) =>
            {
                Reply::Exists
            }
            (Command::Delete(delete), _) => {
                if delete.hold_off_seconds > 0 {
                    assert!(!self.is_memcached);
                    self.hold_offs.insert(key.into(), now + delete.hold_off_seconds);
                }
                self.void_leases(key);
                self.items.remove(key).map_or(Reply::NotFound, |_| Reply::Deleted)
            }
            (Command::FlushAll(_) | Command::DeletePrefix, _) => {
                self.items.retain(|key, _| !key.starts_with(request.value));
                self.leases.retain(|(key, _), _| !key.starts_with(request.value));
                Reply::Ok
            }
            (command, _) => panic!("{command:?} is not modelled"),
        };
        encode(request, &reply, out);
    }

    fn greet(&self, out: &mut Vec<u8>) {
        write!(out, "STAT pid {}\r\nSTAT version 1.6.45\r\n", self.pid).unwrap();
        if !self.is_memcached {
            out.extend(b"STAT lookaside_version 0\r\nSTAT guarded_families 0\r\n");
        }
        out.extend(b"END\r\n");
    }

    fn list(&self, now: u32, out: &mut Vec<u8>) {
        if self.refuses_listing {
            return out.extend(b"ERROR metadump not allowed\r\n");
        }
        for (key, _) in self.items.iter().filter(|(_, item)| item.end > now) {
            writeln!(out, "key={} exp=-1", key.escape_ascii()).unwrap();
        }
        out.extend(b"END\r\n");
    }

    fn store(
        &mut self,
        request: &Request,
        store: StoreCommand,
        old: Option<&Item>,
        now: u32,
    ) -> Reply<'static> {
        let key = request.key;
        let holds = |is_shared, token| {
            self.leases.get(&(key.into(), is_shared)).is_some_and(|it| it.0 == token && it.1 > now)
        };
        let is_held_off = self.hold_offs.get(key).is_some_and(|&end| end >= now);
        let (value, end, flags) = (request.value.into(), store.exptime.deadline(now), store.flags);
        let mut item = Item { value, end, flags, cas: 0 };
        match (store.mode, store.compare, old) {
            (.., None) if self.is_full => return Reply::Failed(Failure::OutOfMemory),
            _ if store.guard.is_some_and(|token| !holds(true, token.get())) => {
                return Reply::NotStored;
            }
            (StoreMode::LeaseSet, token, _) if !holds(false, token.unwrap()) => {
                return Reply::NotStored;
            }
            (StoreMode::Add, ..) if old.is_some() || is_held_off => return Reply::NotStored,
            (StoreMode::Set, Some(_), None) => return Reply::NotFound,
            (StoreMode::Set, Some(cas), Some(old)) if old.cas != cas => return Reply::Exists,
            (StoreMode::Append | StoreMode::Replace, _, None) => {
                self.void_leases(key);
                return Reply::NotStored;
            }
            (StoreMode::Append, _, Some(old)) => {
                item = Item { value: [&old.value, request.value].concat(), ..old.clone() };
            }
            _ => {}
        }
        // A fill leaves the other holders of its lease alone.
        let shared = store.guard.and(self.leases.get(&(key.into(), true)).copied());
        self.write(key, item);
        self.leases.extend(shared.map(|lease| ((key.into(), true), lease)));
        Reply::Stored { cas: self.serial, value_bytes: 0 }
    }

    fn write(&mut self, key: &[u8], item: Item) {
        self.serial += 1;
        self.items.insert(key.into(), Item { cas: self.serial, ..item });
        self.void_leases(key);
    }

    fn touch(&mut self, key: &[u8], end: u32, now: u32) {
        self.items.entry(key.into()).and_modify(|item| item.end = end);
        if end <= now {
            self.void_leases(key);
        }
    }

    /// Also returns whether it is new.
    fn lease(&mut self, key: &[u8], is_shared: bool, now: u32) -> (u64, bool) {
        self.serial += 1;
        let new = (self.serial + 100, now + 10);
        let lease = self.leases.entry((key.into(), is_shared)).or_insert(new);
        if lease.1 <= now {
            *lease = new;
        }
        (lease.0, *lease == new)
    }

    fn void_leases(&mut self, key: &[u8]) {
        for is_shared in [false, true] {
            self.leases.remove(&(key.into(), is_shared));
        }
    }
}
