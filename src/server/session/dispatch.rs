//! Where each request goes: answered here, sent to its key's owner, or to all cores.

use super::{Context, Pause, Session};
use crate::io::BufferPool;
use crate::protocol::{
    Command, Dump, Failure, Fetch, Form, MAX_KEY_BYTES, Reply, Request, StoreCommand, Topics,
    encode,
};
use crate::server::counters::Counter;
use crate::server::dump::Walk;
use crate::server::executor::{Call, Caller, Guard, NotYet, Read};
use crate::server::mail::{Client, Ticket};
use crate::server::replies::{Gap, Holds};
use crate::store::{Key, KeyHash, Token};

impl Session {
    /// Acts on a request or forwards it. After a pause it can be called again
    /// with the same request.
    #[inline]
    pub(super) fn dispatch(
        &mut self,
        request: &Request,
        hash: KeyHash,
        turn_end: usize,
        context: &mut Context,
    ) -> Result<(), Pause> {
        self.admit(turn_end, context)?;
        context.executor.charge(0);
        if request.key.is_empty() {
            return match request.command {
                _ if self.may_end_in_error(request, context) => {
                    self.end_get(request, context);
                    Ok(())
                }
                Command::EndOfGet => self.answer_here(request, context),
                _ => self.dispatch_keyless(request, turn_end, context),
            };
        }
        if request.has_encoded_key() {
            return self.dispatch_encoded(request, context);
        }
        self.dispatch_keyed(request, Key { bytes: request.key, hash }, context)
    }

    #[inline]
    fn admit(&self, turn_end: usize, context: &Context) -> Result<(), Pause> {
        if self.output_bytes() >= self.max_output_bytes {
            Err(Pause::OutputFull)
        } else if self.replies.is_held_up() {
            Err(Pause::AwaitingOwner)
        } else if context.executor.work() >= turn_end {
            context.executor.counters.count(Counter::Yields);
            Err(Pause::TurnUsed)
        } else {
            Ok(())
        }
    }

    #[inline(never)]
    fn dispatch_encoded(&mut self, request: &Request, context: &mut Context) -> Result<(), Pause> {
        let mut room = [0; MAX_KEY_BYTES];
        let request = request.decoded(&mut room);
        self.dispatch_keyed(&request, context.executor.shared.store.key(request.key), context)
    }

    #[inline(always)]
    fn dispatch_keyed(
        &mut self,
        request: &Request,
        key: Key,
        context: &mut Context,
    ) -> Result<(), Pause> {
        if self.forwarding.is_some() {
            return self.forward(request, context);
        }
        let is_guarded = context.executor.key_rules.guards(key.bytes) && self.may_guard;
        let is_read = request.command.returns_value();
        if (is_read || is_guarded) && self.replies.holds_key(key.hash) {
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
            // Only a router asks, whose clients share this connection.
            Command::Guard { .. } => {
                context.guard_budget.misses -= self.unfilled_misses();
                (self.may_guard, self.guards, self.routed_guards) = (false, None, None);
                Guard::Off
            }
            _ if is_guarded => self.guard_of(key.hash, context),
            _ => Guard::Off,
        };
        let call = Call { request, key, caller: Caller { descriptor: self.descriptor, guard } };
        match request.command {
            _ if !is_read => self.hand_to_owner(&call, 0, context),
            _ if !self.unheard => self.read(&call, context),
            Command::Get(Fetch { touch: Some(exptime), .. }) => {
                let request =
                    &Request::keyed(Command::Touch(exptime), key.bytes).in_form(Form::UNANSWERED);
                self.hand_to_owner(&Call { request, ..call }, 0, context)
            }
            _ => Ok(()),
        }
    }

