//! What the inspector and the reader of the log tell each other.

use std::collections::{BTreeMap, BTreeSet};

use parking_lot::Mutex;

use super::activity::LogObservations;
use super::cascades::Cascade;
use super::table::{Table, TableName};
use crate::base::latest::Latest;
use crate::invalidation::keys::Syntax;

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
    /// By template.
    pub targets: Vec<TemplateDecoding>,
}

/// What the decoder needs to know of one template's table.
#[derive(Default, PartialEq)]
pub struct TemplateDecoding {
    pub syntaxes: Vec<Syntax>,
    pub cascades: BTreeSet<Cascade>,
}

impl Decoding {
    pub fn syntaxes(&self, template: usize) -> &[Syntax] {
        self.targets.get(template).map_or(&[], |target| &target.syntaxes)
    }

    /// All cascades, each with the index of its template.
    pub fn cascades(&self) -> impl Iterator<Item = (usize, &Cascade)> {
        let targets = self.targets.iter().enumerate();
        targets.flat_map(|(index, target)| target.cascades.iter().map(move |it| (index, it)))
    }
}
