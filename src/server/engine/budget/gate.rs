//! A semaphore of bytes for all cores, first come first served, with no lock.
//!
//! Each request takes a *place*: the sum of all requests before it. Its turn comes once those, less
//! all that has been released, leave any room. So the gate holds at most its size and one request.

use std::collections::VecDeque;
use std::mem;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::time::{Duration, Instant};

use crate::io::StreamId;

const NOBODY: u64 = u64::MAX;

/// Each kind has a gate of its own, so that those which can stall delay no other.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum GateKind {
    /// Values that have all arrived in the kernel.
    WholeValues,
    /// Values that are more than the kernel will hold.
    PartialValues,
    Replies,
    /// The keys of gets whose clients do not read until they have written them all.
    LongGets,
}

impl GateKind {
    pub const ALL: [Self; 4] =
        [Self::WholeValues, Self::PartialValues, Self::Replies, Self::LongGets];
}

/// Room at a gate, which must be released.
#[must_use]
pub struct Permit {
    pub kind: GateKind,
    pub place: u64,
    pub bytes: usize,
}

/// The part that the cores share.
pub struct Gate {
    max_bytes: u64,
    requested: AtomicU64,
    released: AtomicU64,
    /// For each core, the first place that it waits for.
    first_places: Box<[AtomicU64]>,
}

/// One core's connections that wait at a gate.
pub struct GateQueue {
    gate: &'static Gate,
    kind: GateKind,
    core: usize,
    /// One that is no longer wanted stays until its turn, or those before it would get in early.
    waiting: VecDeque<(Permit, StreamId)>,
    has_changed: bool,
    /// How much had been released when this core last looked, and since when that was so.
    progress: Option<(u64, Instant)>,
}

impl Gate {
    pub fn new(max_bytes: usize, cores: usize) -> Self {
        let first_places = (0..cores).map(|_| NOBODY.into()).collect();
        Self { max_bytes: max_bytes as u64, requested: 0.into(), released: 0.into(), first_places }
    }

    /// The places before this may go in.
    fn end(&self) -> u64 {
        self.released.load(SeqCst) + self.max_bytes
    }
}

impl GateQueue {
    pub fn new(gate: &'static Gate, kind: GateKind, core: usize) -> Self {
        Self { gate, kind, core, waiting: VecDeque::new(), has_changed: false, progress: None }
    }

    pub fn enqueue(&mut self, bytes: usize, stream: StreamId) -> u64 {
        let place = self.gate.requested.fetch_add(bytes as u64, SeqCst);
        self.waiting.push_back((Permit { kind: self.kind, place, bytes }, stream));
        self.publish();
        place
    }

    #[inline]
    pub fn next_permit(&mut self) -> Option<(Permit, StreamId)> {
        let next = self.waiting.pop_front_if(|(permit, _)| permit.place < self.gate.end())?;
        self.publish();
        Some(next)
    }

    pub fn shrink(&mut self, permit: &mut Permit, bytes: usize) {
        let freed = permit.bytes.saturating_sub(bytes);
        permit.bytes -= freed;
        self.gate.released.fetch_add(freed as u64, SeqCst);
        self.has_changed = true;
    }

    /// For how long this core has seen nothing released.
    pub fn time_stuck(&mut self, now: Instant) -> Duration {
        let released = self.gate.released.load(SeqCst);
        self.progress.take_if(|(seen, _)| *seen != released);
        now - self.progress.get_or_insert((released, now)).1
    }

    pub fn is_contended(&self) -> bool {
        let end = self.gate.end();
        self.gate.first_places.iter().any(|place| (end..NOBODY).contains(&place.load(SeqCst)))
    }

    /// A core that queues and a core that releases both store and then call this, so at least one of
    /// them sees that a turn has come.
    #[inline]
    pub fn wake(&mut self, mut wake_core: impl FnMut(usize)) {
        if mem::take(&mut self.has_changed) {
            let (end, places) = (self.gate.end(), self.gate.first_places.iter().enumerate());
            places
                .filter(|(_, place)| place.load(SeqCst) < end)
                .for_each(|(core, _)| wake_core(core));
        }
    }

    fn publish(&mut self) {
        let first = self.waiting.front().map_or(NOBODY, |(permit, _)| permit.place);
        self.gate.first_places[self.core].store(first, SeqCst);
        self.has_changed = true;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn requests_of_any_size_go_in_in_order_and_their_cores_are_woken() {
        let gate = &*Box::leak(Box::new(Gate::new(100, 2)));
        let [mut near, mut far] = [0, 1].map(|core| GateQueue::new(gate, GateKind::Replies, core));
        near.enqueue(5000, StreamId(0));
        far.enqueue(200, StreamId(1));
        near.enqueue(1, StreamId(2));
        let (mut first, _) = near.next_permit().unwrap();
        assert!(far.next_permit().is_none() && near.is_contended());

        near.shrink(&mut first, 0);
        let mut woken = Vec::new();
        near.wake(|core| woken.push(core));
        assert!(woken == [1] && near.next_permit().is_none());
        let (mut second, _) = far.next_permit().unwrap();
        far.shrink(&mut second, 99);
        assert_eq!(near.next_permit().unwrap().1, StreamId(2));
        assert!(!near.is_contended());
    }
}
