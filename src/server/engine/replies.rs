//! One client's replies, kept in the order of its requests although other
//! cores or servers answer some of them later.

use std::collections::VecDeque;
use std::mem;
use std::ops::Range;

use crate::base::output::{Output, Segment};
use crate::base::sabotage::Safeguard;
use crate::io::BufferPool;
use crate::store::KeyHash;

/// Early replies are moved together once those that have left take this much more room.
const MAX_SPENT_EARLY_BYTES: usize = 64 << 10;
/// More ready bytes than this are worth a send of their own.
const MAX_WAITING_BYTES: usize = 128 << 10;

/// Which later requests have to wait for a pending reply.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Blocks {
    Nothing,
    /// Requests for this key that could overtake it.
    Key(KeyHash),
    Everything,
    /// In a router, which keeps track of this itself.
    Routed(RoutedRequest),
}

/// What a router's session needs to know when a request has been answered.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct RoutedRequest {
    /// It means nothing unless the key is held.
    pub key: KeyHash,
    pub blocks_key: bool,
    pub is_change: bool,
    pub is_read: bool,
    /// Of its value, or for a read, of the reply that is expected.
    pub bytes: u32,
}

/// What the bytes for a pending reply are.
#[derive(Clone, Copy)]
pub enum Part {
    Reply,
    /// Of one key of a text get. The first takes the place of the get's end.
    ErrorOfGet,
    EndOfGet,
}

/// The place of a reply that another core or a server has yet to give. A quiet request has one too,
/// because any later reply tells the client that it has been applied.
pub struct PendingReply {
    blocks: Blocks,
    expected_bytes: usize,
    /// Once it has come, if it is not yet the first.
    reply: Option<Early>,
    /// Where the reply goes in `held`.
    position: usize,
}

enum Early {
    /// With its place in `Replies::early`.
    Copied(Range<usize>, Part),
    Split(Box<(Vec<u8>, Segment)>),
}

/// The reorder buffer of one session.
#[derive(Default)]
pub struct Replies {
    /// Everything before the first pending reply.
    ready: Output,
    /// The replies that this core has given after that, from `held_start` on.
    held: Vec<u8>,
    held_start: usize,
    pending: VecDeque<PendingReply>,
    max_pending: usize,
    /// Replies that came before those ahead of them.
    early: Vec<u8>,
    spent_early_bytes: usize,
    error_of_get: Vec<u8>,
    /// Of all pending replies together.
    expected_bytes: usize,
    held_keys: usize,
    /// The number of the first pending reply.
    first_number: u64,
    /// A send costs far more than a wait for another core. So ready bytes wait
    /// for the pending replies up to this number, which were open when the bytes first could go.
    send_after: Option<u64>,
}

impl Replies {
    pub fn new(max_pending: usize) -> Self {
        Self { max_pending, ..Self::default() }
    }

    /// Starts with these bytes ready.
    pub fn restore(&mut self, ready: Output) {
        self.ready = ready;
    }

    /// Where to append the reply to the latest request.
    #[inline]
    pub fn tail(&mut self, buffers: &mut BufferPool) -> &mut Vec<u8> {
        let tail = if self.pending.is_empty() || Safeguard::ReplyOrder.is_off() {
            &mut self.ready.buffer
        } else {
            &mut self.held
        };
        buffers.ensure_allocated(tail);
        tail
    }

    /// The same as an output that takes segments, unless a pending reply would keep it back.
    pub fn unblocked(&mut self, buffers: &mut BufferPool) -> Option<&mut Output> {
        buffers.ensure_allocated(&mut self.ready.buffer);
        self.pending.is_empty().then_some(&mut self.ready)
    }

    /// Copies any pinned value that could not be sent in this turn.
    #[inline]
    pub fn unpin(&mut self) {
        self.ready.unpin(0);
    }

    #[inline]
    pub fn bytes(&self) -> usize {
        self.ready.len() + self.held.len() - self.held_start + self.expected_bytes
    }

    #[inline]
    pub fn has_pending(&self) -> bool {
        !self.pending.is_empty()
    }

    /// Whether no request at all may start.
    #[inline]
    pub fn blocks_all(&self) -> bool {
        self.pending.back().is_some_and(|slot| {
            slot.blocks == Blocks::Everything || self.pending.len() >= self.max_pending
        })
    }

