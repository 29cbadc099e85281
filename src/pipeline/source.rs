//! What the follower needs of a database.

use std::collections::VecDeque;
use std::fmt::{self, Display};
use std::path::PathBuf;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::database::Database;
use super::keys::Keys;
use super::template::Template;
use super::trouble::{Findings, Trouble};
use super::{mysql, postgres};
use crate::debt::Debt;

/// What is followed, and how its changes name keys.
#[derive(Clone, PartialEq)]
pub struct Subject {
    pub database: Database,
    pub templates: Vec<Template>,
    pub statements_name_keys: bool,
    /// How often an idle database is asked where its log ends.
    pub tick: Duration,
    /// For the keys of a huge transaction.
    pub scratch_directory: PathBuf,
}

impl Subject {
    /// Every key that a change could name.
    pub fn extents(&self) -> Vec<Debt> {
        if self.statements_name_keys {
            vec![Debt::Flush]
        } else {
            self.templates.iter().map(Template::extent).collect()
        }
    }

    /// Each way in which a change names keys, and every key that it could name.
    pub(super) fn rules(&self) -> impl Iterator<Item = (String, Debt)> {
        let templates =
            self.templates.iter().map(|template| (template.to_string(), template.extent()));
        templates.chain(self.statements_name_keys.then(|| ("statements".into(), Debt::Flush)))
    }

    pub(super) fn add_everything(&self, keys: &mut Keys) {
        self.extents().into_iter().for_each(|extent| keys.add_extent(extent));
    }

    pub(super) fn add_gap(&self, keys: &mut Keys) {
        self.add_everything(keys);
        keys.covers_gap = true;
    }
}

/// All that a database logged up to here has been dealt with.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Position {
    Lost,
    Mysql(mysql::Position),
    Postgres(postgres::Position),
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
    pub keys: Keys,
    pub mark: M,
    pub is_transaction: bool,
}

pub trait Source: Sized {
    /// Where a commit is in the log.
    type Mark;
    /// What the database's readers could see at some moment.
    type Horizon;

    fn check(subject: &Subject) -> Result<Findings, Trouble>;

    fn open(subject: &Subject, start: Start) -> Result<Self, Trouble>;

    /// Reads a bounded amount. There is a commit at least once in each tick, unless one is under way.
    fn read(
        &mut self,
        patience: Duration,
        commits: &mut VecDeque<Commit<Self::Mark>>,
    ) -> Result<(), Trouble>;

    fn horizon(&mut self) -> Result<Self::Horizon, Trouble>;

    fn is_visible(mark: &Self::Mark, horizon: &Self::Horizon) -> bool;

    /// Moves the position past the next commit.
    fn pass(&mut self, mark: Self::Mark);

    /// Whether the position is past all that was visible then.
    fn has_reached(&self, horizon: &Self::Horizon) -> bool;

    /// Whether a first start's position may be past commits that readers cannot see yet.
    fn may_begin_ahead(&self) -> bool {
        false
    }

    fn position(&self) -> Position;

    /// Once in each tick, with the position that is safe on disk.
    fn tick(
        &mut self,
        _durable: &Position,
        _commits: &mut VecDeque<Commit<Self::Mark>>,
    ) -> Result<(), Trouble> {
        Ok(())
    }
}
