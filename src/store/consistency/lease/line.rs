//! One cache line of the lease table. `tests/loom.rs` checks this very file.
//!
//! The line is a ring. Each entry has a lap bit, and the head is where that
//! bit changes. A claim must win a compare-and-swap at the head, so claims
//! are totally ordered, and each has seen all before it. That is why two cores
//! that claim one key at once cannot both succeed in different slots.

use crate::atomic::Ordering::{AcqRel, Acquire, Relaxed, SeqCst};
use crate::atomic::{AtomicU64, fence};

pub const STAMP_BITS: u32 = 44;
pub const NAME_BITS: u32 = 17;
const STATE_SHIFT: u32 = STAMP_BITS + NAME_BITS;
const STATE: u64 = 0b11 << STATE_SHIFT;
const LAP: u64 = 1 << 63;

/// Enough to go round the ring, and then to lose a few races.
const ATTEMPTS: usize = 32;

/// Where a lease is in its life.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Status {
    /// Never given to a client.
    Empty,
    Open,
    /// A shared lease that has served its purpose. It is valid while it lasts.
    Filled,
    /// Used or voided.
    Closed,
}

/// One lease in a word: its stamp, its key's fingerprint, its status and the ring's lap bit.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LeaseEntry(u64);

impl LeaseEntry {
    /// An open lease. `name` is a fingerprint of its key.
    pub fn new(name: u64, stamp: u64) -> Self {
        Self(name << STAMP_BITS | stamp & ((1 << STAMP_BITS) - 1)).with(Status::Open)
    }

    pub fn stamp(self) -> u64 {
        self.0 & ((1 << STAMP_BITS) - 1)
    }

    pub fn name(self) -> u64 {
        (self.0 >> STAMP_BITS) & ((1 << NAME_BITS) - 1)
    }

    pub fn status(self) -> Status {
        [Status::Empty, Status::Open, Status::Filled, Status::Closed]
            [((self.0 & STATE) >> STATE_SHIFT) as usize]
    }

    pub fn is_valid(self) -> bool {
        matches!(self.status(), Status::Open | Status::Filled)
    }

    fn with(self, status: Status) -> Self {
        Self(self.0 & !STATE | (status as u64) << STATE_SHIFT)
    }
}

/// The result of trying to record a lease.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Claim {
    /// The lease is recorded. A write that this core does not see from now on will void it.
    Won(LeaseEntry),
    /// This entry stands in the way.
    Taken(LeaseEntry),
    /// Other cores kept changing the line.
    Crowded,
}

/// One line of the lease table.
#[derive(Clone, Copy)]
pub struct LeaseLine<'a, const SLOTS: usize> {
    pub slots: &'a [AtomicU64; SLOTS],
    /// Zero until the shard's first lease. Until then, a write need not load the line.
    pub in_use: &'a AtomicU64,
}

impl<const SLOTS: usize> LeaseLine<'_, SLOTS> {
    /// Any core may call this. Entries that are `in_force` are overwritten only if all are.
    pub fn claim(
        self,
        mut new: impl FnMut() -> LeaseEntry,
        stands_in_way: impl Fn(LeaseEntry) -> bool,
        in_force: impl Fn(LeaseEntry) -> bool,
    ) -> Claim {
        if self.in_use.load(Relaxed) == 0 {
            self.in_use.store(1, Relaxed);
        }
        for _ in 0..ATTEMPTS {
            let seen = self.entries();
            if seen != self.entries() {
                continue;
            }
            if let Some(&entry) = seen.iter().find(|&&entry| stands_in_way(entry)) {
                return Claim::Taken(entry);
            }
            let head = seen.iter().position(|entry| (entry.0 ^ seen[0].0) & LAP != 0).unwrap_or(0);
            let old = seen[head];
            let passes_over = in_force(old) && !seen.iter().all(|&entry| in_force(entry));
            let entry = if passes_over { old } else { new() };
            let word = entry.0 & !LAP | !old.0 & LAP;
            let won = self.slots[head].compare_exchange(old.0, word, AcqRel, Relaxed).is_ok();
            if won && !passes_over {
                fence(SeqCst);
                return Claim::Won(entry);
            }
        }
        Claim::Crowded
    }

    /// The owner calls this after it has written a key. A rival claim is either closed here, or
    /// sees the write when it looks at the key again.
    #[inline]
    pub fn void(self, is_of_key: impl Fn(LeaseEntry) -> bool) {
        fence(SeqCst);
        if self.in_use.load(Relaxed) != 0 {
            self.change(Status::Closed, is_of_key);
        }
    }

    /// Gives the chosen entries a new status, if they are still valid.
    pub fn change(self, status: Status, is_chosen: impl Fn(LeaseEntry) -> bool) {
        for slot in self.slots {
            let _ = slot.fetch_update(AcqRel, Acquire, |word| {
                let entry = LeaseEntry(word);
                (entry.is_valid() && is_chosen(entry)).then_some(entry.with(status).0)
            });
        }
    }

    pub fn entries(self) -> [LeaseEntry; SLOTS] {
        self.slots.each_ref().map(|slot| LeaseEntry(slot.load(Acquire)))
    }
}
