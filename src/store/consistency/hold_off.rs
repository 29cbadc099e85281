//! Hold-offs: keys that must not be added for a while. Only the owner looks here.
//!
//! They have a table of their own, which eviction cannot touch. A line holds
//! seven. One more than that holds off every key of its line, since refusing
//! too much costs a miss, and refusing too little lets a stale value in.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use crate::base::time::Moment;
use crate::store::Store;
use crate::store::format::bits::Bits;
use crate::store::format::layout::PrivateField;
use crate::store::key::{Key, ShardId, overlapping};
use crate::store::shard::Shard;

const FINGERPRINT_BITS: u32 = 26;
const FINGERPRINT: Bits = Bits::lowest(FINGERPRINT_BITS);
const UNTIL: Bits = FINGERPRINT.then(38);
const TICK_MICROSECONDS: u64 = 1 << 14;

impl<'m> Shard<'m> {
    /// A hold-off that is already there is never shortened.
    pub fn hold_off(&mut self, key: Key, until: Moment, now: Moment) {
        self.hold_off_in(self.hold_off_line(key), Some(fingerprint(key)), until, now);
    }

    /// Takes the hold-offs of a shard at rest, whose store has the same secret and whose clock was
    /// `ahead`. Each goes into every line that could be its key's.
    pub(in crate::store) fn import_hold_offs(
        &mut self,
        (source, id): (&Store, ShardId),
        ahead: Duration,
        now: Moment,
    ) {
        let memory = source.mapping.memory();
        let held_until = source.layout.private(memory, id).get(PrivateField::HeldUntil);
        if held_until < (now + ahead).seconds().0.into() {
            return;
        }
        let old_lines = source.layout.hold_off_lines(memory, id);
        let new_lines = self.store.layout.hold_off_lines(self.memory, self.id);
        for (number, line) in old_lines.iter().enumerate() {
            for (index, slot) in
                line.iter().enumerate().filter(|(_, slot)| lasts(slot, now + ahead))
            {
                let word = slot.load(Relaxed);
                let fingerprint = (index > 0).then(|| FINGERPRINT.get(word));
                let until = Moment(UNTIL.get(word) * TICK_MICROSECONDS) - ahead;
                for [whole_line, slots @ ..] in
                    &new_lines[overlapping(number, old_lines.len(), new_lines.len())]
                {
                    self.hold_off_in((whole_line, slots), fingerprint, until, now);
                }
            }
        }
    }

    /// With no fingerprint, it holds off the whole line.
    fn hold_off_in(
        &mut self,
        (whole_line, slots): (&AtomicU64, &[AtomicU64]),
        fingerprint: Option<u64>,
        until: Moment,
        now: Moment,
    ) {
        let until = until.0.div_ceil(TICK_MICROSECONDS).min(UNTIL.max());
        let slot = fingerprint.and_then(|fingerprint| {
            let own = slots.iter().find(|slot| FINGERPRINT.get(slot.load(Relaxed)) == fingerprint);
            own.or_else(|| slots.iter().find(|slot| !lasts(slot, now)))
        });
        let slot = slot.unwrap_or_else(|| {
            self.private.add(PrivateField::HoldOffOverflows, 1);
            whole_line
        });
        let until = until.max(UNTIL.get(slot.load(Relaxed)));
        slot.store(FINGERPRINT.of(fingerprint.unwrap_or(0)) | UNTIL.of(until), Relaxed);
        let last = Moment(until * TICK_MICROSECONDS).seconds().0.into();
        self.private
            .set(PrivateField::HeldUntil, self.private.get(PrivateField::HeldUntil).max(last));
    }

    pub fn is_held_off(&self, key: Key, now: Moment) -> bool {
        self.may_hold_off(now) && {
            let (whole_line, slots) = self.hold_off_line(key);
            lasts(whole_line, now) || slots.iter().any(|slot| is_of(key, slot) && lasts(slot, now))
        }
    }

    #[inline]
    pub fn end_hold_off(&mut self, key: Key, now: Moment) {
        if self.may_hold_off(now) {
            let own = self.hold_off_line(key).1.iter().filter(|slot| is_of(key, slot));
            own.for_each(|slot| slot.store(0, Relaxed));
        }
    }

    #[inline]
    fn may_hold_off(&self, now: Moment) -> bool {
        u64::from(now.seconds().0) <= self.private.get(PrivateField::HeldUntil)
    }

    fn hold_off_line(&self, key: Key) -> (&'m AtomicU64, &'m [AtomicU64]) {
        let lines = self.store.layout.hold_off_lines(self.memory, self.id);
        let [whole_line, slots @ ..] = &lines[key.hash.side_line(lines.len())];
        (whole_line, slots)
    }
}

fn fingerprint(key: Key) -> u64 {
    key.hash.fingerprint(FINGERPRINT_BITS)
}

fn is_of(key: Key, slot: &AtomicU64) -> bool {
    FINGERPRINT.get(slot.load(Relaxed)) == fingerprint(key)
}

fn lasts(slot: &AtomicU64, now: Moment) -> bool {
    UNTIL.get(slot.load(Relaxed)) * TICK_MICROSECONDS > now.0
}
