//! Gets. Any core answers one that changes nothing; the owner answers the rest.

use super::report::listed;
use super::{BYTES_PER_WORK, Executor};
use crate::base::time::UnixTime;
use crate::protocol::{Command, Exptime, Fetch, Hit, Reply, VOID_GUARD_TOKEN, encode};
use crate::server::mailbox::{Call, Guard, NotYet};
use crate::server::observe::Counter;
use crate::store::{Attributes, Grant, Holders, Item, Kind, Lookup, Refusal, State, Summary};

/// How a read of any shard went.
pub enum Read {
    Answered(Guard),
    /// Answered as a miss, because the item has expired or been flushed. Its owner should free it.
    FoundExpired(Guard),
    /// The value is about this large.
    NeedsOwner {
        value_bytes: usize,
    },
}

impl Executor {
    /// Answers a get or lease-get of any shard's key, unless only its owner can.
    #[inline]
    pub fn read(&mut self, call: &Call, out: &mut Vec<u8>) -> Read {
        let (now, largest) = (self.now(), self.settings.item_limit.bytes as usize);
        let (fetch, leases) = match &call.request.command {
            Command::Get(fetch) => (fetch, None),
            _ => (&Fetch::PLAIN, Some(Holders::One)),
        };
        if fetch.touch.is_some_and(|exptime| self.is_past(exptime)) {
            return Read::NeedsOwner { value_bytes: largest };
        }
        let mut lookup = self.reader.get(call.key, now);
        if let Lookup::Found(item, _) = &lookup {
            self.work += item.value.len() / BYTES_PER_WORK;
        }
        let mut grant = None;
        if !matches!(&lookup, Lookup::Found(item, _) if is_hit(item, leases)) {
            let guards = call.caller.guard != Guard::Off;
            if let (Some(holders), None) =
                (leases.or(guards.then_some(Holders::Many)), fetch.create)
            {
                (lookup, grant) = self.reader.lease(call.key, holders, self.moment);
            }
        }
        match lookup {
            Lookup::Found(item, visit) if is_hit(&item, leases) => {
                if fetch.touch.is_some() || wins(fetch, &item.summary, item.summary.expires, now) {
                    return Read::NeedsOwner { value_bytes: item.value.len() };
                }
                if fetch.counts_as_use {
                    visit.record_hit(now);
                }
                let hit = self.reporter.hit(item);
                self.reporter.answer_hit(call, fetch, &item.summary, hit, out);
                Read::Answered(Guard::Off)
            }
            Lookup::AskOwner => Read::NeedsOwner { value_bytes: largest },
            _ if fetch.create.is_some() => Read::NeedsOwner { value_bytes: 0 },
            Lookup::Found(stale, _) => {
                Read::Answered(self.reporter.answer_miss(call, fetch, Some(stale), grant, out))
            }
            Lookup::Miss => {
                self.reader.record_miss(call.key.hash);
                Read::Answered(self.reporter.answer_miss(call, fetch, None, grant, out))
            }
            Lookup::Dead => {
                Read::FoundExpired(self.reporter.answer_miss(call, fetch, None, grant, out))
            }
        }
    }

    /// Answers a read of a key whose value may be stale. The item stays, for when the pipeline has caught
    /// up. No lease is taken, so a fill that needs one stores nothing.
    #[cold]
    pub fn miss_for_lag(&mut self, call: &Call, out: &mut Vec<u8>) -> Guard {
        self.reporter.count_fetch(call, false, None);
        self.counters.count(Counter::LagMisses);
        let reply = match call.request.command {
            Command::LeaseGet => Reply::LeaseMiss { token: Some(0), stale_value: &[], flags: 0 },
            _ => Reply::Miss,
        };
        encode(call.request, &reply, out);
        if call.caller.guard == Guard::Off { Guard::Off } else { Guard::VOID }
    }

    pub(super) fn get(
        &mut self,
        call: &Call,
        fetch: &Fetch,
        out: &mut Vec<u8>,
    ) -> Result<Guard, NotYet> {
        let (key, now) = (call.key, self.now());
        self.void_if_deleting(call, fetch.touch);
        let new_expiry = fetch.touch.map(|exptime| self.expires(exptime));
        let Some(item) = self.shard.copy(key, now).filter(|item| is_hit(item, None)) else {
            return self.miss(call, fetch, out);
        };
        let summary = item.summary;
        let expires = new_expiry.unwrap_or(summary.expires);
        let judged_by = if fetch.recache_sees_touch { expires } else { summary.expires };
        let wins = wins(fetch, &summary, judged_by, now);
        let hit = Hit { ttl: self.reporter.ttl(expires), wins, ..self.reporter.hit(item) };
        self.reporter.answer_hit(call, fetch, &summary, hit, out);
        if fetch.counts_as_use {
            self.shard.record_hit(key, now);
        }
        self.shard.amend(
            key,
            State { won: summary.state.won || wins, ..summary.state },
            expires,
            now,
        );
        self.charge(summary.value_bytes);
        Ok(Guard::Off)
    }

