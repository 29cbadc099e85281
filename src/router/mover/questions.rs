//! How a router learns that all others are ready for its next stage, without knowing who they are.
//!
//! Each layout has a reserved key on each of its servers. A router stores its question there. Every
//! router that keeps the layout polls the key, and objects by deleting it. A question that stays for
//! several polls has everyone's consent. An eviction or a restart only looks like an objection.
//! A router that is not moving objects to everything, so its poll is a touch that expires the key.

use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::protocol::upstream::RESERVED_PREFIX;
use crate::protocol::{Command, Exptime, Reply, Request, StoreCommand, StoreMode};
use crate::router::layouts::{Layouts, Stage};
use crate::router::limits::{CONSENT_TIME, MOVE_POLL_INTERVAL};
use crate::router::outcome::Outcome;
use crate::router::plan::{RoutePlan, ServerRef};
use crate::router::requester::MoverTag;
use crate::router::tasks::{Parent, Purpose, Tasks};
use crate::topology::Fault;

/// The lifetime of a question. Its askers keep it alive.
const LIFETIME_SECONDS: i64 = 3;

/// Routers of different releases exchange this, so a variant keeps its name and meaning.
/// Each is about the layout under whose key it stands, and names another layout by its id.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
enum Question {
    /// Does everyone have that target?
    Joins(u64),
    /// Has everyone stopped serving by this layout? The asker serves by that one.
    Left(u64),
    /// Has everyone stopped reading through to it, too?
    Forgot { target: u64, is_drained: bool },
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
struct Posting {
    question: Question,
    /// Tells a question that has stayed from one that was deleted and asked again.
    nonce: u64,
    /// The asker knows of no old copy on the servers of its target.
    is_purged: bool,
}

/// One layout's key on one of its servers.
struct PolledKey {
    server: ServerRef,
    layout: u64,
    /// `None` if this router only answers here.
    question: Option<Question>,
    step: Option<Step>,
    /// This router's question, and since when it is known to have stood.
    standing: Option<(Posting, Duration)>,
    consents: bool,
    /// The latest stage that another router with the same target has shown here. It is `Draining` if
    /// that router has come further without draining this layout.
    seen: Option<Stage>,
    /// The first and the latest time in a row that the server has not answered.
    silence: Option<(Duration, Duration)>,
    /// The server does not store the question, as a full one with `-M` does not. Other routers then
    /// have nothing to object to there.
    refuses_question: bool,
}

#[derive(Clone, Copy)]
enum Step {
    Reading,
    Objecting,
    /// The question is being stored, or kept alive.
    Asking(Posting),
}

/// Asks this router's question in one stage, and objects to those of others.
pub struct Questions {
    tag: MoverTag,
    polled_keys: Vec<PolledKey>,
    is_settled: bool,
    is_purged: bool,
    nonce: u64,
    pub next_poll_at: Duration,
}

impl Question {
    /// What a router in this stage asks about the layout.
    fn of(layouts: &Layouts, layout: u64) -> Option<Self> {
        let target = layouts.target().id();
        match layouts.stage {
            _ if layout == target => None,
            Stage::Announcing => Some(Self::Joins(target)),
            Stage::Switching => Some(Self::Left(target)),
            Stage::Forgetting => {
                Some(Self::Forgot { target, is_drained: layouts.drained.contains(&layout) })
            }
            _ => None,
        }
    }

    fn is_opposed_by(self, layouts: &Layouts, layout: u64) -> bool {
        let target = layouts.target().id();
        match self {
            Self::Joins(other) => other != target,
            Self::Left(_) => layouts.serving == layout || target == layout,
            Self::Forgot { .. } => {
                [layouts.serving, target].contains(&layout) || layouts.sources.contains(&layout)
            }
        }
    }

    /// The asker's target, and how far the move to it has come.
    fn progress(self) -> (u64, Stage) {
        match self {
            Self::Joins(target) => (target, Stage::Announcing),
            Self::Left(target) => (target, Stage::Switching),
            Self::Forgot { target, is_drained: false } => (target, Stage::Draining),
            Self::Forgot { target, is_drained: true } => (target, Stage::Forgetting),
        }
    }

