//! What the follower needs of a database.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use super::inspection::Inspector;
use super::position::Position;
use super::transaction::TransactionKeys;
use crate::invalidation::config::SourceConfig;
use crate::invalidation::error::FollowError;

#[derive(Clone, Copy)]
pub enum Start<'a> {
    From(&'a Position),
    /// Nothing has been followed before. This only finds the position.
    First,
    AfterGap,
    /// At the end, and leaving no trace in the database.
    Trial,
}

/// A transaction that has been read whole, or with no keys, word of how far the log has gone.
pub struct Commit<M> {
    pub keys: TransactionKeys,
    pub point: M,
    pub is_transaction: bool,
}

pub type CatalogOf<S> = <<S as Source>::Inspector as Inspector>::Catalog;

pub trait Source: Sized {
    /// Where a commit is in the log.
    type CommitPoint;
    /// What the database's readers could see at some moment.
    type Snapshot;
    type Inspector: Inspector;

    /// Unless it is the first start, there has been an inspection with this catalog.
    fn open(
        config: &SourceConfig,
        start: Start,
        catalog: Arc<CatalogOf<Self>>,
    ) -> Result<Self, FollowError>;

    /// Reads a bounded amount. There is a commit at least once in each tick, unless one is under way.
    fn read(
        &mut self,
        timeout: Duration,
        commits: &mut VecDeque<Commit<Self::CommitPoint>>,
    ) -> Result<(), FollowError>;

    fn take_snapshot(&mut self) -> Result<Self::Snapshot, FollowError>;

    fn is_visible(point: &Self::CommitPoint, snapshot: &Self::Snapshot) -> bool;

    /// Moves the position past the next commit.
    fn advance_past(&mut self, point: Self::CommitPoint);

    /// Whether the position is past all that was visible then.
    fn has_reached(&self, snapshot: &Self::Snapshot) -> bool;

    /// Whether a first start's position may be past commits that readers cannot see yet.
    fn may_begin_ahead(&self) -> bool {
        false
    }

    fn position(&self) -> Position;

    /// Once in each tick, with the position that is safe on disk, and whether the fence holds a
    /// commit for longer than usual.
    fn tick(&mut self, durable: &Position, is_commit_held: bool) -> Result<(), FollowError>;

    /// All that readers could see at this uptime has been passed.
    fn note_current(&mut self, _uptime: Duration) {}
}