    #[inline]
    pub fn blocks_keys(&self) -> bool {
        self.held_keys > 0
    }

    #[inline]
    pub fn blocks_key(&self, hash: KeyHash) -> bool {
        self.blocks_keys() && self.pending.iter().any(|slot| slot.blocks == Blocks::Key(hash))
    }

    /// Reserves the place of the next reply, and returns its number.
    #[inline]
    pub fn reserve(
        &mut self,
        blocks: Blocks,
        expected_bytes: usize,
        lists: &mut BufferPool<PendingReply>,
    ) -> u64 {
        if self.pending.capacity() == 0 {
            self.pending = lists.take().into();
        }
        self.expected_bytes += expected_bytes;
        self.held_keys += usize::from(matches!(blocks, Blocks::Key(_)));
        self.pending.push_back(PendingReply {
            blocks,
            expected_bytes,
            reply: None,
            position: self.held.len(),
        });
        self.next_number() - 1
    }

    #[inline]
    pub fn blocks_of(&self, number: u64) -> Blocks {
        self.pending[(number - self.first_number) as usize].blocks
    }

    #[inline]
    pub fn pending_count(&self) -> usize {
        self.pending.len()
    }

    #[inline]
    pub fn first_number(&self) -> u64 {
        self.first_number
    }

    /// The bytes that no pending reply keeps back.
    pub fn ready_bytes(&self) -> usize {
        self.ready.len()
    }

    /// Puts a reply in the place that was reserved for it.
    pub fn complete(&mut self, number: u64, reply: &[u8], part: Part, buffers: &mut BufferPool) {
        if let Some(slot) = self.note_arrival(number, reply.len()) {
            buffers.ensure_allocated(&mut self.early);
            let place = self.early.len()..self.early.len() + reply.len();
            self.pending[slot].reply = Some(Early::Copied(place, part));
            return self.early.extend_from_slice(reply);
        }
        buffers.ensure_allocated(&mut self.ready.buffer);
        self.release_first(reply, part);
        self.release_rest(buffers);
    }

    /// The same for a reply with a part that is sent from where it lies.
    pub fn complete_with_segment(
        &mut self,
        number: u64,
        reply: &[u8],
        segment: Segment,
        buffers: &mut BufferPool,
    ) {
        if let Some(slot) = self.note_arrival(number, reply.len() + segment.bytes.len()) {
            return self.pending[slot].reply = Some(Early::Split((reply.into(), segment).into()));
        }
        buffers.ensure_allocated(&mut self.ready.buffer);
        self.release_first_with(reply, segment);
        self.release_rest(buffers);
    }

    /// Returns the reply's index in `pending`, if it has to wait for earlier ones.
    #[inline]
    fn note_arrival(&mut self, number: u64, bytes: usize) -> Option<usize> {
        let index = (number - self.first_number) as usize;
        let slot = &mut self.pending[index];
        if self.held_keys > 0 && matches!(slot.blocks, Blocks::Key(_)) {
            (slot.blocks, self.held_keys) = (Blocks::Nothing, self.held_keys - 1);
        }
        (index > 0).then(|| {
            self.expected_bytes += bytes;
            self.expected_bytes -= mem::replace(&mut slot.expected_bytes, bytes);
            index
        })
    }

    /// Makes ready all that the first pending reply has kept back.
    #[inline]
    fn release_rest(&mut self, buffers: &mut BufferPool) {
        if self.pending.front().is_none_or(|slot| slot.reply.is_some()) {
            self.release_early(buffers);
        }
        if self.pending.is_empty() {
            buffers.give_back(mem::take(&mut self.held));
            self.held_start = 0;
        } else if self.held_start > self.held.len() / 2 {
            let released = mem::take(&mut self.held_start);
            self.held.drain(..released);
            self.pending.iter_mut().for_each(|slot| slot.position -= released);
        }
    }

    /// Gives up the list of pending replies, if there are none.
    #[inline]
    pub fn release_list(&mut self, lists: &mut BufferPool<PendingReply>) {
        if self.pending.capacity() > 0 && self.pending.is_empty() {
            lists.give_back(mem::take(&mut self.pending).into());
        }
    }

