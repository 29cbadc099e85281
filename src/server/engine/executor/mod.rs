//! What each command does, whichever protocol it came in.

mod admin;
mod fetch;
mod owner;
mod read;
mod report;
mod why;
mod write;

use std::mem;

use super::key_rules::CoreKeyRules;
use super::parts::{Admin, EngineParts};
use crate::base::output::Segment;
use crate::base::time::{Moment, UnixTime};
use crate::protocol::{Command, Exptime, Reply, Topic, encode};
use crate::server::config::CommandSettings;
use crate::server::mailbox::{Call, CoreId, Guard, Mailboxes, NotYet, ShardOwner};
use crate::server::observe::{Census, Counters, FamilySampler, Figure, Telemetry};
use crate::store::{Key, KeyHash, Reader, Shard, Store};
use owner::Owner;
pub use read::Read;
use report::Reporter;
pub use report::listed;

/// Copying this much counts for as much work as a request.
const BYTES_PER_WORK: usize = 1024;

/// Runs commands on one core: reads of any shard, and changes of its own, if it has one.
pub struct Executor {
    /// A small cache has fewer shards than cores.
    pub shard: Option<Shard<'static>>,
    pub reader: Reader<'static>,
    pub key_rules: CoreKeyRules,
    store: &'static Store,
    settings: &'static CommandSettings,
    counters: &'static Counters,
    telemetry: &'static Telemetry,
    mailboxes: &'static Mailboxes,
    admin: &'static dyn Admin,
    reporter: Reporter,
    moment: Moment,
    curve_ticked_at: UnixTime,
    /// Rises by one for each request, and by more for those that copy much.
    work: usize,
}

impl Executor {
    /// `None` if the shard already has one.
    pub fn new(parts: EngineParts, id: CoreId, moment: Moment) -> Option<Self> {
        let EngineParts { store, settings, telemetry, mailboxes, admin, .. } = parts;
        let mut executor = Self {
            shard: match id.shard(store) {
                Some(shard) => Some(store.claim(shard)?),
                None => None,
            },
            reader: store.reader(),
            key_rules: CoreKeyRules::new(
                &settings.guarded_prefixes,
                parts.coverage,
                parts.pipeline,
            ),
            store,
            settings,
            counters: &telemetry[id].counters,
            telemetry,
            mailboxes,
            admin,
            reporter: Reporter::new(settings, telemetry, store, id, moment),
            moment,
            curve_ticked_at: UnixTime(0),
            work: 0,
        };
        executor.watch_evictions();
        Some(executor)
    }

    #[inline]
    pub fn now(&self) -> UnixTime {
        self.reporter.now
    }

    pub fn moment(&self) -> Moment {
        self.moment
    }

    pub fn advance_to(&mut self, moment: Moment) {
        self.moment = self.moment.max(moment);
        (self.reporter.now, self.reporter.curve.now) = (self.moment.seconds(), self.moment);
    }

    #[inline]
    pub fn work(&self) -> usize {
        self.work
    }

    #[inline]
    pub fn charge(&mut self, copied_bytes: usize) {
        self.work += 1 + copied_bytes / BYTES_PER_WORK;
    }

    #[inline]
    pub fn charge_run(&mut self, requests: usize, copied_bytes: usize) {
        self.work += requests + copied_bytes / BYTES_PER_WORK;
    }

    /// Copies the shared switches for `watch` and `stats detail`. Call this before a run of requests, so
    /// that each request tests only this core's copy.
    #[inline]
    pub fn notice_observers(&mut self) {
        if self.reporter.notice_observers() {
            self.watch_evictions();
        }
    }

    #[cold]
    fn watch_evictions(&mut self) {
        let Some(shard) = &mut self.shard else { return };
        let watchers =
            self.reporter.topics.has(Topic::Evictions).then_some(&self.telemetry.watchers);
        let families = FamilySampler::new(&self.telemetry.families, Figure::Evictions);
        shard.eviction_watcher = Some(Box::new(move |key, item, now| {
            families.pass_one(key, now);
            watchers.inspect(|watchers| watchers.evicted(key, &item, now));
        }));
    }

    pub fn start_census(&self) -> Census {
        Census::new(self.telemetry.families.lock().clone())
    }

