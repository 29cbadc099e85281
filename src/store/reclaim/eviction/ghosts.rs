//! One byte for each key that was recently evicted on probation. A later ghost overwrites an
//! earlier one, so the size of the table is its length of memory.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use crate::store::format::layout::PrivateField;
use crate::store::format::mapping::WORD_BYTES;
use crate::store::key::KeyHash;
use crate::store::shard::Shard;

/// Resizing loses the ghosts, so it waits until the size is far off.
pub fn must_resize(size: u64, fitting: u64) -> bool {
    size.abs_diff(fitting) * 3 > size
}

/// The byte that stands for a key. It is never 0.
pub fn ghost_of(hash: KeyHash) -> u8 {
    hash.fingerprint(u8::BITS).max(1) as u8
}

impl Shard<'_> {
    /// That a key is written again says nothing for it, unless a client has missed it.
    #[inline]
    pub(super) fn uses_ghosts(&self) -> bool {
        !self.evictor.intake.is_mostly_unasked()
    }

    pub(super) fn leave_ghost(&mut self, hash: KeyHash) {
        let items = self.private.get(PrivateField::UsedSlots);
        let most = (self.store.layout.ghosts(self.memory, self.id).len() * WORD_BYTES) as u64;
        let (size, fitting) = (self.private.get(PrivateField::Ghosts), items.clamp(1, most));
        if must_resize(size, fitting) {
            self.private.set(PrivateField::Ghosts, fitting);
        }
        self.swap_ghost(hash, |_, own| own);
    }

    #[inline]
    pub(super) fn take_ghost(&self, hash: KeyHash) -> bool {
        self.private.get(PrivateField::Ghosts) != 0
            && self.swap_ghost(hash, |found, own| if found == own { 0 } else { found })
    }

    /// Returns whether the byte was the key's own.
    fn swap_ghost(&self, hash: KeyHash, new: impl FnOnce(u8, u8) -> u8) -> bool {
        let at = hash.side_line(self.private.get(PrivateField::Ghosts) as usize);
        let word: &AtomicU64 = &self.store.layout.ghosts(self.memory, self.id)[at / WORD_BYTES];
        let (mut bytes, own) = (word.load(Relaxed).to_le_bytes(), ghost_of(hash));
        let found = bytes[at % WORD_BYTES];
        bytes[at % WORD_BYTES] = new(found, own);
        word.store(u64::from_le_bytes(bytes), Relaxed);
        found == own
    }
}
