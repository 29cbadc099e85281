//! Deleted values, which stay in place for a moment as stale values for leases.
//!
//! A ring lists them, oldest first, so that they can be freed when their time
//! is up, and before any live item is evicted.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use crate::base::time::UnixTime;
use crate::store::format::bits::Bits;
use crate::store::format::item::{ItemHeader, Kind, State, Summary};
use crate::store::format::layout::PrivateField;
use crate::store::key::{Key, KeyHash};
use crate::store::shard::{IndexedItem, Shard};

const HASH: Bits = Bits::lowest(KeyHash::INDEX_BITS);
/// Tells the listed item from a later one of the same key.
const SEQUENCE: Bits = HASH.then(u64::BITS - KeyHash::INDEX_BITS);

impl<'m> Shard<'m> {
    /// Returns the item as it was, if there was one.
    pub fn delete(&mut self, key: Key, now: UnixTime) -> Option<Summary> {
        if self.deleted_count() == self.deleted_ring().len() as u64 {
            self.free_oldest_deleted(None);
        }
        let found = self.find_visible(key, now);
        match (found, self.store.config.keep_deleted_seconds) {
            (None, _) => {}
            (Some((entry, summary)), seconds)
                if seconds == 0 || summary.state.kind == Kind::Placeholder =>
            {
                self.remove(entry);
            }
            (Some((entry, summary)), seconds) => {
                let expires = summary.expires.min(UnixTime(now.0.saturating_add(seconds)));
                self.update_state(entry, State { kind: Kind::Deleted, won: false }, expires);
                let listing =
                    HASH.of(key.hash.index_bits()) | SEQUENCE.of(entry.header.short_sequence());
                self.deleted_slot(PrivateField::DeletedTail).store(listing, Relaxed);
                self.private.add(PrivateField::DeletedTail, 1);
            }
        }
        found.map(|(_, summary)| summary)
    }

    pub fn is_deleted(&mut self, key: Key) -> bool {
        self.find(key).is_some_and(|entry| entry.header.state().kind == Kind::Deleted)
    }

    /// Frees the oldest deleted value, unless it is still of use at `keep_at`. Returns whether the
    /// list got shorter.
    #[inline]
    pub(in crate::store) fn free_oldest_deleted(&mut self, keep_at: Option<UnixTime>) -> bool {
        if self.deleted_count() == 0 {
            return false;
        }
        if let Some(entry) = self.listed(self.deleted_slot(PrivateField::DeletedHead).load(Relaxed))
        {
            if keep_at.is_some_and(|now| !self.is_dead(&entry, now)) {
                return false;
            }
            self.remove(entry);
        }
        self.private.add(PrivateField::DeletedHead, 1);
        true
    }

    /// The listed value, or `None` if it has been replaced or freed since.
    fn listed(&self, listing: u64) -> Option<IndexedItem<'m>> {
        let hash = KeyHash::from_index_bits(HASH.get(listing));
        let search = self.index.table.bucket(hash).find(hash, usize::MAX, |slot| {
            ItemHeader::read(self.memory, slot.item()).filter(|header| {
                header.state().kind == Kind::Deleted
                    && SEQUENCE.get(SEQUENCE.of(header.short_sequence())) == SEQUENCE.get(listing)
            })
        });
        search.found().map(|(place, header)| IndexedItem { place, header })
    }

    #[inline]
    fn deleted_count(&self) -> u64 {
        self.private.get(PrivateField::DeletedTail) - self.private.get(PrivateField::DeletedHead)
    }

    fn deleted_slot(&self, end: PrivateField) -> &'m AtomicU64 {
        let ring = self.deleted_ring();
        &ring[self.private.get(end) as usize % ring.len()]
    }

    fn deleted_ring(&self) -> &'m [AtomicU64] {
        self.store.layout.deleted_ring(self.memory, self.id)
    }
}
