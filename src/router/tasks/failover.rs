//! Routes that ask one child after another.
//!
//! What a later child holds would be read again at the next failure. So a change
//! that an earlier child has taken is followed by a delete in the later ones. That
//! holds for a gutter even while all seems well, since another router may be using it.

use std::collections::HashMap;

use super::{State, Task, Tasks};
use crate::protocol::{Exptime, Reply};
use crate::router::outcome::Outcome;
use crate::router::requester::TaskId;
use crate::router::stats::RouterCounter;
use crate::topology::{Failover, FailoverLimit, Operation, Route, RouteId};

/// How many failovers each limited route has saved up on this core.
#[derive(Default)]
pub struct Budgets(HashMap<usize, f64>);

impl Budgets {
    fn of(&mut self, route: RouteId, limit: FailoverLimit) -> &mut f64 {
        self.0.entry(route.0).or_insert(limit.burst)
    }

    fn earn(&mut self, route: RouteId, limit: FailoverLimit) {
        let budget = self.of(route, limit);
        *budget = limit.burst.min(*budget + limit.rate);
    }

    fn spend(&mut self, route: RouteId, limit: FailoverLimit) -> bool {
        let budget = self.of(route, limit);
        let can_afford = *budget >= 1.0;
        *budget -= f64::from(u8::from(can_afford));
        can_afford
    }
}

impl<T> Tasks<T> {
    #[inline]
    pub(super) fn start_failover(&mut self, id: TaskId, failover: &Failover) {
        if let Some(limit) = failover.limit {
            self.failover_budgets.earn(self.tasks[id.0].route, limit);
        }
        self.tasks[id.0].state = State::FailingOver;
        self.try_child(id, failover, 0);
    }

    pub(super) fn fail_over(&mut self, id: TaskId, slot: usize, outcome: &Outcome) {
        let Task { job, command, .. } = self.tasks[id.0];
        // A copy that a warm-up makes is not worth a later child.
        if (outcome.fault.is_none() && !command.is_change()) || self.is_copy(id) {
            return self.finish(id, outcome);
        }
        let (plan, route) = self.route_of(id);
        let Route::Failover(failover) = &plan.topology()[route] else {
            unreachable!("the task is at a failover");
        };
        let operation = self.jobs[job.0].query(command, self.now).operation;
        let later = slot + 1..failover.children.len();
        let fails_over = !later.is_empty()
            && outcome.fault.is_some_and(|fault| failover.is_triggered(operation, fault))
            && failover.limit.is_none_or(|limit| self.failover_budgets.spend(route, limit));
        let is_fill = operation == Operation::LeaseSet;
        if fails_over {
            self.answers.stats.count(RouterCounter::Failovers);
            self.try_child(id, failover, later.start);
        } else if later.is_empty() || failover.are_alike || !command.is_change() {
            self.finish(id, outcome);
        } else if !is_fill {
            let child = |slot| self.jobs[job.0].child(&failover.children, failover.by_client, slot);
            self.finish_after_deleting(id, &later.map(child).collect::<Vec<_>>(), outcome);
        } else if outcome.reply == Reply::NotStored {
            // The token may be a later child's. No other server would accept it.
            self.try_child(id, failover, later.start);
        } else {
            self.finish(id, outcome);
        }
    }

    /// Asks the next child unless this one has hit. The first miss is the one passed on, since its
    /// lease is the one that a fill will find.
    pub(super) fn seek_hit(&mut self, id: TaskId, slot: usize, outcome: &Outcome) {
        let (plan, route) = self.route_of(id);
        let (Route::UntilHit(children), Task { command, state: State::SeekingHit(miss), .. }) =
            (&plan.topology()[route], &mut self.tasks[id.0])
        else {
            unreachable!("the task is seeking a hit");
        };
        if matches!(outcome.reply, Reply::Hit(_) | Reply::Listed(_)) {
            return self.finish(id, outcome);
        }
        if miss.is_none() && outcome.fault.is_none() {
            *miss = Some(outcome.to_boxed());
        }
        match (children.get(slot + 1), *command) {
            (Some(&next), command) => self.spawn_child(id, slot + 1, next, command),
            (None, _) => {
                let miss = miss.take();
                self.finish(id, &miss.as_ref().map_or(*outcome, |miss| miss.get()));
            }
        }
    }

    #[inline]
    fn try_child(&mut self, id: TaskId, failover: &Failover, slot: usize) {
        let Task { job, mut command, .. } = self.tasks[id.0];
        if let Some(seconds) = failover.max_ttl_seconds.filter(|_| slot > 0) {
            let now = self.now.as_secs() as u32;
            command.modify_exptime(|exptime| exptime.earlier(Exptime::after(seconds, now), now));
        }
        let child = self.jobs[job.0].child(&failover.children, failover.by_client, slot);
        self.spawn_child(id, slot, child, command);
    }
}
