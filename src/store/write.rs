//! The operations that store an item.

use super::chunk::{self, Plan};
use super::item::{Header, MAX_KEY_BYTES, UnixTime};
use super::key::Key;
use super::layout::PrivateField;
use super::shard::{Entry, Shard};

/// What must be true of the key for a store to happen.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Condition {
    Always,
    Absent,
    Present,
    /// It is present with this CAS value.
    Unchanged(u64),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum End {
    Front,
    Back,
}

#[derive(Clone, Copy, Debug)]
pub struct Value<'a> {
    pub bytes: &'a [u8],
    pub flags: u32,
    pub expires: UnixTime,
}

/// Why nothing was stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Refusal {
    #[error("the key has no item")]
    Absent,
    #[error("the key has an item, or not the expected one")]
    Present,
    #[error("the value is not a number")]
    NotANumber,
    #[error("the key or the value has an impossible length")]
    BadLength,
    #[error("the shard cannot get enough memory")]
    OutOfMemory,
}

impl<'m> Shard<'m> {
    /// An unconditional store that fails removes the old item, which is stale.
    #[inline]
    pub fn store(
        &mut self,
        key: Key,
        value: Value,
        condition: Condition,
        now: UnixTime,
    ) -> Result<(), Refusal> {
        let old = self.find_alive(key, now);
        match (condition, old) {
            (Condition::Absent, Some((entry, _))) => {
                entry.place.record_hit();
                return Err(Refusal::Present);
            }
            (Condition::Present | Condition::Unchanged(_), None) => return Err(Refusal::Absent),
            (Condition::Unchanged(expected), Some((_, cas))) if cas != expected => {
                return Err(Refusal::Present);
            }
            _ => {}
        }
        if value.expires <= now {
            self.delete(key, now);
            return Ok(());
        }
        let result = if (1..=MAX_KEY_BYTES).contains(&key.bytes.len())
            && u32::try_from(value.bytes.len()).is_ok()
        {
            let sequence = self.take_sequence();
            let header = self.incoming.compose(
                key.bytes,
                [value.bytes, &[]],
                value.flags,
                value.expires,
                sequence,
            );
            self.install(key, header, old.map(|(entry, _)| entry), now)
        } else {
            Err(Refusal::BadLength)
        };
        if result.is_err() && condition == Condition::Always {
            self.delete(key, now);
        }
        result
    }

    /// Adds bytes to one end of a value, which may grow to `max_bytes`.
    pub fn extend(
        &mut self,
        key: Key,
        end: End,
        bytes: &[u8],
        max_bytes: u32,
        now: UnixTime,
    ) -> Result<(), Refusal> {
        self.rewrite(key, now, |old, compose| {
            if old.len() + bytes.len() > max_bytes as usize {
                return Err(Refusal::BadLength);
            }
            compose(match end {
                End::Front => [bytes, old],
                End::Back => [old, bytes],
            });
            Ok(())
        })
    }

    /// Replaces a decimal value by `change` of it, and returns the result.
    pub fn adjust(
        &mut self,
        key: Key,
        change: impl FnOnce(u64) -> u64,
        now: UnixTime,
    ) -> Result<u64, Refusal> {
        self.rewrite(key, now, |old, compose| {
            let number = change(leading_number(old).ok_or(Refusal::NotANumber)?);
            compose([itoa::Buffer::new().format(number).as_bytes(), &[]]);
            Ok(number)
        })
    }

    /// Gives a live item the value that `edit` composes from its old one.
    fn rewrite<T>(
        &mut self,
        key: Key,
        now: UnixTime,
        edit: impl FnOnce(&[u8], &mut dyn FnMut([&[u8]; 2])) -> Result<T, Refusal>,
    ) -> Result<T, Refusal> {
        let (entry, cas) = self.find_alive(key, now).ok_or(Refusal::Absent)?;
        let sequence = self.take_sequence();
        self.outgoing.load(self.memory, entry.place.slot.item(), entry.header);
        let old = self.outgoing.item(entry.header, cas);
        let mut header = entry.header;
        let result = edit(old.value, &mut |parts| {
            header = self.incoming.compose(key.bytes, parts, old.flags, old.expires, sequence);
        })?;
        self.install(key, header, Some(entry), now)?;
        Ok(result)
    }

    /// Makes the composed item the key's item. A reader sees the old one or the
    /// new one, and never a gap between them.
    #[inline]
    fn install(
        &mut self,
        key: Key,
        header: Header,
        old: Option<Entry<'m>>,
        now: UnixTime,
    ) -> Result<(), Refusal> {
        let plan = Plan::new(header.words());
        let result = match old {
            Some(old) if self.fits_in_place(&plan, old) => {
                self.overwrite(header, old);
                Ok(())
            }
            _ => self.allocate_and_link(key, header, &plan, old.is_some(), now),
        };
        self.slabs.return_spare_pages();
        result
    }

    #[inline]
    fn fits_in_place(&self, plan: &Plan, old: Entry) -> bool {
        let first = old.place.slot.item();
        !chunk::is_piece(self.memory, first)
            && plan.single() == Some(Plan::new(old.header.words()).runs()[0].0)
    }

    #[inline]
    fn overwrite(&mut self, header: Header, old: Entry) {
        let Entry { place, .. } = old;
        place.bucket.version().write(|| {
            chunk::overwrite(self.memory, place.slot.item(), self.incoming.words(header));
            // The chunk may be just ahead of the eviction hand.
            if place.slot.is_cold() {
                place.set(place.slot.warmer());
            }
        });
        self.private.add(PrivateField::ItemBytes, header.bytes());
        self.private.subtract(PrivateField::ItemBytes, old.header.bytes());
    }

    fn allocate_and_link(
        &mut self,
        key: Key,
        header: Header,
        plan: &Plan,
        replaces: bool,
        now: UnixTime,
    ) -> Result<(), Refusal> {
        if !(self.grow_index(now) && self.make_room(plan, now)) {
            return Err(Refusal::OutOfMemory);
        }
        let first = self.slabs.write(plan, self.incoming.words(header), self.sequence());
        self.private.add(PrivateField::ItemBytes, header.bytes());
        // Making room may have moved the old item's slot, or evicted the item.
        match replaces.then(|| self.find(key)).flatten() {
            Some(Entry { place, header }) => {
                place.bucket.version().write(|| place.set(place.slot.with_item(first)));
                self.slabs.free(place.slot.item());
                self.private.subtract(PrivateField::ItemBytes, header.bytes());
            }
            None => self.index.insert(key.hash, first),
        }
        Ok(())
    }
}

/// As in memcached, the number may have white space before it, and anything
/// after white space that follows it.
fn leading_number(value: &[u8]) -> Option<u64> {
    let digits = value.trim_ascii_start().split(u8::is_ascii_whitespace).next()?;
    str::from_utf8(digits).ok()?.parse().ok()
}
