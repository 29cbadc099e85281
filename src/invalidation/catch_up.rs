//! What the cores and the pipeline share for `catch_up`.
//!
//! Each `catch_up` has a ticket, and tickets only grow. The follower reads the latest ticket, and
//! then asks the database where its log ends. Once the deletes up to there have been made, that
//! ticket is confirmed, and with it all earlier ones.

use std::sync::OnceLock;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;

use crate::io::Waker;
use crate::protocol::{CatchUpOutcome, CatchUpScope, Failure};

/// The latest tickets that have been asked for, confirmed and refused. They outlast the runs.
#[derive(Default)]
pub struct CatchUpProgress {
    requested: AtomicU64,
    /// For this process's own lanes, and for all lanes.
    confirmed: [AtomicU64; 2],
    refused: AtomicU64,
    hooks: OnceLock<Hooks>,
}

struct Hooks {
    follower: Waker,
    on_progress: Box<dyn Fn() + Send + Sync>,
}

impl CatchUpProgress {
    /// `on_progress` is called after each ticket has been confirmed or refused.
    pub fn connect(&self, follower: Waker, on_progress: impl Fn() + Send + Sync + 'static) {
        self.hooks.get_or_init(|| Hooks { follower, on_progress: Box::new(on_progress) });
    }

    /// Asks for the ticket unless that has been done. `None` while it is open. It does not block.
    pub fn poll(&self, ticket: u64, scope: CatchUpScope) -> Option<CatchUpOutcome> {
        if self.requested.fetch_max(ticket, SeqCst) < ticket {
            self.waker().inspect(|waker| waker.wake());
        }
        if self.confirmed[usize::from(scope == CatchUpScope::Region)].load(SeqCst) >= ticket {
            return Some(Ok(()));
        }
        (self.refused.load(SeqCst) >= ticket).then_some(Err(Failure::FollowsReplica))
    }

    pub(super) fn waker(&self) -> Option<&Waker> {
        self.hooks.get().map(|hooks| &hooks.follower)
    }

    pub(super) fn requested(&self) -> u64 {
        self.requested.load(SeqCst)
    }

    /// The ticket up to which all have their answers.
    pub(super) fn settled(&self) -> u64 {
        self.confirmed[1].load(SeqCst).max(self.refused.load(SeqCst))
    }

    /// Takes the tickets that this process's own lanes, and that all lanes, have passed.
    pub(super) fn confirm(&self, tickets: [u64; 2]) {
        self.confirmed.iter().zip(tickets).for_each(|(latest, ticket)| self.raise(latest, ticket));
    }

    /// The followed server is a replica, so its log may lack a commit that the caller has made.
    pub(super) fn refuse(&self, ticket: u64) {
        self.raise(&self.refused, ticket);
    }

    fn raise(&self, latest: &AtomicU64, ticket: u64) {
        if latest.fetch_max(ticket, SeqCst) < ticket {
            self.hooks.get().inspect(|hooks| (hooks.on_progress)());
        }
    }
}
