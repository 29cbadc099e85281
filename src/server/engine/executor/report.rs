//! Tells everyone what came of a command: the client, the counters, and any watchers.

use std::sync::atomic::Ordering::Relaxed;

use crate::base::time::{Moment, UnixTime};
use crate::protocol::{
    Command, Failure, Fetch, Hit, Listed, Reply, StoreCommand, StoreMode, Topic, Topics, encode,
};
use crate::server::config::CommandSettings;
use crate::server::mailbox::{Call, CoreId, Guard};
use crate::server::observe::{
    ClassCounter, Counter, Counters, FamilySampler, Figure, KeyUse, PrefixCounts, Telemetry,
};
use crate::store::{self, CurveFeed, Grant, Item, Kind, Store, Summary};

/// Writes one core's replies, and counts them.
pub struct Reporter {
    settings: &'static CommandSettings,
    telemetry: &'static Telemetry,
    counters: &'static Counters,
    /// Only while `stats detail` is on.
    prefix_counts: Option<&'static PrefixCounts>,
    id: CoreId,
    pub curve: CurveFeed<'static>,
    pub family_hits: FamilySampler,
    family_misses: FamilySampler,
    pub topics: Topics,
    pub now: UnixTime,
}

impl Reporter {
    pub fn new(
        settings: &'static CommandSettings,
        telemetry: &'static Telemetry,
        store: &'static Store,
        id: CoreId,
        moment: Moment,
    ) -> Self {
        let counters = &telemetry[id].counters;
        Self {
            settings,
            telemetry,
            counters,
            prefix_counts: None,
            id,
            curve: CurveFeed::new(store.curve(), moment),
            family_hits: FamilySampler::new(&telemetry.families, Figure::Hits),
            family_misses: FamilySampler::new(&telemetry.families, Figure::Misses),
            topics: Topics::default(),
            now: moment.seconds(),
        }
    }

    /// Returns whether the watchers' topics have changed.
    #[inline]
    pub fn notice_observers(&mut self) -> bool {
        let telemetry = self.telemetry;
        self.curve.refresh();
        self.prefix_counts =
            telemetry.counts_detail.load(Relaxed).then(|| &telemetry[self.id].prefix_counts);
        std::mem::replace(&mut self.topics, telemetry.watchers.topics()) != self.topics
    }

    #[inline]
    pub fn ttl(&self, expires: UnixTime) -> Option<u32> {
        (expires != UnixTime::NEVER).then(|| expires.0.saturating_sub(self.now.0))
    }

    /// Whether a `watch` or `stats detail` has to hear of each get.
    #[inline]
    pub fn are_gets_observed(&self) -> bool {
        self.prefix_counts.is_some() || self.topics.has(Topic::Fetches)
    }

