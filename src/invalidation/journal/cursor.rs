//! How far one reader of the journal has come, and how far it may go.

use std::collections::VecDeque;
use std::time::Duration;

use super::milestones::Milestones;
use crate::protocol::Invalidation;

/// A repeat is late by at most one part in this many of its delay.
const STEPS_IN_DELAY: u32 = 50;

/// What a sender reports after each batch.
#[derive(Default)]
pub struct SendProgress {
    /// The offset before which all deletes have been sent.
    pub sent_until: u64,
    /// The offset of the oldest delete that has yet to take effect on every server.
    pub unfinished_from: Option<u64>,
    /// Prefixes and flushes that have yet to take effect on a server that can be read.
    pub withheld: Vec<Invalidation>,
}

impl SendProgress {
    pub fn at(offset: u64) -> Self {
        Self { sent_until: offset, ..Self::default() }
    }

    /// The offset from which a restart resumes.
    pub fn finished_until(&self) -> u64 {
        self.unfinished_from.unwrap_or(self.sent_until)
    }
}

/// The progress of the sender that makes each of a lane's deletes for the first time.
pub struct LaneCursor {
    pub name: String,
    /// This process's own clients read the caches that the lane deletes from.
    pub is_own: bool,
    pub is_for_markers: bool,
    pub progress: SendProgress,
    pub moved_at: Duration,
    pub sent: Watermark,
    pub finished: Watermark,
    /// The same as `finished`, for the tickets of `catch_up`.
    pub confirmed: Watermark<u64>,
    /// A `catch_up` waits for the deletes up to this offset, so they are not to be paced.
    pub hurries_until: Option<u64>,
}

/// The latest time up to which all of the database's changes have passed some stage.
pub struct Watermark<T = Duration> {
    /// An uptime or a ticket, or zero for never.
    pub current_at: T,
    milestones: Milestones<u64, T>,
}

impl<T: Copy> Watermark<T> {
    pub fn since(current_at: T) -> Self {
        Self { current_at, milestones: Milestones::default() }
    }

    /// Notes that the journal up to `offset` has the deletes of all that was visible at `time`.
    pub fn expect(&mut self, offset: u64, time: T) {
        self.milestones.push(offset, time);
    }

    pub fn reach(&mut self, reached: u64) {
        self.current_at =
            self.milestones.reach(|&offset| offset <= reached).unwrap_or(self.current_at);
    }
}

/// The progress of a sender that makes each of a lane's deletes again, a fixed time after the
/// delete came into the journal.
pub struct RepeatCursor {
    pub name: String,
    pub progress: SendProgress,
    delay: Duration,
    /// The offset before which all repeats are due.
    due_until: u64,
    /// Later offsets, each with the uptime at which it falls due.
    steps: VecDeque<(u64, Duration)>,
}

impl RepeatCursor {
    pub fn new(name: String, delay: Duration, offset: u64) -> Self {
        let progress = SendProgress::at(offset);
        Self { name, progress, delay, due_until: offset, steps: VecDeque::new() }
    }

    /// Notes that the journal grew to `end` at `time`. Returns whether no earlier repeat is
    /// waiting, so that the sender has to be woken.
    pub fn note_growth(&mut self, end: u64, time: Duration) -> bool {
        self.due_until(time);
        match self.steps.back_mut() {
            Some((offset, due_at)) if time + self.delay <= *due_at => *offset = end,
            last => {
                let is_first = last.is_none();
                self.steps.push_back((end, time + self.delay + self.delay / STEPS_IN_DELAY));
                return is_first;
            }
        }
        false
    }

    pub fn due_until(&mut self, now: Duration) -> u64 {
        while let Some((offset, _)) = self.steps.pop_front_if(|(_, due_at)| *due_at <= now) {
            self.due_until = offset;
        }
        self.due_until
    }

    pub fn next_due_at(&self) -> Option<Duration> {
        self.steps.front().map(|&(_, due_at)| due_at)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_repeat_is_never_early_and_barely_late_and_takes_bounded_room() {
        let mut cursor = RepeatCursor::new(String::new(), Duration::from_secs(1), 0);
        for millisecond in 1..5000 {
            let now = Duration::from_millis(millisecond);
            cursor.note_growth(millisecond, now);
            let expected = millisecond.saturating_sub(1021)..=millisecond.saturating_sub(1000);
            assert!(expected.contains(&cursor.due_until(now)), "{millisecond}");
            assert!(cursor.steps.len() <= STEPS_IN_DELAY as usize + 1);
        }
    }
}
