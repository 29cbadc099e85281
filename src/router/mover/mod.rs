//! Takes a move through its stages. One core of each process has the mover.
//!
//! Routers never talk about moves to each other. They leave questions on the servers that they
//! share, as `questions.rs` describes. `late_joiners.rs` deals with processes that have missed a
//! move. `sweep.rs` lists a server's keys, and purges or drains them.

mod guards;
mod late_joiners;
mod markers;
mod questions;
mod refill;
mod sweep;
mod transfer;

use super::shared::Policy;
use std::mem;
use std::sync::Arc;
use std::time::Duration;

use super::backends::Backends;
use super::layouts::{Layouts, Stage};
use super::limits::{CONSENT_TIME, REMINDER_INTERVAL};
use super::plan::RoutePlan;
use super::requester::{MoverPart, MoverTag, SweepId};
use super::shared::SharedRouter;
use super::tasks::Tasks;
use crate::protocol::Reply;
use guards::GuardWatch;
use late_joiners::LateJoiners;
use markers::MarkerWatch;
use questions::Questions;
use refill::Refill;
use sweep::Sweeps;
use transfer::Transfer;

/// How often the mover looks at the time during a move.
const TICK: Duration = Duration::from_millis(50);

/// Drives one stage of a move, and between moves polls the servers for one.
pub struct Mover {
    number: u32,
    layouts: Layouts,
    questions: Questions,
    sweeps: Sweeps,
    refill: Refill,
    markers: MarkerWatch,
    guards: GuardWatch,
    late_joiners: LateJoiners,
    began_at: Duration,
    remind_at: Duration,
    pub deadline: Duration,
    /// The mover starts no more work on keys.
    pub is_paused: bool,
}

impl Mover {
    pub fn new(
        number: u32,
        layouts: &Layouts,
        plan: &Arc<RoutePlan>,
        shared_router: &SharedRouter,
        now: Duration,
    ) -> Self {
        let tag = |kind| MoverTag { mover: number, kind, index: 0 };
        Self {
            number,
            layouts: layouts.clone(),
            questions: Questions::new(
                tag(MoverPart::Question),
                layouts,
                plan,
                shared_router.policy.process_id,
                now,
            ),
            sweeps: Sweeps::new(
                tag(MoverPart::Sweep),
                Transfer::all(layouts, plan),
                layouts.stage,
                &shared_router.policy,
                now,
            ),
            refill: Refill::new(tag(MoverPart::Refill), plan),
            markers: MarkerWatch::new(tag(MoverPart::Markers), plan),
            guards: GuardWatch::new(tag(MoverPart::Guards), plan),
            late_joiners: LateJoiners::new(
                tag(MoverPart::LateJoiners),
                layouts,
                plan,
                shared_router,
            ),
            began_at: now,
            remind_at: now + REMINDER_INTERVAL,
            deadline: Duration::ZERO,
            is_paused: false,
        }
    }

    /// A reload that moves no key does not restart the stage.
    pub fn adopt(
        &mut self,
        layouts: &Layouts,
        plan: &Arc<RoutePlan>,
        shared_router: &SharedRouter,
        backends: &mut Backends,
    ) {
        if layouts.epoch == self.layouts.epoch && layouts.stage != Stage::Settled {
            return;
        }
        match (self.layouts.stage, layouts.stage) {
            (Stage::Settled, Stage::Settled) => {}
            (Stage::Settled, _) => tracing::info!("keys are moving between servers"),
            (_, Stage::Settled) => tracing::info!("the move is over"),
            _ => {}
        }
        backends.cancel_listings();
        let next =
            Self::new(self.number.wrapping_add(1), layouts, plan, shared_router, backends.now);
        *self = Self { is_paused: self.is_paused, ..next };
    }

    pub fn on_listed(&mut self, sweep: SweepId, reply: Reply, now: Duration) {
        self.sweeps.on_listed(sweep, reply, now);
        self.deadline = now;
    }

    pub fn on_listing_failed(&mut self, sweep: SweepId, now: Duration) {
        self.sweeps.on_listing_failed(sweep, now);
        self.deadline = now;
    }