    #[inline(always)]
    pub fn hit<'a>(&self, Item { value, summary }: Item<'a>) -> Hit<'a> {
        Hit {
            value,
            omitted_bytes: 0,
            flags: summary.flags,
            cas: self.settings.shown_cas(summary.cas),
            ttl: self.ttl(summary.expires),
            earlier_ttl: self.ttl(summary.expires),
            idle_seconds: summary.recency.idle_seconds(self.now),
            was_fetched: summary.recency.was_fetched(),
            is_new: false,
            is_outdated: summary.state.kind == Kind::Outdated,
            was_won: summary.state.won,
            wins: false,
        }
    }

    #[inline]
    pub fn answer_hit(
        &self,
        call: &Call,
        fetch: &Fetch,
        item: &Summary,
        hit: Hit,
        out: &mut Vec<u8>,
    ) {
        self.count_fetch(call, fetch.touch.is_some(), Some(item));
        encode(call.request, &Reply::Hit(hit), out);
    }

    pub fn answer_with_placeholder(
        &self,
        call: &Call,
        fetch: &Fetch,
        summary: Summary,
        out: &mut Vec<u8>,
    ) {
        self.count_fetch(call, fetch.touch.is_some(), None);
        let hit = self.hit(Item { value: &[], summary });
        let hit = Hit { earlier_ttl: None, is_new: true, was_won: false, wins: true, ..hit };
        encode(call.request, &Reply::Hit(hit), out);
    }

    #[inline]
    pub fn answer_miss(
        &self,
        call: &Call,
        fetch: &Fetch,
        stale: Option<Item>,
        grant: Option<Grant>,
        out: &mut Vec<u8>,
    ) -> Guard {
        self.count_fetch(call, fetch.touch.is_some(), None);
        let token = grant.and_then(Grant::token);
        if !matches!(call.request.command, Command::LeaseGet) {
            self.counters.add(Counter::GuardedMisses, token.iter().len());
            encode(call.request, &Reply::Miss, out);
            return token.map_or(Guard::Off, Guard::Holding);
        }
        self.counters.count(if token.is_some() {
            Counter::LeasesGiven
        } else {
            Counter::HotMisses
        });
        let stale = stale.filter(|item| item.summary.state.kind != Kind::Placeholder);
        self.counters.add(Counter::StaleValuesServed, stale.iter().len());
        let (stale_value, flags) =
            stale.map_or((&[][..], 0), |item| (item.value, item.summary.flags));
        let token = token.map(|token| token.0);
        encode(call.request, &Reply::LeaseMiss { token, stale_value, flags }, out);
        Guard::Off
    }

    #[inline]
    pub fn count_fetch(&self, call: &Call, touches: bool, item: Option<&Summary>) {
        match item {
            Some(item) => self.curve.note_hit(call.key.hash, item),
            None => self.curve.note_miss(call.key.hash),
        }
        self.count_fetch_at_any_size(call, touches, item);
    }

    /// The same for a read whose outcome does not depend on the size of the cache.
    #[inline]
    pub fn count_fetch_at_any_size(&self, call: &Call, touches: bool, item: Option<&Summary>) {
        let families = if item.is_some() { &self.family_hits } else { &self.family_misses };
        families.pass_one(call.key.bytes, self.now);
        match (item, touches) {
            (Some(item), false) => self.counters.count_in(item.class(), ClassCounter::GetHits),
            (Some(item), true) => self.counters.count_in(item.class(), ClassCounter::TouchHits),
            (None, false) => self.counters.count(Counter::GetMisses),
            (None, true) => self.counters.count(Counter::TouchMisses),
        }
        self.count_detail(call, if item.is_some() { KeyUse::Hit } else { KeyUse::Miss });
        if self.topics.has(Topic::Fetches) {
            self.telemetry.watchers.fetched(call.key.bytes, call.caller.descriptor, item);
        }
    }

    #[inline]
    pub fn answer_store(
        &self,
        call: &Call,
        store: &StoreCommand,
        reply: &Reply,
        item: Option<&Summary>,
        out: &mut Vec<u8>,
    ) {
        let sent_class = || store::class_of(call.key.bytes, call.request.value);
        let class = item.map_or_else(sent_class, Summary::class);
        let is_cas =
            store.compare.is_some() && matches!(store.mode, StoreMode::Set | StoreMode::Replace);
        self.counters.count_in(class, ClassCounter::Sets);
        item.inspect(|item| self.curve.note_write(call.key.hash, item));
        self.counters.add(Counter::ItemsStored, item.iter().len());
        match reply {
            Reply::Stored { .. } if is_cas => self.counters.count_in(class, ClassCounter::CasHits),
            Reply::Exists if is_cas => self.counters.count_in(class, ClassCounter::CasMismatches),
            Reply::NotFound => self.counters.count(Counter::CasMisses),
            Reply::Failed(_) => self.counters.count(Counter::StoresWithoutMemory),
            _ => {}
        }
        self.count_detail(call, KeyUse::Set);
        if self.topics.has(Topic::Mutations) {
            let ttl = self.ttl(UnixTime(store.exptime.deadline(self.now.0)));
            self.telemetry.watchers.stored(call, reply, ttl, class);
        }
        encode(call.request, reply, out);
    }

    pub fn answer_too_large(&self, call: &Call, out: &mut Vec<u8>) {
        let reply = Reply::Failed(Failure::TooLarge);
        self.counters.count(Counter::StoresTooLarge);
        if self.topics.has(Topic::Mutations) {
            self.telemetry.watchers.stored(call, &reply, None, store::Class::LARGEST);
        }
        encode(call.request, &reply, out);
    }

    pub fn answer_delete(
        &self,
        call: &Call,
        reply: &Reply,
        deleted: Option<Summary>,
        out: &mut Vec<u8>,
    ) {
        match deleted {
            Some(item) => self.counters.count_in(item.class(), ClassCounter::DeleteHits),
            None => self.counters.count(Counter::DeleteMisses),
        }
        self.count_detail(call, KeyUse::Delete);
        if let Some(item) = deleted.filter(|_| self.topics.has(Topic::Deletions)) {
            self.telemetry.watchers.deleted(call, &item);
        }
        encode(call.request, reply, out);
    }

    #[inline]
    fn count_detail(&self, call: &Call, what: KeyUse) {
        if let Some(counts) = self.prefix_counts {
            counts.count(call.key.bytes, self.settings.prefix_delimiter, what);
        }
    }
}

pub fn listed<'a>(
    key: &'a [u8],
    item: &Summary,
    settings: &CommandSettings,
    now: UnixTime,
) -> Listed<'a> {
    Listed {
        key,
        flags: item.flags,
        cas: settings.shown_cas(item.cas),
        now: now.0,
        expires: (item.expires != UnixTime::NEVER).then_some(item.expires.0),
        idle_seconds: item.recency.idle_seconds(now),
        was_fetched: item.recency.was_fetched(),
        class: item.class().number(),
        value_bytes: item.value_bytes,
        stored_bytes: item.stored_bytes,
    }
}
