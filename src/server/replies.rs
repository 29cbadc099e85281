//! One client's replies, kept in the order of its requests although other
//! cores answer some of them later.

use std::collections::VecDeque;
use std::mem;

use smallvec::SmallVec;

use crate::io::BufferPool;
use crate::store::KeyHash;

/// The most requests that one client may have out with other cores.
const MAX_GAPS: usize = 128;

/// What has to wait for a forwarded request.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Holds {
    /// Reads of this key, which must see the write.
    ReadsOf(KeyHash),
    Everything,
}

/// The place of a reply that another core owes. A quiet request has one too,
/// because any later reply tells the client that it has been applied.
struct Gap {
    holds: Holds,
    expected_bytes: usize,
    reply: Option<SmallVec<[u8; 24]>>,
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
    /// Of all gaps together.
    expected_bytes: usize,
    /// The number of the first gap.
    first_number: u64,
    /// A send costs far more than a wait for another core. So ready bytes wait
    /// for the gaps up to this number, which were open when they first could go.
    send_after: Option<u64>,
}

impl Replies {
    /// Where to append the reply to the latest request.
    #[inline]
    pub fn tail(&mut self, buffers: &mut BufferPool) -> &mut Vec<u8> {
        let tail = if self.gaps.is_empty() { &mut self.ready } else { &mut self.held };
        buffers.furnish(tail);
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
            .is_some_and(|gap| gap.holds == Holds::Everything || self.gaps.len() >= MAX_GAPS)
    }

    #[inline]
    pub fn awaits_change_of(&self, hash: KeyHash) -> bool {
        self.gaps.iter().any(|gap| gap.holds == Holds::ReadsOf(hash) && gap.reply.is_none())
    }

    /// Returns the number by which to fill it.
    pub fn leave_gap(&mut self, holds: Holds, expected_bytes: usize) -> u64 {
        self.expected_bytes += expected_bytes;
        self.gaps.push_back(Gap { holds, expected_bytes, reply: None, position: self.held.len() });
        self.next_number() - 1
    }

    pub fn fill_gap(&mut self, number: u64, reply: &[u8], buffers: &mut BufferPool) {
        if number != self.first_number {
            self.gaps[(number - self.first_number) as usize].reply = Some(reply.into());
            return;
        }
        buffers.furnish(&mut self.ready);
        self.close_first_gap(reply);
        while let Some(reply) = self.gaps.front_mut().and_then(|gap| gap.reply.take()) {
            self.close_first_gap(&reply);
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

    /// The bytes to send now, if any.
    #[inline]
    pub fn take_ready(&mut self, buffers: &mut BufferPool) -> Option<Vec<u8>> {
        if self.ready.is_empty() {
            buffers.give_back(mem::take(&mut self.ready));
            return None;
        }
        let next_number = self.next_number();
        if self.first_number < *self.send_after.get_or_insert(next_number) {
            return None;
        }
        self.send_after = None;
        Some(mem::take(&mut self.ready))
    }

    fn close_first_gap(&mut self, reply: &[u8]) {
        self.expected_bytes -= self.gaps.pop_front().map_or(0, |gap| gap.expected_bytes);
        self.first_number += 1;
        let until = self.gaps.front().map_or(self.held.len(), |gap| gap.position);
        self.ready.extend_from_slice(reply);
        self.ready.extend_from_slice(&self.held[self.held_start..until]);
        self.held_start = until;
    }

    #[inline]
    fn next_number(&self) -> u64 {
        self.first_number + self.gaps.len() as u64
    }
}
