//! Logs a condition once when it begins, however often the code meets it.

use std::collections::HashMap;
use std::time::{Duration, Instant};

/// A warning that has not come up for this long is over, and is logged again if it returns.
const QUIET_TIME: Duration = Duration::from_secs(60);
/// Further warnings are logged each time, within the log's own limit on its rate.
const MAX_REMEMBERED: usize = 256;

/// The warnings of one part of the program that are still current, each with the time that it last
/// came up.
#[derive(Clone, Default)]
pub struct Warnings(HashMap<String, Instant>);

impl Warnings {
    pub fn warn(&mut self, text: String) {
        if self.begins(&text) {
            tracing::warn!("{text}");
        }
    }

    /// Notes that a condition holds, and returns whether it has just begun. This is for a caller
    /// that logs the condition itself, at another level or in other words.
    pub fn begins(&mut self, condition: &str) -> bool {
        self.is_new(condition, Instant::now())
    }

    /// Clears only the conditions that are over.
    pub fn retain(&mut self, still_holds: impl Fn(&str) -> bool) {
        self.0.retain(|condition, _| still_holds(condition));
    }

    /// Says that the conditions are over, so that the next warning is logged at once.
    pub fn clear(&mut self) {
        self.0.clear();
    }

    fn is_new(&mut self, text: &str, now: Instant) -> bool {
        self.0.retain(|_, last| now < *last + QUIET_TIME);
        let is_new = !self.0.contains_key(text);
        if !is_new || self.0.len() < MAX_REMEMBERED {
            self.0.insert(text.into(), now);
        }
        is_new
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_lasting_condition_is_logged_once_and_a_later_one_again() {
        let (mut warnings, start) = (Warnings::default(), Instant::now());
        let logged = [0, 50, 100, 200]
            .map(|time| warnings.is_new("down", start + Duration::from_secs(time)));
        assert_eq!(logged, [true, false, false, true]);
    }

    #[test]
    fn a_condition_that_is_over_begins_again_and_the_others_do_not() {
        let mut warnings = Warnings::default();
        assert_eq!(["down", "full"].map(|condition| warnings.begins(condition)), [true, true]);
        warnings.retain(|condition| condition == "full");
        assert_eq!(["down", "full"].map(|condition| warnings.begins(condition)), [true, false]);
    }
}