    /// Whether consent to it is consent to the other.
    fn implies(self, other: Self) -> bool {
        match (self, other) {
            (Self::Forgot { .. }, Self::Forgot { .. } | Self::Left(_)) => true,
            (Self::Left(_), Self::Left(_)) => true,
            _ => self == other,
        }
    }

    fn supersedes(self, other: Self) -> bool {
        let (own, other) = (self.progress(), other.progress());
        own.0 == other.0 && own.1 > other.1
    }
}

impl Questions {
    pub fn new(
        tag: MoverTag,
        layouts: &Layouts,
        plan: &Arc<RoutePlan>,
        process_id: u64,
        now: Duration,
    ) -> Self {
        let mut polled_keys = Vec::new();
        for plan in plan.all() {
            let layout = plan.layout.id();
            polled_keys.extend(plan.shared_servers().into_iter().map(|server| {
                let question = Question::of(layouts, layout);
                let (step, standing, consents, silence, refuses_question) = Default::default();
                PolledKey {
                    server,
                    layout,
                    question,
                    step,
                    standing,
                    consents,
                    seen: None,
                    silence,
                    refuses_question,
                }
            }));
        }
        Self {
            tag,
            polled_keys,
            is_settled: layouts.stage == Stage::Settled,
            is_purged: layouts.is_purged,
            nonce: process_id ^ now.as_nanos() as u64,
            next_poll_at: now,
        }
    }

    /// Polls each key if that is due, and returns whether it was.
    pub fn poll<T>(&mut self, tasks: &mut Tasks<T>) -> bool {
        if tasks.now < self.next_poll_at {
            return false;
        }
        self.next_poll_at = tasks.now + MOVE_POLL_INTERVAL;
        for index in 0..self.polled_keys.len() {
            match (self.polled_keys[index].step, self.is_settled) {
                (Some(_), _) => {}
                (None, true) => {
                    self.send(index, Step::Objecting, Command::Touch(Exptime::new(-1)), tasks)
                }
                (None, false) => self.send(index, Step::Reading, Command::GET, tasks),
            }
        }
        true
    }

    pub fn on_outcome<T>(
        &mut self,
        index: usize,
        outcome: &Outcome,
        layouts: &Layouts,
        tasks: &mut Tasks<T>,
    ) {
        let polled_key = &mut self.polled_keys[index];
        let Some(step) = polled_key.step.take() else { return };
        let is_refused = matches!(outcome.reply, Reply::Error(_) | Reply::Failed(_));
        let has_failed = outcome.fault.is_some() || is_refused;
        let is_unreachable = outcome.fault.is_some_and(|fault| fault != Fault::Remote);
        let since = polled_key.silence.map_or(tasks.now, |(since, _)| since);
        polled_key.silence = is_unreachable.then_some((since, tasks.now));
        if matches!(step, Step::Asking(_)) {
            polled_key.refuses_question = is_refused && !is_unreachable;
        }
        match (step, outcome.reply) {
            _ if has_failed => polled_key.standing = None,
            (Step::Reading, Reply::Hit(hit)) => {
                self.on_read(index, serde_json::from_slice(hit.value).ok(), layouts, tasks);
            }
            (Step::Reading | Step::Objecting, _) => {
                polled_key.standing = None;
                self.ask(index, StoreMode::Add, tasks);
            }
            (Step::Asking(posting), Reply::Stored { .. } | Reply::Touched(_)) => {
                polled_key.standing.get_or_insert((posting, tasks.now));
            }
            (Step::Asking(_), _) => {}
        }
    }

    pub fn have_consent(&self) -> bool {
        let has_consent_in =
            |layout| self.polled_keys.iter().any(|it| it.layout == layout && it.consents);
        self.polled_keys.iter().filter(|polled_key| polled_key.question.is_some()).all(
            |polled_key| {
                // A server that does not answer has nothing to tell.
                polled_key.consents
                    || polled_key
                        .silence
                        .is_some_and(|(since, until)| until >= since + CONSENT_TIME)
                    || (polled_key.refuses_question && has_consent_in(polled_key.layout))
            },
        )
    }

