//! The tables that the templates name, with each wildcard replaced by the tables that it matches.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;

use super::connection::Connection;
use super::table::{NO_PRIVILEGE, NO_SUCH_TABLE, TableName};
use super::tokens::quoted;
use crate::invalidation::config::SourceConfig;
use crate::invalidation::error::FollowError;
use crate::invalidation::source::MAX_MATCHED_TABLES;

/// The tables by template. A wildcard's end with the first that is too many.
pub fn list_tables(
    config: &SourceConfig,
    connection: &mut Connection,
) -> Result<Vec<Vec<TableName>>, FollowError> {
    let (mut by_schema, mut by_template) = (BTreeMap::new(), Vec::new());
    for template in &config.templates {
        let name = TableName::of(template, config);
        if !template.is_wildcard() {
            by_template.push(vec![name]);
            continue;
        }
        let tables = match by_schema.entry(name.schema.clone()) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => entry.insert(tables_in(&name.schema, connection)?),
        };
        let matched = tables.iter().filter(|table| template.matches_table(table, true));
        let matched = matched.take(MAX_MATCHED_TABLES + 1).cloned();
        by_template.push(matched.map(|table| TableName { table, ..name.clone() }).collect());
    }
    Ok(by_template)
}

/// A name that no table has. The server says so only to a user who may see all tables of the
/// database, as a wildcard needs.
pub fn probe(schema: &str) -> TableName {
    TableName { schema: schema.into(), table: "*".into() }
}

fn tables_in(schema: &str, connection: &mut Connection) -> Result<Vec<String>, FollowError> {
    if schema.is_empty() {
        return Ok(Vec::new());
    }
    match connection.query(&format!("SHOW FULL TABLES FROM {}", quoted(schema))) {
        Err(error)
            if NO_SUCH_TABLE.contains(&error.code()) || NO_PRIVILEGE.contains(&error.code()) =>
        {
            Ok(Vec::new())
        }
        rows => {
            let rows = rows?.into_iter().filter_map(|row| <[String; 2]>::try_from(row).ok());
            let tables = rows.filter(|[_, kind]| !kind.ends_with("VIEW") && kind != "SEQUENCE");
            Ok(tables.map(|[table, _]| table).collect())
        }
    }
}
