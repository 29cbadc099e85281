//! The gets that only a key's owner can answer, and the other commands that look at an item.

use bytes::Bytes;

use super::owner::Owner;
use super::read::{is_hit, wins};
use super::report::listed;
use crate::base::output::{MIN_SHARED_BYTES, Segment};
use crate::protocol::{
    Exptime, Fetch, Hit, Reply, VOID_GUARD_TOKEN, encode, encode_around, may_show_value,
};
use crate::server::mailbox::{Call, Guard, NotYet};
use crate::store::{Attributes, Grant, Holders, Item, Kind, Refusal, State};

impl Owner<'_> {
    pub(super) fn get(
        &mut self,
        call: &Call,
        fetch: &Fetch,
        from_flash: Option<Bytes>,
        out: &mut Vec<u8>,
    ) -> Result<Guard, NotYet> {
        let (key, now) = (call.key, self.now());
        self.note_touch(call, fetch.touch);
        let new_expiry = fetch.touch.map(|exptime| self.expires(exptime));
        let shared = from_flash.filter(|value| value.len() >= MIN_SHARED_BYTES);
        let found = match shared.is_none() && may_show_value(call.request) {
            true => self.shard.copy(key, now),
            false => self.shard.peek(key, now).map(|summary| Item { value: &[], summary }),
        };
        let Some(item) = found.filter(|item| is_hit(item, None)) else {
            return self.miss(call, fetch, out);
        };
        let summary = item.summary;
        let expires = new_expiry.unwrap_or(summary.expires);
        let judged_by = if fetch.recache_sees_touch { expires } else { summary.expires };
        let wins = wins(fetch, &summary, judged_by, now);
        let (ttl, omitted_bytes) =
            (self.reporter.ttl(expires), summary.value_bytes - item.value.len());
        let hit = Hit { ttl, wins, omitted_bytes, ..self.reporter.hit(item) };
        self.reporter.count_fetch(call, fetch.touch.is_some(), Some(&summary));
        let position = encode_around(call.request, hit, out);
        *self.segment = position.zip(shared).map(|(position, bytes)| Segment { position, bytes });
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
        self.note_touch(call, Some(exptime));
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

    fn note_touch(&mut self, call: &Call, touch: Option<Exptime>) {
        let Some(exptime) = touch else { return };
        self.reporter.curve.note_touch(call.key.hash, self.expires(exptime));
        // Some clients delete by giving a time in the past.
        if self.is_past(exptime) {
            self.shard.void_leases(call.key);
        }
    }
}
