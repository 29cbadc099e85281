//! What a shard remembers for `why`: when its items were written, and how the latest ones ended.
//!
//! It lies outside the mapping, so a new process starts without it.

mod removals;
mod timeline;

use super::format::item::Summary;
use super::key::Key;
use super::shard::{IndexedItem, Shard};
use crate::base::time::UnixTime;
pub(super) use removals::Removals;
pub use removals::{Cause, Removal, Source};
pub(super) use timeline::Timeline;
pub use timeline::WriteTime;

/// What has become of a key.
#[derive(Debug, PartialEq, Eq)]
pub enum Fate<'a> {
    Stored(Summary, WriteTime),
    Removed(Removal<'a>),
    Unknown {
        /// Every removal after this time is on record.
        records_from: UnixTime,
        /// The latest flush or prefix delete that would have removed the key.
        covered_by: Option<Removal<'a>>,
    },
}

impl Shard<'_> {
    /// Does not count as a hit.
    pub fn fate(&mut self, key: Key, now: UnixTime) -> Fate<'_> {
        self.removals.begin(now);
        if let Some((entry, summary)) = self.find_visible(key, now) {
            return Fate::Stored(summary, self.timeline.time_of(self.sequence_of(&entry)));
        }
        match self.removals.latest_of(key.hash) {
            Some(removal) => Fate::Removed(removal),
            None => Fate::Unknown {
                records_from: self.removals.complete_from(),
                covered_by: self.removals.latest_range_over(key.bytes),
            },
        }
    }

    /// Must follow each [`Self::delete`] that finds an item, or an older record would stand for it.
    pub fn note_removal(&mut self, key: Key, cause: Cause, source: Source, now: UnixTime) {
        self.removals.add(key.hash, Removal { cause, at: now, source }, now);
    }

    /// Records why an item that is about to be freed had died.
    pub(super) fn note_death(&mut self, dead: &IndexedItem, now: UnixTime) {
        let (header, sequence) = (dead.header, self.sequence_of(dead));
        let hash = self.hash_at(dead.place.slot.item());
        let (key, prefixes) = (self.outgoing.key(header), &self.watermarks.prefixes);
        let is_swept = header.expires() > now
            || sequence < self.watermarks.flush_watermark()
            || (prefixes.may_kill(sequence) && prefixes.kill(key, sequence));
        if is_swept {
            // The simulated caches know no key's text.
            self.store.curve.note_swept(hash, now);
            if self.removals.add_for_range(hash, (key, sequence), header.expires(), now) {
                return;
            }
        }
        let (cause, at) = match header.expires() {
            expires if expires <= now => (Cause::Expired, expires),
            _ => (Cause::Swept, now),
        };
        // A client can expire an item with a time that is long past.
        let at = at.max(self.timeline.time_of(sequence).from.unwrap_or(at));
        self.removals.add(hash, Removal { cause, at, source: Source::UNKNOWN }, now);
    }

    fn sequence_of(&self, entry: &IndexedItem) -> u64 {
        self.sequence().saturating_sub(entry.header.writes_before(self.sequence()))
    }
}
