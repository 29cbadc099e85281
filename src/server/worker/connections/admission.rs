//! Gets the budget's permits to the connections that wait for them, and takes them from those that stall.

use std::time::{Duration, Instant};

use super::wait::Wait;
use super::{Connection, Connections};
use crate::io::{StreamDriver, StreamId};
use crate::server::engine::{Dispatch, Engine, GateKind};

/// Each change of the limit on reads restarts every receive, so a shortage lasts at least this long.
const MIN_SHORTAGE: Duration = Duration::from_millis(100);
/// A client that holds a permit for which others wait must move so many bytes in this time.
const STALL_TIMEOUT: Duration = Duration::from_secs(10);
const MIN_PROGRESS_BYTES: u64 = 64 << 10;
/// The pause between two passes over the waiting connections, for each of them.
const PAUSE_PER_WAITER: Duration = Duration::from_micros(8);

/// The connections of one core that wait for the kernel before they can queue.
#[derive(Default)]
pub struct Admission {
    waiting: Vec<StreamId>,
    next_check: Option<Instant>,
    is_short_until: Option<Instant>,
}

/// One connection's waits, and its progress while others wait for it.
#[derive(Default)]
pub struct Waits {
    /// For input and for output.
    waits: [Option<Box<Wait>>; 2],
    is_listed: bool,
    /// All that it has received, and given to the driver.
    pub moved_bytes: u64,
    /// When it last made progress, and how much it had moved by then.
    progress: Option<(Instant, u64)>,
    pub has_stalled: bool,
}

impl Waits {
    /// Whether its client may be waiting for the server.
    pub fn is_queued(&self) -> bool {
        self.waits.iter().flatten().any(|wait| wait.is_queued())
    }

    /// Whether bytes have moved in the kernel since the last call.
    pub fn take_movement(&mut self) -> bool {
        self.waits.iter_mut().flatten().any(|wait| std::mem::take(&mut wait.has_moved))
    }

    /// Returns when to check next.
    fn check(
        &mut self,
        stream: StreamId,
        now: Instant,
        driver: &dyn StreamDriver,
        engine: &mut Engine,
    ) -> Option<Instant> {
        let check = |wait: &mut Box<Wait>| {
            wait.check(stream, now, driver, engine);
            wait.next_check
        };
        self.waits.iter_mut().flatten().map(check).min()
    }
}

impl Admission {
    /// Follows the session's settling.
    #[inline]
    pub(super) fn note_needs<D: Dispatch>(
        &mut self,
        connection: &mut Connection<D>,
        stream: StreamId,
        now: Instant,
        driver: &dyn StreamDriver,
        engine: &mut Engine,
    ) {
        let Connection { session, waits, .. } = connection;
        for (slot, need) in
            waits.waits.iter_mut().zip([session.input_need(), session.output_need()])
        {
            Wait::update(slot, need, now);
        }
        if let Some(time) = waits.check(stream, now, driver, engine) {
            self.next_check = Some(self.next_check.map_or(time, |next| next.min(time)));
            if !std::mem::replace(&mut waits.is_listed, true) {
                self.waiting.push(stream);
            }
        }
    }

    pub(super) fn forget(&mut self, waits: &Waits, stream: StreamId) {
        if waits.is_listed {
            self.waiting.retain(|&waiting| waiting != stream);
        }
    }
}

impl<D: Dispatch> Connections<D> {
    /// When the core must next take a turn for them.
    pub fn deadline(&self) -> Option<Instant> {
        self.admission.next_check
    }

    /// Comes before the connections that are due have their turn.
    #[inline]
    pub(super) fn admit(&mut self, now: Instant, driver: &dyn StreamDriver, engine: &mut Engine) {
        self.watch_input_share(now, engine);
        if self.admission.next_check.is_some_and(|time| time <= now) {
            self.check_waiting(now, driver, engine);
        }
        while let Some((permit, stream)) = engine.budget.next_permit() {
            let connection = self.connections.get_mut(stream.0).and_then(Option::as_mut);
            let awaits = |wait: &mut Box<Wait>| wait.awaits(&permit);
            if let Some(Connection { session, waits, .. }) = connection
                && waits.waits.iter_mut().any(|slot| slot.take_if(awaits).is_some())
            {
                waits.progress = None;
                session.grant(permit, engine);
                self.update(stream, |_| {});
            } else {
                engine.budget.release(permit);
            }
        }
    }

    /// Has the connections closed that keep others waiting at a gate, and barely move. Returns whether any
    /// connection is due.
    pub fn end_stalled(
        &mut self,
        now: Instant,
        driver: &dyn StreamDriver,
        engine: &Engine,
    ) -> bool {
        let contended = GateKind::ALL.map(|gate| engine.budget.is_contended(gate));
        if !contended.contains(&true) {
            return false;
        }
        for stream in (0..self.connections.len()).map(StreamId) {
            let Some(Connection { session, waits, .. }) = &mut self.connections[stream.0] else {
                continue;
            };
            // The delay is the client's only if it has replies to read, or the session wants its input.
            let awaits_client =
                session.is_sending() || session.awaits_value() || session.is_short_of_output();
            if !session.gates().any(|gate| contended[gate as usize])
                || !awaits_client
                || waits.is_queued()
            {
                waits.progress = None;
                continue;
            }
            let moved = waits.moved_bytes.saturating_sub(driver.undelivered(stream).bytes as u64);
            let (since, earlier) = *waits.progress.get_or_insert((now, moved));
            if moved >= earlier + MIN_PROGRESS_BYTES {
                waits.progress = Some((now, moved));
            } else if since + STALL_TIMEOUT <= now {
                tracing::warn!(
                    "closing a connection: it has stalled while others wait for its buffer"
                );
                self.update(stream, |connection| connection.waits.has_stalled = true);
            }
        }
        !self.due.is_empty()
    }

    /// A driver that reads freely hands over more than was asked for, which overdraws the share.
    #[inline]
    fn watch_input_share(&mut self, now: Instant, engine: &mut Engine) {
        let (budget, until) = (&mut engine.budget, &mut self.admission.is_short_until);
        match budget.input.overdrawn_bytes() {
            0 => drop(until.take_if(|until| *until <= now)),
            bytes if bytes > budget.sizes.share_bytes / 2 => *until = Some(now + MIN_SHORTAGE),
            _ => {}
        }
        if budget.is_input_short != until.is_some() {
            budget.is_input_short = until.is_some();
            (0..self.connections.len()).for_each(|index| self.update(StreamId(index), |_| {}));
        }
    }

    fn check_waiting(&mut self, now: Instant, driver: &dyn StreamDriver, engine: &mut Engine) {
        let Admission { waiting, next_check, .. } = &mut self.admission;
        *next_check = None;
        waiting.retain(|&stream| {
            let Some(Connection { waits, .. }) = &mut self.connections[stream.0] else {
                return false;
            };
            let time = waits.check(stream, now, driver, engine);
            *next_check = time.into_iter().chain(*next_check).min();
            waits.is_listed = time.is_some();
            waits.is_listed
        });
        *next_check =
            next_check.map(|time| time.max(now + PAUSE_PER_WAITER * waiting.len() as u32));
    }
}
