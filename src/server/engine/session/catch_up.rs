//! A session's wait in `catch_up`. The request stays first in the input until it is answered, so
//! later requests wait behind it, and a process that takes over begins it again.

use super::{Dispatch, Pause, Session};
use crate::base::time::Moment;
use crate::protocol::{CatchUp, CatchUpOutcome, CatchUpScope, Failure, Reply, Request, encode};
use crate::server::engine::context::Engine;
use crate::server::observe::Counter;

/// One `catch_up` that has begun.
pub struct CatchUpWait {
    ticket: u64,
    scope: CatchUpScope,
    deadline: Moment,
    /// The version of the process's progress at which the ticket was last open.
    open_at: Option<u64>,
    outcome: Option<CatchUpOutcome>,
}

impl CatchUpWait {
    /// `None` while it goes on. The core then takes another turn by the deadline.
    pub fn poll(&mut self, engine: &mut Engine) -> Option<CatchUpOutcome> {
        let version = Some(engine.admin.catch_up_version());
        if self.outcome.is_none() && self.open_at != version {
            self.open_at = version;
            self.outcome = engine.admin.poll_catch_up(self.ticket, self.scope);
        }
        if self.deadline <= engine.executor.moment() {
            self.outcome.get_or_insert(Err(Failure::CatchUpTimeout));
        } else if self.outcome.is_none() {
            engine.wake_at = Some(engine.wake_at.map_or(self.deadline, |it| it.min(self.deadline)));
        }
        self.outcome
    }
}

impl<D: Dispatch> Session<D> {
    pub(super) fn catch_up(
        &mut self,
        request: &Request,
        catch_up: CatchUp,
        engine: &mut Engine,
    ) -> Result<(), Pause> {
        // A datagram that waited would hold up other clients' datagrams, and a takeover.
        if !self.reply_to.is_connection() {
            return self.refuse(request, Failure::UnknownCommand, engine);
        }
        if self.is_peer_gone {
            self.catch_up = None;
            return Ok(());
        }
        let wait = self.catch_up.get_or_insert_with(|| {
            engine.counters.count(Counter::CatchUps);
            Box::new(CatchUpWait {
                ticket: engine.admin.begin_catch_up(catch_up),
                scope: catch_up.scope,
                deadline: engine.executor.moment() + catch_up.timeout(),
                open_at: None,
                outcome: None,
            })
        });
        let outcome = wait.poll(engine).ok_or(Pause::CatchingUp)?;
        self.catch_up = None;
        match outcome {
            Ok(()) => {}
            Err(Failure::CatchUpTimeout) => engine.counters.count(Counter::CatchUpTimeouts),
            Err(_) => engine.counters.count(Counter::CatchUpErrors),
        }
        let reply = outcome.map_or_else(Reply::Failed, |()| Reply::Ok);
        encode(request, &reply, self.replies.tail(&mut engine.buffers));
        Ok(())
    }
}
