//! One connection that carries only `catch_up`. All callers that are waiting share the next one.

use std::io;
use std::sync::Arc;

use tokio::sync::mpsc::{self, UnboundedReceiver, UnboundedSender};
use tokio::time::timeout;

use super::connection::{Connection, MAX_SILENCE, StartTls, connect, exchange};
use crate::base::warnings::Warnings;
use crate::protocol::{CatchUp, CatchUpOutcome, Failure, printable};
use crate::router::{CatchUpTarget, SharedRouter};

/// How long the other side is told to wait.
const TIMEOUT_MS: u32 = 1000;

/// Where a link gives its answer.
pub type AnswerSender = UnboundedSender<(CatchUpTarget, CatchUpOutcome)>;

/// The handle on a link's task, which ends once this is dropped.
pub struct Link(UnboundedSender<AnswerSender>);

struct Task<T> {
    target: CatchUpTarget,
    shared_router: Arc<SharedRouter>,
    tls: T,
    /// With the name that TLS has checked, if any.
    idle: Option<(Connection, Option<String>)>,
}

impl Link {
    pub fn spawn(
        target: &CatchUpTarget,
        shared_router: &Arc<SharedRouter>,
        tls: impl StartTls,
    ) -> Self {
        let (target, shared_router) = (target.clone(), Arc::clone(shared_router));
        let (sender, callers) = mpsc::unbounded_channel();
        tokio::spawn(Task { target, shared_router, tls, idle: None }.run(callers));
        Self(sender)
    }

    /// Returns false if the task has gone with its runtime.
    pub fn ask(&self, answers: &AnswerSender) -> bool {
        self.0.send(answers.clone()).is_ok()
    }
}

impl<T: StartTls> Task<T> {
    async fn run(mut self, mut callers: UnboundedReceiver<AnswerSender>) {
        let (mut waiting, mut warnings) = (Vec::new(), Warnings::default());
        while callers.recv_many(&mut waiting, usize::MAX).await > 0 {
            waiting.retain(|caller| !caller.is_closed());
            if waiting.is_empty() {
                continue;
            }
            let outcome = timeout(MAX_SILENCE, self.ask()).await;
            let outcome = outcome.unwrap_or_else(|_| Err(io::ErrorKind::TimedOut.into()));
            let outcome = outcome.unwrap_or_else(|error| {
                warnings.warn(format!("cannot ask {} to catch up: {error}", self.target.0));
                Err(Failure::Unconfirmed)
            });
            for caller in waiting.drain(..) {
                let _ = caller.send((self.target.clone(), outcome));
            }
        }
    }

    async fn ask(&mut self) -> io::Result<CatchUpOutcome> {
        let name = self.shared_router.snapshot().tls_name(&self.target.0).map(str::to_owned);
        // The other side may have closed an idle connection.
        if let Some((connection, _)) = self.idle.take().filter(|(_, checked)| *checked == name)
            && let Ok(outcome) = self.ask_on(connection, name.clone()).await
        {
            return Ok(outcome);
        }
        let connection =
            connect(&self.target.0, name.as_deref(), &self.shared_router, self.tls.clone()).await?;
        self.ask_on(connection, name).await
    }

    async fn ask_on(
        &mut self,
        mut connection: Connection,
        name: Option<String>,
    ) -> io::Result<CatchUpOutcome> {
        let request = CatchUp { timeout_ms: TIMEOUT_MS, scope: self.target.1 }.line();
        let line = exchange(&mut connection, request.as_bytes()).await?;
        // An older lookaside says ERROR, and may well follow a database.
        let outcome = CatchUp::outcome_of(&line)
            .ok_or_else(|| io::Error::other(format!("it answers {}", printable(&line))))?;
        self.idle = Some((connection, name));
        Ok(outcome)
    }
}
