//! Reads values from flash for the commands that need them.
//!
//! Such a command first calls [`Shard::fetch_value`]. If that says to wait, the command has done
//! nothing, and runs again from its start once the read is over. It then finds the key as it is by
//! that time, and the value only if the key's stub still has the same pointer.

use std::collections::VecDeque;

use bytes::Bytes;
use rapidhash::RapidHashMap;

use super::device::{Device, Purpose};
use super::record::Lengths;
use super::stats::FlashCount;
use crate::base::time::UnixTime;
use crate::base::transfer::{BLOCK_BYTES, BlockBuffer};
use crate::store::format::pointer::Pointer;
use crate::store::history::{Cause, Source};
use crate::store::key::{Key, KeyHash};
use crate::store::shard::{IndexedItem, Shard};
use crate::store::write::Refusal;

/// More commands than this that wait for memory have to read their values again.
const MAX_HELD_VALUES: usize = 8;

/// One shard's reads, of which a key has at most one.
#[derive(Default)]
pub struct Reads {
    by_key: RapidHashMap<KeyHash, Read>,
    /// Those that the device has no room for yet. Each has a command that waits for it.
    queued: VecDeque<KeyHash>,
    /// Those that have ended in this turn, or are held.
    ended: Vec<KeyHash>,
}

struct Read {
    pointer: Pointer,
    lengths: Lengths,
    state: State,
    /// A command has had the value, and waits for memory. Its further tries are not counted.
    is_held: bool,
}

enum State {
    Queued,
    /// By this transfer.
    UnderWay(usize),
    /// From the record's start on.
    Unchecked(Bytes),
    Value(Bytes),
    Failed,
}

impl Read {
    fn is_pending(&self) -> bool {
        matches!(self.state, State::Queued | State::UnderWay(_))
    }
}

impl Reads {
    pub fn finish(
        &mut self,
        (hash, id): (KeyHash, usize),
        buffer: Option<BlockBuffer>,
        device: &mut Device,
    ) {
        let is_awaited = |read: &&mut Read| matches!(read.state, State::UnderWay(own) if own == id);
        if let Some(read) = self.by_key.get_mut(&hash).filter(is_awaited) {
            device.counts.add(FlashCount::ItemsRead, buffer.iter().len());
            let record = |it| device.buffers.lend(it).slice(read.pointer.offset % BLOCK_BYTES..);
            read.state = buffer.map(record).map_or(State::Failed, State::Unchecked);
            self.ended.push(hash);
        }
        self.start_queued(device);
    }

    pub fn fail_overdue(&mut self, device: &mut Device) {
        if !device.has_overdue_reads() {
            return;
        }
        for (&hash, read) in &mut self.by_key {
            if matches!(read.state, State::UnderWay(id) if device.is_overdue(id)) {
                read.state = State::Failed;
                self.ended.push(hash);
            }
        }
        self.start_queued(device);
    }

    /// A read that would have to wait for one that is overdue fails at once.
    fn start_queued(&mut self, device: &mut Device) {
        while (device.has_room_to_read() || device.has_overdue_reads())
            && let Some(hash) = self.queued.pop_front()
        {
            let Some(Read { pointer, lengths, state, .. }) = self.by_key.get_mut(&hash) else {
                continue;
            };
            *state = if device.has_room_to_read() {
                let bytes = pointer.offset..pointer.offset + lengths.bytes();
                State::UnderWay(device.read(Purpose::Value(hash), pointer.extent, bytes))
            } else {
                device.counts.count(FlashCount::ReadErrors);
                self.ended.push(hash);
                State::Failed
            };
        }
    }

