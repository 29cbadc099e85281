//! Carries leases into a store of another size, so that their tokens stay good.

use std::sync::atomic::Ordering::Relaxed;

use super::line::{LeaseEntry, LeaseLine};
use super::{is_superseded, stamp};
use crate::base::time::Moment;
use crate::store::Store;
use crate::store::format::layout::PublishedField;
use crate::store::key::{ShardId, overlapping};
use crate::store::shard::Shard;

impl Shard<'_> {
    /// Takes the leases that are in force in a shard at rest, whose store has the same secret.
    ///
    /// An entry does not say enough of its key to tell its new line, so it goes into each line that
    /// could be that. In the others it matches no key, and no write voids it. So it must never be
    /// imported a second time, which could bring one of those back into its key's line.
    pub(in crate::store) fn import_leases(&mut self, source: &Store, id: ShardId, now: Moment) {
        let memory = source.mapping.memory();
        let (from, to) = (source.layout.published(memory, id), self.published());
        let clock = from.get(PublishedField::LeaseClock);
        to.atomic(PublishedField::LeaseClock).fetch_max(clock, Relaxed);
        to.atomic(PublishedField::ImportedLeases).fetch_max(clock, Relaxed);
        if from.get(PublishedField::HasLeases) == 0 {
            return;
        }
        let watermark =
            from.get(PublishedField::LeaseWatermark).max(from.get(PublishedField::ImportedLeases));
        let lifetime = self.store.config.lease_terms.lifetime;
        let is_in_force = |entry: LeaseEntry| {
            let given = stamp(from, entry);
            entry.is_valid() && given > watermark && now < Moment(given) + lifetime
        };
        let old_lines = source.layout.lease_lines(memory, id);
        let new_lines = self.store.layout.lease_lines(self.memory, self.id);
        let in_use = to.atomic(PublishedField::HasLeases);
        for (number, slots) in old_lines.iter().enumerate() {
            let entries = LeaseLine { slots, in_use }.entries();
            let is_kept = |entry| is_in_force(entry) && !is_superseded(from, entry, &entries);
            for entry in entries.into_iter().filter(|&entry| is_kept(entry)) {
                for slots in &new_lines[overlapping(number, old_lines.len(), new_lines.len())] {
                    LeaseLine { slots, in_use }.claim(|| entry, |_| false, LeaseEntry::is_valid);
                }
            }
        }
    }
}