    pub fn advance<T>(
        &mut self,
        shared_router: &SharedRouter,
        tasks: &mut Tasks<T>,
        backends: &mut Backends,
    ) {
        let now = tasks.now;
        if now < self.deadline && tasks.mover_outcomes.is_empty() {
            return;
        }
        for (tag, outcome) in mem::take(&mut tasks.mover_outcomes) {
            let (index, outcome) = (tag.index as usize, &outcome.get());
            match tag.kind {
                _ if tag.mover != self.number => {}
                MoverPart::Question => {
                    self.questions.on_outcome(index, outcome, &self.layouts, tasks)
                }
                MoverPart::Sweep => self.sweeps.on_outcome(index, outcome, now),
                MoverPart::LateJoiners => self.late_joiners.on_outcome(
                    index,
                    outcome,
                    &self.layouts,
                    shared_router,
                    tasks,
                ),
                MoverPart::Refill => self.refill.on_outcome(index, outcome),
                MoverPart::Guards => self.guards.on_outcome(index, outcome, shared_router),
                MoverPart::Markers => self.markers.on_outcome(index, outcome, now),
            }
        }
        if self.questions.poll(tasks) {
            self.late_joiners.poll(&self.layouts, tasks);
            self.markers.poll(tasks);
            // A client's fills have leases of their own.
            if !shared_router.policy.is_in_client {
                self.guards.poll(tasks);
            }
            self.advance_refill(&shared_router.policy, tasks);
        }
        if !self.is_paused {
            self.sweeps.advance(tasks, backends);
        }
        self.deadline = self.questions.next_poll_at;
        if self.layouts.stage != Stage::Settled {
            self.deadline = self.deadline.min(now + TICK);
            self.end_stage_if_done(shared_router, now);
        }
    }

    /// Thousands of clients must not all list the replicas, so only routers do.
    fn advance_refill<T>(&mut self, policy: &Policy, tasks: &mut Tasks<T>) {
        if policy.is_in_client {
            return;
        }
        self.refill.poll(tasks);
        let now = tasks.now;
        if self.layouts.stage == Stage::Settled
            && self.sweeps.are_done(now)
            && let Some(transfers) = self.refill.next_transfers(self.sweeps.has_given_up, tasks)
        {
            let tag = MoverTag { mover: self.number, kind: MoverPart::Sweep, index: 0 };
            self.sweeps = Sweeps::new(tag, transfers, Stage::Settled, policy, now);
        }
    }

    fn end_stage_if_done(&mut self, shared_router: &SharedRouter, now: Duration) {
        let (has_consent, epoch) = (self.questions.have_consent(), self.layouts.epoch);
        let go_to = |stage| shared_router.advance(epoch, |layouts| layouts.at(stage));
        let switch = |is_purged| shared_router.advance(epoch, |it| it.switched(is_purged));
        let is_swept = self.sweeps.are_done(now);
        match (self.layouts.stage, has_consent, self.questions.furthest_stage(&self.layouts)) {
            _ if self.late_joiners.is_bypassed => {
                tracing::warn!(
                    "another router or client has started during this move or missed it, so the keys that move will miss"
                );
                shared_router.advance(epoch, Layouts::bypassed)
            }
            _ if self.late_joiners.are_sources_bypassed => {
                tracing::warn!(
                    "another router or client has started with an earlier file of this move, so the keys that move will miss"
                );
                shared_router.advance(epoch, Layouts::without_sources)
            }
            (Stage::Checking, ..) if now >= self.began_at + CONSENT_TIME => {
                go_to(Stage::Announcing)
            }
            // Another router has done the purging.
            (
                Stage::Announcing | Stage::Purging,
                _,
                Some(Stage::Switching | Stage::Draining | Stage::Forgetting),
            ) => switch(true),
            (Stage::Announcing, true, _) | (Stage::Announcing, _, Some(Stage::Purging)) => {
                go_to(if self.layouts.is_target_serving() {
                    Stage::Switching
                } else {
                    Stage::Purging
                })
            }
            (Stage::Purging, ..) if is_swept => switch(!self.sweeps.has_given_up),
            (Stage::Switching | Stage::Draining, _, Some(Stage::Forgetting)) => {
                go_to(Stage::Forgetting)
            }
            (Stage::Switching, true, _) | (Stage::Switching, _, Some(Stage::Draining)) => {
                go_to(Stage::Draining)
            }
            (Stage::Draining, ..) if is_swept => go_to(Stage::Forgetting),
            (Stage::Forgetting, true, _) => go_to(Stage::Recording),
            (Stage::Recording, ..) if shared_router.has_recorded_history() => go_to(Stage::Settled),
            (Stage::Announcing | Stage::Switching, ..) if self.remind_at <= now => {
                self.remind_at = now + REMINDER_INTERVAL;
                tracing::warn!("the move waits for {}", self.questions.obstacle());
                return;
            }
            _ => return,
        }
        self.deadline = now;
    }
}
