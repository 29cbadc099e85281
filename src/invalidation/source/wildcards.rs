//! What an inspection makes of the tables that a template's wildcard matches, in any database.

use std::collections::BTreeMap;

use super::inspection::Inspection;
use crate::invalidation::config::Scope;
use crate::invalidation::keys::{Syntax, Template, describe};

/// The most tables that one wildcard may match. Each costs every inspection some time.
pub const MAX_MATCHED_TABLES: usize = 1000;
/// Parts the template, the qualified table and the table in the name of a shape.
const SEPARATOR: char = '\0';

/// The template for each of its tables, which are given by name. `has_column` takes the index of
/// a table, and a column's name.
pub fn bind(
    (index, template): (usize, &Template),
    tables: &[&str],
    has_column: impl Fn(usize, &str) -> bool,
    inspection: &mut Inspection,
) -> Vec<Template> {
    if !template.is_wildcard() {
        return vec![template.clone(); tables.len()];
    } else if tables.len() > MAX_MATCHED_TABLES {
        let cause = format!("{template}: it matches more than {MAX_MATCHED_TABLES} tables");
        inspection.add_problem(Scope::Template(index), cause);
        return Vec::new();
    } else if tables.is_empty() {
        inspection.warnings.push(format!("no table matches {template} yet"));
    }
    let lacking = |table| {
        let columns = template.fields().iter().map(|field| &field.column);
        columns.chain(&template.watched).find(|column| !has_column(table, column))
    };
    // A column that no table has is a slip, which the check of each table then reports.
    let is_slip = (0..tables.len()).all(|table| lacking(table).is_some());
    let for_table = |(table, name): (usize, &&str)| {
        let bound = template.for_table(name);
        let Some(column) = lacking(table).filter(|_| !is_slip) else { return bound };
        let keys = describe([&bound.key_range()]);
        inspection.warnings.push(format!(
            "{name} has no column {column:?} for {template}, so each of its changes deletes {keys}"
        ));
        bound.without_columns()
    };
    tables.iter().enumerate().map(for_table).collect()
}

/// The syntaxes that hold for all the tables of a template.
pub fn common_syntaxes<'a>(
    template: &Template,
    of_tables: impl Iterator<Item = &'a Vec<Syntax>>,
) -> Vec<Syntax> {
    let merge = |first: Vec<Syntax>, second: Vec<Syntax>| match first == second {
        true => first,
        false => {
            let common = |field| first.get(field).filter(|&it| second.get(field) == Some(it));
            (0..template.fields().len()).map(|it| *common(it).unwrap_or(&Syntax::Text)).collect()
        }
    };
    of_tables.cloned().reduce(merge).unwrap_or_default()
}

/// The name under which a baseline keeps what was seen of one table of a template.
pub fn shape_name(template: &Template, qualified: &str, table: &str) -> String {
    match template.is_wildcard() {
        true => format!("{template}{SEPARATOR}{qualified}{SEPARATOR}{table}"),
        false => template.to_string(),
    }
}

/// Adds a change for each table that has begun or ceased to match between two baselines. It may
/// have come or gone with its rows, by a rename, and until now its cascades were not known.
pub fn note_made_and_dropped<S>(
    templates: &[Template],
    [old, new]: [&BTreeMap<String, S>; 2],
    inspection: &mut Inspection,
) {
    let made = new.keys().filter(|name| !old.contains_key(*name));
    for name in made.chain(old.keys().filter(|name| !new.contains_key(*name))) {
        let [table, _, text] = name.rsplitn(3, SEPARATOR).collect::<Vec<_>>()[..] else { continue };
        let Some(index) = templates.iter().position(|it| it.to_string() == text) else { continue };
        let cause = format!("a table that matches {text} has been made, renamed or dropped");
        inspection.add_table_change(index, &templates[index].for_table(table), cause);
    }
}
