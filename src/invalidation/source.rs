//! What the follower needs of a database.

use std::collections::VecDeque;
use std::fmt::{self, Display};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::database::Database;
use super::error::FollowError;
use super::inspection::{Inspector, Scope};
use super::keys::TransactionKeys;
use super::template::Template;
use super::{mysql, postgres};
use crate::protocol::Invalidation;

/// The name of the rule for keys that statements name.
pub const STATEMENTS: &str = "statements";

/// What is followed, and how its changes name keys.
#[derive(Clone, PartialEq)]
pub struct SourceConfig {
    pub database: Database,
    pub templates: Vec<Template>,
    pub statement_keys: StatementKeys,
    /// How often an idle database is asked where its log ends.
    pub tick: Duration,
    /// For the keys of a huge transaction.
    pub scratch_directory: PathBuf,
}

/// What is made of the keys that statements name.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum StatementKeys {
    Ignored,
    /// They are deleted. A gap costs every key only once one has been seen.
    Possible,
    Expected,
}

/// One way in which changes name keys.
pub struct Rule {
    pub name: String,
    pub scope: Scope,
    /// It covers every key that the rule can name.
    pub key_range: Invalidation,
}

impl SourceConfig {
    pub(super) fn rules(&self, has_statement_keys: bool) -> Vec<Rule> {
        let of_template = |(index, template): (usize, &Template)| Rule {
            name: template.to_string(),
            scope: Scope::Template(index),
            key_range: template.extent(),
        };
        let of_statements = Rule {
            name: STATEMENTS.into(),
            scope: Scope::Statements,
            key_range: Invalidation::Flush,
        };
        let templates = self.templates.iter().enumerate().map(of_template);
        templates.chain(has_statement_keys.then_some(of_statements)).collect()
    }

    /// The deletes that cover every key that a change could name.
    pub(super) fn key_ranges(&self, has_statement_keys: bool) -> Vec<Invalidation> {
        if has_statement_keys {
            vec![Invalidation::Flush]
        } else {
            self.templates.iter().map(Template::extent).collect()
        }
    }
}

/// All that a database logged up to here has been dealt with.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Position {
    Lost,
    Mysql(mysql::MysqlPosition),
    Postgres(postgres::PostgresPosition),
}

impl Display for Position {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Lost => out.write_str("lost"),
            Self::Mysql(position) => position.fmt(out),
            Self::Postgres(position) => position.fmt(out),
        }
    }
}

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
