//! The operations that store an item. One that fails leaves the old item,
//! unless that was evicted to make room.

use super::alloc::chunk::{self, ChunkPlan};
use super::format::item::{
    Attributes, Composed, Item, Kind, MAX_KEY_BYTES, MAX_VALUE_BYTES, State, Summary,
};
use super::format::layout::ClassField;
use super::history::{Cause, Source};
use super::index::{Recency, Slot};
use super::key::Key;
use super::shard::{IndexedItem, Shard, value_of};
use crate::base::time::UnixTime;

/// One for buckets, and one for overflow lines.
const MAX_INDEX_GROWTH_PAGES: usize = 2;

/// The end of a value that an append or a prepend adds to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum End {
    Front,
    Back,
}

/// What a rewrite of an item changes besides its value.
#[derive(Clone, Copy, Debug, Default)]
pub struct Change {
    pub expires: Option<UnixTime>,
    pub cas: Option<u64>,
}

/// Why nothing was stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Refusal {
    #[error("the key has no item")]
    Absent,
    #[error("the value is not a number")]
    NotANumber,
    #[error("the key or the value has an impossible length")]
    BadLength,
    #[error("the shard cannot get enough memory")]
    OutOfMemory,
    #[error("the shards must first make room, or read the value from flash")]
    NotYet,
}

/// Takes the two parts of a new value, and the item's new state.
type Compose<'a> = &'a mut dyn FnMut([&[u8]; 2], State);

impl<'m> Shard<'m> {
    #[inline]
    pub fn set(
        &mut self,
        key: Key,
        value: &[u8],
        attributes: Attributes,
        now: UnixTime,
    ) -> Result<Summary, Refusal> {
        if !(1..=MAX_KEY_BYTES).contains(&key.bytes.len()) || value.len() > MAX_VALUE_BYTES {
            return Err(Refusal::BadLength);
        }
        if self.awaits_pages(value.len(), now) {
            return Err(Refusal::NotYet);
        }
        let old = self.find_alive(key, now).map(|(entry, _)| entry);
        let sequence = self.take_sequence(now);
        let item = self.incoming.compose_around(key.bytes, value, attributes, sequence);
        self.install(key, item, sequence, old, now)
    }

    /// Adds bytes to one end of a value, which may grow to `max_bytes`.
    pub fn extend(
        &mut self,
        key: Key,
        (end, bytes): (End, &[u8]),
        max_bytes: u32,
        change: Change,
        now: UnixTime,
    ) -> Result<Summary, Refusal> {
        self.rewrite(key, change, now, |old, compose| {
            if old.value.len() + bytes.len() > MAX_VALUE_BYTES.min(max_bytes as usize) {
                return Err(Refusal::BadLength);
            }
            let parts = match end {
                End::Front => [bytes, old.value],
                End::Back => [old.value, bytes],
            };
            compose(parts, State::default());
            Ok(())
        })
    }

    /// Replaces a decimal value by `calculate` of it, and returns the result.
    pub fn adjust(
        &mut self,
        key: Key,
        calculate: impl FnOnce(u64) -> u64,
        change: Change,
        now: UnixTime,
    ) -> Result<(u64, Summary), Refusal> {
        let mut number = 0;
        let summary = self.rewrite(key, change, now, |old, compose| {
            number = calculate(leading_number(old.value).ok_or(Refusal::NotANumber)?);
            compose([itoa::Buffer::new().format(number).as_bytes(), &[]], old.summary.state);
            Ok(())
        })?;
        Ok((number, summary))
    }

    /// Keeps the value as an outdated one, with a new CAS value and its old recency.
    pub fn invalidate(
        &mut self,
        key: Key,
        change: Change,
        now: UnixTime,
    ) -> Result<Summary, Refusal> {
        let mut recency = Recency::new(now);
        let summary = self.rewrite(key, change, now, |old, compose| {
            recency = old.summary.recency;
            compose([old.value, &[]], State { kind: Kind::Outdated, won: false });
            Ok(())
        })?;
        self.find(key).inspect(|entry| {
            entry.place.change_recency(recency.with_rank(entry.place.slot.recency().rank()))
        });
        Ok(summary)
    }

