//! What the pipeline asks of a database for a template's lookup: the rows that depend on others.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use uuid::Uuid;

use super::inspection::Inspection;
use crate::invalidation::config::{Scope, SourceConfig};
use crate::invalidation::error::FollowError;
use crate::invalidation::keys::{KeyFormat, Query, Syntax, Value};
use crate::protocol::Invalidation;

/// How long one template's lookups may take for one batch of commits.
pub const LOOKUP_TIMEOUT: Duration = Duration::from_secs(1);
/// The most distinct rows of one batch that a template looks up.
const MAX_CHANGED_ROWS: usize = 1000;
const MAX_PARAMETER_BYTES: usize = 1024;
const MAX_RESULT_BYTES: usize = 16 << 20;

/// A read-only session, in which each query sees all that was visible when it was sent.
pub trait LookupConnection: Sized {
    fn open(config: &SourceConfig) -> Result<Self, FollowError>;

    /// Runs the query for each of `bindings`, all in one statement, and gives the key's columns of
    /// at most `limit` rows. After an error, the connection must not be used again.
    fn run(
        &mut self,
        lookup: (&KeyFormat, &Query),
        bindings: &[Binding],
        limit: usize,
    ) -> Result<Found, FollowError>;

    /// Whether a refusal comes of a lock or of load, and not of the query.
    fn is_transient(code: &str) -> bool;
}

/// The values of a query's parameters, from one changed row.
pub type Binding = Vec<Parameter>;

/// A value that is sent to the database apart from the query's text.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub enum Parameter {
    Null,
    Integer(i128),
    Bytes(Vec<u8>),
    Text(Vec<u8>),
}

/// A lookup's result. Its columns are the key's fields, with values as the log would give them.
pub struct Found {
    pub syntaxes: Vec<Syntax>,
    pub rows: Vec<Vec<Option<Vec<u8>>>>,
    bytes: usize,
}

/// The lookups that some commits need, by the index of their template.
#[derive(Default)]
pub struct PendingLookups(pub BTreeMap<usize, PendingLookup>);

/// One template's lookups.
pub struct PendingLookup {
    /// What is deleted if they cannot be made.
    pub key_range: Invalidation,
    /// `None` once there have been too many.
    pub bindings: Option<BTreeSet<Binding>>,
}

/// Tries the templates' queries for an inspection.
pub struct LookupChecker<C>(Option<C>);

impl Parameter {
    /// `None` if the value is unknown or too long.
    pub fn new(value: Value, syntax: Syntax) -> Option<Self> {
        Some(match (value, syntax) {
            (Value::Null, _) => Self::Null,
            (Value::Unknown, _) => return None,
            (Value::Text(text), _) if text.len() > MAX_PARAMETER_BYTES => return None,
            (Value::Text(text), Syntax::Integer | Syntax::ZeroFilled(_)) => {
                Self::Integer(str::from_utf8(text).ok()?.parse().ok()?)
            }
            (Value::Text(bytes), Syntax::Bytes) => Self::Bytes(bytes.into()),
            (Value::Text(bytes), Syntax::Uuid) if let Ok(uuid) = Uuid::from_slice(bytes) => {
                Self::Text(uuid.to_string().into())
            }
            (Value::Text(text), _) => Self::Text(text.into()),
        })
    }
}

impl Found {
    pub fn new(syntaxes: Vec<Syntax>) -> Self {
        Self { syntaxes, rows: Vec::new(), bytes: 0 }
    }

    pub fn push(&mut self, row: Vec<Option<Vec<u8>>>) -> Result<(), FollowError> {
        self.bytes += row.iter().flatten().map(Vec::len).sum::<usize>();
        if self.bytes > MAX_RESULT_BYTES {
            return Err(FollowError::unfit("its result has more than 16 MB"));
        } else if row.len() != self.syntaxes.len() {
            return Err(FollowError::unfit("its result does not have the key's columns"));
        }
        self.rows.push(row);
        Ok(())
    }
}

impl PendingLookups {
    /// `binding` is `None` if the template's whole key range has to be deleted.
    pub fn add(&mut self, template: usize, key_range: &Invalidation, binding: Option<Binding>) {
        let PendingLookup { bindings, .. } = self.0.entry(template).or_insert_with(|| {
            PendingLookup { key_range: key_range.clone(), bindings: Some(BTreeSet::new()) }
        });
        *bindings = bindings.take().zip(binding).and_then(|(mut bindings, binding)| {
            bindings.insert(binding);
            (bindings.len() <= MAX_CHANGED_ROWS).then_some(bindings)
        });
    }

    pub fn append(&mut self, other: Self) {
        for (template, PendingLookup { key_range, bindings }) in other.0 {
            match bindings {
                Some(all) => {
                    all.into_iter().for_each(|it| self.add(template, &key_range, Some(it)))
                }
                None => self.add(template, &key_range, None),
            }
        }
    }

    /// The most memory that they can take.
    pub fn weight(&self) -> usize {
        let of_template = |bindings: &BTreeSet<Binding>| {
            bindings.len() * bindings.first().map_or(0, Vec::len) * MAX_PARAMETER_BYTES
        };
        self.0.values().filter_map(|lookup| lookup.bindings.as_ref()).map(of_template).sum()
    }
}

impl<C> Default for LookupChecker<C> {
    fn default() -> Self {
        Self(None)
    }
}

impl<C: LookupConnection> LookupChecker<C> {
    /// Adds a problem for each query that the database refuses, and notes the syntaxes of the
    /// others' keys. A lookup that fails costs its key range anyway, so one that cannot be tried
    /// now is no problem.
    pub fn check(&mut self, config: &SourceConfig, inspection: &mut Inspection) {
        for (index, template) in config.templates.iter().enumerate() {
            let Some(query) = &template.query else { continue };
            let (key, nulls) = (&template.key, vec![Parameter::Null; query.parameters.len()]);
            inspection.syntaxes[index].clear();
            let Ok(mut connection) = self.0.take().map_or_else(|| C::open(config), Ok) else {
                continue;
            };
            let problem = match connection.run((key, query), &[nulls], 0) {
                Ok(Found { syntaxes, .. }) => {
                    self.0 = Some(connection);
                    let misfit = key
                        .fields
                        .iter()
                        .zip(&syntaxes)
                        .find_map(|(it, &syntax)| it.misfit(syntax));
                    inspection.syntaxes[index] = syntaxes;
                    misfit
                }
                Err(FollowError::Broken(_)) => None,
                Err(error) if C::is_transient(error.code()) => None,
                Err(error) => Some(format!("its lookup fails: {error}")),
            };
            if let Some(cause) = problem {
                inspection.add_problem(Scope::Template(index), format!("{template}: {cause}"));
            }
        }
    }
}

/// One statement that runs the query `count` times. `columns` select from a table named `found`.
pub fn batched_sql(
    query: &Query,
    columns: &[String],
    [count, limit]: [usize; 2],
    placeholder: impl Fn(usize) -> String,
) -> String {
    let (columns, mut number) = (columns.join(", "), 0);
    let mut select = |_| {
        let sql = query.sql(|_| {
            number += 1;
            placeholder(number)
        });
        format!("SELECT {columns} FROM ({sql}\n) AS found")
    };
    format!("{} LIMIT {limit}", Vec::from_iter((0..count).map(&mut select)).join(" UNION ALL "))
}
