//! Gets that change nothing, which any core answers.

use bytes::Bytes;

use super::{BYTES_PER_WORK, Executor, expires};
use crate::base::output::{Output, Segment};
use crate::base::time::UnixTime;
use crate::protocol::{
    Command, Exptime, Fetch, Hit, Reply, Request, RunEncoder, encode, encode_around, may_show_value,
};
use crate::server::mailbox::{Call, Guard};
use crate::server::observe::{ClassCounter, Counter};
use crate::store::{Death, Holders, Item, Kind, Lookup, PinnedItem, Probe, Summary};

/// How a read of any shard went.
pub enum Read {
    Answered(Guard),
    /// Answered as a miss, because the item has expired or been flushed. Its owner should free it.
    FoundExpired(Guard),
    /// The value is about this large.
    NeedsOwner {
        value_bytes: usize,
    },
    /// Only its owner can read the value. The reply has so many bytes of it.
    OnFlash {
        value_bytes: usize,
    },
}

impl Executor {
    /// Answers a get or lease-get of any shard's key, unless only its owner can.
    #[inline]
    pub fn read(&mut self, call: &Call, out: &mut Vec<u8>) -> Read {
        let (now, largest) = (self.now(), self.settings.item_limit.bytes as usize);
        let (fetch, leases) = fetch_of(call);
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
        let is_miss = match &lookup {
            Lookup::Found(item, _) => !is_hit(item, leases),
            Lookup::Miss | Lookup::Dead(_) => true,
            Lookup::OnFlash(_) | Lookup::AskOwner => false,
        };
        if is_miss {
            let guards = call.caller.guard != Guard::Off;
            if let (Some(holders), None) =
                (leases.or(guards.then_some(Holders::Many)), fetch.create)
            {
                (lookup, grant) = self.reader.lease(call.key, holders, self.moment);
            }
        }
        match lookup {
            Lookup::Found(item, visit) if is_hit(&item, leases) => {
                if changes_item(fetch, &item.summary, now) {
                    return Read::NeedsOwner { value_bytes: item.value.len() };
                }
                if fetch.counts_as_use {
                    visit.record_hit(now);
                }
                let hit = self.reporter.hit(item);
                self.reporter.answer_hit(call, fetch, &item.summary, hit, out);
                Read::Answered(Guard::Off)
            }
            Lookup::OnFlash(bytes) => {
                Read::OnFlash { value_bytes: if may_show_value(call.request) { bytes } else { 0 } }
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

    /// Whether [`Self::answer_small_hit`] may be called.
    #[inline]
    pub fn may_answer_plainly(&self) -> bool {
        !self.reporter.are_gets_observed() && !self.key_rules.has_misses()
    }

    /// Does what [`Self::read`] would, if the probe has found a current item of at most `max_bytes`
    /// that the get leaves as it is. Returns whether it has.
    #[inline(always)]
    pub fn answer_small_hit(
        &mut self,
        request: &Request,
        fetch: &Fetch,
        probe: &Probe<'static>,
        max_bytes: usize,
        out: &mut RunEncoder,
    ) -> bool {
        let now = self.now();
        if fetch.touch.is_some() || fetch.recache.is_some() || request.has_encoded_key() {
            return false;
        }
        let found = self.reader.get_probed(probe, request.key, max_bytes, now);
        let Some((item, visit)) = found.filter(|(it, _)| it.summary.state.kind == Kind::Current)
        else {
            return false;
        };
        if fetch.counts_as_use {
            visit.record_hit(now);
        }
        self.counters.count_in(item.summary.class(), ClassCounter::GetHits);
        self.reporter.curve.note_hit(probe.hash, &item.summary);
        out.hit(request, || self.reporter.hit(item));
        true
    }

    /// Must follow a run of small hits, which may have the ends of gets among them.
    #[inline]
    pub fn count_small_hits(&self, requests: &[Request]) {
        self.reporter.family_hits.pass(requests, |request| request.key, self.now());
    }

    /// Does what [`Self::read`] would for a hit of at most `max_bytes`, and leaves most of the value in
    /// the mapping. Returns whether it could.
    pub fn answer_pinned_hit(&mut self, call: &Call, max_bytes: usize, out: &mut Output) -> bool {
        let (now, (fetch, leases)) = (self.now(), fetch_of(call));
        let is_plain_hit = |PinnedItem { item, .. }: &PinnedItem| {
            is_hit(item, leases) && !changes_item(fetch, &item.summary, now)
        };
        let pinned = self.reader.pin(call.key, max_bytes, now).filter(is_plain_hit);
        let Some(PinnedItem { runs, item, visit }) = pinned else { return false };
        if fetch.counts_as_use {
            visit.record_hit(now);
        }
        self.work += item.summary.value_bytes / BYTES_PER_WORK;
        self.reporter.count_fetch(call, false, Some(&item.summary));
        let omitted_bytes = item.summary.value_bytes - item.value.len();
        let hit = Hit { omitted_bytes, ..self.reporter.hit(item) };
        if let Some(position) = encode_around(call.request, hit, &mut out.buffer) {
            let segment = |run| Segment { position, bytes: Bytes::from_owner(run) };
            runs.into_iter().for_each(|run| out.insert_pinned(segment(run)));
        }
        true
    }

    /// Answers a read of a key whose value may be stale. The item stays, for when the pipeline has caught
    /// up. No lease is taken, so a fill that needs one stores nothing.
    #[cold]
    pub fn miss_for_lag(&mut self, call: &Call, out: &mut Vec<u8>) -> Guard {
        self.reporter.count_fetch_at_any_size(call, false, None);
        self.counters.count(Counter::LagMisses);
        let reply = match call.request.command {
            Command::LeaseGet => Reply::LeaseMiss { token: Some(0), stale_value: &[], flags: 0 },
            _ => Reply::Miss,
        };
        encode(call.request, &reply, out);
        if call.caller.guard == Guard::Off { Guard::Off } else { Guard::VOID }
    }
}

/// What a get or a lease-get does, and whom it asks a lease for.
#[inline]
fn fetch_of<'a>(call: &Call<'a>) -> (&'a Fetch, Option<Holders>) {
    match &call.request.command {
        Command::Get(fetch) => (fetch, None),
        _ => (&Fetch::PLAIN, Some(Holders::One)),
    }
}

#[inline]
fn changes_item(fetch: &Fetch, item: &Summary, now: UnixTime) -> bool {
    fetch.touch.is_some() || wins(fetch, item, item.expires, now)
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
