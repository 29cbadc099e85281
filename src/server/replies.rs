//! One client's replies, kept in the order of its requests although other
//! cores or servers answer some of them later.

use std::collections::VecDeque;
use std::mem;
use std::ops::Range;

use crate::io::BufferPool;
use crate::store::KeyHash;

/// Early replies are moved together once those that have left take this much more room.
const MAX_SPENT_EARLY_BYTES: usize = 64 << 10;
/// More ready bytes than this are worth a send of their own.
const MAX_WAITING_BYTES: usize = 128 << 10;

/// What has to wait for a forwarded request.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Holds {
    Nothing,
    /// Requests for this key that could overtake it.
    Key(KeyHash),
    Everything,
    /// In a router, which keeps track of this itself.
    Routed(Routed),
}

/// What a router's session needs to know when a request has been answered.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Routed {
    /// It means nothing unless the key is held.
    pub key: KeyHash,
    pub holds_key: bool,
    pub is_change: bool,
    pub is_read: bool,
    /// Of its value, or for a read, of the reply that is expected.
    pub bytes: u32,
}

#[derive(Clone, Copy)]
pub enum Part {
    Reply,
    /// Of one key of a text get. The first takes the place of the get's end.
    ErrorOfGet,
    EndOfGet,
}

/// The place of a reply that is owed. A quiet request has one too, because
/// any later reply tells the client that it has been applied.
pub struct Gap {
    holds: Holds,
    expected_bytes: usize,
    /// Its place in `early`.
    reply: Option<(Range<usize>, Part)>,
    /// Where it goes in `held`.
    position: usize,
}

#[derive(Default)]
pub struct Replies {
    /// Everything before the first gap.
    ready: Vec<u8>,
    /// The replies after it, from `held_start` on.
    held: Vec<u8>,
    held_start: usize,
    gaps: VecDeque<Gap>,
    max_gaps: usize,
    /// Replies that came before their gap was the first.
    early: Vec<u8>,
    spent_early_bytes: usize,
    error_of_get: Vec<u8>,
    /// Of all gaps together.
    expected_bytes: usize,
    held_keys: usize,
    /// The number of the first gap.
    first_number: u64,
    /// A send costs far more than a wait for another core. So ready bytes wait
    /// for the gaps up to this number, which were open when they first could go.
    send_after: Option<u64>,
}

impl Replies {
    pub fn new(max_gaps: usize) -> Self {
        Self { max_gaps, ..Self::default() }
    }

    /// Where to append the reply to the latest request.
    #[inline]
    pub fn tail(&mut self, buffers: &mut BufferPool) -> &mut Vec<u8> {
        let tail = if self.gaps.is_empty() { &mut self.ready } else { &mut self.held };
        buffers.ensure_allocated(tail);
        tail
    }

    #[inline]
    pub fn bytes(&self) -> usize {
        self.ready.len() + self.held.len() - self.held_start + self.expected_bytes
    }

    #[inline]
    pub fn has_gaps(&self) -> bool {
        !self.gaps.is_empty()
    }

    /// Whether no request at all may start.
    #[inline]
    pub fn is_held_up(&self) -> bool {
        self.gaps
            .back()
            .is_some_and(|gap| gap.holds == Holds::Everything || self.gaps.len() >= self.max_gaps)
    }

    #[inline]
    pub fn holds_keys(&self) -> bool {
        self.held_keys > 0
    }

    #[inline]
    pub fn holds_key(&self, hash: KeyHash) -> bool {
        self.holds_keys() && self.gaps.iter().any(|gap| gap.holds == Holds::Key(hash))
    }

    /// Returns the number by which to fill it.
    #[inline]
    pub fn leave_gap(
        &mut self,
        holds: Holds,
        expected_bytes: usize,
        lists: &mut BufferPool<Gap>,
    ) -> u64 {
        if self.gaps.capacity() == 0 {
            self.gaps = lists.take().into();
        }
        self.expected_bytes += expected_bytes;
        self.held_keys += usize::from(matches!(holds, Holds::Key(_)));
        self.gaps.push_back(Gap { holds, expected_bytes, reply: None, position: self.held.len() });
        self.next_number() - 1
    }

    #[inline]
    pub fn holds_of(&self, number: u64) -> Holds {
        self.gaps[(number - self.first_number) as usize].holds
    }

    #[inline]
    pub fn gap_count(&self) -> usize {
        self.gaps.len()
    }

    #[inline]
    pub fn first_number(&self) -> u64 {
        self.first_number
    }

    /// Those that no gap keeps back.
    pub fn ready_bytes(&self) -> usize {
        self.ready.len()
    }

