//! Hands a delete to other routers, for a server that this one cannot reach.
//!
//! A peer that cannot reach the server either spools the delete too, and so stops reading from it.
//! The message is an `append` to a reserved key, which an older router only answers with
//! `NOT_STORED`. Its value is four numbers of 64 bits and a spool's record. The numbers are the
//! sender's process id, and the server's id, seat and process. A record with the key of a write
//! intent sets that intent.

use std::array;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::intents::{is_intent_key, set_intent};
use super::job::Purpose;
use super::{Parent, State, Tasks};
use crate::protocol::{
    Command, Exptime, Invalidation, Record, Reply, Request, StoreCommand, StoreMode,
};
use crate::router::outcome::{Outcome, OwnedOutcome};
use crate::router::plan::{RoutePlan, ServerRef};
use crate::router::requester::TaskId;
use crate::router::stats::RouterCounter;
use crate::topology::{RouteId, stable_hash};

pub const RELAY_KEY: &[u8] = b"__mcrouter__.relay";
const MAX_PEERS_ASKED: usize = 4;

/// A change that its server has missed, until it has been made up for.
pub struct MissedChange {
    pub server: ServerRef,
    /// `None` once it has been delivered or spooled.
    pub invalidation: Option<Invalidation>,
    /// The number of the write that spools it.
    pub spool_write: Option<u64>,
    pub outcome: Box<OwnedOutcome>,
    /// A peer has made the delete.
    pub is_delivered: bool,
    peers: Vec<ServerRef>,
    awaited: usize,
}

impl MissedChange {
    pub fn new(server: ServerRef, invalidation: Invalidation, outcome: &Outcome) -> Self {
        let (invalidation, outcome) = (Some(invalidation), outcome.to_boxed());
        Self {
            server,
            invalidation,
            spool_write: None,
            outcome,
            is_delivered: false,
            peers: Vec::new(),
            awaited: 0,
        }
    }
}

impl<T> Tasks<T> {
    /// The task is dispatched again once the peers have answered, or at once if there are none.
    pub fn relay(
        &mut self,
        id: TaskId,
        mut missed: Box<MissedChange>,
        invalidation: &Invalidation,
        newest: &Arc<RoutePlan>,
    ) {
        if self.purpose_of(id) != Purpose::Relayed && *invalidation != Invalidation::Flush {
            missed.peers = newest.server_refs(newest.topology().home.peers.iter().copied());
            missed.peers.retain(|peer| peer.is_up() && !peer.server().is_self.load(Relaxed));
            // Some peers may share this router's fault, so the choice differs from key to key.
            let hash = stable_hash(invalidation.record().bytes);
            missed.peers.sort_by_key(|peer| peer.server().id.wrapping_mul(hash | 1));
            missed.peers.truncate(MAX_PEERS_ASKED);
        }
        let (server, seat) = (
            missed.server.server(),
            missed.server.plan.topology().seat_of(missed.server.destination),
        );
        let ids =
            [self.shared_router.policy.process_id, server.id, seat, server.process().unwrap_or(0)];
        let mut value = ids.map(u64::to_le_bytes).concat();
        invalidation.record().write(&mut value);
        let append = Command::Store(StoreCommand::new(StoreMode::Append, 0, Exptime::NEVER, None));
        let message = Request { value: &value, ..Request::keyed(append, RELAY_KEY) };
        for (slot, peer) in missed.peers.iter().enumerate() {
            self.send(peer, &message, 0, Purpose::Internal, Parent::Task { id, slot });
        }
        missed.awaited = missed.peers.len();
        self.await_peers(id, missed);
    }

    pub(super) fn on_relayed(
        &mut self,
        id: TaskId,
        mut missed: Box<MissedChange>,
        slot: usize,
        reply: Reply,
    ) {
        missed.awaited -= 1;
        match reply {
            Reply::Stored { .. } if !missed.is_delivered => {
                (missed.invalidation, missed.is_delivered) = (None, true);
                self.answers.stats.count(RouterCounter::Relayed);
            }
            Reply::Exists => missed.peers[slot].server().is_self.store(true, Relaxed),
            _ => {}
        }
        self.await_peers(id, missed);
    }