    /// The bytes to send now, if any.
    #[inline]
    pub fn take_ready(&mut self, buffers: &mut BufferPool) -> Option<Output> {
        if self.ready.is_empty() {
            buffers.give_back(mem::take(&mut self.ready.buffer));
            return None;
        }
        let next_number = self.next_number();
        if self.first_number < *self.send_after.get_or_insert(next_number)
            && self.ready.len() < MAX_WAITING_BYTES
        {
            return None;
        }
        self.send_after = None;
        Some(mem::take(&mut self.ready))
    }

    fn release_early(&mut self, buffers: &mut BufferPool) {
        let early = mem::take(&mut self.early);
        while let Some(reply) = self.pending.front_mut().and_then(|slot| slot.reply.take()) {
            match reply {
                Early::Copied(place, part) => {
                    self.spent_early_bytes += place.len();
                    self.release_first(&early[place], part);
                }
                Early::Split(parts) => self.release_first_with(&parts.0, parts.1),
            }
        }
        if self.spent_early_bytes <= early.len() / 2 + MAX_SPENT_EARLY_BYTES && self.has_pending() {
            self.early = early;
            return;
        }
        for slot in &mut self.pending {
            let Some(Early::Copied(place, _)) = &mut slot.reply else { continue };
            buffers.ensure_allocated(&mut self.early);
            let start = self.early.len();
            self.early.extend_from_slice(&early[place.clone()]);
            *place = start..self.early.len();
        }
        self.spent_early_bytes = 0;
        buffers.give_back(early);
    }

    fn release_first_with(&mut self, reply: &[u8], Segment { position, bytes }: Segment) {
        self.ready.insert(Segment { position: self.ready.buffer.len() + position, bytes });
        self.release_first(reply, Part::Reply);
    }

    #[inline]
    fn release_first(&mut self, reply: &[u8], part: Part) {
        self.expected_bytes -= self.pending.pop_front().map_or(0, |slot| slot.expected_bytes);
        self.first_number += 1;
        match (part, self.error_of_get.is_empty()) {
            (Part::Reply, _) | (Part::EndOfGet, true) => self.ready.buffer.extend_from_slice(reply),
            (Part::EndOfGet, false) => self.ready.buffer.extend(mem::take(&mut self.error_of_get)),
            (Part::ErrorOfGet, true) => self.error_of_get.extend_from_slice(reply),
            (Part::ErrorOfGet, false) => {}
        }
        let until = self.pending.front().map_or(self.held.len(), |slot| slot.position);
        self.ready.buffer.extend_from_slice(&self.held[self.held_start..until]);
        self.held_start = until;
    }

    #[inline]
    pub fn next_number(&self) -> u64 {
        self.first_number + self.pending.len() as u64
    }
}

#[cfg(test)]
mod tests {
    use rand::rngs::SmallRng;
    use rand::{RngExt, SeedableRng};

    use super::*;

    #[test]
    fn replies_leave_in_order_and_in_bounded_room_however_they_arrive() {
        let mut random = SmallRng::seed_from_u64(1);
        let (mut replies, buffers) = (Replies::new(64), &mut BufferPool::default());
        let lists = &mut BufferPool::default();
        let (mut awaited, mut expected, mut sent) =
            (Vec::new(), Vec::<u8>::new(), Vec::<u8>::new());
        for serial in 0..20_000 {
            let reply = vec![serial as u8; [0, 0, 3, 900][random.random_range(0..4)]];
            expected.extend(&reply);
            if random.random_bool(0.2) {
                replies.tail(buffers).extend(reply);
            } else {
                awaited.push((replies.reserve(Blocks::Nothing, 7, lists), reply));
            }
            while replies.blocks_all() || (serial % 5000 % 4999 < 20 && replies.has_pending()) {
                let (number, reply) = awaited.swap_remove(random.random_range(0..awaited.len()));
                if random.random_bool(0.1) {
                    let (frame, bytes) = reply.split_at(reply.len() / 3);
                    let segment =
                        Segment { position: frame.len() / 2, bytes: bytes.to_vec().into() };
                    replies.complete_with_segment(number, frame, segment, buffers);
                } else {
                    replies.complete(number, &reply, Part::Reply, buffers);
                }
            }
            replies.release_list(lists);
            sent.extend(replies.take_ready(buffers).unwrap_or_default().into_vec());
            assert!(replies.early.len() < 4 * MAX_SPENT_EARLY_BYTES);
        }
        assert!(sent == expected);
        assert_eq!(replies.bytes(), 0);
    }
}
