//! Whether the server publishes all that is needed, and what to run if it does not.
//!
//! Its log shows no change of schema, so the tables are looked at again and again.

use std::collections::BTreeSet;

use postgres_protocol::escape::{escape_identifier, escape_literal};

use super::connection::Connection;
use crate::pipeline::source::Subject;
use crate::pipeline::template::Template;
use crate::pipeline::trouble::{Findings, Trouble};

/// A template's table.
#[derive(Default)]
pub struct Table {
    /// `None` if it is missing, and the template does not say.
    pub schema: Option<String>,
    /// If one of these stops being true, rows may have changed that the log does not show.
    pub facts: BTreeSet<String>,
    pub problems: Vec<String>,
    pub is_published: bool,
    has_heirs: bool,
}

struct Publication {
    name: String,
    id: String,
    has_all_operations: bool,
    is_via_root: bool,
}

pub fn settings(connection: &mut Connection, subject: &Subject) -> Result<Findings, Trouble> {
    let [version, level, is_standby, feedback, may_replicate, kept, synchronous] = connection
        .row(
            "SELECT current_setting('server_version_num'), current_setting('wal_level'), pg_is_in_recovery(),
                current_setting('hot_standby_feedback'),
                rolreplication OR rolsuper OR EXISTS (
                    SELECT FROM pg_roles WHERE rolname = 'rds_replication' AND pg_has_role(oid, 'member')),
                current_setting('max_slot_wal_keep_size', true), current_setting('synchronous_standby_names')
            FROM pg_roles WHERE rolname = current_user",
        )?
        .unwrap_or_default();
    let (version, is_standby) = (version.parse::<u32>().unwrap_or(0) / 10_000, is_standby == "t");
    let user = escape_identifier(&subject.database.user);
    let those_that_hold = |list: &[(bool, &str)]| {
        list.iter().filter(|(holds, _)| *holds).map(|(_, text)| text.to_string()).collect()
    };
    let mut findings = Findings {
        settings: those_that_hold(&[
            (version < 14, "it needs PostgreSQL 14 or later"),
            (is_standby && version < 16, "a standby needs PostgreSQL 16 or later"),
            (
                level != "logical",
                &format!(
                    "wal_level is {level}: run ALTER SYSTEM SET wal_level = logical; and restart the server"
                ),
            ),
            (
                is_standby && feedback != "on",
                "hot_standby_feedback is off: run ALTER SYSTEM SET hot_standby_feedback = on; SELECT pg_reload_conf();",
            ),
            (
                may_replicate != "t",
                &format!("the log is not readable: run ALTER ROLE {user} REPLICATION;"),
            ),
        ]),
        warnings: those_that_hold(&[
            (
                kept == "-1",
                "while this process is down, the database keeps its log without limit: ALTER SYSTEM SET max_slot_wal_keep_size = '10GB';",
            ),
            (
                synchronous.contains('*'),
                "synchronous_standby_names has a *, so commits may wait for this process",
            ),
        ]),
        templates: Vec::new(),
    };
    if publication(connection, subject)?.is_none() {
        let names: BTreeSet<_> = subject
            .templates
            .iter()
            .map(|template| written_name(connection, template, subject))
            .collect::<Result<_, _>>()?;
        let tables = if names.is_empty() {
            String::new()
        } else {
            format!(" FOR TABLE {}", Vec::from_iter(names).join(", "))
        };
        let name = escape_identifier(&subject.database.publication);
        findings.settings.push(format!("there is no publication: run CREATE PUBLICATION {name}{tables} WITH (publish_via_partition_root = true);"));
    }
    Ok(findings)
}

pub fn templates(
    connection: &mut Connection,
    subject: &Subject,
    findings: &mut Findings,
) -> Result<(), Trouble> {
    for (template, table) in subject.templates.iter().zip(tables(connection, subject)?) {
        findings
            .templates
            .extend(table.problems.iter().map(|problem| format!("{template}: {problem}")));
        findings.warnings.extend(table.has_heirs.then(|| {
            format!("{template}: tables that inherit from it need templates of their own")
        }));
    }
    Ok(())
}

