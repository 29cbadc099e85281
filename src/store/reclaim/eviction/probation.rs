//! Finds the probationary items that were written longest ago.
//!
//! A hand gathers a batch of them from the index, whose order is random, and the oldest of the
//! batch are due. An item's sequence number gives its age, so this comes as near to a FIFO queue as
//! is worth the work, and keeps no state that could be out of date.

use super::policy::Band;
use crate::store::format::item::ItemHeader;
use crate::store::format::layout::PrivateField;
use crate::store::format::mapping::Offset;
use crate::store::shard::{IndexedItem, Shard};

/// How many items of a batch are due. With fewer, their ages would vary more.
const DUE_ITEMS: f32 = 32.0;
/// The part of a batch that is due, for the largest items and for the smallest.
const MIN_DUE_PART: f32 = 0.06;
const MAX_DUE_PART: f32 = 0.4;
/// About half of what an item takes less here than in memcached.
const SPARE_BYTES: f32 = 20.0;
const STEP_BUCKETS: usize = 16;
/// Where probationary items are rare, a batch ends after this many buckets, once it has a few.
const MAX_BATCH_BUCKETS: usize = 1024;
const MIN_BATCH_ITEMS: usize = 8;

/// An item as the hand saw it.
#[derive(Clone, Copy)]
struct Candidate {
    bucket: usize,
    item: Offset,
}

/// The batch that is being gathered, and what is left of the last.
#[derive(Default)]
pub struct Batch {
    gathered: Vec<Candidate>,
    buckets: usize,
    /// The ages and positions of the gathered items, packed so that the oldest sorts first.
    order: Vec<u64>,
    /// With their sequence numbers. The oldest is last.
    due: Vec<(Candidate, u64)>,
}

impl<'m> Shard<'m> {
    /// The next item that is due, or `None` after a step of the search for more.
    pub(super) fn next_due(&mut self) -> Option<IndexedItem<'m>> {
        let Some((candidate, sequence)) = self.evictor.batch.due.pop() else {
            self.gather();
            return None;
        };
        // Since the hand saw it, the item may have been moved, rewritten or removed.
        let bucket = self.index.table.numbered(candidate.bucket % self.index.table.len());
        let place = bucket.places().find(|place| place.slot.item() == candidate.item)?;
        let entry = self.entry(place);
        let is_unchanged =
            entry.header.short_sequence() == sequence && place.slot.recency().is_probationary();
        is_unchanged.then_some(entry)
    }

    fn gather(&mut self) {
        let (table, due_part) = (self.index.table, self.due_part());
        let wanted = (DUE_ITEMS / due_part) as usize;
        let (batch, buckets) = (&mut self.evictor.batch, table.len());
        let mut number = self.private.get(PrivateField::ProbationHand) as usize % buckets;
        let mut is_complete = false;
        for _ in 0..STEP_BUCKETS {
            for line in table.numbered(number).lines() {
                for slot in line.slots().filter(|slot| slot.recency().is_probationary()) {
                    self.memory.prefetch(slot.item());
                    batch.gathered.push(Candidate { bucket: number, item: slot.item() });
                }
            }
            number = if number + 1 < buckets { number + 1 } else { 0 };
            batch.buckets += 1;
            self.effort += 1;
            let enough = if batch.buckets < MAX_BATCH_BUCKETS { wanted } else { MIN_BATCH_ITEMS };
            is_complete = batch.gathered.len() >= enough || batch.buckets >= buckets;
            if is_complete {
                break;
            }
        }
        self.private.set(PrivateField::ProbationHand, number as u64);
        if is_complete {
            self.choose_due(due_part);
        }
    }

    /// The part of a batch that is due. An item may go early by half of this part of its time, so it
    /// follows the room that we have to spare over memcached, which is far more for small items.
    fn due_part(&self) -> f32 {
        let items = self.private.get(PrivateField::ProbationItems).max(1);
        let mean_bytes = (self.private.get(PrivateField::ProbationBytes) / items) as f32;
        let spare = MIN_DUE_PART + SPARE_BYTES / (mean_bytes + 8.0);
        (spare / self.probation_share().max(0.01)).min(MAX_DUE_PART)
    }

    fn choose_due(&mut self, due_part: f32) {
        let (memory, sequence, rates) = (self.memory, self.sequence(), self.evictor.ageing_rates);
        let Batch { gathered, buckets, order, due } = &mut self.evictor.batch;
        self.effort += gathered.len() / 2;
        let mut batch_bytes = 0;
        for (position, candidate) in gathered.iter().enumerate() {
            let Some(header) = ItemHeader::read(memory, candidate.item) else { continue };
            let bytes = header.bytes();
            let age = header.writes_before(sequence) as f32 * rates[Band::of(bytes).0];
            // The bits of a positive float sort as it does.
            order.push(u64::from(!age.to_bits()) << u32::BITS | position as u64);
            batch_bytes += bytes;
        }
        let count = ((order.len() as f32 * due_part) as usize).max(1);
        if count < order.len() {
            order.select_nth_unstable(count);
            order.truncate(count);
        }
        order.sort_unstable();
        // Counted in bytes too, or a few large items would make far more than that part due.
        let mut allowance = Some((batch_bytes as f32 * due_part) as usize);
        for candidate in order.drain(..).map(|packed| gathered[packed as u32 as usize]) {
            if let (Some(left), Some(header)) =
                (allowance, ItemHeader::read(memory, candidate.item))
            {
                due.push((candidate, header.short_sequence()));
                allowance = left.checked_sub(header.bytes());
            }
        }
        due.reverse();
        gathered.clear();
        *buckets = 0;
    }
}