    pub fn fill_gap(&mut self, number: u64, reply: &[u8], part: Part, buffers: &mut BufferPool) {
        let gap = &mut self.gaps[(number - self.first_number) as usize];
        if self.held_keys > 0 && matches!(gap.holds, Holds::Key(_)) {
            (gap.holds, self.held_keys) = (Holds::Nothing, self.held_keys - 1);
        }
        if number != self.first_number {
            self.expected_bytes += reply.len();
            self.expected_bytes -= mem::replace(&mut gap.expected_bytes, reply.len());
            buffers.ensure_allocated(&mut self.early);
            gap.reply = Some((self.early.len()..self.early.len() + reply.len(), part));
            return self.early.extend_from_slice(reply);
        }
        buffers.ensure_allocated(&mut self.ready);
        self.close_first_gap(reply, part);
        if self.gaps.front().is_none_or(|gap| gap.reply.is_some()) {
            self.close_early_gaps(buffers);
        }
        if self.gaps.is_empty() {
            buffers.give_back(mem::take(&mut self.held));
            self.held_start = 0;
        } else if self.held_start > self.held.len() / 2 {
            let released = mem::take(&mut self.held_start);
            self.held.drain(..released);
            self.gaps.iter_mut().for_each(|gap| gap.position -= released);
        }
    }

    /// Gives up the room for gaps, if there are none.
    #[inline]
    pub fn rest(&mut self, lists: &mut BufferPool<Gap>) {
        if self.gaps.capacity() > 0 && self.gaps.is_empty() {
            lists.give_back(mem::take(&mut self.gaps).into());
        }
    }

    /// The bytes to send now, if any.
    #[inline]
    pub fn take_ready(&mut self, buffers: &mut BufferPool) -> Option<Vec<u8>> {
        if self.ready.is_empty() {
            buffers.give_back(mem::take(&mut self.ready));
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

    fn close_early_gaps(&mut self, buffers: &mut BufferPool) {
        let early = mem::take(&mut self.early);
        while let Some((place, part)) = self.gaps.front_mut().and_then(|gap| gap.reply.take()) {
            self.spent_early_bytes += place.len();
            self.close_first_gap(&early[place], part);
        }
        if self.spent_early_bytes <= early.len() / 2 + MAX_SPENT_EARLY_BYTES && self.has_gaps() {
            self.early = early;
            return;
        }
        for (place, _) in self.gaps.iter_mut().filter_map(|gap| gap.reply.as_mut()) {
            buffers.ensure_allocated(&mut self.early);
            let start = self.early.len();
            self.early.extend_from_slice(&early[place.clone()]);
            *place = start..self.early.len();
        }
        self.spent_early_bytes = 0;
        buffers.give_back(early);
    }

    #[inline]
    fn close_first_gap(&mut self, reply: &[u8], part: Part) {
        self.expected_bytes -= self.gaps.pop_front().map_or(0, |gap| gap.expected_bytes);
        self.first_number += 1;
        match (part, self.error_of_get.is_empty()) {
            (Part::Reply, _) | (Part::EndOfGet, true) => self.ready.extend_from_slice(reply),
            (Part::EndOfGet, false) => self.ready.extend(mem::take(&mut self.error_of_get)),
            (Part::ErrorOfGet, true) => self.error_of_get.extend_from_slice(reply),
            (Part::ErrorOfGet, false) => {}
        }
        let until = self.gaps.front().map_or(self.held.len(), |gap| gap.position);
        self.ready.extend_from_slice(&self.held[self.held_start..until]);
        self.held_start = until;
    }

    #[inline]
    pub fn next_number(&self) -> u64 {
        self.first_number + self.gaps.len() as u64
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
        let (mut owed, mut expected, mut sent) = (Vec::new(), Vec::<u8>::new(), Vec::<u8>::new());
        for serial in 0..20_000 {
            let reply = vec![serial as u8; [0, 0, 3, 900][random.random_range(0..4)]];
            expected.extend(&reply);
            if random.random_bool(0.2) {
                replies.tail(buffers).extend(reply);
            } else {
                owed.push((replies.leave_gap(Holds::Nothing, 7, lists), reply));
            }
            while replies.is_held_up() || (serial % 5000 % 4999 < 20 && replies.has_gaps()) {
                let (number, reply) = owed.swap_remove(random.random_range(0..owed.len()));
                replies.fill_gap(number, &reply, Part::Reply, buffers);
            }
            replies.rest(lists);
            sent.extend(replies.take_ready(buffers).unwrap_or_default());
            assert!(replies.early.len() < 4 * MAX_SPENT_EARLY_BYTES);
        }
        assert!(sent == expected);
        assert_eq!(replies.bytes(), 0);
    }
}