/// By template.
pub fn tables(connection: &mut Connection, subject: &Subject) -> Result<Vec<Table>, Trouble> {
    let publication = publication(connection, subject)?;
    subject
        .templates
        .iter()
        .map(|template| table(connection, template, subject, publication.as_ref()))
        .collect()
}

fn publication(
    connection: &mut Connection,
    subject: &Subject,
) -> Result<Option<Publication>, Trouble> {
    let name = &subject.database.publication;
    let row = connection.row(&format!(
        "SELECT oid, pubinsert AND pubupdate AND pubdelete AND pubtruncate, pubviaroot FROM pg_publication WHERE pubname = {}",
        escape_literal(name),
    ))?;
    Ok(row.map(|[id, all, via_root]| Publication {
        name: escape_identifier(name),
        id,
        has_all_operations: all == "t",
        is_via_root: via_root == "t",
    }))
}

/// The database's name may stand in the place of a schema that does not exist, as it would in MySQL.
fn written_name(
    connection: &mut Connection,
    template: &Template,
    subject: &Subject,
) -> Result<String, Trouble> {
    let table = escape_identifier(&template.table);
    let Some(schema) = &template.schema else { return Ok(table) };
    let query = format!("SELECT FROM pg_namespace WHERE nspname = {}", escape_literal(schema));
    let is_database = *schema == subject.database.name && connection.query(&query)?.is_empty();
    Ok(if is_database { table } else { format!("{}.{table}", escape_identifier(schema)) })
}

fn table(
    connection: &mut Connection,
    template: &Template,
    subject: &Subject,
    publication: Option<&Publication>,
) -> Result<Table, Trouble> {
    let name = written_name(connection, template, subject)?;
    let (mut table, is_qualified) = (Table::default(), name != escape_identifier(&template.table));
    let schema = template.schema.as_deref().filter(|_| is_qualified);
    // to_regclass would need a privilege on the schema.
    let place = schema.map_or("pg_table_is_visible(c.oid)".into(), |schema| {
        format!("nspname = {}", escape_literal(schema))
    });
    let found = connection.row(&format!(
        "SELECT c.oid, nspname, relkind, relpersistence FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace
        WHERE relname = {} AND {place} AND relkind IN ('r', 'p')",
        escape_literal(&template.table),
    ))?;
    let Some([id, schema, kind, persistence]) = found else {
        return Ok(Table {
            schema: schema.map(str::to_owned),
            problems: vec![format!("there is no table {name}")],
            ..table
        });
    };
    table.schema = Some(schema);
    table.facts.insert(format!("table {id}"));
    table.check_columns(connection, template, &id)?;
    table.check_parts(connection, template, &id, kind == "p")?;
    match publication {
        _ if persistence != "p" => {
            table.problems.push(format!("it is not logged: run ALTER TABLE {name} SET LOGGED;"))
        }
        Some(publication) => {
            table.check_publication(connection, template, (&id, &name), kind == "p", publication)?
        }
        None => {}
    }
    Ok(table)
}

impl Table {
    fn check_columns(
        &mut self,
        connection: &mut Connection,
        template: &Template,
        id: &str,
    ) -> Result<(), Trouble> {
        let columns = connection.rows(&format!(
            "SELECT attname, attnum, xmin, attgenerated FROM pg_attribute WHERE attrelid = {id} AND attnum > 0 AND NOT attisdropped"
        ))?;
        // The type's id would not do: ALTER ... TYPE can keep it, and still rewrite every value.
        self.facts.extend(
            columns
                .iter()
                .map(|[name, number, version, _]| format!("column {number} {version} {name}")),
        );
        for column in template.fields.iter().map(|field| &field.column) {
            match columns.iter().find(|[name, ..]| name == column) {
                Some([.., generated]) if generated.is_empty() => {}
                Some(_) => {
                    self.problems.push(format!("{column} is generated, which the log leaves out"))
                }
                None => {
                    let names: Vec<_> = columns.iter().map(|[name, ..]| name).collect();
                    self.problems.push(format!("there is no column {column:?}, only {names:?}"));
                }
            }
        }
        Ok(())
    }

