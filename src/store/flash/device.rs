//! A shard's transfers, and what they show of the health of each file.

use std::collections::VecDeque;
use std::ops::Range;
use std::time::Duration;

use slab::Slab;

use super::buffers::Buffers;
use super::geometry::Geometry;
use super::stats::{FlashCount, FlashCounts};
use crate::base::time::Moment;
use crate::base::transfer::{BLOCK_BYTES, BlockBuffer, Direction, Transfer};
use crate::store::format::pointer::ExtentId;
use crate::store::key::KeyHash;

/// Nothing waits longer for a transfer than this, and a microsecond for each of so many bytes.
const TIMEOUT: Duration = Duration::from_secs(1);
const SLOWEST_BYTES_PER_MICROSECOND: u64 = 20;
/// A core that runs takes a turn more often than this.
const MAX_TURN_GAP: Duration = Duration::from_millis(600);
/// After a write has failed, its file gets none for a time that doubles between these.
const MIN_BACKOFF: Duration = Duration::from_secs(1);
const MAX_BACKOFF: Duration = Duration::from_secs(32);
/// In units of a write.
const SPARE_BUFFERS: usize = 4;

/// What a transfer is for.
#[derive(Clone, Copy)]
pub enum Purpose {
    Value(KeyHash),
    Batch,
    Compaction,
}

/// One shard's way to the files.
pub struct Device<'m> {
    pub geometry: &'m Geometry,
    pub counts: &'m FlashCounts,
    /// The usual size of a write.
    pub write_bytes: usize,
    pub buffers: Buffers,
    /// A clock that leaves out most of any time in which the process was stopped.
    now: Moment,
    ticked_at: Moment,
    under_way: Slab<UnderWay>,
    unstarted: VecDeque<Transfer>,
    backoffs: Box<[Backoff]>,
    /// How many transfers of the log or of compaction are overdue, and how many reads of values.
    overdue_background: usize,
    overdue_reads: usize,
    /// The memory of the reads of values that are under way.
    read_bytes: usize,
}

struct UnderWay {
    purpose: Purpose,
    /// `None` once it is overdue.
    deadline: Option<Moment>,
}

#[derive(Clone, Copy, Default)]
struct Backoff {
    until: Moment,
    length: Duration,
}

impl<'m> Device<'m> {
    pub fn new(geometry: &'m Geometry, counts: &'m FlashCounts, write_bytes: usize) -> Self {
        Self {
            geometry,
            counts,
            write_bytes,
            buffers: Buffers::new(SPARE_BUFFERS * write_bytes),
            now: Moment::default(),
            ticked_at: Moment::default(),
            under_way: Slab::new(),
            unstarted: VecDeque::new(),
            backoffs: vec![Backoff::default(); geometry.files()].into(),
            overdue_background: 0,
            overdue_reads: 0,
            read_bytes: 0,
        }
    }

    pub fn advance_to(&mut self, now: Moment) {
        self.now = self.now + now.since(self.ticked_at).min(MAX_TURN_GAP);
        self.ticked_at = now;
    }

    /// Reads the blocks that have these bytes of the extent. Returns the transfer's id.
    pub fn read(&mut self, purpose: Purpose, extent: ExtentId, bytes: Range<usize>) -> usize {
        let start = bytes.start - bytes.start % BLOCK_BYTES;
        let buffer = self.buffers.take(bytes.end.next_multiple_of(BLOCK_BYTES) - start);
        self.start(purpose, Direction::Read, (extent, start), buffer)
    }

    pub fn write(&mut self, extent: ExtentId, offset: usize, buffer: BlockBuffer) -> usize {
        self.start(Purpose::Batch, Direction::Write, (extent, offset), buffer)
    }

    pub fn next_transfer(&mut self) -> Option<Transfer> {
        self.unstarted.pop_front()
    }

    /// Gives the buffer back only if the transfer has succeeded.
    pub fn finish(
        &mut self,
        Transfer { id, direction, file, buffer, .. }: Transfer,
        has_succeeded: bool,
    ) -> (Purpose, Option<BlockBuffer>) {
        let UnderWay { purpose, deadline } = self.under_way.remove(id);
        self.counts.set_queue(self.under_way.len());
        if let Purpose::Value(_) = purpose {
            self.read_bytes -= buffer.capacity();
        }
        match deadline {
            None => *self.overdue_count(purpose) -= 1,
            Some(_) if !has_succeeded => self.count_error(purpose),
            Some(_) => {}
        }
        if direction == Direction::Write {
            self.backoffs[file].update(has_succeeded, self.now);
        }
        let bytes = match direction {
            Direction::Read => FlashCount::BytesRead,
            Direction::Write => FlashCount::BytesWritten,
        };
        self.counts.add(bytes, if has_succeeded { buffer.len() } else { 0 });
        (purpose, has_succeeded.then_some(buffer))
    }

    /// A transfer that is overdue counts as an error, whatever comes of it later.
    pub fn check_deadlines(&mut self) {
        let now = self.now;
        let is_overdue = |(_, it): (_, &mut UnderWay)| {
            it.deadline.take_if(|deadline| *deadline < now).map(|_| it.purpose)
        };
        for purpose in Vec::from_iter(self.under_way.iter_mut().filter_map(is_overdue)) {
            *self.overdue_count(purpose) += 1;
            self.count_error(purpose);
        }
    }

    pub fn is_overdue(&self, id: usize) -> bool {
        self.under_way[id].deadline.is_none()
    }

    pub fn has_overdue_reads(&self) -> bool {
        self.overdue_reads > 0
    }

    pub fn has_room_to_read(&self) -> bool {
        self.read_bytes < SPARE_BUFFERS * self.write_bytes
    }

    pub fn takes_writes(&self, extent: ExtentId) -> bool {
        self.overdue_background == 0
            && self.backoffs[self.geometry.file_of(extent)].until <= self.now
    }

    fn start(
        &mut self,
        purpose: Purpose,
        direction: Direction,
        (extent, offset): (ExtentId, usize),
        buffer: BlockBuffer,
    ) -> usize {
        let for_bytes = Duration::from_micros(buffer.len() as u64 / SLOWEST_BYTES_PER_MICROSECOND);
        let deadline = Some(self.now + TIMEOUT + for_bytes);
        let id = self.under_way.insert(UnderWay { purpose, deadline });
        self.counts.set_queue(self.under_way.len());
        if let Purpose::Value(_) = purpose {
            self.read_bytes += buffer.capacity();
        }
        let file = self.geometry.file_of(extent);
        let offset = self.geometry.start_of(extent) + offset as u64;
        self.unstarted.push_back(Transfer { id, direction, file, offset, buffer });
        id
    }

    fn overdue_count(&mut self, purpose: Purpose) -> &mut usize {
        match purpose {
            Purpose::Value(_) => &mut self.overdue_reads,
            Purpose::Batch | Purpose::Compaction => &mut self.overdue_background,
        }
    }

    fn count_error(&self, purpose: Purpose) {
        self.counts.count(match purpose {
            Purpose::Batch => FlashCount::WriteErrors,
            Purpose::Value(_) | Purpose::Compaction => FlashCount::ReadErrors,
        });
    }
}

impl Backoff {
    /// Writes that were under way together count as one.
    fn update(&mut self, has_succeeded: bool, now: Moment) {
        if self.until > now {
            return;
        }
        self.length = match has_succeeded {
            true => Duration::ZERO,
            false => (2 * self.length).clamp(MIN_BACKOFF, MAX_BACKOFF),
        };
        self.until = now + self.length;
    }
}
