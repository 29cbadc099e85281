//! A bucket: one cache line with a head word and seven slots.
//!
//! The head holds the seqlock and a link to an overflow line of the same shape. The first line's
//! seqlock guards the whole chain and its items.

use std::iter;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use super::recency::Recency;
use super::seqlock::{SeqLock, VERSION_BITS};
use crate::base::time::UnixTime;
use crate::store::format::bits::Bits;
use crate::store::format::mapping::{LINE_WORDS, Memory, Offset};
use crate::store::key::KeyHash;

pub const SLOTS: usize = LINE_WORDS - 1;
/// Recycled overflow lines could lead a slow reader in a circle.
pub const MAX_LINES_READ: usize = 32;

const OVERFLOW_LINE: Bits = Bits::lowest(VERSION_BITS).then(Offset::BITS - LINE_WORDS.ilog2());

const TAG: Bits = Bits::lowest(KeyHash::TAG_BITS);
const RECENCY: Bits = TAG.then(Recency::BITS);
const ITEM: Bits = RECENCY.then(Offset::BITS);

/// One word of a bucket: a tag from the key's hash, the item's recency, and its offset.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Slot(u64);

impl Slot {
    pub const EMPTY: Self = Self(0);

    #[inline]
    pub fn new(hash: KeyHash, item: Offset, recency: Recency) -> Self {
        Self(TAG.of(hash.tag())).with_item(item).with_recency(recency)
    }

    /// The item's first chunk.
    #[inline]
    pub fn item(self) -> Offset {
        Offset(ITEM.get(self.0) as usize)
    }

    #[inline]
    pub fn with_item(self, item: Offset) -> Self {
        Self(ITEM.replace(self.0, item.0 as u64))
    }

    #[inline]
    pub fn recency(self) -> Recency {
        Recency(RECENCY.get(self.0))
    }

    #[inline]
    pub fn with_recency(self, recency: Recency) -> Self {
        Self(RECENCY.replace(self.0, recency.0))
    }
}

/// A slot as it was found, and where.
#[derive(Clone, Copy)]
pub struct Place<'m> {
    /// The first line of its chain.
    pub bucket: Bucket<'m>,
    pub slot: Slot,
    word: &'m AtomicU64,
}

impl<'m> Place<'m> {
    /// Only the owner may call this. A change of anything but the recency must be inside a write of
    /// the seqlock.
    #[inline]
    pub fn set(&self, slot: Slot) {
        self.word.store(slot.0, Relaxed);
    }

    #[inline]
    pub fn slot_word(&self) -> SlotWord<'m> {
        SlotWord { slot: self.slot, word: self.word }
    }

    #[inline]
    pub fn record_hit(&self, now: UnixTime) {
        self.slot_word().record_hit(now);
    }

    #[inline]
    pub fn change_recency(&self, recency: Recency) {
        self.slot_word().change_recency(recency);
    }
}

/// A slot as it was found, with the word in which any core may change its recency.
#[derive(Clone, Copy)]
pub struct SlotWord<'m> {
    pub(super) slot: Slot,
    word: &'m AtomicU64,
}

impl SlotWord<'_> {
    /// A hit changes a slot without its seqlock.
    #[inline(always)]
    pub(super) fn reloaded(self) -> Self {
        Self { slot: Slot(self.word.load(Relaxed)), ..self }
    }

    #[inline(always)]
    pub fn record_hit(self, now: UnixTime) {
        self.change_recency(self.slot.recency().after_hit(now));
    }

    /// If the slot has changed since it was found, the update is dropped.
    #[inline(always)]
    fn change_recency(self, recency: Recency) {
        if recency != self.slot.recency() {
            let slot = self.slot.with_recency(recency);
            let _ = self.word.compare_exchange(self.slot.0, slot.0, Relaxed, Relaxed);
        }
    }
}

/// One line of a bucket's chain. The first line stands for the whole bucket.
#[derive(Clone, Copy)]
pub struct Bucket<'m> {
    memory: Memory<'m>,
    offset: Offset,
}

impl<'m> Bucket<'m> {
    /// `offset` must be a line of an index page. Links only ever lead to those,
    /// even under a race, because such a page gets another use only after a grace period.
    #[inline]
    pub fn at(memory: Memory<'m>, offset: Offset) -> Self {
        Self { memory, offset }
    }

    #[inline]
    pub fn offset(self) -> Offset {
        self.offset
    }

