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
use crate::topology::{Failover, FailoverLimit, Fault, Operation, Route, RouteId};

/// What this core's failovers remember from request to request, by route.
#[derive(Default)]
pub struct History {
    /// How many failovers each limited route has saved up.
    budgets: HashMap<usize, f64>,
    /// How often in a row each child has failed, where that decides their order.
    failures: HashMap<usize, u32>,
}

/// How far one request has come.
pub struct Attempts {
    /// The faults that count toward the route's `max_errors`.
    errors: usize,
    /// The children, if their order differs from request to request.
    order: Option<Box<[RouteId]>>,
}

impl History {
    fn budget(&mut self, route: RouteId, limit: FailoverLimit) -> &mut f64 {
        self.budgets.entry(route.0).or_insert(limit.burst)
    }

    fn earn(&mut self, route: RouteId, limit: FailoverLimit) {
        let budget = self.budget(route, limit);
        *budget = limit.burst.min(*budget + limit.rate);
    }

    fn spend(&mut self, route: RouteId, limit: FailoverLimit) -> bool {
        let budget = self.budget(route, limit);
        let can_afford = *budget >= 1.0;
        *budget -= f64::from(u8::from(can_afford));
        can_afford
    }

    fn note(&mut self, child: RouteId, has_failed: bool) {
        let failures = self.failures.entry(child.0).or_default();
        *failures = if has_failed { failures.saturating_add(1) } else { 0 };
    }

    /// The first child keeps its place.
    fn by_least_failures(&self, children: &[RouteId]) -> Box<[RouteId]> {
        let mut order = Box::<[_]>::from(children);
        order[1..].sort_by_key(|child| self.failures.get(&child.0).copied().unwrap_or(0));
        order
    }
}

impl<T> Tasks<T> {
    #[inline]
    pub(super) fn start_failover(&mut self, id: TaskId, failover: &Failover) {
        let history = &mut self.failover_history;
        if let Some(limit) = failover.limit {
            history.earn(self.tasks[id.0].route, limit);
        }
        let order =
            failover.by_least_failures.then(|| history.by_least_failures(&failover.children));
        self.tasks[id.0].state = State::FailingOver(Attempts { errors: 0, order });
        self.try_child(id, failover, 0);
    }

    pub(super) fn fail_over(&mut self, id: TaskId, slot: usize, outcome: &Outcome) {
        let Task { job, command, ref state, .. } = self.tasks[id.0];
        if let State::FailingOver(Attempts { order: Some(order), .. }) = state {
            self.failover_history.note(order[slot], outcome.fault.is_some());
        }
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
        let has_next = !later.is_empty() && later.start < failover.max_children;
        let fault = outcome.fault.filter(|&fault| failover.is_triggered(operation, fault));
        if has_next && fault.is_some_and(|fault| self.may_go_on(id, failover, fault)) {
            self.answers.stats.count(RouterCounter::Failovers);
            self.try_child(id, failover, later.start);
        } else if later.is_empty() || failover.are_alike || !command.is_change() {
            self.finish(id, outcome);
        } else if operation != Operation::LeaseSet {
            let others = Vec::from_iter(later.map(|slot| self.child_at(id, failover, slot)));
            self.finish_after_deleting(id, &others, outcome);
        } else if outcome.reply == Reply::NotStored && (has_next || failover.by_least_failures) {
            // The token may be a later child's. No other server would accept it.
            self.try_child(id, failover, later.start);
        } else {
            self.finish(id, outcome);
        }
    }

    /// Counts the fault against the route's limits, from which an unreachable server is exempt.
    fn may_go_on(&mut self, id: TaskId, failover: &Failover, fault: Fault) -> bool {
        let Task { route, state: State::FailingOver(attempts), .. } = &mut self.tasks[id.0] else {
            unreachable!("the task is failing over");
        };
        if fault.is_unreachable() {
            return true;
        }
        attempts.errors += usize::from(!failover.uncounted.contains(&fault));
        failover.limit.is_none_or(|limit| self.failover_history.spend(*route, limit))
            && attempts.errors < failover.max_errors
    }

    #[inline]
    fn child_at(&self, id: TaskId, failover: &Failover, slot: usize) -> RouteId {
        let Task { job, state, .. } = &self.tasks[id.0];
        match state {
            State::FailingOver(Attempts { order: Some(order), .. }) => order[slot],
            _ => self.jobs[job.0].child(&failover.children, failover.by_client, slot),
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
        let mut command = self.tasks[id.0].command;
        if let Some(seconds) = failover.max_ttl_seconds.filter(|_| slot > 0) {
            let now = self.now.as_secs() as u32;
            command.modify_exptime(|exptime| exptime.earlier(Exptime::after(seconds, now), now));
        }
        self.spawn_child(id, slot, self.child_at(id, failover, slot), command);
    }
}
