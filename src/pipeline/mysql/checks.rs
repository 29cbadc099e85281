//! Whether the server logs all that is needed, and what to run if it does not.

use std::collections::HashMap;

use super::columns::encoding_named;
use super::connection::{Connection, Row};
use super::schema_of;
use crate::pipeline::source::Subject;
use crate::pipeline::template::{Field, Filter, Template};
use crate::pipeline::trouble::{Findings, Trouble};

const USABLE_TYPES: [&str; 20] = [
    "tinyint",
    "smallint",
    "mediumint",
    "int",
    "bigint",
    "char",
    "varchar",
    "tinytext",
    "text",
    "mediumtext",
    "longtext",
    "binary",
    "varbinary",
    "tinyblob",
    "blob",
    "mediumblob",
    "longblob",
    "enum",
    "date",
    "uuid",
];
const CASCADES: [&str; 4] =
    ["ON DELETE CASCADE", "ON DELETE SET", "ON UPDATE CASCADE", "ON UPDATE SET"];
const NO_SUCH_TABLE: [&str; 2] = ["1049", "1146"];
const NO_PRIVILEGE: [&str; 3] = ["1044", "1142", "1143"];

/// The problems that make the log useless.
pub fn settings(connection: &mut Connection, subject: &Subject) -> Result<Vec<String>, Trouble> {
    let pairs = connection
        .query("SHOW GLOBAL VARIABLES")?
        .into_iter()
        .filter_map(|row| <[String; 2]>::try_from(row).ok());
    let variables: HashMap<_, _> = pairs.map(|[name, value]| (name, value)).collect();
    let is_mariadb = connection.is_mariadb;
    let is_replica = !is_mariadb
        || variables.get("gtid_slave_pos").is_some_and(|position| !position.is_empty())
        || connection.value("SHOW GLOBAL STATUS LIKE 'Slave_running'", 1)? == "ON";
    let (has_templates, has_statements) =
        (!subject.templates.is_empty(), subject.statements_name_keys);
    let updates = if variables.contains_key("log_replica_updates") {
        "log_replica_updates"
    } else {
        "log_slave_updates"
    };
    let annotations =
        if is_mariadb { "binlog_annotate_row_events" } else { "binlog_rows_query_log_events" };
    let mut problems = Vec::new();
    for (is_needed, name, wanted, needs_restart) in [
        (true, "log_bin", "ON", true),
        (!is_mariadb, "enforce_gtid_consistency", "ON", false),
        (!is_mariadb, "gtid_mode", "ON", true),
        (is_replica, updates, "ON", true),
        (true, "binlog_format", "ROW", false),
        (has_templates, "binlog_row_image", "FULL", false),
        (has_templates, "binlog_row_metadata", "FULL", false),
        (has_statements, annotations, "ON", false),
        (has_statements && is_mariadb && is_replica, "replicate_annotate_row_events", "ON", true),
    ] {
        let value = variables.get(name).map_or("unknown to this server", String::as_str);
        let line = if name == "log_bin" { name.into() } else { format!("{name}={wanted}") };
        let fix = match (needs_restart, is_mariadb) {
            (true, _) => format!("put {line} under [mysqld] in my.cnf, and restart the server"),
            (false, true) => {
                format!("run SET GLOBAL {line}; and put {line} under [mysqld] in my.cnf")
            }
            (false, false) => format!("run SET PERSIST {line};"),
        };
        let choice = if name.contains("annotate") || name == annotations {
            " (or give --templates-only)"
        } else {
            ""
        };
        problems.extend(
            (is_needed && value != wanted).then(|| format!("{name} is {value}: {fix}{choice}")),
        );
    }
    Ok(problems)
}

/// As a GRANT names it.
pub fn account(connection: &mut Connection) -> Result<String, Trouble> {
    let account = connection.value("SELECT CURRENT_USER()", 0)?;
    let (user, host) = account.rsplit_once('@').unwrap_or((&account, "%"));
    Ok(format!("{}@{}", quoted(user), quoted(host)))
}

