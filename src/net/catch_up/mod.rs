//! `catch_up` for a router or a client that follows no database: it asks those that may.
//!
//! A `catch_up` holds up its connection, so it cannot share those that carry requests. `link.rs`
//! has one more for each router or server, from the time that it is first asked.

pub mod connection;
mod link;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::mpsc;
use tokio::time::timeout;

use crate::protocol::{CatchUpOutcome, Failure};
use crate::router::{CatchUpRound, CatchUpTarget, SharedRouter};
pub use connection::{StartTls, Stream};
use link::{AnswerSender, Link};

/// How long the router that confirmed last time has to do so again, before all are asked.
const HEAD_START: Duration = Duration::from_millis(50);

/// Asks routers and servers to catch up. It needs a tokio runtime.
pub struct RemoteCatchUp<T> {
    shared_router: Arc<SharedRouter>,
    tls: T,
    links: Mutex<HashMap<CatchUpTarget, Link>>,
    /// The router that gave the last `OK`.
    follower: Mutex<Option<CatchUpTarget>>,
}

impl<T: StartTls> RemoteCatchUp<T> {
    pub fn new(shared_router: Arc<SharedRouter>, tls: T) -> Self {
        Self { shared_router, tls, links: Mutex::default(), follower: Mutex::default() }
    }

    /// Asks once, which takes a few seconds at most. After [`Failure::CatchUpTimeout`], a caller
    /// that has time left may ask again.
    pub async fn ask(&self) -> CatchUpOutcome {
        let is_in_client = self.shared_router.policy.is_in_client;
        let mut round = CatchUpRound::new(&self.shared_router.snapshot(), is_in_client);
        let (sender, mut answers) = mpsc::unbounded_channel();
        let follower = self.follower.lock().clone().filter(|it| round.routers.contains(it));
        if let Some(follower) = &follower {
            self.send(follower, &sender);
            match timeout(HEAD_START, answers.recv()).await {
                Ok(Some((_, Ok(())))) => return Ok(()),
                Ok(Some((target, answer))) => round.note(target, answer),
                _ => {}
            }
        }
        self.links.lock().retain(|target, _| round.has(target));
        let others = round.unanswered().filter(|&target| Some(target) != follower.as_ref());
        others.for_each(|target| self.send(target, &sender));
        drop(sender);
        let mut batch = Vec::new();
        loop {
            if let Some(outcome) = round.outcome() {
                *self.follower.lock() = round.confirming_router().cloned();
                return outcome;
            }
            if answers.recv_many(&mut batch, usize::MAX).await == 0 {
                return Err(Failure::Unconfirmed);
            }
            batch.drain(..).for_each(|(target, answer)| round.note(target, answer));
        }
    }

    fn send(&self, target: &CatchUpTarget, answers: &AnswerSender) {
        let mut links = self.links.lock();
        if !links.get(target).is_some_and(|link| link.ask(answers)) {
            let link = Link::spawn(target, &self.shared_router, self.tls.clone());
            link.ask(answers);
            links.insert(target.clone(), link);
        }
    }
}
