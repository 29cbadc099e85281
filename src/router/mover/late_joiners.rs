//! Deals with a process that has a move's target, but not the layout that the keys move from.
//!
//! Such a *late joiner* has started during the move, or missed a whole one while it was stopped.
//! Its changes bypass the old servers, so nobody may read those any longer. Routers that read old
//! layouts therefore keep the XOR of their ids in a *notice* on the target's servers. A process
//! whose own layouts do not add up to a notice answers under another key, and holds its changes
//! back until those routers have seen that.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, Release};

use crate::protocol::upstream::RESERVED_PREFIX;
use crate::protocol::{
    Arithmetic, Command, Direction, Exptime, Reply, Request, StoreCommand, StoreMode,
};
use crate::router::layouts::{Layouts, Stage};
use crate::router::limits::NOTICE_TIME;
use crate::router::outcome::Outcome;
use crate::router::plan::{RoutePlan, ServerRef};
use crate::router::requester::MoverTag;
use crate::router::shared::SharedRouter;
use crate::router::tasks::{Parent, Purpose, Tasks};

/// The lifetime of a notice, and of an answer.
const LIFETIME_SECONDS: i64 = 2;
/// This bit of a notice's number says that its router is only asking, and reads nothing yet.
const IS_CHECKING: u64 = 1;

/// Posts this process's notice, and answers those of others.
pub struct LateJoiners {
    tag: MoverTag,
    target: Board,
    /// After a second change of the pools, a process may also start with the serving layout alone.
    serving: Option<Board>,
    /// A client's changes do not bypass anything if they go through routers.
    makes_changes: bool,
    /// How many times a server has failed to say whether it has a notice.
    failures: usize,
    /// The last notice that has made this process hold its changes back.
    answered: Option<u64>,
    /// Some process's changes do not reach the layout that this one reads.
    pub is_bypassed: bool,
    /// Some process's changes reach the serving layout, but not its sources.
    pub are_sources_bypassed: bool,
}

/// Where the notice for the processes that have one layout as their target stands.
struct Board {
    layout: u64,
    servers: Vec<ServerRef>,
    /// The XOR of the older layouts that this process reads.
    notice: Option<u64>,
}

/// Each server has this many places among the outcomes.
const SLOTS: usize = 3;
const NOTICE: usize = 0;
const ANSWER: usize = 1;
const SOURCES_ANSWER: usize = 2;

impl Board {
    fn new(plan: &Arc<RoutePlan>, read: impl Iterator<Item = u64>) -> Self {
        let layout = plan.layout.id();
        let notice = read.filter(|&id| id != layout).reduce(|sum, id| sum ^ id);
        Self { layout, servers: plan.shared_servers(), notice }
    }

    fn notice_key(&self) -> Vec<u8> {
        format!("{RESERVED_PREFIX}notice:{:016x}", self.layout).into()
    }

    fn answer_key(&self, old: u64) -> Vec<u8> {
        format!("{RESERVED_PREFIX}bypassed:{:016x}:{:016x}", self.layout, old | IS_CHECKING).into()
    }
}

impl LateJoiners {
    pub fn new(
        tag: MoverTag,
        layouts: &Layouts,
        plan: &Arc<RoutePlan>,
        shared_router: &SharedRouter,
    ) -> Self {
        let target = layouts.target().id();
        let targets_plan = plan.all().find(|plan| plan.layout.id() == target).unwrap_or(plan);
        let read = layouts.sources.iter().copied().chain([layouts.serving]);
        let late_joiners = Self {
            tag,
            target: Board::new(targets_plan, read),
            serving: (!layouts.is_target_serving())
                .then(|| Board::new(plan, layouts.sources.iter().copied())),
            makes_changes: !plan.topology().writes_through_routers(),
            failures: 0,
            answered: None,
            is_bypassed: false,
            are_sources_bypassed: false,
        };
        if late_joiners.target.servers.is_empty() || !late_joiners.makes_changes {
            shared_router.has_looked_for_moves.store(true, Release);
        }
        late_joiners
    }

    pub fn poll<T>(&self, layouts: &Layouts, tasks: &mut Tasks<T>) {
        // Unlike a get, it does not count against a server's hit rate.
        let read = Command::Arithmetic(Arithmetic::new(Direction::Increment, 0));
        let parent = |index, slot| Parent::Mover(self.tag.with_index(SLOTS * index + slot));
        let mut send = |server, request: Request, parent| {
            tasks.send(server, &request, 0, Purpose::Poll, parent)
        };
        for (index, server) in self.target.servers.iter().enumerate().filter(|_| self.makes_changes)
        {
            send(server, Request::keyed(read, &self.target.notice_key()), parent(index, NOTICE));
        }
        let serving = self.serving.iter().map(|board| (board, SOURCES_ANSWER));
        for (board, slot) in serving.chain([(&self.target, ANSWER)]) {
            let Some(notice) = board.notice else { continue };
            let number = notice & !IS_CHECKING | u64::from(layouts.stage == Stage::Checking);
            for (index, server) in board.servers.iter().enumerate() {
                send(server, set(&board.notice_key(), &number.to_string()), Parent::Nobody);
                send(server, Request::keyed(read, &board.answer_key(notice)), parent(index, slot));
            }
        }
    }

    pub fn on_outcome<T>(
        &mut self,
        index: usize,
        outcome: &Outcome,
        layouts: &Layouts,
        shared_router: &SharedRouter,
        tasks: &mut Tasks<T>,
    ) {
        let is_found = matches!(outcome.reply, Reply::Number(..));
        match index % SLOTS {
            ANSWER => return self.is_bypassed |= is_found,
            SOURCES_ANSWER => return self.are_sources_bypassed |= is_found,
            _ => {}
        }
        if let Reply::Number(number, _) = outcome.reply
            && !keeps_all(layouts, number)
        {
            let key = self.target.answer_key(number);
            tasks.send(
                &self.target.servers[index / SLOTS],
                &set(&key, "1"),
                0,
                Purpose::Poll,
                Parent::Nobody,
            );
            if number & IS_CHECKING == 0 && self.answered.replace(number) != Some(number) {
                shared_router.delay_changes(tasks.now + NOTICE_TIME);
            }
        }
        self.failures += usize::from(outcome.fault.is_some());
        let has_looked = outcome.fault.is_none() || self.failures >= self.target.servers.len();
        if has_looked && !shared_router.has_looked_for_moves.load(Relaxed) {
            shared_router.has_looked_for_moves.store(true, Release);
        }
    }
}

/// Whether the notice is that of some of these layouts.
fn keeps_all(layouts: &Layouts, notice: u64) -> bool {
    let mut sums = vec![0];
    for layout in layouts.all() {
        sums = sums.into_iter().flat_map(|sum| [sum, sum ^ layout.id()]).collect();
    }
    sums.into_iter().any(|sum| sum | IS_CHECKING == notice | IS_CHECKING)
}

fn set<'a>(key: &'a [u8], value: &'a str) -> Request<'a> {
    let store = StoreCommand::new(StoreMode::Set, 0, Exptime::new(LIFETIME_SECONDS), None);
    Request { value: value.as_bytes(), ..Request::keyed(Command::Store(store), key) }
}
