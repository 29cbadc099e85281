//! The executor of a core that owns a shard, as the commands on that shard's keys see it.

use super::report::Reporter;
use super::{BYTES_PER_WORK, expires};
use crate::base::output::Segment;
use crate::base::time::{Moment, UnixTime};
use crate::protocol::{Command, Exptime, StoreMode, may_show_value};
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
    pub has_flash: bool,
    /// Takes a large value from flash, which the reply then leaves out.
    pub segment: &'a mut Option<Segment>,
}

impl Owner<'_> {
    /// `None` if the command is not about one key.
    #[inline]
    pub fn execute(&mut self, call: &Call, out: &mut Vec<u8>) -> Option<Result<Guard, NotYet>> {
        // This comes before all else that the command does, so that it can be run again.
        let mut from_flash = None;
        if self.has_flash && self.needs_value(call) {
            let Ok(value) = self.shard.fetch_value(call.key, self.now()) else {
                return Some(Err(NotYet));
            };
            from_flash = value;
        }
        match &call.request.command {
            Command::Get(fetch) => return Some(self.get(call, fetch, from_flash, out)),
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

    /// Whether the command depends on the bytes of its key's value.
    pub(super) fn needs_value(&mut self, Call { request, key, .. }: &Call) -> bool {
        let of_live_item = match request.command {
            // It shows a deleted value too.
            Command::LeaseGet => return true,
            Command::Get(_) => may_show_value(request),
            Command::Store(store) => matches!(store.mode, StoreMode::Append | StoreMode::Prepend),
            Command::Delete(delete) => delete.invalidates && delete.empties.is_none(),
            command => matches!(command, Command::Arithmetic(_)),
        };
        of_live_item && !self.shard.is_deleted(*key)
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
