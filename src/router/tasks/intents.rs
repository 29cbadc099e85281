//! Stops copies from a server whose item a change is about to outdate.
//!
//! A copy is safe if every change reaches its source before its target. Two kinds go against that:
//! a primary replica's refill from a follower, and copies in both directions while a move is
//! undone. So a change first raises a *write intent* on the servers that it reaches last, and
//! lowers it after its delete there. An intent is a reserved key that counts such changes, and
//! expires if one never ends.

use super::job::Purpose;
use super::{Parent, State, Tasks};
use crate::protocol::upstream::RESERVED_PREFIX;
use crate::protocol::{
    Arithmetic, Command, Direction, Exptime, Reply, Request, StoreCommand, StoreMode,
};
use crate::router::outcome::Outcome;
use crate::router::plan::ServerRef;
use crate::router::requester::TaskId;
use crate::topology::stable_hash;

/// A change ends well within this.
const LIFETIME_SECONDS: i64 = 5;
const WORD: &str = "changing:";

/// The servers on which one change has raised its intent.
#[derive(Default)]
pub struct Intents(Vec<ServerRef>);

impl Intents {
    pub fn note(&mut self, server: &ServerRef, outcome: &Outcome) {
        if matches!(outcome.reply, Reply::Number(..)) {
            self.0.push(server.clone());
        }
    }
}

/// The reserved key of this key's intent. An empty key stands for all.
pub fn intent_key(key: &[u8]) -> Vec<u8> {
    format!("{RESERVED_PREFIX}{WORD}{:016x}", stable_hash(key)).into()
}

pub fn is_intent_key(key: &[u8]) -> bool {
    let rest = key.strip_prefix(RESERVED_PREFIX.as_bytes());
    rest.is_some_and(|rest| rest.starts_with(WORD.as_bytes()))
}

/// Whether a get of an intent's key shows that no change is under way.
pub fn is_lowered(outcome: &Outcome) -> bool {
    match outcome.reply {
        Reply::Hit(hit) => hit.value.trim_ascii_end() == b"0",
        reply => reply == Reply::Miss && outcome.fault.is_none(),
    }
}

/// Sets an intent too high to be lowered, so that it stands until it expires.
pub fn set_intent(intent: &[u8]) -> Request<'_> {
    Request { value: b"1000000000", ..Request::keyed(store(StoreMode::Set), intent) }
}

fn store(mode: StoreMode) -> Command {
    Command::Store(StoreCommand::new(mode, 0, Exptime::new(LIFETIME_SECONDS), None))
}

impl<T> Tasks<T> {
    /// Raises the intent for this task's key. The task gets an outcome from each server, in the
    /// slot of that server's index.
    pub(super) fn raise_intents(&mut self, id: TaskId, servers: &[ServerRef]) {
        let intent = intent_key(self.jobs[self.tasks[id.0].job.0].key());
        let prolong = Request::keyed(Command::Touch(Exptime::new(LIFETIME_SECONDS)), &intent);
        let create = Request { value: b"0", ..Request::keyed(store(StoreMode::Add), &intent) };
        let raise =
            Request::keyed(Command::Arithmetic(Arithmetic::new(Direction::Increment, 1)), &intent);
        for (slot, server) in servers.iter().enumerate() {
            self.send(server, &prolong, 0, Purpose::Internal, Parent::Nobody);
            self.send(server, &create, 0, Purpose::Internal, Parent::Nobody);
            self.send(server, &raise, 0, Purpose::Intent, Parent::Task { id, slot });
        }
    }

    /// Sets the intent on a server where the task has failed to raise it.
    pub fn set_missed_intent(&mut self, id: TaskId, server: &ServerRef) {
        let intent = self.jobs[self.tasks[id.0].job.0].key().to_vec();
        self.tasks[id.0].state = State::Relaying { is_same_server: false };
        self.send(server, &set_intent(&intent), 0, Purpose::Internal, Parent::Task { id, slot: 0 });
    }

    /// Call this only once the deletes have been answered, since a server may apply the writes of
    /// different keys in either order. Returns how many outcomes `parent` will get.
    pub(super) fn lower_intents(
        &mut self,
        id: TaskId,
        intents: &mut Intents,
        parent: Parent,
    ) -> usize {
        let (intent, count) =
            (intent_key(self.jobs[self.tasks[id.0].job.0].key()), intents.0.len());
        let lower =
            Request::keyed(Command::Arithmetic(Arithmetic::new(Direction::Decrement, 1)), &intent);
        for server in intents.0.drain(..) {
            self.send(&server, &lower, 0, Purpose::Internal, parent);
        }
        count
    }
}
