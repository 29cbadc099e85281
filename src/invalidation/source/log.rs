//! What the follower needs of a database.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use super::inspection::Inspector;
use super::lookup::LookupConnection;
use super::position::Position;
use super::transaction::TransactionKeys;
use crate::invalidation::config::SourceConfig;
use crate::invalidation::error::FollowError;
use crate::io::Waker;

/// Where in the log a [`Source`] begins.
#[derive(Clone, Copy)]
pub enum Start<'a> {
    From(&'a Position),
    /// Nothing has been followed before. This only finds the position.
    First,
    AfterGap,
    /// For a dry run: at the end of the log, and leaving no trace in the database.
    Trial,
}

/// A transaction that has been read whole, or a heartbeat, which only says how far the log has
/// gone.
pub struct Commit<M> {
    pub keys: TransactionKeys,
    pub point: M,
    pub is_transaction: bool,
}

/// What a source's inspector shares with its decoder.
pub type CatalogOf<S> = <<S as Source>::Inspector as Inspector>::Catalog;

/// A stream of one database's commits. The follower calls `read`, waits until a snapshot shows a
/// commit to be visible, appends that commit's deletes, and then calls `advance_past`.
pub trait Source: Sized {
    /// Where a commit is in the log.
    type CommitPoint;
    /// What the database's readers could see at some moment.
    type Snapshot;
    type Inspector: Inspector;
    type LookupConnection: LookupConnection;

    /// Unless this is the first start, an inspection must already have filled the catalog.
    fn open(
        config: &SourceConfig,
        start: Start,
        catalog: Arc<CatalogOf<Self>>,
    ) -> Result<Self, FollowError>;

    /// Reads a bounded amount. A commit or a heartbeat comes at least once in each tick, unless a
    /// transaction is under way.
    fn read(
        &mut self,
        timeout: Duration,
        commits: &mut VecDeque<Commit<Self::CommitPoint>>,
    ) -> Result<(), FollowError>;

    fn take_snapshot(&mut self) -> Result<Self::Snapshot, FollowError>;

    /// A snapshot for `has_reached` that has every commit which has returned to its client. `None`
    /// if the server is a replica, and so cannot know of them all.
    fn find_end(&mut self) -> Result<Option<Self::Snapshot>, FollowError>;

    /// From now on, a wake ends the wait in `read`.
    fn interrupt_by(&mut self, waker: Waker);

    fn is_visible(point: &Self::CommitPoint, snapshot: &Self::Snapshot) -> bool;

    /// Moves the position past the next commit.
    fn advance_past(&mut self, point: Self::CommitPoint);

    /// Whether the position is past all that was visible in the snapshot.
    fn has_reached(&self, snapshot: &Self::Snapshot) -> bool;

    /// Whether a first start's position may be past commits that readers cannot see yet.
    fn may_begin_ahead(&self) -> bool {
        false
    }

    fn position(&self) -> Position;

    /// Called once in each tick, with the position that is safe on disk, and whether the visibility
    /// barrier has held a commit for longer than usual.
    fn tick(&mut self, durable: &Position, is_commit_held: bool) -> Result<(), FollowError>;

    /// Notes that the position is past all that readers could see at this uptime.
    fn note_current(&mut self, _uptime: Duration) {}
}
