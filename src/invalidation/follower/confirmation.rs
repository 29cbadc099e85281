//! Holds back the news that the follower has reached some point, for as long as lookups leave that
//! in doubt.
//!
//! A later commit may have hidden a row from a lookup, and only that commit's own deletes make up
//! for it. So the log must also have been read past all that the lookup could see.

use crate::invalidation::error::FollowError;
use crate::invalidation::journal::Milestones;
use crate::invalidation::source::Source;

/// The marks that have been reached but not confirmed: uptimes, or tickets of `catch_up`.
pub struct Confirmations<S: Source, T> {
    /// How many statements the lookups had made when the last mark was reached.
    statements: u64,
    waiting: Milestones<S::Snapshot, T>,
    last_waiting: Option<T>,
}

impl<S: Source, T: Copy + PartialEq> Confirmations<S, T> {
    pub fn new() -> Self {
        Self { statements: 0, waiting: Milestones::default(), last_waiting: None }
    }

    /// Takes any mark whose commits have just been released, and gives one whose deletes are
    /// complete. `statements` counts those of all lookups so far.
    pub fn confirm(
        &mut self,
        (reached, statements): (Option<T>, u64),
        source: &mut S,
        find_end: impl FnOnce(&mut S) -> Result<S::Snapshot, FollowError>,
    ) -> Result<Option<T>, FollowError> {
        if let Some(mark) = reached {
            if self.statements == statements && self.last_waiting.is_none() {
                return Ok(reached);
            }
            self.waiting.push(find_end(source)?, mark);
            (self.statements, self.last_waiting) = (statements, reached);
        }
        let confirmed = self.waiting.reach(|end| source.has_reached(end));
        self.last_waiting.take_if(|last| Some(*last) == confirmed);
        Ok(confirmed)
    }
}
