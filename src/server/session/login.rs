//! A session before its login, when nothing else is answered.

use serde::{Deserialize, Serialize};

use super::{Context, Pause, Session};
use crate::protocol::login::{self, Step};
use crate::protocol::{Failure, Form};
use crate::server::counters::Counter;

/// Then the connection is closed, which also bounds its output.
const MAX_STEPS: u8 = 16;

#[derive(Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Standing {
    /// No login is asked for.
    #[default]
    Anonymous,
    Outside {
        steps: u8,
    },
    LoggedIn,
}

impl Session {
    /// Advances `input` up to the first request after the login. Returns whether that is made.
    #[cold]
    pub(super) fn log_in(&mut self, input: &mut &[u8], context: &mut Context) -> bool {
        let protocols = context.executor.shared.settings.protocols;
        while let (None, Standing::Outside { steps }) = (self.pause, self.standing)
            && let Some((step, form)) = login::next_step(input, protocols)
        {
            self.standing = Standing::Outside { steps: steps.saturating_add(1) };
            if let Some(outcome) = self.take_step(step, form, context) {
                login::answer(form, outcome, self.replies.tail(&mut context.buffers));
            }
            if matches!(self.standing, Standing::Outside { steps: MAX_STEPS.. }) {
                tracing::debug!("closing a connection: it does not log in");
                self.pause = Some(Pause::Finished);
            }
        }
        self.standing == Standing::LoggedIn
    }

    /// Returns what to answer.
    fn take_step(
        &mut self,
        step: Step,
        form: Form,
        context: &Context,
    ) -> Option<Result<(), Failure>> {
        let (shared, counters) = (context.executor.shared, context.executor.counters);
        let is_allowed = form == Form::TEXT || shared.settings.security.allows_sasl;
        match if is_allowed { step } else { Step::Over(Some(Failure::Unauthenticated)) } {
            Step::Login { user, password } => {
                counters.count(Counter::Logins);
                if shared.security.accounts.as_ref().is_some_and(|all| all.admits(user, password)) {
                    self.standing = Standing::LoggedIn;
                    return Some(Ok(()));
                }
                counters.count(Counter::FailedLogins);
                Some(Err(Failure::LoginFailed))
            }
            Step::ListMechanisms => Some(Ok(())),
            Step::Refused(failure) => Some(Err(failure)),
            Step::Over(failure) => {
                self.pause = Some(Pause::Finished);
                failure.map(Err)
            }
        }
    }
}
