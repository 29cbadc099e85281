//! A cache's sessions: a read is answered on this core, and a change goes to its key's owner.

use std::net::SocketAddr;

use super::output::FREE_OUTPUT_BYTES;
use super::{Dispatch, Pause, Session};
use crate::base::sabotage::Safeguard;
use crate::protocol::{Command, Failure, Fetch, Form, Request, StoreCommand};
use crate::server::engine::context::Engine;
use crate::server::engine::executor::Read;
use crate::server::engine::guards::Guards;
use crate::server::engine::replies::Blocks;
use crate::server::engine::snapshot::SessionSnapshot;
use crate::server::mailbox::{
    Answer, Call, Caller, ClientId, CoreId, Guard, NotYet, ReplyTo, ShardOwner,
};
use crate::server::observe::Counter;
use crate::store::{Key, KeyHash, PAGE_BYTES, Probe, Token};

/// The [`Dispatch`] that answers from this process's store.
pub struct Cache;

impl Dispatch for Cache {
    type State = ();
    type Lease = Token;

    const MAX_PENDING: usize = 128;
    const READS_STORE: bool = true;

    fn new_state(&self, _: ClientId, _: Option<SocketAddr>) {}

    #[inline(always)]
    fn answer_run(
        session: &mut Session<Self>,
        requests: &[Request],
        probes: &mut &[Probe<'static>],
        turn_end: usize,
        engine: &mut Engine,
    ) -> usize {
        match requests {
            [Request { command: Command::Get(_), .. }, ..] => {
                session.answer_hits(requests, probes, turn_end, engine)
            }
            _ => 0,
        }
    }

    #[inline(always)]
    fn keyed(
        &mut self,
        session: &mut Session<Self>,
        request: &Request,
        key: Key,
        engine: &mut Engine,
    ) -> Result<(), Pause> {
        session.dispatch_keyed(request, key, engine)
    }

    #[inline(never)]
    fn bulk_delete(
        &mut self,
        session: &mut Session<Self>,
        request: &Request,
        engine: &mut Engine,
    ) -> Result<(), Pause> {
        match (request.command, session.forbidden_by_flag(request, engine)) {
            (Command::FlushPool, _) => session.refuse(request, Failure::UnknownCommand, engine),
            (_, Some(failure)) => session.refuse(request, failure, engine),
            (_, None) => session.broadcast(request, engine),
        }
    }

    #[inline]
    fn end_get(
        &mut self,
        session: &mut Session<Self>,
        request: &Request,
        engine: &mut Engine,
    ) -> Result<(), Pause> {
        session.answer_here(request, engine)
    }

    #[inline]
    fn on_answer(session: &mut Session<Self>, answer: &Answer, engine: &mut Engine) {
        session.update_guard(answer.hash, answer.guard, engine);
    }

    fn guards_in(snapshot: &mut SessionSnapshot) -> &mut Option<Box<Guards<Token>>> {
        &mut snapshot.guards
    }
}

impl Session<Cache> {
    #[inline(always)]
    fn dispatch_keyed(
        &mut self,
        request: &Request,
        key: Key,
        engine: &mut Engine,
    ) -> Result<(), Pause> {
        let is_guarded = engine.executor.key_rules.guards(key.bytes) && self.may_guard;
        let is_read = request.command.is_read();
        if (is_read || is_guarded)
            && self.replies.blocks_key(key.hash)
            && !Safeguard::ReadYourWrites.is_off()
        {
            return Err(Pause::AwaitingOwner);
        }
        let guard = match request.command {
            _ if is_read && is_guarded => Guard::Ready,
            _ if is_read => Guard::Off,
            Command::Store(store @ StoreCommand { guard: Some(token), .. })
                if store.may_be_fill() =>
            {
                Guard::Holding(Token(token.get()))
            }
            // Only a router sends this. Many clients share its connection, so a set there cannot be
            // paired with a miss, and the router holds the leases from now on.
            Command::Guard { .. } => {
                engine.guard_budget.misses -= self.unfilled_misses();
                (self.may_guard, self.guards) = (false, None);
                Guard::Off
            }
            _ if is_guarded => self.guard_of(key.hash, engine),
            _ => Guard::Off,
        };
        let call = Call { request, key, caller: Caller { descriptor: self.descriptor, guard } };
        match request.command {
            _ if !is_read => self.hand_to_owner(&call, 0, engine),
            _ if !self.is_peer_gone => self.read(&call, engine),
            Command::Get(Fetch { touch: Some(exptime), .. }) => {
                let request =
                    &Request::keyed(Command::Touch(exptime), key.bytes).in_form(Form::UNANSWERED);
                self.hand_to_owner(&Call { request, ..call }, 0, engine)
            }
            _ => Ok(()),
        }
    }

