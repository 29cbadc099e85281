//! Saves a session for a takeover, and restores it in the new process.

use super::{Dispatch, Pause, Session};
use crate::protocol::{Parser, Topics};
use crate::server::engine::context::Engine;
use crate::server::engine::snapshot::{AuthState, SessionSnapshot};

impl<D: Dispatch> Session<D> {
    /// From now on the session only collects input and answers.
    pub fn halt(&mut self) {
        self.pause.get_or_insert(Pause::Halted);
        self.replies.unpin();
    }

    /// The session must await no other core.
    pub fn into_snapshot(mut self, dispatch: &mut D, engine: &mut Engine) -> SessionSnapshot {
        dispatch.on_end(&mut self, engine);
        self.release_claims(engine);
        let mut output = self.replies.take_ready(&mut engine.buffers).unwrap_or_default();
        if let Some(subscription) = &self.subscription {
            subscription.take_lines(&mut output.buffer);
        }
        self.input.drain(..self.input_start);
        engine.guard_budget.misses -= self.unfilled_misses();
        let mut snapshot = SessionSnapshot {
            auth: self.auth,
            parser: self.parser.state(),
            input: self.input,
            output,
            is_finished: self.pause == Some(Pause::Finished),
            is_peer_gone: self.is_peer_gone,
            guards: None,
            routed_guards: None,
            is_shared: !self.may_guard,
            dump: self.dump.map(|dump| Box::new(dump.into_progress())),
            watches: self.subscription.map(|subscription| subscription.topics().0),
        };
        *D::guards_in(&mut snapshot) = self.guards;
        snapshot
    }

    /// Has a new session go on from the snapshot, when it is next resumed.
    pub fn restore(&mut self, mut snapshot: SessionSnapshot, engine: &mut Engine) {
        match (self.auth, snapshot.auth) {
            // Half a login would be stored as an item, and half a request is no login.
            (AuthState::Anonymous, AuthState::Outside { .. })
            | (AuthState::Outside { .. }, AuthState::Anonymous) => snapshot.finish(),
            (_, auth) => self.auth = auth,
        }
        let settings = engine.settings;
        self.guards = D::guards_in(&mut snapshot).take();
        let (budget, now) = (&engine.guard_budget, engine.executor.moment());
        self.guards.iter_mut().for_each(|guards| guards.limit_times(budget, now));
        self.parser = Parser::at(snapshot.parser, settings.protocols, settings.item_limit);
        self.input = snapshot.input;
        self.replies.restore(snapshot.output);
        self.is_peer_gone = snapshot.is_peer_gone;
        engine.guard_budget.misses += self.unfilled_misses();
        self.may_guard &= !snapshot.is_shared;
        self.dump = snapshot.dump.map(|progress| Box::new((*progress).into()));
        self.subscription = snapshot
            .watches
            .and_then(|topics| engine.watchers.subscribe(Topics(topics), engine.id));
        self.pause = Some(match snapshot.watches {
            _ if self.subscription.is_some() => Pause::Watching,
            None if !snapshot.is_finished => Pause::TurnUsed,
            _ => Pause::Finished,
        });
    }
}