    fn miss(&mut self, call: &Call, fetch: &Fetch, out: &mut Vec<u8>) -> Result<Guard, NotYet> {
        self.reader.record_miss(call.key.hash);
        let placeholder = fetch.create.map(|exptime| {
            let attributes = Attributes {
                expires: self.expires(exptime),
                state: State { kind: Kind::Placeholder, won: true },
                cas: fetch.new_cas.map(u64::from),
                ..Attributes::default()
            };
            self.shard.set(call.key, &[], attributes, self.now())
        });
        match placeholder {
            Some(Err(Refusal::NotYet)) => Err(NotYet),
            Some(Ok(summary)) => {
                self.shard.void_leases(call.key);
                if fetch.counts_as_use {
                    self.shard.record_hit(call.key, self.now());
                }
                self.reporter.answer_with_placeholder(call, fetch, summary, out);
                Ok(self
                    .guard_after_miss(call)
                    .and_then(Grant::token)
                    .map_or(Guard::Off, Guard::Holding))
            }
            _ => {
                let grant = self.guard_after_miss(call);
                Ok(self.reporter.answer_miss(call, fetch, None, grant, out))
            }
        }
    }

    fn guard_after_miss(&mut self, call: &Call) -> Option<Grant> {
        (call.caller.guard != Guard::Off)
            .then(|| self.shard.lease(call.key, Holders::Many, self.moment))
    }

    /// Gives a router the lease that a miss on a connection of its client's own would have taken.
    pub(super) fn guard(&mut self, call: &Call, is_forced: bool, out: &mut Vec<u8>) {
        let key = call.key;
        if !is_forced && !self.key_rules.guards(key.bytes) {
            return encode(call.request, &Reply::NotFound, out);
        }
        let may_fill = !self.key_rules.must_miss(key.bytes);
        let token = may_fill.then(|| self.shard.lease(key, Holders::Many, self.moment).token());
        let token = token.flatten().map_or(VOID_GUARD_TOKEN, |token| token.0);
        encode(call.request, &Reply::Number(token, Hit::default()), out);
    }

    pub(super) fn lease_get(&mut self, call: &Call, out: &mut Vec<u8>) {
        let (key, now) = (call.key, self.now());
        let hits = self.shard.peek(key, now).is_some_and(|item| item.state.kind == Kind::Current);
        let grant = (!hits).then(|| self.shard.lease(key, Holders::One, self.moment));
        match self.shard.copy(key, now) {
            Some(item) if hits => {
                let hit = self.reporter.hit(item);
                self.reporter.answer_hit(call, &Fetch::PLAIN, &item.summary, hit, out);
                self.shard.record_hit(key, now);
            }
            stale => {
                self.reporter.answer_miss(call, &Fetch::PLAIN, stale, grant, out);
            }
        }
    }

    pub(super) fn touch(&mut self, call: &Call, exptime: Exptime, out: &mut Vec<u8>) {
        self.void_if_deleting(call, Some(exptime));
        let found = self.shard.peek(call.key, self.now());
        self.reporter.count_fetch(call, true, found.as_ref());
        let Some(summary) = found else {
            self.reader.record_miss(call.key.hash);
            return encode(call.request, &Reply::NotFound, out);
        };
        self.shard.record_hit(call.key, self.now());
        self.shard.amend(call.key, summary.state, self.expires(exptime), self.now());
        encode(call.request, &Reply::Touched(self.reporter.hit(Item { value: &[], summary })), out);
    }

    pub(super) fn inspect(&mut self, call: &Call, out: &mut Vec<u8>) {
        let (settings, now) = (self.settings, self.now());
        let found = self.shard.peek(call.key, now);
        let item = found.map(|summary| listed(call.key.bytes, &summary, settings, now));
        encode(call.request, &item.map_or(Reply::Miss, Reply::Listed), out);
    }

    /// Some clients delete by giving a time in the past.
    fn void_if_deleting(&mut self, call: &Call, touch: Option<Exptime>) {
        if touch.is_some_and(|exptime| self.is_past(exptime)) {
            self.shard.void_leases(call.key);
        }
    }
}

/// To a lease-get, an outdated value is only a stale one.
#[inline]
fn is_hit(item: &Item, leases: Option<Holders>) -> bool {
    match item.summary.state.kind {
        Kind::Current => true,
        Kind::Outdated | Kind::Placeholder => leases.is_none(),
        Kind::Deleted => false,
    }
}

/// Whether this client is the one to be told to refresh the item.
#[inline]
fn wins(fetch: &Fetch, item: &Summary, expires: UnixTime, now: UnixTime) -> bool {
    let is_due =
        |recache: Exptime| recache != Exptime::NEVER && expires.0 < recache.deadline(now.0);
    fetch.can_win
        && !item.state.won
        && (item.state.kind == Kind::Outdated || fetch.recache.is_some_and(is_due))
}
