//! Gets that change nothing, which any core answers.

use super::{BYTES_PER_WORK, Executor, expires};
use crate::base::time::UnixTime;
use crate::protocol::{Command, Exptime, Fetch, Reply, encode};
use crate::server::mailbox::{Call, Guard};
use crate::server::observe::Counter;
use crate::store::{Death, Holders, Item, Kind, Lookup, Summary};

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
        if fetch.touch.is_some_and(|exptime| expires(exptime, now) <= now) {
            return Read::NeedsOwner { value_bytes: largest };
        }
        let mut lookup = self.reader.get(call.key, now);
        match &lookup {
            Lookup::Found(item, _) => self.work += item.value.len() / BYTES_PER_WORK,
            Lookup::Dead(Death::Expired) => self.counters.count(Counter::ExpiredGets),
            Lookup::Dead(Death::Flushed) => self.counters.count(Counter::FlushedGets),
            _ => {}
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
            Lookup::Dead(_) => {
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
}

/// To a lease-get, an outdated value is only a stale one.
#[inline]
pub(super) fn is_hit(item: &Item, leases: Option<Holders>) -> bool {
    match item.summary.state.kind {
        Kind::Current => true,
        Kind::Outdated | Kind::Placeholder => leases.is_none(),
        Kind::Deleted => false,
    }
}

/// Whether this client is the one to be told to refresh the item.
#[inline]
pub(super) fn wins(fetch: &Fetch, item: &Summary, expires: UnixTime, now: UnixTime) -> bool {
    let is_due =
        |recache: Exptime| recache != Exptime::NEVER && expires.0 < recache.deadline(now.0);
    fetch.can_win
        && !item.state.won
        && (item.state.kind == Kind::Outdated || fetch.recache.is_some_and(is_due))
}