pub fn templates(
    connection: &mut Connection,
    subject: &Subject,
    findings: &mut Findings,
) -> Result<(), Trouble> {
    // Only a user with a further privilege is told of the filters.
    let status = connection
        .query("SHOW MASTER STATUS")
        .or_else(|_| connection.query("SHOW BINARY LOG STATUS"));
    let filter = |column: usize| -> Vec<&str> {
        status
            .iter()
            .flatten()
            .filter_map(|row| row.get(column))
            .flat_map(|list| list.split_terminator(','))
            .collect()
    };
    let (only, never) = (filter(2), filter(3));
    for template in &subject.templates {
        let schema = schema_of(template, subject);
        let problem = if schema.is_empty() {
            Some("name its database, in the URL or before the table".into())
        } else if never.contains(&schema) || !(only.is_empty() || only.contains(&schema)) {
            Some(
                "binlog_do_db or binlog_ignore_db in my.cnf keeps its database out of the log"
                    .into(),
            )
        } else {
            table(
                connection,
                template,
                &format!("{}.{}", quoted(schema), quoted(&template.table)),
                findings,
            )?
        };
        findings.templates.extend(problem.map(|problem| format!("{template}: {problem}")));
    }
    findings.warnings.dedup();
    Ok(())
}

fn table(
    connection: &mut Connection,
    template: &Template,
    name: &str,
    findings: &mut Findings,
) -> Result<Option<String>, Trouble> {
    let definition = match connection.value(&format!("SHOW CREATE TABLE {name}"), 1) {
        Err(trouble) if NO_SUCH_TABLE.contains(&trouble.code()) => {
            return Ok(Some(format!("there is no table {name}")));
        }
        Err(trouble) if NO_PRIVILEGE.contains(&trouble.code()) => {
            let account = account(connection)?;
            return Ok(Some(format!(
                "if there is such a table, run GRANT SELECT ON {name} TO {account};"
            )));
        }
        definition => definition?,
    };
    if !definition.starts_with("CREATE TABLE") {
        return Ok(Some(format!("{name} is a view; name the table behind it")));
    }
    let cascades = |line: &&str| {
        line.contains("FOREIGN KEY") && CASCADES.iter().any(|rule| line.contains(rule))
    };
    let is_native = "SHOW VARIABLES LIKE 'innodb_native_foreign_keys'";
    if let Some(line) = definition.lines().find(cascades)
        && connection.value(is_native, 1)? != "OFF"
    {
        let line = line.trim().trim_end_matches(',');
        findings
            .warnings
            .push(format!("the log does not show the rows of {name} that change by {line}"));
    }
    let columns = connection.query(&format!("SHOW FULL COLUMNS FROM {name}"))?;
    // The log does not say how long such a value is, so the rest of the row would be misread.
    let has_old_fraction =
        |row: &&Row| row.get(1).is_some_and(|kind| kind.contains(") /* mariadb-5.3"));
    if let Some(row) = columns.iter().find(has_old_fraction) {
        return Ok(Some(format!(
            "{} has an old format: run SET GLOBAL mysql56_temporal_format=ON; ALTER TABLE {name} FORCE;",
            row[0]
        )));
    }
    Ok(template.fields.iter().find_map(|field| column(field, &columns)))
}

fn column(Field { column, filter, .. }: &Field, columns: &[Row]) -> Option<String> {
    let found = columns
        .iter()
        .find(|row| row.first().is_some_and(|name| name.eq_ignore_ascii_case(column)));
    let Some([_, full_type, collation, ..]) = found.map(Vec::as_slice) else {
        let names: Vec<_> = columns.iter().filter_map(|row| row.first()).collect();
        return Some(format!("there is no column {column:?}, only {names:?}"));
    };
    let (kind, charset) = (full_type.split(['(', ' ']).next()?, collation.split('_').next()?);
    if !USABLE_TYPES.contains(&kind)
        || full_type.contains("COMPRESSED")
        || full_type.contains("zerofill")
    {
        Some(format!(
            "{column} is {full_type}; a key can have integers, text, bytes, ENUM, DATE and UUID"
        ))
    } else if kind == "uuid" && !matches!(filter, Filter::Uuid | Filter::Hex) {
        Some(format!("the log has a UUID as bytes, so write {{{column}:uuid}}"))
    } else if !charset.is_empty() && encoding_named(charset).is_none() {
        Some(format!("{column} is in {charset}, which is not supported"))
    } else {
        None
    }
}

fn quoted(name: &str) -> String {
    format!("`{}`", name.replace('`', "``"))
}