    /// How far another router has moved the keys of all the old layouts that this one reads.
    pub fn furthest_stage(&self, layouts: &Layouts) -> Option<Stage> {
        let seen = |layout: &u64| {
            self.polled_keys.iter().filter(|it| it.layout == *layout).filter_map(|it| it.seen).max()
        };
        if layouts.serving == layouts.target().id() {
            layouts.sources.iter().map(seen).min()?
        } else {
            seen(&layouts.serving)
        }
    }

    /// Why there is no consent yet.
    pub fn obstacle(&self) -> String {
        match self.polled_keys.iter().find(|polled_key| polled_key.refuses_question) {
            Some(full) => format!("room for one small item on {}", full.server.server().address),
            None => "a router or client that has other servers in its file".into(),
        }
    }

    /// `found` is `None` if it cannot be understood.
    fn on_read<T>(
        &mut self,
        index: usize,
        found: Option<Posting>,
        layouts: &Layouts,
        tasks: &mut Tasks<T>,
    ) {
        let polled_key = &mut self.polled_keys[index];
        polled_key.standing.take_if(|(posting, _)| Some(*posting) != found);
        if let Some((target, stage)) = found.map(|found| found.question.progress())
            && target == layouts.target().id()
        {
            let needs_purge =
                layouts.stage <= Stage::Purging && found.is_some_and(|it| !it.is_purged);
            let stage = if needs_purge { stage.min(Stage::Purging) } else { stage };
            polled_key.seen = polled_key.seen.max(Some(stage));
            // That router has had the consent which this one asks for.
            polled_key.consents |= layouts.stage == Stage::Switching
                && layouts.sources.contains(&polled_key.layout)
                && stage > Stage::Switching;
        }
        let Some(found) = found.filter(|it| !it.question.is_opposed_by(layouts, polled_key.layout))
        else {
            return self.send(index, Step::Objecting, Command::delete(0), tasks);
        };
        match polled_key.question {
            Some(own) if found.question.implies(own) => {
                polled_key.consents |=
                    polled_key.standing.is_some_and(|(_, since)| tasks.now >= since + CONSENT_TIME);
                if !polled_key.consents {
                    let touch = Command::Touch(Exptime::new(LIFETIME_SECONDS));
                    self.send(index, Step::Asking(found), touch, tasks);
                }
            }
            Some(own) if own.supersedes(found.question) => self.ask(index, StoreMode::Set, tasks),
            _ => {}
        }
    }

    fn ask<T>(&mut self, index: usize, mode: StoreMode, tasks: &mut Tasks<T>) {
        let polled_key = &self.polled_keys[index];
        if let Some(question) = polled_key.question.filter(|_| !polled_key.consents) {
            self.nonce = self.nonce.wrapping_add(1);
            let store = StoreCommand::new(mode, 0, Exptime::new(LIFETIME_SECONDS), None);
            let step =
                Step::Asking(Posting { question, nonce: self.nonce, is_purged: self.is_purged });
            self.send(index, step, Command::Store(store), tasks);
        }
    }

    fn send<T>(&mut self, index: usize, step: Step, command: Command, tasks: &mut Tasks<T>) {
        let polled_key = &mut self.polled_keys[index];
        polled_key.step = Some(step);
        let key = format!("{RESERVED_PREFIX}move:{:016x}", polled_key.layout);
        let value = match (step, command) {
            (Step::Asking(posting), Command::Store(_)) => {
                serde_json::to_vec(&posting).unwrap_or_default()
            }
            _ => Vec::new(),
        };
        let request = Request { value: &value, ..Request::keyed(command, key.as_bytes()) };
        let parent = Parent::Mover(self.tag.with_index(index));
        tasks.send(&polled_key.server, &request, 0, Purpose::Poll, parent);
    }
}