    #[inline(always)]
    fn read(&mut self, call: &Call, context: &mut Context) -> Result<(), Pause> {
        let (executor, key) = (&mut context.executor, call.key);
        // Each datagram is a session of its own, and should not overtake an earlier one's write.
        let read = match self.client {
            _ if executor.key_rules.must_miss(key.bytes) => {
                Read::Answered(executor.miss_for_lag(call, self.replies.tail(&mut context.buffers)))
            }
            Client::Datagram(_) if context.outboxes.may_carry_datagram_write(key.hash) => {
                Read::NeedsOwner { value_bytes: executor.shared.settings.item_limit.bytes as usize }
            }
            _ => executor.read(call, self.replies.tail(&mut context.buffers)),
        };
        match read {
            Read::Answered(guard) => self.update_guard(key.hash, guard, context),
            Read::Dead(guard) => {
                match executor.shared.store.shard_of(key.hash) {
                    owner if owner == executor.id => drop(executor.shard.peek(key, executor.now())),
                    owner => context.outboxes.suggest_reaping(owner, key),
                }
                self.update_guard(key.hash, guard, context);
            }
            Read::NeedsOwner { value_bytes } => {
                self.hand_to_owner(call, value_bytes, context)?;
                context.executor.counters.count(Counter::GetsByOwner);
            }
        }
        Ok(())
    }

    #[inline]
    fn hand_to_owner(
        &mut self,
        call: &Call,
        reply_bytes: usize,
        context: &mut Context,
    ) -> Result<(), Pause> {
        let (executor, hash) = (&mut context.executor, call.key.hash);
        let owner = executor.shared.store.shard_of(hash);
        if owner == executor.id {
            let outcome = executor.execute(call, self.replies.tail(&mut context.buffers));
            self.update_guard(hash, outcome.map_err(|NotYet| Pause::AwaitingMemory)?, context);
        } else if context.outboxes.has_room(owner) {
            let ticket = self.ticket(Holds::Key(hash), reply_bytes, &mut context.gap_lists);
            context.outboxes.forward(owner, ticket, call);
        } else {
            return Err(Pause::OutboxFull(owner));
        }
        Ok(())
    }

    #[inline(never)]
    fn dispatch_keyless(
        &mut self,
        request: &Request,
        turn_end: usize,
        context: &mut Context,
    ) -> Result<(), Pause> {
        let forbidding = context.executor.shared.settings.allows.forbidding(&request.command);
        let router = context.router.as_ref().filter(|_| self.forwarding.is_some());
        let forbidding = match (request.command, router) {
            (Command::FlushPool, None) => Some(Failure::UnknownCommand),
            _ if self.is_pipeline => None,
            (Command::FlushAll(_), Some(router)) if !router.allows_flush() => {
                Some(Failure::FlushNotRouted)
            }
            _ => forbidding,
        };
        if let Some(failure) = forbidding {
            return self.refuse(request, failure, context);
        }
        match request.command {
            // Earlier requests may still be on their way to a second server.
            Command::FlushAll(_) | Command::DeletePrefix | Command::FlushPool
                if self.forwarding.is_some() =>
            {
                if self.replies.has_gaps() {
                    Err(Pause::AwaitingOwner)
                } else {
                    self.forward(request, context)
                }
            }
            Command::FlushAll(_) | Command::DeletePrefix | Command::Crawl => {
                self.broadcast(request, context)
            }
            Command::Noop | Command::Version | Command::Fail(_) => {
                self.answer_here(request, context)
            }
            // The others report on earlier writes, or end the conversation.
            _ if self.replies.has_gaps() => Err(Pause::AwaitingOwner),
            Command::Dump(dump) => self.dump(request, dump, turn_end, context),
            Command::Watch(topics) => self.watch(request, topics, context),
            Command::RefreshCertificates => self.refresh_certificates(request, context),
            Command::Quit => self.answer_here(request, context).and(Err(Pause::Finished)),
            Command::Abandon(reason) => {
                tracing::debug!("closing a connection: {reason}");
                Err(Pause::Finished)
            }
            _ => self.answer_here(request, context),
        }
    }

    /// Runs on every shard, and is answered once all have done it. It may
    /// overfill a batch, but only by one request for each client.
    fn broadcast(&mut self, request: &Request, context: &mut Context) -> Result<(), Pause> {
        let unanswered = request.in_form(Form::UNANSWERED);
        self.answer_here(&unanswered, context)?;
        let executor = &context.executor;
        match request.command {
            Command::FlushAll(_) => executor.counters.count(Counter::Flushes),
            Command::DeletePrefix => executor.counters.count(Counter::PrefixDeletes),
            _ => {}
        }
        for owner in executor.shared.store.shard_ids().filter(|&owner| owner != executor.id) {
            let ticket = self.ticket(Holds::Everything, 0, &mut context.gap_lists);
            context.outboxes.forward(owner, ticket, &self.keyless(&unanswered));
        }
        encode(request, &Reply::Ok, self.replies.tail(&mut context.buffers));
        Ok(())
    }

