//! What the pipeline asks of a database besides its log: whether that log can be trusted.

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::invalidation::config::{Scope, SourceConfig};
use crate::invalidation::error::FollowError;
use crate::invalidation::keys::{FollowedTable, Syntax, Template, incomplete_lookups};
use crate::protocol::Invalidation;

/// Looks at a server's settings and identity, and at the followed tables, on its own connection.
pub trait Inspector: Sized {
    /// What the inspector shares with the thread that decodes the log.
    type Catalog: Default + Send + Sync + 'static;
    /// What the last inspection saw. It is kept in the checkpoint.
    type Baseline: Default + Serialize + DeserializeOwned;

    fn open(config: &SourceConfig) -> Result<Self, FollowError>;

    /// Brings the catalog and the baseline up to date. It takes no lock that a migration would
    /// keep it waiting for. After an error the baseline is thrown away, and the one before is kept.
    fn inspect(
        &mut self,
        catalog: &Self::Catalog,
        baseline: &mut Self::Baseline,
    ) -> Result<Inspection, FollowError>;
}

/// What one inspection has found.
#[derive(Default)]
pub struct Inspection {
    /// While one of these problems stands, the log may leave changes out. Each names its fix.
    pub problems: Vec<Finding>,
    /// Signs that rows have changed since the baseline, with no trace in the log.
    pub changes: Vec<Finding>,
    pub warnings: Vec<String>,
    /// The syntaxes by template, and then by field. Empty where they are not known.
    pub syntaxes: Vec<Vec<Syntax>>,
}

/// A problem or a change, and the keys that it concerns.
pub struct Finding {
    pub scope: Scope,
    pub cause: String,
    /// Set if a change concerns only these of the scope's keys.
    pub key_range: Option<Invalidation>,
}

impl Inspection {
    pub fn add_problem(&mut self, scope: Scope, cause: impl Into<String>) {
        self.problems.push(Finding { scope, cause: cause.into(), key_range: None });
    }

    pub fn add_change(&mut self, scope: Scope, cause: impl Into<String>) {
        self.changes.push(Finding { scope, cause: cause.into(), key_range: None });
    }

    /// Adds a change of one table. `bound` is the template of this index, for that table.
    pub fn add_table_change(&mut self, template: usize, bound: &Template, cause: String) {
        let (scope, key_range) = (Scope::Template(template), Some(bound.key_range()));
        self.changes.push(Finding { scope, cause, key_range });
    }

    /// Adds a problem for each lookup that could miss a row. Each table comes with the index of
    /// its template.
    pub fn check_dependents(&mut self, (indices, tables): (Vec<usize>, Vec<FollowedTable>)) {
        for (table, cause) in incomplete_lookups(&tables) {
            let template = tables[table].template;
            self.add_problem(Scope::Template(indices[table]), format!("{template}: {cause}"));
        }
    }

    /// Fails with the chosen problems, each once, in the order in which to fix them.
    pub fn refuse_for(&self, is_chosen: impl Fn(Scope) -> bool) -> Result<(), FollowError> {
        let mut causes = Vec::new();
        for Finding { scope, cause, .. } in &self.problems {
            if is_chosen(*scope) && !causes.contains(cause) {
                causes.push(cause.clone());
            }
        }
        if causes.is_empty() { Ok(()) } else { Err(FollowError::Unfit(causes)) }
    }
}
