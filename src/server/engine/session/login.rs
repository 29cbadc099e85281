//! A session before its login, when nothing else is answered.

use super::{Dispatch, Pause, Session};
use crate::protocol::login::{self, Step};
use crate::protocol::{Failure, Form};
use crate::server::engine::context::Engine;
use crate::server::engine::snapshot::AuthState;
use crate::server::observe::Counter;

/// After this many steps of a login the connection is closed, which also bounds its output.
const MAX_STEPS: u8 = 16;

impl<D: Dispatch> Session<D> {
    /// Advances `input` up to the first request after the login. Returns whether the client is logged in.
    #[cold]
    pub(super) fn log_in(&mut self, input: &mut &[u8], engine: &mut Engine) -> bool {
        let protocols = engine.settings.protocols;
        while let (None, AuthState::Outside { steps }) = (self.pause, self.auth)
            && let Some((step, form)) = login::next_step(input, protocols)
        {
            self.auth = AuthState::Outside { steps: steps.saturating_add(1) };
            if let Some(outcome) = self.take_step(step, form, engine) {
                login::answer(form, outcome, self.replies.tail(&mut engine.buffers));
            }
            if matches!(self.auth, AuthState::Outside { steps: MAX_STEPS.. }) {
                tracing::debug!("closing a connection: it does not log in");
                self.pause = Some(Pause::Finished);
            }
        }
        self.auth == AuthState::LoggedIn
    }

    /// Returns what to answer.
    fn take_step(
        &mut self,
        step: Step,
        form: Form,
        engine: &Engine,
    ) -> Option<Result<(), Failure>> {
        let counters = engine.counters;
        let is_allowed = form == Form::TEXT || engine.settings.allows_sasl;
        match if is_allowed { step } else { Step::Over(Some(Failure::Unauthenticated)) } {
            Step::Login { user, password } => {
                counters.count(Counter::Logins);
                if engine.security.accounts.as_ref().is_some_and(|all| all.admits(user, password)) {
                    self.auth = AuthState::LoggedIn;
                    return Some(Ok(()));
                }
                counters.count(Counter::FailedLogins);
                Some(Err(Failure::LoginFailed))
            }
            Step::ListMechanisms | Step::Version => Some(Ok(())),
            Step::Refused(failure) => Some(Err(failure)),
            Step::Over(failure) => {
                self.pause = Some(Pause::Finished);
                failure.map(Err)
            }
        }
    }
}
