//! Logs a condition once when it begins, however often the code meets it.

use std::collections::HashMap;
use std::time::{Duration, Instant};

/// A warning that has not come up for this long is over, and is logged again if it returns.
const QUIET_TIME: Duration = Duration::from_secs(60);
/// Further warnings are logged each time, within the log's own limit on its rate.
const MAX_REMEMBERED: usize = 256;

/// The warnings of one part of the program that are still current, each with the time that it last came up.
#[derive(Clone, Default)]
pub struct Warnings(HashMap<String, Instant>);

impl Warnings {
    pub fn warn(&mut self, text: String) {
        if self.is_new(&text, Instant::now()) {
            tracing::warn!("{text}");
        }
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
}
