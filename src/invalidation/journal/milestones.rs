//! Measures lag with one clock: "the log ended here at that time", until that place is reached.

use std::collections::VecDeque;
use std::time::Duration;

const MAX_KEPT: usize = 256;

pub struct Milestones<P>(VecDeque<(P, Duration)>);

impl<P> Default for Milestones<P> {
    fn default() -> Self {
        Self(VecDeque::new())
    }
}

impl<P> Milestones<P> {
    pub fn push(&mut self, position: P, time: Duration) {
        if self.0.len() == MAX_KEPT {
            let mut keeps = [true, false].into_iter().cycle();
            self.0.retain(|_| keeps.next() == Some(true));
        }
        self.0.push_back((position, time));
    }

    /// The time of the last that has now been reached.
    pub fn reach(&mut self, is_reached: impl Fn(&P) -> bool) -> Option<Duration> {
        std::iter::from_fn(|| self.0.pop_front_if(|(position, _)| is_reached(position)))
            .last()
            .map(|(_, time)| time)
    }
}
