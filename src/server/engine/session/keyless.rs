//! The requests that name no key. Most are answered here, and some go to all cores.

use super::{Dispatch, Pause, Session};
use crate::protocol::{Command, Dump, Failure, Form, Reply, Request, StatsGroup, Topics, encode};
use crate::server::engine::context::Engine;
use crate::server::engine::dump::DumpCursor;
use crate::server::engine::replies::Blocks;
use crate::server::mailbox::{Call, Caller, CoreId, Guard, NotYet};
use crate::server::observe::Counter;
use crate::store::Key;

impl<D: Dispatch> Session<D> {
    #[inline(never)]
    pub(super) fn dispatch_keyless(
        &mut self,
        request: &Request,
        turn_end: usize,
        engine: &mut Engine,
    ) -> Result<(), Pause> {
        if let Some(failure) = self.forbidden_by_flag(request, engine) {
            return self.refuse(request, failure, engine);
        }
        match request.command {
            Command::Crawl => self.broadcast(request, engine),
            Command::Noop | Command::Version | Command::Fail(_) => {
                self.answer_here(request, engine)
            }
            // The others report on earlier writes, or end the session.
            _ if self.replies.has_pending() => Err(Pause::AwaitingOwner),
            Command::Dump(dump) => self.run_dump(request, dump, turn_end, engine),
            Command::Stats(StatsGroup::Families) => self.run_census(request, turn_end, engine),
            Command::Watch(topics) => self.watch(request, topics, engine),
            Command::RefreshCertificates => self.refresh_certificates(request, engine),
            Command::CatchUp(catch_up) => self.catch_up(request, catch_up, engine),
            Command::Quit => self.answer_here(request, engine).and(Err(Pause::Finished)),
            Command::Abandon(reason) => {
                tracing::debug!("closing a connection: {reason}");
                Err(Pause::Finished)
            }
            _ => self.answer_here(request, engine),
        }
    }

    /// The error for a command that a flag forbids.
    pub(super) fn forbidden_by_flag(&self, request: &Request, engine: &Engine) -> Option<Failure> {
        engine.settings.allows.forbidden_by_flag(&request.command).filter(|_| !self.is_pipeline)
    }

    /// Runs the request on every shard, and answers it once all have done it. It may
    /// overfill a batch, but only by one request for each client.
    pub(super) fn broadcast(
        &mut self,
        request: &Request,
        engine: &mut Engine,
    ) -> Result<(), Pause> {
        let unanswered = request.in_form(Form::UNANSWERED);
        // With flash, even this core's shard may have earlier commands waiting in its inbox.
        let here = (!engine.store.has_flash()).then_some(engine.id);
        if here.is_some() {
            self.answer_here(&unanswered, engine)?;
        }
        let range_deletes = match request.command {
            Command::FlushAll(_) => Some(Counter::Flushes),
            Command::DeletePrefix => Some(Counter::PrefixDeletes),
            _ => None,
        };
        if let Some(counter) = range_deletes {
            engine.counters.count(counter);
            engine.executor.report_range_delete(&self.keyless(request));
        }
        for owner in CoreId::owners(engine.store).filter(|&owner| Some(owner) != here) {
            let ticket = self.ticket(Blocks::Everything, 0, engine);
            engine.outboxes.forward(owner, ticket, &self.keyless(&unanswered), None);
        }
        encode(request, &Reply::Ok, self.replies.tail(&mut engine.buffers));
        Ok(())
    }

    fn run_dump(
        &mut self,
        request: &Request,
        dump: Dump,
        turn_end: usize,
        engine: &mut Engine,
    ) -> Result<(), Pause> {
        if self.dump.is_none() {
            // A move lists the own store through a session that reads it, and a pipeline may too.
            if !D::READS_STORE && !self.is_pipeline && !engine.executor.has_all_items() {
                return self.refuse(request, Failure::KeysNotListed, engine);
            }
            let out = self.replies.tail(&mut engine.buffers);
            self.dump = Some(Box::new(DumpCursor::start(dump, request, engine.store, out)));
        }
        while let Some(cursor) = self.dump.as_mut().filter(|_| !self.is_peer_gone)
            && cursor.step(
                dump,
                request,
                &mut engine.executor,
                (engine.store, engine.settings),
                self.replies.tail(&mut engine.buffers),
            )
        {
            self.admit(turn_end, engine)?;
        }
        self.dump = None;
        Ok(())
    }

    fn watch(
        &mut self,
        request: &Request,
        topics: Topics,
        engine: &mut Engine,
    ) -> Result<(), Pause> {
        if self.reply_to.is_datagram() {
            return self.refuse(request, Failure::UnknownCommand, engine);
        }
        self.subscription = engine.watchers.subscribe(topics, engine.id);
        match self.subscription {
            Some(_) => self.answer_here(request, engine).and(Err(Pause::Watching)),
            None => self.refuse(request, Failure::TooManyWatchers, engine),
        }
    }

    fn refresh_certificates(
        &mut self,
        request: &Request,
        engine: &mut Engine,
    ) -> Result<(), Pause> {
        let security = engine.security;
        if security.certificates.is_none() {
            return self.refuse(request, Failure::UnknownCommand, engine);
        }
        let outcome = self.refresh.get_or_insert_with(|| security.refresher.request()).get();
        let outcome = outcome.ok_or(Pause::AwaitingCertificates)?;
        let out = self.replies.tail(&mut engine.buffers);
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
        engine: &mut Engine,
    ) -> Result<(), Pause> {
        self.answer_here(&Request::from(failure).in_form(request.form), engine)
    }

    #[inline]
    pub(super) fn answer_here(
        &mut self,
        request: &Request,
        engine: &mut Engine,
    ) -> Result<(), Pause> {
        let call = self.keyless(request);
        let outcome = engine.executor.execute(&call, self.replies.tail(&mut engine.buffers));
        outcome.map(drop).map_err(|NotYet| Pause::AwaitingMemory)
    }

    #[inline]
    fn keyless<'a>(&self, request: &'a Request) -> Call<'a> {
        let caller = Caller { descriptor: self.descriptor, guard: Guard::Off };
        Call { request, key: Key::default(), caller }
    }
}
