//! What the pipeline is told to do: the database to follow, the rules that turn its changes into
//! keys, and the lanes that the deletes go to.

use std::path::PathBuf;
use std::time::Duration;

use super::database::Database;
use super::keys::Template;
use super::name::DatabaseName;
use crate::protocol::Invalidation;
use crate::topology::Lane;

/// The settings of one run of the pipeline. A reload that changes them starts a new run.
#[derive(Clone, PartialEq)]
pub struct PipelinePlan {
    /// The database to follow, and its templates.
    pub source: SourceConfig,
    pub lanes: Vec<Lane>,
    pub is_in_router: bool,
    /// Each delete is made again after each of these delays.
    pub repeat_delays: Vec<Duration>,
    /// The lag past which keys miss. `None` serves them however far behind the pipeline is.
    pub max_lag: Option<Duration>,
    pub monitor_interval: Duration,
}

impl PipelinePlan {
    /// Each lane with each repeat delay. A lane for markers makes no deletes, so it has no repeats.
    pub(super) fn repeats(&self) -> impl Iterator<Item = (&Lane, Duration)> {
        let lanes = self.lanes.iter().filter(|lane| !lane.is_for_markers);
        lanes.flat_map(|lane| self.repeat_delays.iter().map(move |&delay| (lane, delay)))
    }
}

/// What is followed, and how its changes name keys.
#[derive(Clone, PartialEq)]
pub struct SourceConfig {
    pub name: DatabaseName,
    pub database: Database,
    pub templates: Vec<Template>,
    pub statement_keys: StatementKeys,
    /// How often an idle database is asked where its log ends.
    pub tick: Duration,
    /// Where the keys of a huge transaction are spilled.
    pub scratch_directory: PathBuf,
}

impl SourceConfig {
    pub(super) fn rules(&self, has_statement_keys: bool) -> Vec<Rule> {
        let of_template = |(index, template): (usize, &Template)| Rule {
            name: template.to_string(),
            scope: Scope::Template(index),
            key_range: template.key_range(),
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
            self.templates.iter().map(Template::key_range).collect()
        }
    }
}

/// What is made of the keys that statements name.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum StatementKeys {
    Ignored,
    /// The keys are deleted. A gap costs every key only once a statement has named one.
    Possible,
    Expected,
}

/// The name of the rule for keys that statements name.
pub const STATEMENTS: &str = "statements";

/// One way in which changes name keys: a template, or the keys that statements name.
pub struct Rule {
    pub name: String,
    pub scope: Scope,
    /// One invalidation that covers every key that the rule can name.
    pub key_range: Invalidation,
}

/// The keys that a rule, or a finding of an inspection, is about.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Scope {
    Server,
    /// The keys of the template with this index.
    Template(usize),
    /// The keys that statements name.
    Statements,
}
