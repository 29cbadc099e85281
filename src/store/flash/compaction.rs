//! Frees an extent that is partly dead, by *rescuing* its live records into the open one.
//!
//! It begins only once no extent is free, and takes the emptiest, so that it writes as little as it
//! can. If every extent is nearly all live, the flash is full, and the oldest is evicted instead.

use std::mem;

use super::device::Purpose;
use super::record::{HEADER_BYTES, Lengths};
use super::space;
use super::stats::FlashCount;
use crate::base::time::UnixTime;
use crate::base::transfer::{BLOCK_BYTES, BlockBuffer};
use crate::store::format::extents::Extent;
use crate::store::format::item::Kind;
use crate::store::shard::Shard;

const STEP_BYTES: usize = 128 << 10;
/// Rescued records need up to this part more room, for the ends of their batches.
const PADDING_DIVISOR: usize = 16;

/// The extent that is being compacted.
pub struct Compaction<'m> {
    extent: Extent<'m>,
    /// Once that changes, the extent has been evicted.
    generation: u64,
    /// Of the next record.
    position: usize,
    piece: Piece,
}

/// The part of the extent that is looked at next.
enum Piece {
    /// By this transfer.
    Reading(usize),
    /// With the position of its start.
    Read(usize, BlockBuffer),
    /// There is no more, and the extent goes once its records are written.
    End,
}

/// Why a step goes no further.
enum Break {
    /// The piece ends before so many bytes of the record.
    Read(usize),
    Wait,
    /// The open extent has no room, or its file takes no writes now.
    GiveUp,
}

