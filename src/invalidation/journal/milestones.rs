//! Measures lag with one clock: it notes where the log ended at some time, and gives that time back
//! once the position has been reached.

use std::collections::VecDeque;
use std::time::Duration;

const MAX_KEPT: usize = 256;

/// Positions that have yet to be reached, each with the time at which it was the end, or with the
/// ticket of a `catch_up`. When there are too many, every other one is dropped.
pub struct Milestones<P, T = Duration>(VecDeque<(P, T)>);

impl<P, T> Default for Milestones<P, T> {
    fn default() -> Self {
        Self(VecDeque::new())
    }
}

impl<P, T> Milestones<P, T> {
    pub fn push(&mut self, position: P, time: T) {
        if self.0.len() == MAX_KEPT {
            let mut keeps = [true, false].into_iter().cycle();
            self.0.retain(|_| keeps.next() == Some(true));
        }
        self.0.push_back((position, time));
    }

    /// Drops the milestones that have been reached, and returns the time of the last of them.
    pub fn reach(&mut self, is_reached: impl Fn(&P) -> bool) -> Option<T> {
        std::iter::from_fn(|| self.0.pop_front_if(|(position, _)| is_reached(position)))
            .last()
            .map(|(_, time)| time)
    }
}