    #[inline]
    pub fn seqlock(self) -> SeqLock<'m> {
        SeqLock(&self.words()[0])
    }

    /// The first slot with this hash's tag for which `check` gives something,
    /// in the first `max_lines` of the chain.
    #[inline]
    pub fn find<T>(
        self,
        hash: KeyHash,
        max_lines: usize,
        mut check: impl FnMut(Slot) -> Option<T>,
    ) -> Search<'m, T> {
        let mut line = self;
        for _ in 0..max_lines {
            let mut matches = line.matches(hash);
            while matches != 0 {
                let word = &line.words()[1 + matches.trailing_zeros() as usize];
                let slot = Slot(word.load(Relaxed));
                if let Some(found) = check(slot) {
                    return Search::Found(Place { bucket: self, slot, word }, found);
                }
                matches &= matches - 1;
            }
            match line.overflow() {
                Some(next) => line = next,
                None => return Search::Absent,
            }
        }
        Search::GaveUp
    }

    #[inline(always)]
    pub fn prefetch(self) {
        self.memory.prefetch(self.offset);
    }

    /// The first slot of this line with the hash's tag. It starts loading that item.
    #[inline(always)]
    pub fn prefetch_match(self, hash: KeyHash) -> Option<SlotWord<'m>> {
        let word = self.words().get(1 + self.matches(hash).trailing_zeros() as usize)?;
        let slot = Slot(word.load(Relaxed));
        self.memory.prefetch(slot.item());
        self.memory.prefetch(slot.item() + (LINE_WORDS - 1));
        Some(SlotWord { slot, word })
    }

    /// A bit for each slot with the hash's tag. Which slot that is cannot be
    /// predicted, so all are compared without a branch.
    #[inline]
    fn matches(self, hash: KeyHash) -> u32 {
        let slots = self.words()[1..].iter().enumerate();
        slots.fold(0, |matches, (index, word)| {
            matches | u32::from(TAG.get(word.load(Relaxed)) == hash.tag()) << index
        })
    }

    #[inline]
    pub fn slot(self, index: usize) -> Slot {
        Slot(self.words()[1 + index].load(Relaxed))
    }

    #[inline]
    pub fn set_slot(self, index: usize, slot: Slot) {
        self.words()[1 + index].store(slot.0, Relaxed);
    }

    /// The used slots of this line.
    #[inline]
    pub fn slots(self) -> impl Iterator<Item = Slot> {
        (0..SLOTS).map(move |index| self.slot(index)).take_while(|&slot| slot != Slot::EMPTY)
    }

    /// The used slots of the whole chain. For the owner.
    pub fn all_slots(self) -> impl Iterator<Item = Slot> {
        self.places().map(|place| place.slot)
    }

    /// The used slots of the whole chain. For the owner.
    pub fn places(self) -> impl Iterator<Item = Place<'m>> {
        let places = self.lines().flat_map(|line| &line.words()[1..]).map(move |word| Place {
            bucket: self,
            slot: Slot(word.load(Relaxed)),
            word,
        });
        places.take_while(|place| place.slot != Slot::EMPTY)
    }

    pub fn lines(self) -> impl Iterator<Item = Self> {
        iter::successors(Some(self), |line| line.overflow())
    }

    /// The chain's last line, and the one before it. For the owner.
    #[inline]
    pub fn last_lines(self) -> (Option<Self>, Self) {
        let (mut before, mut last) = (None, self);
        while let Some(next) = last.overflow() {
            (before, last) = (Some(last), next);
        }
        (before, last)
    }

    #[inline]
    pub fn overflow(self) -> Option<Self> {
        let line = OVERFLOW_LINE.get(self.memory.load(self.offset));
        Some(Self::at(self.memory, Offset::from_stored(line * LINE_WORDS as u64)?))
    }

    pub fn set_overflow(self, line: Option<Self>) {
        let stored = Offset::stored(line.map(Self::offset)) / LINE_WORDS as u64;
        let head = OVERFLOW_LINE.replace(self.memory.load(self.offset), stored);
        self.memory.store(self.offset, head);
    }

    /// Empties this line, but keeps its seqlock.
    pub fn clear(self) {
        self.set_overflow(None);
        (0..SLOTS).for_each(|index| self.set_slot(index, Slot::EMPTY));
    }

    #[inline]
    fn words(self) -> &'m [AtomicU64] {
        self.memory.words(self.offset, LINE_WORDS)
    }
}

/// The result of looking through a bucket's chain.
pub enum Search<'m, T> {
    Found(Place<'m>, T),
    Absent,
    GaveUp,
}

impl<'m, T> Search<'m, T> {
    #[inline]
    pub fn found(self) -> Option<(Place<'m>, T)> {
        match self {
            Self::Found(place, found) => Some((place, found)),
            Self::Absent | Self::GaveUp => None,
        }
    }
}
