//! Decides when a connection that has found no room in the budget's shares may queue at a gate.
//!
//! It asks the kernel at growing intervals. A poll would not do: it also reports a socket whose window
//! has closed for a moment, and says nothing of a client that has stopped reading.

use std::mem;
use std::time::{Duration, Instant};

use crate::io::{StreamDriver, StreamId};
use crate::protocol::MAX_GET_BYTES;
use crate::server::engine::{Engine, GateKind, Need, Permit};

const MIN_INTERVAL: Duration = Duration::from_micros(250);
const MAX_INTERVAL: Duration = Duration::from_millis(32);
/// A socket whose queue has not changed in this long is taken to be stuck.
const STUCK_INTERVAL: Duration = Duration::from_millis(2);
/// At the longest interval, only one check in so many does more than count the bytes.
const CHECKS_PER_FULL_CHECK: u32 = 16;
/// A client with no more than this on its way, or unacknowledged, is keeping up.
const DRAINED_BYTES: usize = 16 << 10;
/// A connection gets an overdraft once its gate has released nothing for this long.
const MAX_STUCK_GATE: Duration = Duration::from_millis(200);
/// Or once it has queued for this long, unless for a long get, which no router sends without reading.
const MAX_QUEUE_TIME: Duration = Duration::from_secs(2);

/// One connection's wait for one [`Need`].
pub struct Wait {
    need: Need,
    /// Its gate, and its place there.
    queued: Option<(GateKind, u64)>,
    queued_at: Instant,
    pub next_check: Instant,
    interval: Duration,
    checks: u32,
    /// What the kernel held at the last check.
    backlog_bytes: Option<usize>,
    /// Whether that has changed, which shows that the client is not idle.
    pub has_moved: bool,
}

impl Wait {
    /// Begins, keeps or ends the wait in `slot`.
    #[inline]
    pub fn update(slot: &mut Option<Box<Self>>, need: Option<Need>, now: Instant) {
        match (slot.as_deref_mut(), need) {
            (Some(wait), Some(need)) if wait.is_for(need) => wait.need = need,
            (_, Some(need)) => {
                let (queued, backlog_bytes) = (None, None);
                let interval = MIN_INTERVAL;
                *slot = Some(Box::new(Self {
                    need,
                    queued,
                    queued_at: now,
                    next_check: now,
                    interval,
                    checks: 0,
                    backlog_bytes,
                    has_moved: false,
                }));
            }
            (_, None) => *slot = None,
        }
    }

    pub fn awaits(&self, permit: &Permit) -> bool {
        self.queued == Some((permit.kind, permit.place))
    }

    pub fn is_queued(&self) -> bool {
        self.queued.is_some()
    }

    /// Queues at a gate, or takes an overdraft, if it is time to.
    pub fn check(
        &mut self,
        stream: StreamId,
        now: Instant,
        driver: &dyn StreamDriver,
        engine: &mut Engine,
    ) {
        if now < self.next_check {
            return;
        }
        if let Some((gate, place)) = self.queued {
            let is_late = gate != GateKind::LongGets && now - self.queued_at >= MAX_QUEUE_TIME;
            if is_late || engine.budget.time_stuck(gate, now) >= MAX_STUCK_GATE {
                return engine.budget.overdraw(gate, place, stream);
            }
            // Only a partial value may change gates, by becoming whole.
            if gate != GateKind::PartialValues {
                return self.next_check = now + MAX_INTERVAL;
            }
        }
        let (gate, bytes) = match self.need {
            Need::Value { bytes, missing_bytes } => {
                (self.gate_of_value(missing_bytes, stream, driver), bytes)
            }
            Need::Reply { bytes } => {
                let undelivered = driver.undelivered(stream);
                self.is_stuck_at(undelivered.bytes);
                let has_room = undelivered.bytes <= DRAINED_BYTES || undelivered.room >= bytes;
                (has_room.then_some(GateKind::Replies), bytes)
            }
            Need::LongGet => {
                let bytes = driver.undelivered(stream).bytes;
                (
                    (self.is_stuck_at(bytes) && bytes > 0).then_some(GateKind::LongGets),
                    MAX_GET_BYTES,
                )
            }
        };
        if let Some(gate) = gate.filter(|&gate| self.queued.is_none_or(|(old, _)| old != gate)) {
            self.queued = Some((gate, engine.budget.enqueue(gate, bytes, stream)));
            self.queued_at = now;
        }
        (self.next_check, self.checks) = (now + self.interval, self.checks.wrapping_add(1));
    }

    fn gate_of_value(
        &mut self,
        missing_bytes: usize,
        stream: StreamId,
        driver: &dyn StreamDriver,
    ) -> Option<GateKind> {
        let is_full_check =
            self.interval < MAX_INTERVAL || self.checks.is_multiple_of(CHECKS_PER_FULL_CHECK);
        let unread = driver.unread(stream, if is_full_check { missing_bytes } else { 0 });
        if unread.bytes >= missing_bytes {
            return Some(GateKind::WholeValues);
        }
        (self.is_stuck_at(unread.bytes) && unread.is_full).then_some(GateKind::PartialValues)
    }

    /// Notes the kernel's backlog, and sets the time to the next check by whether that has changed.
    fn is_stuck_at(&mut self, bytes: usize) -> bool {
        let is_same = self.backlog_bytes.replace(bytes) == Some(bytes);
        self.has_moved |= !is_same;
        let next = if is_same { MAX_INTERVAL.min(2 * self.interval) } else { MIN_INTERVAL };
        mem::replace(&mut self.interval, next) >= STUCK_INTERVAL && is_same
    }

    fn is_for(&self, need: Need) -> bool {
        match (self.need, need) {
            (Need::Value { bytes, .. }, Need::Value { bytes: new_bytes, .. }) => bytes == new_bytes,
            (old, new) => mem::discriminant(&old) == mem::discriminant(&new),
        }
    }
}