    /// Gives an item the value that `edit` composes from its old one.
    fn rewrite(
        &mut self,
        key: Key,
        change: Change,
        now: UnixTime,
        edit: impl FnOnce(Item, Compose) -> Result<(), Refusal>,
    ) -> Result<Summary, Refusal> {
        let (entry, summary) = self.find_visible(key, now).ok_or(Refusal::Absent)?;
        if self.awaits_pages(summary.value_bytes, now) {
            return Err(Refusal::NotYet);
        }
        let sequence = self.take_sequence(now);
        let value = value_of((key, entry), self.memory, &mut self.outgoing, &self.flash);
        let (flags, expires) = (summary.flags, change.expires.unwrap_or(summary.expires));
        let mut header = entry.header;
        edit(Item { value: value.ok_or(Refusal::Absent)?, summary }, &mut |parts, state| {
            let attributes = Attributes { flags, expires, state, cas: change.cas };
            header = self.incoming.compose(key.bytes, parts, attributes, sequence);
        })?;
        self.install(key, Composed { header, body: &[] }, sequence, Some(entry), now)
    }

    /// Makes the composed item the key's item. A reader sees the old one or the
    /// new one, and never a gap between them.
    #[inline]
    pub(super) fn install(
        &mut self,
        key: Key,
        item @ Composed { header, .. }: Composed,
        sequence: u64,
        old: Option<IndexedItem<'m>>,
        now: UnixTime,
    ) -> Result<Summary, Refusal> {
        let plan = ChunkPlan::new(header.words());
        let mut result = Ok(());
        self.changing(|shard| match old {
            _ if header.expires() <= now => {
                old.into_iter().for_each(|old| shard.remove(old));
                shard.note_removal(key, Cause::Expired, Source::UNKNOWN, now);
            }
            Some(old) if shard.fits_in_place(&plan, old) => shard.overwrite(item, old, now),
            _ => result = shard.allocate_and_link(key, item, &plan, old.is_some(), now),
        });
        result.map(|()| {
            self.incoming.summary(header, self.watermarks.cas(sequence), Recency::new(now))
        })
    }

    #[inline]
    fn fits_in_place(&self, plan: &ChunkPlan, old: IndexedItem) -> bool {
        !chunk::is_piece(self.memory, old.place.slot.item())
            && plan.single() == Some(old.header.class())
    }

    #[inline]
    fn overwrite(
        &mut self,
        item @ Composed { header, .. }: Composed,
        old: IndexedItem,
        now: UnixTime,
    ) {
        let IndexedItem { place, .. } = old;
        self.count_out(old.header, place.slot);
        place.bucket.seqlock().write(|| {
            chunk::overwrite(self.memory, place.slot.item(), self.incoming.words(item)[0]);
            place.set(place.slot.with_recency(place.slot.recency().after_write(now)));
        });
        self.count_in(header, place.slot);
    }

    fn allocate_and_link(
        &mut self,
        key: Key,
        item @ Composed { header, .. }: Composed,
        plan: &ChunkPlan,
        replaces: bool,
        now: UnixTime,
    ) -> Result<(), Refusal> {
        if !self.reclaim_for(plan, now) {
            if self.want_pages(plan.chunks() + MAX_INDEX_GROWTH_PAGES, now) {
                return Err(Refusal::NotYet);
            }
            self.slabs.class(header.class()).add(ClassField::OutOfMemory, 1);
            return Err(Refusal::OutOfMemory);
        }
        self.got_pages(plan.chunks() + MAX_INDEX_GROWTH_PAGES);
        let first = self.slabs.write(plan, self.incoming.words(item));
        // Reclaiming may have moved the old item's slot, or evicted the item.
        let slot = match replaces.then(|| self.find(key)).flatten() {
            Some(old @ IndexedItem { place, .. }) => {
                let slot =
                    place.slot.with_item(first).with_recency(place.slot.recency().after_write(now));
                self.replace_slot(old, slot);
                slot
            }
            None => {
                let slot = Slot::new(
                    key.hash,
                    first,
                    Recency::new(now).with_rank(self.admit(key.hash, header.bytes())),
                );
                self.index.insert(key.hash, slot);
                self.slabs.quota.count_intake(header.bytes());
                slot
            }
        };
        self.count_in(header, slot);
        Ok(())
    }
}

/// As in memcached, the number may have white space before it, and anything
/// after white space or a NUL that follows it.
fn leading_number(value: &[u8]) -> Option<u64> {
    const VERTICAL_TAB: u8 = 0x0b;
    let is_space = |byte: &u8| byte.is_ascii_whitespace() || *byte == VERTICAL_TAB;
    let before_nul = value.split(|&byte| byte == 0).next()?;
    let digits = before_nul.split(is_space).find(|word| !word.is_empty())?;
    str::from_utf8(digits).ok()?.parse().ok()
}