    #[inline(always)]
    fn read(&mut self, call: &Call, engine: &mut Engine) -> Result<(), Pause> {
        let room = self.output_claim.allowance().saturating_sub(self.output_bytes());
        self.read_within(room.clamp(FREE_OUTPUT_BYTES, PAGE_BYTES), call, engine)
    }

    /// An item that is longer than a page, or for which the session had no room.
    #[inline(never)]
    fn read_large(&mut self, bytes: usize, call: &Call, engine: &mut Engine) -> Result<(), Pause> {
        self.claim_reply(bytes, engine)?;
        // A pinned reply has to leave in this turn.
        if self.reply_to.is_connection()
            && !self.is_sending()
            && let Some(out) = self.replies.unblocked(&mut engine.buffers)
            && engine.executor.answer_pinned_hit(call, bytes, out)
        {
            return Ok(());
        }
        self.read_within(bytes, call, engine)
    }

    #[inline(always)]
    fn read_within(&mut self, room: usize, call: &Call, engine: &mut Engine) -> Result<(), Pause> {
        let (executor, key) = (&mut engine.executor, call.key);
        executor.reader.limit_copies(room);
        // Each datagram is a session of its own, and should not overtake an earlier one's write.
        let read = match self.reply_to {
            _ if executor.key_rules.must_miss(key.bytes) => {
                Read::Answered(executor.miss_for_lag(call, self.replies.tail(&mut engine.buffers)))
            }
            ReplyTo::Client(ClientId::Datagram(_))
                if engine.outboxes.may_carry_datagram_write(key.hash) =>
            {
                Read::NeedsOwner { value_bytes: engine.settings.item_limit.bytes as usize }
            }
            _ => executor.read(call, self.replies.tail(&mut engine.buffers)),
        };
        match read {
            Read::Answered(guard) => self.update_guard(key.hash, guard, engine),
            Read::FoundExpired(guard) => {
                match CoreId::owner_of(key.hash, engine.store) {
                    owner if owner == engine.id => executor.reap(key),
                    owner => engine.outboxes.suggest_reaping(owner, key),
                }
                self.update_guard(key.hash, guard, engine);
            }
            Read::OnFlash { value_bytes } => {
                self.claim_reply(value_bytes, engine)?;
                self.hand_to_owner(call, value_bytes, engine)?;
            }
            Read::NeedsOwner { value_bytes } => {
                match executor.reader.skipped_bytes() {
                    Some(bytes) if bytes > room => return self.read_large(bytes, call, engine),
                    bytes => self.hand_to_owner(call, bytes.unwrap_or(value_bytes), engine)?,
                }
                engine.counters.count(Counter::GetsByOwner);
            }
        }
        Ok(())
    }

    #[inline]
    fn hand_to_owner(
        &mut self,
        call: &Call,
        reply_bytes: usize,
        engine: &mut Engine,
    ) -> Result<(), Pause> {
        let hash = call.key.hash;
        let owner = CoreId::owner_of(hash, engine.store);
        if owner == engine.id && !(engine.store.has_flash() && self.may_await_flash(call, engine)) {
            let outcome = engine.executor.execute(call, self.replies.tail(&mut engine.buffers));
            self.update_guard(hash, outcome.map_err(|NotYet| Pause::AwaitingMemory)?, engine);
        } else if engine.outboxes.has_room(owner) {
            let ticket = self.ticket(Blocks::Key(hash), reply_bytes, engine);
            let value = engine.shared_input.share(call.request.value);
            engine.outboxes.forward(owner, ticket, call, value);
        } else {
            return Err(Pause::OutboxFull(owner));
        }
        Ok(())
    }

    /// Such a call goes by mail even to this core, whose inbox can defer it and keep its key's order.
    #[inline(never)]
    fn may_await_flash(&self, call: &Call, engine: &mut Engine) -> bool {
        let hash = call.key.hash;
        self.replies.blocks_key(hash)
            || (self.reply_to.is_datagram() && engine.outboxes.may_carry_datagram_write(hash))
            || engine.executor.needs_flash(call)
    }

    fn guard_of(&self, hash: KeyHash, engine: &Engine) -> Guard {
        match &self.guards {
            Some(guards) if let Some(&token) = guards.lease_of(hash) => Guard::Holding(token),
            Some(guards) if guards.is_in_doubt(engine.executor.moment()) => Guard::VOID,
            _ => Guard::Ready,
        }
    }

    #[inline]
    fn update_guard(&mut self, hash: KeyHash, guard: Guard, engine: &mut Engine) {
        let Engine { guard_budget, executor, .. } = engine;
        match (guard, &mut self.guards) {
            (Guard::Ready, Some(guards)) => drop(guards.remove(hash, guard_budget)),
            (Guard::Holding(token), guards) if self.may_guard => {
                guards.get_or_insert_default().insert(hash, token, guard_budget, executor.moment());
            }
            _ => {}
        }
    }
}