    fn await_peers(&mut self, id: TaskId, missed: Box<MissedChange>) {
        if missed.awaited == 0 {
            self.ready.push_back(id);
        }
        self.tasks[id.0].state = State::Compensating(missed);
    }

    /// Takes the state of a task that is dispatched after [`Self::relay`].
    #[inline]
    pub fn take_missed_change(&mut self, id: TaskId) -> Option<Box<MissedChange>> {
        let state = &mut self.tasks[id.0].state;
        if !matches!(state, State::Compensating(_)) {
            return None;
        }
        if let State::Compensating(missed) = std::mem::take(state) { Some(missed) } else { None }
    }

    /// Acts on another router's message. `STORED` says that the server has made the delete.
    #[cold]
    pub fn start_relayed(&mut self, plan: &Arc<RoutePlan>, ticket: T, message: &Request) {
        let (server, is_same_server, invalidation) = match self.read_relayed(plan, message.value) {
            Ok(relayed) => relayed,
            Err(reply) => return self.answers.give(ticket, message, &reply),
        };
        let job = self.add_job(plan, Some(ticket), 0, message, 0);
        let id = self.add_task(job, RouteId(0), message.command, Parent::Client);
        self.tasks[id.0].state = State::Relaying { is_same_server };
        let (mut request, mut purpose) = (invalidation.request(), Purpose::Relayed);
        if is_intent_key(request.key) {
            (request, purpose) = (set_intent(request.key), Purpose::Internal);
        }
        self.shared_router.change_counts.note_change(request.key);
        self.send(&server, &request, 0, purpose, Parent::Task { id, slot: 0 });
    }

    pub(super) fn finish_relayed(&mut self, id: TaskId, is_same_server: bool, outcome: &Outcome) {
        let is_made =
            is_same_server && matches!(outcome.reply, Reply::Deleted | Reply::NotFound | Reply::Ok);
        let stored = Reply::Stored { cas: 0, value_bytes: 0 };
        let reply = if is_made && outcome.fault.is_none() { stored } else { Reply::NotStored };
        self.finish(id, &Outcome { reply, fault: None });
    }

    /// A router takes only deletes that a client could ask for, on the servers of its own file.
    /// That file may have another address in the sender's seat, so this also returns whether the
    /// server is surely the same.
    fn read_relayed(
        &self,
        plan: &Arc<RoutePlan>,
        value: &[u8],
    ) -> Result<(ServerRef, bool, Invalidation), Reply<'static>> {
        let (numbers, mut rest) = value.split_first_chunk::<32>().ok_or(Reply::NotStored)?;
        let [sender, id, seat, process] =
            array::from_fn(|it| u64::from_le_bytes(numbers.as_chunks().0[it]));
        if sender == self.shared_router.policy.process_id {
            return Err(Reply::Exists);
        }
        let invalidation =
            Record::read(&mut rest).ok().flatten().and_then(|record| record.invalidation().ok());
        let invalidation = invalidation.filter(|invalidation| match invalidation {
            Invalidation::Key { .. } => true,
            Invalidation::Prefix { .. } => self.shared_router.policy.allows_prefix_deletes,
            Invalidation::Flush => false,
        });
        let by_id =
            plan.all().find_map(|it| it.server_refs(it.topology().server_with_id(id)).pop());
        let server_ref =
            by_id.or_else(|| plan.server_refs(plan.topology().server_in_seat(seat)).pop());
        let (server_ref, invalidation) = server_ref.zip(invalidation).ok_or(Reply::NotStored)?;
        let is_same =
            server_ref.server().id == id || server_ref.server().process() == Some(process);
        Ok((server_ref, is_same, invalidation))
    }
}
