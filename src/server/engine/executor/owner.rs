//! The executor of a core that owns a shard, as the commands on that shard's keys see it.

use super::report::Reporter;
use super::{BYTES_PER_WORK, expires};
use crate::base::time::{Moment, UnixTime};
use crate::protocol::{Command, Exptime};
use crate::server::config::CommandSettings;
use crate::server::engine::key_rules::CoreKeyRules;
use crate::server::mailbox::{Call, Guard, NotYet};
use crate::server::observe::Counters;
use crate::store::{Reader, Shard};

/// Runs one command on a key of its shard. `fetch.rs`, `write.rs` and `why.rs` have the commands.
pub struct Owner<'a> {
    pub shard: &'a mut Shard<'static>,
    pub reader: &'a Reader<'static>,
    pub key_rules: &'a CoreKeyRules,
    pub settings: &'static CommandSettings,
    pub counters: &'static Counters,
    pub reporter: &'a Reporter,
    pub moment: Moment,
    pub work: &'a mut usize,
}

impl Owner<'_> {
    /// `None` if the command is not about one key.
    #[inline]
    pub fn execute(&mut self, call: &Call, out: &mut Vec<u8>) -> Option<Result<Guard, NotYet>> {
        match &call.request.command {
            Command::Get(fetch) => return Some(self.get(call, fetch, out)),
            Command::LeaseGet => self.lease_get(call, out),
            Command::Guard { is_forced, .. } => self.guard(call, *is_forced, out),
            Command::Touch(exptime) => self.touch(call, *exptime, out),
            Command::Inspect => self.inspect(call, out),
            Command::Explain => self.explain(call, out),
            Command::Store(_)
            | Command::StoreTooLarge { .. }
            | Command::Delete(_)
            | Command::Arithmetic(_) => return Some(self.write(call, out)),
            _ => return None,
        }
        Some(Ok(Guard::Off))
    }

    #[inline]
    pub(super) fn now(&self) -> UnixTime {
        self.reporter.now
    }

    #[inline]
    pub(super) fn charge(&mut self, copied_bytes: usize) {
        *self.work += 1 + copied_bytes / BYTES_PER_WORK;
    }

    #[inline]
    pub(super) fn is_past(&self, exptime: Exptime) -> bool {
        self.expires(exptime) <= self.now()
    }

    #[inline]
    pub(super) fn expires(&self, exptime: Exptime) -> UnixTime {
        expires(exptime, self.now())
    }
}
