//! Finds the tables that the templates name, or that their wildcards match.
//!
//! The database's name may stand for a schema that does not exist, as it would in MySQL.

use postgres_protocol::escape::escape_literal;

use super::connection::Connection;
use super::schema::Oid;
use crate::invalidation::config::SourceConfig;
use crate::invalidation::error::FollowError;
use crate::invalidation::keys::Template;
use crate::invalidation::source::MAX_MATCHED_TABLES;

/// What one template's name comes to.
#[derive(Default)]
pub struct Matches {
    /// A wildcard's end with the first that is too many.
    pub tables: Vec<Oid>,
    /// The schemas in which a wildcard looks.
    pub schemas: Vec<String>,
}

/// By template.
pub fn find(
    connection: &mut Connection,
    config: &SourceConfig,
) -> Result<Vec<Matches>, FollowError> {
    let named = named_tables(connection, config)?;
    let of_template = |(template, id): (&Template, Option<Oid>)| match template.is_wildcard() {
        true => matches_of_wildcard(connection, template),
        false => Ok(Matches { tables: Vec::from_iter(id), schemas: Vec::new() }),
    };
    config
        .templates
        .iter()
        .zip(named.into_iter().chain(std::iter::repeat(None)))
        .map(of_template)
        .collect()
}

/// `to_regclass` would need a privilege on the schema.
fn named_tables(
    connection: &mut Connection,
    config: &SourceConfig,
) -> Result<Vec<Option<Oid>>, FollowError> {
    let (mut schemas, mut names) = (Vec::new(), Vec::new());
    for template in &config.templates {
        schemas.push(template.schema.as_deref().map_or("NULL".into(), escape_literal));
        names.push(escape_literal(&template.table));
    }
    let rows = connection.rows(&format!(
        "SELECT (SELECT oid FROM pg_class WHERE relname = table_name AND relkind IN ('r', 'p') AND CASE
                WHEN schema_name IS NULL OR (schema_id IS NULL AND schema_name = current_database())
                THEN pg_table_is_visible(oid) ELSE relnamespace = schema_id END)
        FROM unnest(ARRAY[{}]::name[], ARRAY[{}]::name[]) WITH ORDINALITY wanted(schema_name, table_name, place)
            LEFT JOIN LATERAL (SELECT oid FROM pg_namespace WHERE nspname = schema_name LIMIT 1) n(schema_id) ON true
        ORDER BY place",
        schemas.join(","),
        names.join(","),
    ))?;
    Ok(rows.iter().map(|[id]| id.parse().ok()).collect())
}

/// A partition is left to its parent, if that matches too.
fn matches_of_wildcard(
    connection: &mut Connection,
    template: &Template,
) -> Result<Matches, FollowError> {
    let schema = template.schema.as_deref().map_or("NULL".into(), escape_literal);
    let pattern = template.table.replace('\\', r"\\").replace('%', r"\%").replace('_', r"\_");
    let pattern = escape_literal(&pattern.replace('*', "%"));
    let rows = connection.rows(&format!(
        "WITH searched AS (SELECT oid, nspname FROM pg_namespace WHERE CASE
                WHEN {schema}::name IS NULL OR ({schema} = current_database()
                    AND NOT EXISTS (SELECT FROM pg_namespace WHERE nspname = current_database()))
                THEN nspname = ANY(current_schemas(false)) ELSE nspname = {schema} END),
            matched AS (SELECT oid, relispartition FROM pg_class WHERE relname LIKE {pattern}
                AND relkind IN ('r', 'p') AND relnamespace IN (SELECT oid FROM searched))
        SELECT nspname, NULL FROM searched UNION ALL
        (SELECT NULL, oid FROM matched WHERE NOT (relispartition AND EXISTS (SELECT FROM pg_inherits
                WHERE inhrelid = matched.oid AND inhparent IN (SELECT oid FROM matched)))
            ORDER BY oid LIMIT {})",
        MAX_MATCHED_TABLES + 1
    ))?;
    let mut matches = Matches::default();
    for [schema, id] in rows {
        match id.parse() {
            Ok(id) => matches.tables.push(id),
            Err(_) => matches.schemas.push(schema),
        }
    }
    Ok(matches)
}
