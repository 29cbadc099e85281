//! Routes that ask several children at once, and choose among their outcomes.

use std::mem;

use super::{Parent, State, Task, Tasks};
use crate::protocol::{Command, Delete, StoreCommand, StoreMode};
use crate::router::outcome::{Outcome, OwnedOutcome};
use crate::router::requester::TaskId;
use crate::topology::{ReplyPolicy, RouteId};

/// The outcomes so far of a route that has asked several children.
pub struct Gathering {
    reply_policy: ReplyPolicy,
    children: u32,
    awaited: u32,
    /// How many outcomes have had each rank.
    votes: [u16; Outcome::RANKS],
    /// The best outcome so far, with its score. A later outcome needs a higher one to replace it.
    best_outcome: Option<(u32, Box<OwnedOutcome>)>,
}

impl Gathering {
    pub fn new(reply_policy: ReplyPolicy, children: usize) -> Self {
        let children = children as u32;
        Self {
            reply_policy,
            children,
            awaited: children,
            votes: [0; Outcome::RANKS],
            best_outcome: None,
        }
    }

    /// Returns whether this outcome decides it, whatever the others will be.
    fn weigh(&mut self, slot: usize, outcome: &Outcome) -> bool {
        let votes = &mut self.votes[outcome.rank()];
        *votes = votes.saturating_add(1);
        let earliness = self.children.saturating_sub(slot as u32);
        let (decides, score) = match self.reply_policy {
            ReplyPolicy::Worst => (false, outcome.rank() as u32),
            ReplyPolicy::Foremost if outcome.fault.is_none() => (false, self.children + earliness),
            ReplyPolicy::Foremost | ReplyPolicy::First | ReplyPolicy::Unheard => (false, earliness),
            ReplyPolicy::Initial => (slot == 0, 0),
            ReplyPolicy::Fastest => (outcome.fault.is_none(), 0),
            // Of two equally common outcomes, the worse wins.
            ReplyPolicy::Majority => (
                u32::from(*votes) > self.children / 2,
                u32::from(*votes) * Outcome::RANKS as u32 + outcome.rank() as u32,
            ),
        };
        if !decides && self.best_outcome.as_ref().is_none_or(|(best, _)| score > *best) {
            self.best_outcome = Some((score, outcome.to_boxed()));
        }
        decides
    }
}

impl<T> Tasks<T> {
    pub(super) fn start_all(
        &mut self,
        id: TaskId,
        children: &[RouteId],
        reply_policy: ReplyPolicy,
    ) {
        let Task { job, command, is_extra, .. } = self.tasks[id.0];
        for (slot, &child) in children.iter().enumerate() {
            let parent = match reply_policy {
                ReplyPolicy::Unheard if is_extra => Parent::Shadow,
                ReplyPolicy::Unheard => Parent::Nobody,
                _ => Parent::Task { id, slot },
            };
            self.spawn(job, child, command, parent);
        }
        match reply_policy {
            ReplyPolicy::Unheard => self.ready.push_back(id),
            _ => {
                self.tasks[id.0].state =
                    State::Gathering(Gathering::new(reply_policy, children.len()))
            }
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
        self.tasks[id.0].state =
            State::Gathering(Gathering::new(ReplyPolicy::First, 1 + others.len()));
        self.is_deleting_copies = true;
        for (slot, &route) in (1..).zip(others) {
            self.spawn_child(id, slot, route, Command::delete(hold_off_seconds));
        }
        self.is_deleting_copies = false;
        self.gather(id, 0, outcome);
    }

    /// Starts a leaf's change, of which its job may have others. Two children can lead to one
    /// server, where the delete of an outdated copy would remove the item that was just written.
    pub(super) fn start_one_of_changes(&mut self, id: TaskId, destination: usize) {
        let Task { job, command, parent, .. } = self.tasks[id.0];
        // A shadow may refuse a `cas` or an `add` that the client sees succeed, and keep its old item.
        let is_plain_set = matches!(
            command,
            Command::Store(StoreCommand { mode: StoreMode::Set, compare: None, .. })
        );
        let is_item_current = is_plain_set || self.is_heard(parent);
        let job = &mut self.jobs[job.0];
        let item_on = |index: usize| {
            let server = &job.plan.topology().destinations[index];
            (server.id, server.options.keeps_routing_prefix && job.prefix_bytes > 0)
        };
        if !matches!(command, Command::Delete(Delete { compare: None, .. })) {
            job.changed.extend(is_item_current.then_some(destination));
        } else if self.is_deleting_copies
            && job.changed.iter().any(|&changed| item_on(changed) == item_on(destination))
            && let Parent::Task { id: above, .. } = parent
        {
            // A task that is dispatched at any route but a server acts as a null route.
            self.tasks[id.0].route = self.tasks[above.0].route;
        }
        self.ready.push_back(id);
    }

    /// Whether an outcome that goes to `parent` may reach the client.
    fn is_heard(&self, mut parent: Parent) -> bool {
        while let Parent::Task { id, .. } = parent {
            parent = self.tasks[id.0].parent;
        }
        parent == Parent::Client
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
                let best_outcome = gathering.best_outcome.take();
                self.finish(id, &best_outcome.as_ref().map_or(*outcome, |(_, kept)| kept.get()));
            }
            (_, true) => {
                let (job, parent) = (*job, mem::replace(parent, Parent::Nobody));
                self.report(job, parent, outcome);
            }
            (_, false) => {}
        }
    }
}
