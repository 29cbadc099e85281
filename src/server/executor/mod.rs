//! What each command does, whichever protocol it came in.

mod admin;
mod read;
mod report;
mod write;

use super::counters::Counters;
use super::key_rules::KeyRules;
use super::shared::Shared;
use super::watch;
use crate::base::time::{Moment, UnixTime};
use crate::protocol::{Command, Exptime, Reply, Request, Topic, VOID_GUARD_TOKEN, encode};
use crate::store::{Key, Reader, Shard, ShardId, Token};
pub use read::Read;
use report::Reporter;
pub use report::listed;

/// Copying this much counts for as much work as a request.
const BYTES_PER_WORK: usize = 1024;

/// A request, with what its core needs to know about it.
#[derive(Clone, Copy)]
pub struct Call<'a> {
    pub request: &'a Request<'a>,
    pub key: Key<'a>,
    pub caller: Caller,
}

#[derive(Clone, Copy, Debug)]
pub struct Caller {
    /// The number by which logs and stats know the connection.
    pub descriptor: i32,
    pub guard: Guard,
}

/// Where a connection stands with a key whose fills are guarded.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Guard {
    /// The key is not guarded. As an outcome: nothing has changed.
    Off,
    /// A miss takes a lease, and a write is no fill.
    Ready,
    /// It has missed, so its next set or add is a fill.
    Holding(Token),
}

impl Guard {
    /// Its fill is dropped.
    pub const VOID: Self = Self::Holding(Token(VOID_GUARD_TOKEN));
}

/// The shards must first tidy, to make room. The call has had no effect.
pub struct NotYet;

pub struct Executor {
    pub shared: &'static Shared,
    pub id: ShardId,
    pub counters: &'static Counters,
    pub shard: Shard<'static>,
    pub reader: Reader<'static>,
    pub key_rules: KeyRules,
    reporter: Reporter,
    moment: Moment,
    /// Rises by one for each request, and by more for those that copy much.
    work: usize,
}

impl Executor {
    /// `None` if the shard already has one.
    pub fn new(shared: &'static Shared, id: ShardId) -> Option<Self> {
        let (counters, moment) = (&shared.cores[id.0].counters, shared.clock.started());
        Some(Self {
            shared,
            id,
            counters,
            shard: shared.store.claim(id)?,
            reader: shared.store.reader(),
            reporter: Reporter::new(shared, id, moment.seconds()),
            key_rules: KeyRules::new(shared),
            moment,
            work: 0,
        })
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
        self.reporter.now = self.moment.seconds();
    }

    #[inline]
    pub fn work(&self) -> usize {
        self.work
    }

    #[inline]
    pub fn charge(&mut self, copied_bytes: usize) {
        self.work += 1 + copied_bytes / BYTES_PER_WORK;
    }

    /// Call this before a run of requests. Within one, watchers cost a test of a local flag.
    #[inline]
    pub fn notice_observers(&mut self) {
        if self.reporter.notice_observers() {
            let shared = self.shared;
            self.shard.eviction_watcher = self.reporter.topics.has(Topic::Evictions).then(|| {
                Box::new(move |key: &[u8], item, now| watch::evicted(shared, key, &item, now)) as _
            });
        }
    }

    /// Any command whose key, if it has one, belongs to this core. One about
    /// the whole cache acts on this core's shard.
    #[inline]
    pub fn execute(&mut self, call: &Call, out: &mut Vec<u8>) -> Result<Guard, NotYet> {
        match &call.request.command {
            Command::EndOfGet => encode(call.request, &Reply::End, out),
            Command::Get(fetch) => return self.get(call, fetch, out),
            Command::LeaseGet => self.lease_get(call, out),
            Command::Guard { is_forced, .. } => self.guard(call, *is_forced, out),
            Command::Touch(exptime) => self.touch(call, *exptime, out),
            Command::Inspect => self.inspect(call, out),
            Command::Store(_)
            | Command::StoreTooLarge { .. }
            | Command::Delete(_)
            | Command::Arithmetic(_) => return self.write(call, out),
            Command::DeletePrefix => {
                self.shard.delete_prefix(call.request.value, self.moment).or(Err(NotYet))?;
                encode(call.request, &Reply::Ok, out);
            }
            _ => self.administer(call, out),
        }
        Ok(Guard::Off)
    }

    #[inline]
    fn is_past(&self, exptime: Exptime) -> bool {
        self.expires(exptime) <= self.now()
    }

    #[inline]
    fn expires(&self, exptime: Exptime) -> UnixTime {
        UnixTime(exptime.deadline(self.now().0))
    }
}
