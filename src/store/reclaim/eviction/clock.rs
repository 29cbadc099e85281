//! The hand that cools the main items, and evicts the cold ones.

use crate::base::time::UnixTime;
use crate::store::format::layout::PrivateField;
use crate::store::index::{Place, Rank};
use crate::store::shard::Shard;

/// How many buckets ahead of the hand the victims are prefetched.
const LOOKAHEAD: usize = 2;

impl<'m> Shard<'m> {
    /// Moves the hand over its next bucket.
    pub(super) fn clock_step(&mut self, now: UnixTime) {
        let table = self.index.table;
        let number = self.private.get(PrivateField::MainHand) as usize % table.len();
        self.private.set(PrivateField::MainHand, number as u64 + 1);
        let ahead = table.numbered((number + LOOKAHEAD) % table.len()).slots();
        ahead
            .filter(|slot| slot.recency().rank() == Rank::Cold)
            .for_each(|slot| self.memory.prefetch(slot.item()));

        self.effort += 1;
        self.evictor.turn_steps += 1;
        let (bucket, mut kept) = (table.numbered(number), 0);
        // A removal fills its gap with the last slot, which is then looked at in its turn.
        while let Some((index, place)) = (bucket.places().enumerate().skip(kept))
            .find(|(_, place)| !place.slot.recency().is_probationary())
        {
            kept = index + usize::from(!self.visit_main(place, now));
        }
    }

    /// Returns whether the item was removed.
    fn visit_main(&mut self, place: Place<'m>, now: UnixTime) -> bool {
        let recency = place.slot.recency();
        if self.evictor.only_cools(recency.rank()) {
            place.set(place.slot.with_recency(recency.with_rank(recency.rank().cooled())));
            return false;
        }
        self.effort += 1;
        let entry = self.entry(place);
        if self.free_if_dead(entry, now) {
            return true;
        }
        let goes =
            !self.spares_as_just_written(entry) && self.evictor.evicts_cold(entry.header.bytes());
        if goes {
            self.evict(entry, now);
        }
        goes
    }
}