    /// Runs any command whose key, if it has one, belongs to this core. A command about
    /// the whole cache acts on this core's shard. It must not [need flash](Self::needs_flash).
    #[inline]
    pub fn execute(&mut self, call: &Call, out: &mut Vec<u8>) -> Result<Guard, NotYet> {
        debug_assert!(
            !self.store.has_flash() || call.key.bytes.is_empty() || !self.needs_flash(call)
        );
        self.run(call, out, &mut None)
    }

    #[inline]
    pub fn shard_with_flash(&mut self) -> Option<&mut Shard<'static>> {
        self.shard.as_mut().filter(|_| self.store.has_flash())
    }

    /// Whether the call, for a key of this core's, may have to wait for its value.
    pub fn needs_flash(&mut self, call: &Call) -> bool {
        self.as_owner(&mut None)
            .is_some_and(|mut owner| owner.needs_value(call) && owner.shard.is_on_flash(call.key))
    }

    #[inline]
    fn run(
        &mut self,
        call: &Call,
        out: &mut Vec<u8>,
        segment: &mut Option<Segment>,
    ) -> Result<Guard, NotYet> {
        match &call.request.command {
            Command::EndOfGet => encode(call.request, &Reply::End, out),
            Command::DeletePrefix => {
                let (prefix, source) = (call.request.value, why::source_of(call.request));
                let delete = |shard: &mut Shard| shard.delete_prefix(prefix, source, self.moment);
                self.shard.iter_mut().try_for_each(delete).or(Err(NotYet))?;
                encode(call.request, &Reply::Ok, out);
            }
            _ => match self.as_owner(segment).and_then(|mut owner| owner.execute(call, out)) {
                Some(outcome) => return outcome,
                None => self.administer(call, out),
            },
        }
        Ok(Guard::Off)
    }

    #[inline]
    fn as_owner<'a>(&'a mut self, segment: &'a mut Option<Segment>) -> Option<Owner<'a>> {
        Some(Owner {
            shard: self.shard.as_mut()?,
            reader: &self.reader,
            key_rules: &self.key_rules,
            settings: self.settings,
            counters: self.counters,
            reporter: &self.reporter,
            moment: self.moment,
            work: &mut self.work,
            has_flash: self.store.has_flash(),
            segment,
        })
    }

    #[inline]
    pub fn needs_maintenance(&self) -> bool {
        self.shard.as_ref().is_some_and(Shard::needs_maintenance)
    }

    pub fn maintain(&mut self) {
        self.notice_observers();
        self.shard.iter_mut().for_each(|shard| shard.maintain(self.reporter.now));
        let curve = self.store.curve();
        curve.play(self.moment);
        if mem::replace(&mut self.curve_ticked_at, self.reporter.now) != self.reporter.now {
            curve.tick(self.store.limit_bytes(), || self.telemetry.read_totals(), self.moment);
        }
    }

    pub fn note_alive(&self) {
        self.shard.iter().for_each(|shard| shard.note_alive(self.moment));
    }

    /// Wakes the owners, if a write that waits for memory needs that.
    #[inline]
    pub fn pass_on_wake_up(&mut self) {
        if self.shard.as_mut().is_some_and(Shard::take_wake_up) {
            CoreId::owners(self.store).for_each(|owner| self.mailboxes[owner].nudge());
        }
    }
}

impl ShardOwner for Executor {
    fn begin(&mut self, posted_at: Moment) {
        self.advance_to(posted_at);
        self.notice_observers();
    }

    fn moment(&self) -> Moment {
        self.moment
    }

    #[inline]
    fn count_work(&mut self) -> usize {
        self.charge(0);
        self.work
    }

    #[inline]
    fn prefetch(&self, hashes: impl Iterator<Item = KeyHash>) {
        self.reader.prefetch(hashes);
    }

    #[inline]
    fn execute(
        &mut self,
        call: &Call,
        out: &mut Vec<u8>,
        segment: &mut Option<Segment>,
    ) -> Result<Guard, NotYet> {
        self.run(call, out, segment)
    }

    fn is_fetching(&self, hash: KeyHash) -> bool {
        self.shard.as_ref().is_some_and(|shard| shard.is_fetching(hash))
    }

    fn reap(&mut self, key: Key) {
        if let Some(shard) = &mut self.shard {
            shard.peek(key, self.reporter.now);
        }
    }
}

#[inline]
fn expires(exptime: Exptime, now: UnixTime) -> UnixTime {
    UnixTime(exptime.deadline(now.0))
}