    fn dump(
        &mut self,
        request: &Request,
        dump: Dump,
        turn_end: usize,
        context: &mut Context,
    ) -> Result<(), Pause> {
        if self.walk.is_none() {
            let out = self.replies.tail(&mut context.buffers);
            self.walk = Some(Box::new(Walk::start(dump, request, &context.executor, out)));
        }
        while let Some(walk) = self.walk.as_mut().filter(|_| !self.unheard)
            && walk.step(
                dump,
                request,
                &mut context.executor,
                self.replies.tail(&mut context.buffers),
            )
        {
            self.admit(turn_end, context)?;
        }
        self.walk = None;
        Ok(())
    }

    fn watch(
        &mut self,
        request: &Request,
        topics: Topics,
        context: &mut Context,
    ) -> Result<(), Pause> {
        if matches!(self.client, Client::Datagram(_)) {
            return self.refuse(request, Failure::UnknownCommand, context);
        }
        self.subscription = context.executor.shared.watchers.subscribe(topics, context.executor.id);
        match self.subscription {
            Some(_) => self.answer_here(request, context).and(Err(Pause::Watching)),
            None => self.refuse(request, Failure::TooManyWatchers, context),
        }
    }

    fn refresh_certificates(
        &mut self,
        request: &Request,
        context: &mut Context,
    ) -> Result<(), Pause> {
        let security = &context.executor.shared.security;
        if security.certificates.is_none() {
            return self.refuse(request, Failure::UnknownCommand, context);
        }
        let outcome = self.refresh.get_or_insert_with(|| security.refresher.order()).get();
        let outcome = outcome.ok_or(Pause::AwaitingCertificates)?;
        let out = self.replies.tail(&mut context.buffers);
        match outcome {
            Ok(()) => encode(request, &Reply::Ok, out),
            Err(cause) => {
                encode(request, &Reply::Error(format!("SERVER_ERROR {cause}").as_bytes()), out)
            }
        }
        self.refresh = None;
        Ok(())
    }

    pub(super) fn refuse(
        &mut self,
        request: &Request,
        failure: Failure,
        context: &mut Context,
    ) -> Result<(), Pause> {
        self.answer_here(&Request::from(failure).in_form(request.form), context)
    }

    #[inline]
    fn answer_here(&mut self, request: &Request, context: &mut Context) -> Result<(), Pause> {
        let call = self.keyless(request);
        let outcome = context.executor.execute(&call, self.replies.tail(&mut context.buffers));
        outcome.map(drop).map_err(|NotYet| Pause::AwaitingMemory)
    }

    #[inline]
    fn keyless<'a>(&self, request: &'a Request) -> Call<'a> {
        let caller = Caller { descriptor: self.descriptor, guard: Guard::Off };
        Call { request, key: Key::default(), caller }
    }

    fn guard_of(&self, hash: KeyHash, context: &Context) -> Guard {
        match &self.guards {
            Some(guards) if let Some(&token) = guards.lease_of(hash) => Guard::Holding(token),
            Some(guards) if guards.is_in_doubt(context.executor.moment()) => Guard::VOID,
            _ => Guard::Ready,
        }
    }

    #[inline]
    pub(super) fn update_guard(&mut self, hash: KeyHash, guard: Guard, context: &mut Context) {
        let Context { guard_budget, executor, .. } = context;
        match (guard, &mut self.guards) {
            (Guard::Ready, Some(guards)) => drop(guards.remove(hash, guard_budget)),
            (Guard::Holding(token), guards) if self.may_guard => {
                guards.get_or_insert_default().insert(hash, token, guard_budget, executor.moment());
            }
            _ => {}
        }
    }

    fn ticket(&mut self, holds: Holds, reply_bytes: usize, lists: &mut BufferPool<Gap>) -> Ticket {
        Ticket { client: self.client, number: self.replies.leave_gap(holds, reply_bytes, lists) }
    }
}
