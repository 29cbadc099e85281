//! Which values come back into memory: those that are read from flash twice in a short while.
//!
//! The while is counted in other reads, so a scan or a uniform load brings few back, however fast.

use std::mem;

use super::stats::FlashCount;
use crate::base::time::UnixTime;
use crate::store::format::item::Kind;
use crate::store::format::pointer::Pointer;
use crate::store::key::{Key, KeyHash};
use crate::store::shard::{IndexedItem, Shard};

/// A read is remembered for about as many others as would fill this part of the shard's memory.
const WINDOW_DIVISOR: usize = 4;
/// Shorter values are remembered for no longer than those of this size.
const MIN_VALUE_BYTES: usize = 512;
const MAX_ENTRIES: usize = 1 << 20;

/// The fingerprints of the keys that were last read. Larger values use a shorter part of it.
pub struct RecentReads {
    window_bytes: usize,
    /// Made when it is first needed.
    fingerprints: Vec<u16>,
}

impl RecentReads {
    pub fn new(shard_bytes: usize) -> Self {
        Self { window_bytes: shard_bytes / WINDOW_DIVISOR, fingerprints: Vec::new() }
    }

    /// Records a read, and returns whether the key has had another lately.
    fn is_repeated(&mut self, hash: KeyHash, value_bytes: usize) -> bool {
        let entries = (self.window_bytes / value_bytes.max(MIN_VALUE_BYTES)).clamp(1, MAX_ENTRIES);
        if self.fingerprints.len() < entries {
            self.fingerprints.resize(entries, 0);
        }
        let fingerprint = (hash.fingerprint(u16::BITS) as u16).max(1);
        mem::replace(&mut self.fingerprints[hash.side_line(entries)], fingerprint) == fingerprint
    }
}

impl<'m> Shard<'m> {
    /// The stub must be in `outgoing`.
    pub(super) fn recache_if_hot(
        &mut self,
        key: Key,
        stub: IndexedItem<'m>,
        copy @ (value, _): (&[u8], Pointer),
        now: UnixTime,
    ) {
        // The next tick would be too late for a get that follows `extstore recache_rate`.
        self.refresh_tuning();
        let is_hot = match self.flash.tuning.recache_rate {
            0 => false,
            1 => true,
            _ => self.flash.recent_reads.is_repeated(key.hash, value.len()),
        };
        if is_hot
            && stub.header.state().kind != Kind::Deleted
            && !self.slabs.quota.is_any_waiting()
            && self.restore_value(key, stub, copy, now)
        {
            self.flash.device.counts.count(FlashCount::Recached);
        }
    }
}