impl Shard<'_> {
    pub(super) fn begin_compaction(&mut self) {
        let tier = &mut self.flash;
        let (log, device) = (&tier.log, &tier.device);
        if tier.compaction.is_some() || log.space.writable(device).any(Extent::is_free) {
            return;
        }
        let max_frag = tier.tuning.max_frag;
        let is_worth_it = |extent: &Extent| {
            let live = extent.live_bytes();
            live as f64 <= max_frag * device.geometry.room_bytes() as f64
                && live + live / PADDING_DIVISOR <= log.room_bytes(device)
        };
        let candidates = log.idle_extents().filter(|extent| device.takes_writes(extent.id));
        if let Some(extent) = candidates.min_by_key(|it| it.live_bytes()).filter(is_worth_it) {
            let generation = extent.generation();
            tier.compaction =
                Some(Compaction { extent, generation, position: 0, piece: Piece::End });
            self.read_piece(0);
        }
    }

    /// Whether demotion has to pause, since the open extent is needed for rescues.
    pub(super) fn must_leave_room_to_rescue(&self) -> bool {
        let (log, device) = (&self.flash.log, &self.flash.device);
        self.flash.compaction.as_ref().is_some_and(|Compaction { extent, .. }| {
            let next_batch = device.write_bytes.max(self.store.config.max_item_bytes);
            let live = extent.live_bytes();
            log.room_bytes(device) < live + live / PADDING_DIVISOR + next_batch
        })
    }

    pub(super) fn can_compact(&self) -> bool {
        self.flash.compaction.as_ref().is_some_and(|compaction| match compaction.piece {
            Piece::Reading(_) => false,
            Piece::Read(..) => !self.flash.log.is_full(),
            Piece::End => self.flash.log.staged_stubs == 0,
        })
    }

    /// There is no buffer if the read has failed, and the records in that piece are then lost.
    pub(super) fn take_piece(&mut self, id: usize, buffer: Option<BlockBuffer>) {
        let is_awaited =
            |it: &&mut Compaction| matches!(it.piece, Piece::Reading(own) if own == id);
        let Some(compaction) = self.flash.compaction.as_mut().filter(is_awaited) else { return };
        let start = compaction.position - compaction.position % BLOCK_BYTES;
        match buffer {
            Some(buffer) => compaction.piece = Piece::Read(start, buffer),
            None => {
                compaction.position = start + self.flash.device.write_bytes;
                self.read_piece(0);
            }
        }
    }

    pub(super) fn rescue_step(&mut self, now: UnixTime) {
        let Some(mut compaction) = self.flash.compaction.take() else { return };
        if compaction.extent.generation() != compaction.generation {
            return;
        }
        let Piece::Read(start, buffer) = mem::replace(&mut compaction.piece, Piece::End) else {
            let (extent, device) = (compaction.extent, &self.flash.device);
            let items = extent.live_items();
            device.counts.add(FlashCount::NotRescued, items);
            space::reclaim(extent, device);
            return self.crawl_for_lost(items);
        };
        let step_end = compaction.position + STEP_BYTES;
        let cause = loop {
            let next = match buffer.get(compaction.position - start..) {
                _ if compaction.position >= step_end => Err(Break::Wait),
                Some(rest) if rest.len() >= HEADER_BYTES => self.rescue(&compaction, rest, now),
                _ => Err(Break::Read(HEADER_BYTES)),
            };
            match next {
                Ok(position) => compaction.position = position,
                Err(cause) => break cause,
            }
        };
        match cause {
            Break::Wait => {
                compaction.piece = Piece::Read(start, buffer);
                self.flash.compaction = Some(compaction);
            }
            Break::Read(bytes) => {
                self.flash.device.buffers.give_back(buffer);
                self.flash.compaction = Some(compaction);
                self.read_piece(bytes);
            }
            Break::GiveUp => self.flash.log.seal(&mut self.flash.device),
        }
    }

    /// `rest` starts at the compaction's position. Returns the position of the next record.
    fn rescue(
        &mut self,
        compaction: &Compaction,
        rest: &[u8],
        now: UnixTime,
    ) -> Result<usize, Break> {
        let &Compaction { extent, generation, position, .. } = compaction;
        let fits = |lengths: &Lengths| position + lengths.bytes() <= extent.filled_bytes();
        let Some(lengths) = Lengths::read(rest, generation).filter(fits) else {
            // The next write starts at a block.
            return Ok((position + 1).next_multiple_of(BLOCK_BYTES));
        };
        let (bytes, after) = (lengths.bytes(), Ok(position + lengths.bytes()));
        let key = self.store.key(rest.get(lengths.key()).ok_or(Break::Read(bytes))?);
        // Another shard's record is from before a change in their number, and cannot be rescued.
        let is_own = self.store.shard_of(key.hash) == self.id;
        // A value that is in memory too is written again if it is ever demoted again.
        let found = is_own.then(|| self.find_alive(key, now)).flatten();
        let Some((entry, _)) = found.filter(|(entry, _)| {
            entry.header.is_stub() && entry.header.state().kind != Kind::Deleted
        }) else {
            return after;
        };
        let pointer = self.store.extents().pointer_of(entry.header, entry.place.slot.item());
        let Some(pointer) = pointer.filter(|it| (it.extent, it.offset) == (extent.id, position))
        else {
            return after;
        };
        let tier = &mut self.flash;
        if rest.len() < bytes {
            return Err(Break::Read(bytes));
        }
        if !Lengths::of(entry.header).match_record(rest, key.bytes, pointer) {
            tier.device.counts.count(FlashCount::BadChecksums);
            return after;
        }
        if tier.log.room_bytes(&tier.device) < bytes + BLOCK_BYTES {
            return Err(Break::GiveUp);
        }
        if !tier.log.make_room(bytes, &mut tier.device) {
            return Err(Break::Wait);
        }
        tier.log.append(key, &rest[lengths.value()], entry.header);
        after
    }

    /// Reads on from the compaction's position, at least so many bytes.
    fn read_piece(&mut self, least_bytes: usize) {
        let tier = &mut self.flash;
        let Some(Compaction { extent, position, piece, .. }) = &mut tier.compaction else { return };
        let usual_end = *position - *position % BLOCK_BYTES + tier.device.write_bytes;
        let end = extent.filled_bytes().min(usual_end.max(*position + least_bytes));
        if *position + HEADER_BYTES > end || extent.live_items() == 0 {
            *piece = Piece::End;
            return tier.log.seal(&mut tier.device);
        }
        *piece = Piece::Reading(tier.device.read(Purpose::Compaction, extent.id, *position..end));
    }
}
