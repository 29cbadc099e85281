//! Which of a shard's items are still alive.
//!
//! Every write takes the next number of its shard's sequence. A flush raises the *flush watermark*
//! past all numbers so far, which kills those items without visiting them. An item keeps only the
//! low bits of its number, and the watermark supplies the rest, so the watermark must stay near
//! both the newest and the oldest item.

use std::sync::atomic::Ordering::{Acquire, Release};

use super::prefixes::PrefixDeletes;
use crate::base::time::UnixTime;
use crate::store::Store;
use crate::store::format::item::{ItemHeader, SEQUENCE_BITS};
use crate::store::format::layout::PublishedField;
use crate::store::format::mapping::Record;
use crate::store::key::ShardId;

/// The flush watermark never trails the newest write by more than this.
pub const MAX_LIVE_SPAN: u64 = 1 << (SEQUENCE_BITS - 2);

/// One shard's flush watermark and prefix deletes, as any core reads them.
#[derive(Clone, Copy)]
pub struct Watermarks<'m> {
    published: Record<'m, PublishedField>,
    pub prefixes: PrefixDeletes<'m>,
    shard: u64,
    shards: u64,
}

impl<'m> Watermarks<'m> {
    pub fn new(store: &'m Store, id: ShardId) -> Self {
        Self {
            published: store.layout.published(store.mapping.memory(), id),
            prefixes: PrefixDeletes::new(store, id),
            shard: id.0 as u64,
            shards: store.layout.shards as u64,
        }
    }

    /// The item's CAS value, unless it has expired, or been flushed or deleted by prefix.
    #[inline]
    pub fn cas_if_alive<'k>(
        &self,
        header: ItemHeader,
        key: impl FnOnce() -> &'k [u8],
        now: UnixTime,
    ) -> Option<u64> {
        let sequence = self.sequence_if_current(header, now)?;
        let is_killed = self.prefixes.may_kill(sequence) && self.prefixes.kill(key(), sequence);
        (!is_killed).then(|| self.cas(sequence))
    }

    /// The item's whole sequence number, unless it has expired or been flushed.
    #[inline]
    pub fn sequence_if_current(&self, header: ItemHeader, now: UnixTime) -> Option<u64> {
        // The owner applies a due flush before its next write, so while one
        // is still posted, it covers every item.
        if header.expires() <= now || self.flush_is_due(now) {
            return None;
        }
        let watermark = self.flush_watermark();
        let unused_bits = u64::BITS - SEQUENCE_BITS;
        let distance =
            (header.short_sequence().wrapping_sub(watermark) << unused_bits) as i64 >> unused_bits;
        Some(watermark + u64::try_from(distance).ok()?)
    }

    /// The shards take turns in the CAS values above those of items that came from another store.
    #[inline]
    pub fn cas(&self, sequence: u64) -> u64 {
        let first = self.published.get(PublishedField::FirstOwnSequence);
        sequence.checked_sub(first).map_or(sequence, |own| first + own * self.shards + self.shard)
    }

    #[inline]
    pub fn flush_is_due(&self, now: UnixTime) -> bool {
        let at = self.published.atomic(PublishedField::FlushAt).load(Acquire);
        at != 0 && at <= now.0.into()
    }

    pub fn pending_flush(&self) -> Option<UnixTime> {
        let at = self.published.get(PublishedField::FlushAt);
        (at != 0).then_some(UnixTime(at as u32))
    }

    #[inline]
    pub fn flush_watermark(&self) -> u64 {
        self.published.get(PublishedField::FlushWatermark)
    }

    pub fn raise_flush_watermark(&self, watermark: u64) {
        self.published.set(PublishedField::FlushWatermark, watermark);
    }

    /// Posts a delayed flush, or withdraws it. Readers that see this also see the watermark as it
    /// was raised before.
    pub fn post_flush(&self, at: Option<UnixTime>) {
        let stored = at.map_or(0, |at| at.0.into());
        self.published.atomic(PublishedField::FlushAt).store(stored, Release);
    }
}
