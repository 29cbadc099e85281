//! What the inspector and the reader of the log tell each other.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use parking_lot::Mutex;

use super::activity::LogObservations;
use super::cascades::Cascade;
use super::table::{Table, TableName};
use crate::base::latest::Latest;
use crate::invalidation::keys::{Syntax, Template};

/// The state that the inspector and the decoder share.
#[derive(Default)]
pub struct Catalog {
    pub decoding: Latest<Decoding>,
    pub observations: Mutex<LogObservations>,
    /// The tables whose definitions are to be read again.
    pub altered: Mutex<BTreeSet<TableName>>,
}

/// What the decoder needs to know of the tables, as of the last inspection.
#[derive(Default, PartialEq)]
pub struct Decoding {
    /// While one of these problems stands, the log is not worth asking for.
    pub server_problems: Vec<String>,
    pub is_durable: bool,
    /// The followed tables, and those whose changes cascade to them.
    pub tables: BTreeMap<TableName, Table>,
    pub targets: Vec<Arc<Target>>,
}

/// One table of one template, and what the decoder needs to know of it.
#[derive(PartialEq)]
pub struct Target {
    /// The index of the template.
    pub index: usize,
    pub name: TableName,
    /// The template for this table, even if it was written with a wildcard.
    pub template: Template,
    pub syntaxes: Vec<Syntax>,
    pub cascades: BTreeSet<Cascade>,
}

impl Target {
    /// For a table whose definition is not known.
    pub fn new(index: usize, name: TableName, template: Template) -> Self {
        Self { index, name, template, syntaxes: Vec::new(), cascades: BTreeSet::new() }
    }
}
