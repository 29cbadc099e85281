//! A shard's latest removals, in a ring.
//!
//! All causes share the ring, so a key's record never outlasts a later one of the same key. Adding
//! is one sequential write, and only `why` searches.

use std::collections::VecDeque;

use crate::base::time::UnixTime;
use crate::store::Config;
use crate::store::key::KeyHash;

/// The ring takes this fraction of its shard's memory, outside `-m`.
const MEMORY_DIVISOR: usize = 128;
const MIN_RECORDS: usize = 1024;
/// A search of so many takes some hundreds of microseconds.
const MAX_RECORDS: usize = 128 << 10;
const MAX_RANGES: usize = 256;
const MAX_LABELS: usize = 256;
/// In place of a label's index.
const NO_LABEL: u16 = u16::MAX;

/// What ended an item.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cause {
    Expired,
    Evicted {
        was_fetched: bool,
    },
    Deleted,
    /// The prefix is so many bytes of the key.
    PrefixDeleted {
        bytes: u8,
    },
    Flushed,
    /// A flush or a prefix delete that is no longer on record.
    Swept,
    FailedSet,
    DroppedFill,
    /// Its value on flash was damaged, or could not be read.
    Unreadable,
}

/// Who asked for a delete. The store only keeps it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Source<'a> {
    /// Only a limited number of different labels are kept.
    pub label: Option<&'a str>,
    pub time: Option<UnixTime>,
}

impl Source<'_> {
    pub const UNKNOWN: Self = Self { label: None, time: None };
}

/// The end of an item.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Removal<'a> {
    pub cause: Cause,
    pub at: UnixTime,
    pub source: Source<'a>,
}

/// A [`Removal`] as it is kept.
#[derive(Clone, Copy)]
struct Packed {
    cause: Cause,
    at: UnixTime,
    label: u16,
    /// 0 is none.
    source_time: u32,
}

/// A flush or a prefix delete. Its items get their records only as they are freed.
struct Range {
    prefix: Box<[u8]>,
    /// It killed the items with a lower sequence number.
    watermark: u64,
    removal: Packed,
}

/// One shard's record. Each list has its oldest entry first.
pub struct Removals {
    records: VecDeque<(KeyHash, Packed)>,
    max_records: usize,
    ranges: VecDeque<Range>,
    labels: Vec<Box<str>>,
    complete_from: Option<UnixTime>,
    /// The label of the flush that has been ordered for later.
    delayed_flush_label: u16,
}

impl Removals {
    pub fn new(config: &Config) -> Self {
        let bytes = config.memory_bytes / config.shards / MEMORY_DIVISOR;
        Self {
            records: VecDeque::new(),
            max_records: (bytes / size_of::<(KeyHash, Packed)>()).clamp(MIN_RECORDS, MAX_RECORDS),
            ranges: VecDeque::new(),
            labels: Vec::new(),
            complete_from: None,
            delayed_flush_label: NO_LABEL,
        }
    }

    /// Notes that this process serves the shard by now.
    #[inline]
    pub fn begin(&mut self, now: UnixTime) {
        self.complete_from.get_or_insert(now);
    }

    pub fn complete_from(&self) -> UnixTime {
        self.complete_from.unwrap_or(UnixTime::NEVER)
    }

    #[inline]
    pub fn add(&mut self, hash: KeyHash, removal: Removal, now: UnixTime) {
        let packed = self.pack(removal);
        self.push(hash, packed, now);
    }

    /// An empty prefix is a flush.
    pub fn add_range(&mut self, prefix: &[u8], watermark: u64, source: Source, now: UnixTime) {
        let cause = match prefix.len() {
            0 => Cause::Flushed,
            bytes => Cause::PrefixDeleted { bytes: bytes as u8 },
        };
        let removal = self.pack(Removal { cause, at: now, source });
        self.push_range(Range { prefix: prefix.into(), watermark, removal });
    }

    pub fn expect_flush(&mut self, source: Source) {
        self.delayed_flush_label = self.index_of(source.label);
    }

    /// The flush of [`Self::expect_flush`] has come.
    pub fn add_delayed_flush(&mut self, watermark: u64, at: UnixTime) {
        let label = self.delayed_flush_label;
        let removal = Packed { cause: Cause::Flushed, at, label, source_time: 0 };
        self.push_range(Range { prefix: Box::default(), watermark, removal });
    }

    /// Records the first range that killed the item with this key and sequence number, unless there
    /// is none from before the item expired. Returns whether it has.
    pub fn add_for_range(
        &mut self,
        hash: KeyHash,
        (key, sequence): (&[u8], u64),
        expires: UnixTime,
        now: UnixTime,
    ) -> bool {
        let later = self.ranges.partition_point(|range| range.watermark <= sequence);
        let first = self.ranges.range(later..).find(|range| key.starts_with(&range.prefix));
        let removal = first.map(|range| range.removal).filter(|removal| removal.at < expires);
        removal.map(|removal| self.push(hash, removal, now)).is_some()
    }

    pub fn latest_of(&self, hash: KeyHash) -> Option<Removal<'_>> {
        self.records.iter().rfind(|(other, _)| *other == hash).map(|&(_, it)| self.unpack(it))
    }

    pub fn latest_range_over(&self, key: &[u8]) -> Option<Removal<'_>> {
        let latest = self.ranges.iter().rfind(|range| key.starts_with(&range.prefix));
        latest.map(|range| self.unpack(range.removal))
    }

    #[inline]
    fn push(&mut self, hash: KeyHash, removal: Packed, now: UnixTime) {
        if self.records.is_empty() {
            self.begin(now);
            self.records.reserve_exact(self.max_records);
        } else if self.records.len() == self.max_records {
            let dropped_at = self.records.pop_front().map(|(_, dropped)| dropped.at);
            self.complete_from = self.complete_from.max(dropped_at);
        }
        self.records.push_back((hash, removal));
    }

    fn push_range(&mut self, range: Range) {
        if self.ranges.len() == MAX_RANGES {
            self.ranges.pop_front();
        }
        self.ranges.push_back(range);
    }

    #[inline]
    fn pack(&mut self, Removal { cause, at, source }: Removal) -> Packed {
        let source_time = source.time.map_or(0, |time| time.0);
        Packed { cause, at, label: self.index_of(source.label), source_time }
    }

    fn unpack(&self, Packed { cause, at, label, source_time }: Packed) -> Removal<'_> {
        let label = self.labels.get(usize::from(label)).map(|label| &**label);
        let time = (source_time > 0).then_some(UnixTime(source_time));
        Removal { cause, at, source: Source { label, time } }
    }

    #[inline]
    fn index_of(&mut self, label: Option<&str>) -> u16 {
        let Some(label) = label else { return NO_LABEL };
        match self.labels.iter().position(|known| **known == *label) {
            Some(index) => index as u16,
            None if self.labels.len() < MAX_LABELS => {
                self.labels.push(label.into());
                self.labels.len() as u16 - 1
            }
            None => NO_LABEL,
        }
    }
}
