//! Holds back the news that the follower has reached some point, for as long as lookups leave that
//! in doubt.
//!
//! A later commit may have hidden a row from a lookup, and only that commit's own deletes make up
//! for it. So the log must also have been read past all that the lookup could see. Those deletes
//! may need a lookup in turn, so there is one such round for each lookup in a chain.

use crate::invalidation::error::FollowError;
use crate::invalidation::journal::Milestones;

/// The marks that have been reached but not confirmed: uptimes, or tickets of `catch_up`. `P` is a
/// position in the log.
pub struct Confirmations<P, T>(Vec<Round<P, T>>);

struct Round<P, T> {
    /// How many statements the lookups had made when the last mark came to this round.
    statements: u64,
    waiting: Milestones<P, T>,
    last_waiting: Option<T>,
}

impl<P, T: Copy + PartialEq> Confirmations<P, T> {
    pub fn new(rounds: usize) -> Self {
        let round = |_| Round { statements: 0, waiting: Milestones::default(), last_waiting: None };
        Self((0..rounds).map(round).collect())
    }

    /// Takes any mark whose commits have just been released, and gives one whose deletes are
    /// complete. `statements` counts those of all lookups so far.
    pub fn confirm<S>(
        &mut self,
        (mut reached, statements): (Option<T>, u64),
        source: &mut S,
        find_end: impl Fn(&mut S) -> Result<P, FollowError>,
        has_reached: impl Fn(&S, &P) -> bool,
    ) -> Result<Option<T>, FollowError> {
        for round in &mut self.0 {
            if let Some(mark) = reached {
                if round.statements == statements && round.last_waiting.is_none() {
                    continue;
                }
                round.waiting.push(find_end(source)?, mark);
                (round.statements, round.last_waiting) = (statements, reached);
            }
            reached = round.waiting.reach(|end| has_reached(source, end));
            round.last_waiting.take_if(|last| Some(*last) == reached);
        }
        Ok(reached)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_mark_waits_for_what_each_lookup_of_a_chain_could_see_and_no_longer() {
        let mut confirmations = Confirmations::new(2);
        let mut step = |mark, statements, position: u32, end: u32| {
            let has_reached = |_: &(), end: &u32| *end <= position;
            confirmations.confirm((mark, statements), &mut (), |_| Ok(end), has_reached).unwrap()
        };
        assert_eq!(step(Some(1), 0, 0, 1), Some(1), "no lookup has been made");
        // Commit 1 renames a country. Its lookup misses the author whom commit 2 has moved, and the
        // lookup of commit 2 misses the post that commit 3 has moved.
        assert_eq!(step(Some(2), 1, 1, 2), None);
        assert_eq!(step(None, 2, 2, 3), None);
        assert_eq!(step(None, 3, 3, 4), Some(2), "further lookups do not hold it back");
    }
}