    /// The value, or `None` if it is lost. It starts the read if need be.
    fn poll(
        &mut self,
        key: Key,
        (pointer, lengths): (Pointer, Lengths),
        device: &mut Device,
    ) -> Result<Option<Bytes>, Refusal> {
        if self.by_key.get(&key.hash).is_none_or(|it| it.pointer != pointer && !it.is_pending()) {
            self.by_key
                .insert(key.hash, Read { pointer, lengths, state: State::Queued, is_held: false });
            self.queued.push_back(key.hash);
            self.start_queued(device);
        }
        let read = self.by_key.get_mut(&key.hash).filter(|read| !read.is_pending());
        let state = &mut read.ok_or(Refusal::NotYet)?.state;
        if let State::Unchecked(record) = state {
            let is_whole = lengths.match_record(record, key.bytes, pointer);
            device.counts.add(FlashCount::BadChecksums, usize::from(!is_whole));
            *state =
                if is_whole { State::Value(record.slice(lengths.value())) } else { State::Failed };
        }
        Ok(self.value(key.hash, pointer).cloned())
    }

    fn value(&self, hash: KeyHash, pointer: Pointer) -> Option<&Bytes> {
        match self.by_key.get(&hash)? {
            Read { pointer: own, state: State::Value(value), .. } if *own == pointer => Some(value),
            _ => None,
        }
    }
}

impl super::FlashTier<'_> {
    /// The value that [`Shard::fetch_value`] has read for a stub with this pointer.
    pub fn fetched_value(&self, hash: KeyHash, pointer: Pointer) -> Option<&[u8]> {
        self.reads.value(hash, pointer).map(AsRef::as_ref)
    }
}

impl<'m> Shard<'m> {
    /// Whether [`Self::fetch_value`] might have to wait.
    pub fn is_on_flash(&mut self, key: Key) -> bool {
        self.find(key).is_some_and(|entry| entry.header.is_stub())
    }

    /// After this, the key has no item, or its value is at hand until [`Self::release_values`]. It
    /// returns a value that has come from flash. The only refusal is [`Refusal::NotYet`].
    pub fn fetch_value(&mut self, key: Key, now: UnixTime) -> Result<Option<Bytes>, Refusal> {
        let Some((entry, pointer)) = self.live_stub(key, now) else { return Ok(None) };
        let tier = &mut self.flash;
        let record = (pointer, Lengths::of(entry.header));
        let Some(value) = tier.reads.poll(key, record, &mut tier.device)? else {
            tier.device.counts.count(FlashCount::Misses);
            self.note_removal(key, Cause::Unreadable, Source::UNKNOWN, now);
            self.remove(entry);
            return Ok(None);
        };
        if !tier.reads.by_key.get(&key.hash).is_some_and(|read| read.is_held) {
            tier.device.counts.count(FlashCount::Hits);
            self.recache_if_hot(key, entry, (&value, pointer), now);
        }
        Ok(Some(value))
    }

    /// Whether a command for this key has to go on waiting for its value.
    pub fn is_fetching(&self, hash: KeyHash) -> bool {
        self.flash.reads.by_key.get(&hash).is_some_and(Read::is_pending)
    }

    /// Forgets the reads that have ended. The commands that waited for them must have run again, and
    /// `is_waiting` tells which have still not finished.
    pub fn release_values(&mut self, is_waiting: impl Fn(KeyHash) -> bool) {
        let (Reads { by_key, ended, .. }, mut held) = (&mut self.flash.reads, 0);
        ended.retain(|hash| {
            let Some(read) = by_key.get_mut(hash).filter(|it| !it.is_pending()) else {
                return false;
            };
            let is_held = held < MAX_HELD_VALUES && is_waiting(*hash);
            (read.is_held, held) = (is_held, held + usize::from(is_held));
            if !is_held {
                by_key.remove(hash);
            }
            is_held
        });
    }

    fn live_stub(&mut self, key: Key, now: UnixTime) -> Option<(IndexedItem<'m>, Pointer)> {
        self.apply_due_flush(now);
        let entry = self.find(key).filter(|entry| entry.header.is_stub())?;
        self.watermarks.cas_if_alive(entry.header, || key.bytes, now)?;
        let pointer = self.store.extents().pointer_of(entry.header, entry.place.slot.item());
        self.flash.device.counts.add(FlashCount::Misses, usize::from(pointer.is_none()));
        Some((entry, pointer?))
    }
}