    /// The table and its partitions. With no identity, publishing would make the application's updates fail.
    fn check_parts(
        &mut self,
        connection: &mut Connection,
        template: &Template,
        id: &str,
        is_partitioned: bool,
    ) -> Result<(), Trouble> {
        let parts = connection.rows(&format!(
            "WITH RECURSIVE part(id) AS (SELECT {id}::oid UNION SELECT inhrelid FROM pg_inherits JOIN part ON inhparent = id)
            SELECT id, id::regclass, relfilenode, relreplident, (
                SELECT json_agg(attname) FROM pg_index JOIN pg_attribute ON attrelid = id AND attnum = ANY(indkey)
                WHERE indrelid = id AND indimmediate AND CASE relreplident WHEN 'd' THEN indisprimary WHEN 'i' THEN indisreplident END)
            FROM part JOIN pg_class ON oid = id"
        ))?;
        self.has_heirs = !is_partitioned && parts.len() > 1;
        for [part, name, file, identity, key] in
            parts.iter().filter(|[part, _, _, _, _]| is_partitioned || part == id)
        {
            // The log shows neither the loss of a partition nor its truncation, which gives it a new file.
            self.facts.extend((part != id).then(|| format!("partition {part} {file}")));
            let key: Vec<String> = serde_json::from_str(key).unwrap_or_default();
            if identity != "f"
                && (key.is_empty()
                    || template.fields.iter().any(|field| !key.contains(&field.column)))
            {
                self.problems.push(format!(
                    "the log lacks its old values: run ALTER TABLE {name} REPLICA IDENTITY FULL;"
                ));
            }
        }
        Ok(())
    }

    fn check_publication(
        &mut self,
        connection: &mut Connection,
        template: &Template,
        (id, name): (&str, &str),
        is_partitioned: bool,
        publication: &Publication,
    ) -> Result<(), Trouble> {
        let entry = connection.row(&format!(
            "SELECT to_jsonb(t) ->> 'rowfilter', to_jsonb(t) ->> 'attnames',
                (SELECT oid FROM pg_publication_rel WHERE prpubid = p.oid AND prrelid = {id})
            FROM pg_publication_tables t JOIN pg_publication p USING (pubname)
            WHERE p.oid = {} AND schemaname = {} AND tablename = {}",
            publication.id,
            escape_literal(self.schema.as_deref().unwrap_or_default()),
            escape_literal(&template.table),
        ))?;
        let lacks_a_column = |list: &str| {
            serde_json::from_str::<Vec<String>>(list)
                .is_ok_and(|list| template.fields.iter().any(|field| !list.contains(&field.column)))
        };
        let alter = format!("ALTER PUBLICATION {}", publication.name);
        let fix = match entry {
            _ if !publication.has_all_operations => {
                format!("{alter} SET (publish = 'insert, update, delete, truncate');")
            }
            _ if is_partitioned && !publication.is_via_root => {
                format!("{alter} SET (publish_via_partition_root = true);")
            }
            None => format!("{alter} ADD TABLE {name};"),
            Some([filter, columns, _])
                if !filter.is_empty() || (self.problems.is_empty() && lacks_a_column(&columns)) =>
            {
                format!("{alter} DROP TABLE {name}; {alter} ADD TABLE {name};")
            }
            Some([_, _, entry]) => {
                self.is_published = true;
                self.facts.insert(format!("publication {} {entry}", publication.id));
                return Ok(());
            }
        };
        self.problems.push(format!("not all its changes are published: run {fix}"));
        Ok(())
    }
}
