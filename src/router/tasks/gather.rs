//! Routes that ask several children at once, and choose among their outcomes.

use std::mem;

use super::{Parent, State, Task, TaskId, Tasks};
use crate::protocol::Command;
use crate::router::outcome::{KeptOutcome, Outcome};
use crate::topology::{RouteId, Verdict};

pub struct Gathering {
    verdict: Verdict,
    children: u32,
    awaited: u32,
    /// By rank.
    votes: [u16; Outcome::RANKS],
    /// With its score. A later outcome needs a higher one to replace it.
    favourite: Option<(u32, Box<KeptOutcome>)>,
}

impl Gathering {
    pub fn new(verdict: Verdict, children: usize) -> Self {
        let children = children as u32;
        Self { verdict, children, awaited: children, votes: [0; Outcome::RANKS], favourite: None }
    }

    /// Returns whether this outcome decides it, whatever the others will be.
    fn weigh(&mut self, slot: usize, outcome: &Outcome) -> bool {
        let votes = &mut self.votes[outcome.rank()];
        *votes = votes.saturating_add(1);
        let earliness = self.children.saturating_sub(slot as u32);
        let (decides, score) = match self.verdict {
            Verdict::Worst => (false, outcome.rank() as u32),
            Verdict::Foremost if outcome.fault.is_none() => (false, self.children + earliness),
            Verdict::Foremost | Verdict::First | Verdict::Unheard => (false, earliness),
            Verdict::Initial => (slot == 0, 0),
            Verdict::Fastest => (outcome.fault.is_none(), 0),
            Verdict::Majority => (u32::from(*votes) > self.children / 2, u32::from(*votes)),
        };
        if !decides && self.favourite.as_ref().is_none_or(|(best, _)| score > *best) {
            self.favourite = Some((score, outcome.keep()));
        }
        decides
    }
}

impl<T> Tasks<T> {
    pub(super) fn start_all(&mut self, id: TaskId, children: &[RouteId], verdict: Verdict) {
        let Task { job, command, .. } = self.tasks[id.0];
        for (slot, &child) in children.iter().enumerate() {
            let parent = if verdict == Verdict::Unheard {
                Parent::Nobody
            } else {
                Parent::Task { id, slot }
            };
            self.spawn(job, child, command, parent);
        }
        match verdict {
            Verdict::Unheard => self.departures.push_back(id),
            _ => self.tasks[id.0].state = State::Gathering(Gathering::new(verdict, children.len())),
        }
    }

    /// Deletes the key in each of `others`, and only then finishes with `outcome`.
    pub(super) fn finish_after_deleting(
        &mut self,
        id: TaskId,
        others: &[RouteId],
        outcome: &Outcome,
    ) {
        let hold_off_seconds = self.hold_off_seconds(id);
        self.tasks[id.0].state = State::Gathering(Gathering::new(Verdict::First, 1 + others.len()));
        for (slot, &route) in (1..).zip(others) {
            self.spawn_child(id, slot, route, Command::delete(hold_off_seconds));
        }
        self.gather(id, 0, outcome);
    }

    pub(super) fn gather(&mut self, id: TaskId, slot: usize, outcome: &Outcome) {
        let Task { job, parent, state: State::Gathering(gathering), .. } = &mut self.tasks[id.0]
        else {
            unreachable!("the task is gathering");
        };
        gathering.awaited -= 1;
        let decides = *parent != Parent::Nobody && gathering.weigh(slot, outcome);
        match (gathering.awaited, decides) {
            (0, true) => self.finish(id, outcome),
            (0, false) => {
                let favourite = gathering.favourite.take();
                self.finish(id, &favourite.as_ref().map_or(*outcome, |(_, kept)| kept.get()));
            }
            (_, true) => {
                let (job, parent) = (*job, mem::replace(parent, Parent::Nobody));
                self.report(job, parent, outcome);
            }
            (_, false) => {}
        }
    }
}
