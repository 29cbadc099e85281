//! Routes that spare a server some of its requests: rate limits, and slow warm-ups.

use std::collections::HashMap;
use std::time::Duration;

use super::{State, Task, Tasks};
use crate::protocol::{Command, Reply, StoreCommand, StoreMode};
use crate::router::outcome::Outcome;
use crate::router::requester::TaskId;
use crate::topology::{RateLimit, Route, RouteId, SlowWarmUp, stable_hash};

/// What this core's throttles have counted, by route.
#[derive(Default)]
pub struct Throttles {
    /// Also by whether it is for sets. Each has its tokens, and when they were counted.
    buckets: HashMap<(usize, bool), (f64, Duration)>,
    hit_rates: HashMap<usize, HitRate>,
}

#[derive(Default)]
struct HitRate {
    hits: u64,
    total: u64,
    is_warming_up: bool,
}

impl Throttles {
    fn take_token(&mut self, bucket: (usize, bool), limit: RateLimit, now: Duration) -> bool {
        let (tokens, counted_at) = self.buckets.entry(bucket).or_insert((limit.burst, now));
        let earned = now.saturating_sub(*counted_at).as_secs_f64() * limit.per_second;
        (*tokens, *counted_at) = (limit.burst.min(*tokens + earned), now);
        let has_token = *tokens >= 1.0;
        *tokens -= f64::from(u8::from(has_token));
        has_token
    }
}

impl HitRate {
    /// The part of its reads that the server is to get.
    fn share(&mut self, settings: &SlowWarmUp) -> f64 {
        let is_known = self.total >= settings.min_requests;
        let rate = if is_known { self.hits as f64 / self.total as f64 } else { 1.0 };
        let threshold = if self.is_warming_up { settings.ends_at } else { settings.begins_below };
        self.is_warming_up = rate < threshold;
        if self.is_warming_up { settings.start + rate * settings.step } else { 1.0 }
    }
}

impl<T> Tasks<T> {
    pub(super) fn limit_rate(
        &mut self,
        id: TaskId,
        target: RouteId,
        gets: Option<RateLimit>,
        sets: Option<RateLimit>,
    ) {
        let Task { job, route, command, .. } = self.tasks[id.0];
        let (limit, is_set) = match command {
            Command::Store(_) => (sets, true),
            Command::Get(_) | Command::LeaseGet | Command::Inspect if !self.may_remove(command) => {
                (gets, false)
            }
            _ => (None, false),
        };
        if limit.is_none_or(|it| self.throttles.take_token((route.0, is_set), it, self.now)) {
            return self.leave_to(id, target);
        }
        match command {
            Command::Store(StoreCommand { mode, .. })
                if !matches!(mode, StoreMode::Add | StoreMode::LeaseSet) =>
            {
                // The old value must not outlive an update that was dropped.
                self.jobs[job.0].takes_steps = true;
                self.finish_after_deleting(
                    id,
                    &[target],
                    &Outcome { reply: Reply::NotStored, fault: None },
                );
            }
            // It is answered as by a null route.
            _ => self.ready.push_back(id),
        }
    }

    pub(super) fn start_slow_warm_up(
        &mut self,
        id: TaskId,
        server: RouteId,
        spare: RouteId,
        settings: &SlowWarmUp,
    ) {
        let Task { job, route, command, .. } = self.tasks[id.0];
        self.tasks[id.0].state = State::Measuring;
        if command.is_read() && !command.is_change() {
            let share = self.throttles.hit_rates.entry(route.0).or_default().share(settings);
            let dice = stable_hash(&self.jobs[job.0].serial.to_le_bytes());
            if dice as f64 / u64::MAX as f64 > share {
                return self.spawn_child(id, 1, spare, command);
            }
        }
        self.spawn_child(id, 0, server, command);
    }

    pub(super) fn finish_measured(&mut self, id: TaskId, slot: usize, outcome: &Outcome) {
        let is_from_spare = slot > 0;
        if is_from_spare {
            return self.finish(id, outcome);
        }
        let (plan, route) = self.route_of(id);
        let Route::SlowWarmUp { spare, .. } = plan.topology()[route] else {
            unreachable!("the task is at a slow warm-up");
        };
        let command = self.tasks[id.0].command;
        let is_hit = matches!(outcome.reply, Reply::Hit(_) | Reply::Deleted | Reply::Touched(_));
        let is_miss =
            matches!(outcome.reply, Reply::Miss | Reply::LeaseMiss { .. } | Reply::NotFound);
        if (is_hit || is_miss)
            && outcome.fault.is_none()
            && !matches!(command, Command::Guard { .. })
        {
            let rate = self.throttles.hit_rates.entry(route.0).or_default();
            (rate.hits, rate.total) = (rate.hits + u64::from(is_hit), rate.total + 1);
        }
        let is_fill = self.is_copy(id)
            || matches!(command, Command::Store(StoreCommand { mode: StoreMode::LeaseSet, .. }));
        // Any router may be reading from the spare, whatever this one has measured.
        if command.is_change() && !is_fill {
            self.finish_after_deleting(id, &[spare], outcome);
        } else {
            self.finish(id, outcome);
        }
    }
}
