//! Which items a smaller store takes: those that were read most, and then those used last.
//!
//! If it keeps the flash, stubs and small items come before all that. They are the coldest, but one
//! value takes the room of many.

use super::listing::{Listed, Listing};
use crate::base::time::UnixTime;
use crate::store::alloc::chunk::ChunkPlan;
use crate::store::alloc::class::PAGE_BYTES;
use crate::store::format::item::Scratch;
use crate::store::format::layout::PrivateField;
use crate::store::index::Table;
use crate::store::key::ShardId;
use crate::store::{FlashTuning, Store};

const SAMPLE_BUCKETS: usize = 4096;
/// An item's share of its bucket and of the overflow lines.
const INDEX_BYTES: usize = 13;

/// How much an item is worth keeping.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Score {
    pub is_compact: bool,
    worth: u8,
    last_used: u32,
    serial: u64,
}

impl Score {
    pub fn of(item: &Listed, kept_flash: Option<FlashTuning>, now: UnixTime) -> Self {
        let is_compact = kept_flash.is_none_or(|tuning| !tuning.admits(item.header));
        let recency = item.summary.recency;
        let last_used = now.0.saturating_sub(recency.idle_seconds(now));
        Self { is_compact, worth: recency.worth(), last_used, serial: item.serial }
    }
}

/// The tuning of the target's flash, if that is the source's flash.
pub fn kept_flash(source: &Store, target: &Store) -> Option<FlashTuning> {
    (target.has_flash() && source.config.flash == target.config.flash)
        .then(|| target.flash_tuning())
}

/// The lowest score that one shard's items need to fit its share of the target, judged from a sample.
/// The target evicts any that are still too many.
pub fn cutoff((source, id): (&Store, ShardId), target: &Store, now: UnixTime) -> Score {
    if source.pool().in_use() <= target.pool().limit() {
        return Score::default();
    }
    let held = |id| source.layout.private(source.mapping.memory(), id).get(PrivateField::Pages);
    let share = held(id) as f64 / source.shard_ids().map(held).sum::<u64>() as f64;
    let (buckets, mut scratch) = (Table::new(source, id).len(), Scratch::default());
    let step = buckets.div_ceil(SAMPLE_BUCKETS);
    let kept_flash = kept_flash(source, target);
    let listings = (0..buckets).step_by(step);
    let mut sample: Vec<_> = listings
        .filter_map(|number| Listing::read((source, id), number, &mut scratch, now))
        .flat_map(|listing| listing.items)
        .map(|item| {
            let bytes = ChunkPlan::new(item.header.words()).bytes() + INDEX_BYTES;
            (Score::of(&item, kept_flash, now), bytes)
        })
        .collect();
    sample.sort_unstable();
    let mut room = (share * (target.pool().limit() * PAGE_BYTES) as f64) as usize / step;
    let first_left_out = sample.iter().rposition(|&(_, bytes)| {
        room = room.saturating_sub(bytes);
        room == 0
    });
    first_left_out.map_or(Score::default(), |index| sample[index].0)
}
