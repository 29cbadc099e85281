//! Whether the log has every change of a table, with old values, and what to run if it does not.
//!
//! PostgreSQL refuses the application's UPDATE and DELETE on a published table whose replica
//! identity is missing, or has a column that some publication leaves out. It does not refuse the
//! statement that brings that about. So no statement is advised unless it is known to be safe.

use std::collections::BTreeSet;

use postgres_protocol::escape::escape_identifier;
use serde::Deserialize;

use super::connection::Connection;
use super::schema::{Oid, Relation, Schema, oid_array, records};
use crate::pipeline::trouble::Trouble;

/// From this version on, generated columns count as left out.
const FIRST_TO_REFUSE_GENERATED: u32 = 18;
/// A longer entry may not fit an index, which would then refuse the row.
const MAX_INDEXED_BYTES: u32 = 2600;

pub struct Publishing<'a> {
    pub schema: &'a Schema,
    pub version: u32,
    /// Quoted.
    pub publication: String,
    pub table: &'a Relation,
    /// Those of all its templates.
    pub key_columns: BTreeSet<&'a String>,
}

#[derive(Default)]
pub struct Report {
    pub problem: Option<String>,
    /// No replica identity can safely give the old values, so an update deletes a prefix.
    pub lacks_old_values: bool,
}

/// What limits the choice of a relation's replica identity.
#[derive(Deserialize)]
struct Limits {
    id: Oid,
    generated: Vec<String>,
    primary_key: Vec<String>,
    /// The columns that are NOT NULL and of a bounded length, each with that.
    indexable: Vec<(String, u32)>,
    /// Of any publication that has it, or what it is a partition of.
    column_lists: Vec<Vec<String>>,
}

impl Publishing<'_> {
    pub fn check(&self, connection: &mut Connection) -> Result<Report, Trouble> {
        let Self { schema, table, key_columns, .. } = self;
        let members = schema.members(table);
        if let Some(problem) = self.obstacle(&members) {
            return Ok(Report { problem: Some(problem), lacks_old_values: false });
        }
        let leaves: Vec<_> = members.iter().copied().filter(|it| !it.is_partitioned()).collect();
        let (publishing, unpublished) = self.publishing_statements(&leaves);

        // The log's description of a row comes from the relation that publishes it.
        let publishers = leaves.iter().filter_map(|leaf| schema.publisher(leaf));
        let mut doubtful: Vec<_> = (publishers.filter(|it| it.is_partitioned()))
            .chain(Some(*table).filter(|it| it.is_partitioned() && !unpublished.is_empty()))
            .filter(|it| !key_columns.is_empty() && !it.identifies(key_columns))
            .collect();
        doubtful.extend(leaves.iter().filter(|it| !it.identifies(key_columns)));
        doubtful.extend(&unpublished);
        doubtful.sort_by_key(|relation| relation.id);
        doubtful.dedup_by_key(|relation| relation.id);

        let (mut report, mut statements) = (Report::default(), Vec::new());
        for limits in self.limits(&doubtful, connection)? {
            let Some(relation) = schema.relations.get(&limits.id) else { continue };
            let is_safe = relation.is_partitioned() || self.takes_writes(relation, &limits);
            match self.identity_statements(relation, &limits) {
                _ if is_safe && relation.identifies(key_columns) => {}
                Some(fix) => statements.push(fix),
                None if is_safe => report.lacks_old_values = true,
                None => {
                    report.problem = Some(format!(
                        "{} cannot be published without breaking its updates: it needs a primary key with \
                         no generated column, within each publication's column list, as its replica identity",
                        relation.name
                    ));
                    return Ok(report);
                }
            }
        }
        let fault = if publishing.is_empty() { "the old values" } else { "changes" };
        statements.extend(publishing);
        report.problem = (!statements.is_empty()).then(|| {
            format!("the log lacks {fault} of {}: run {}", table.name, statements.join(" "))
        });
        Ok(report)
    }

    /// A problem that no statement is sure to fix.
    fn obstacle(&self, members: &[&Relation]) -> Option<String> {
        if let Some(foreign) = members.iter().find(|it| !matches!(it.kind, 'r' | 'p')) {
            return Some(format!(
                "{} is a foreign table, whose changes no log here has",
                foreign.name
            ));
        }
        self.schema.publication.as_ref().filter(|it| !it.has_all_operations).map(|_| {
            format!(
                "the publication {} leaves out some kinds of change, and widening it could break \
                 the updates of its other tables: add ?publication=NAME to the URL for a new one",
                self.publication
            )
        })
    }

    /// Also the leaves that those would publish, or publish otherwise.
    fn publishing_statements<'r>(&self, leaves: &[&'r Relation]) -> (Vec<String>, Vec<&'r Relation>)
    where
        Self: 'r,
    {
        let (schema, alter) = (self.schema, format!("ALTER PUBLICATION {}", self.publication));
        let is_narrowed = |relation: &&Relation| {
            relation.entry.as_ref().is_some_and(|entry| {
                let lacks = |column: &&String| !entry.columns.contains(column);
                entry.has_row_filter
                    || (!entry.columns.is_empty() && self.key_columns.iter().any(lacks))
            })
        };
        let (mut logging, mut listing, mut affected) = (Vec::new(), BTreeSet::new(), Vec::new());
        for &leaf in leaves {
            let earlier = (logging.len(), listing.len());
            if !leaf.is_logged {
                logging.push(format!("ALTER TABLE {} SET LOGGED;", leaf.name));
            }
            for Relation { name, .. } in schema.lineage(leaf).filter(is_narrowed) {
                listing.insert(format!(
                    "{alter} DROP TABLE ONLY {name}; {alter} ADD TABLE ONLY {name};"
                ));
            }
            let is_unlisted = schema.publisher(leaf).is_none();
            if is_unlisted {
                // A later partition would be published too, and has an identity only from a primary key.
                let is_whole = self.table.is_partitioned() && self.table.has_primary_key;
                let name = if is_whole { &self.table.name } else { &leaf.name };
                listing.insert(format!("{alter} ADD TABLE ONLY {name};"));
            }
            if is_unlisted || earlier != (logging.len(), listing.len()) {
                affected.push(leaf);
            }
        }
        (logging.into_iter().chain(listing).collect(), affected)
    }

    /// Whether it can be published as it is.
    fn takes_writes(&self, relation: &Relation, limits: &Limits) -> bool {
        if relation.has_full_identity {
            self.allows_full(limits)
        } else {
            relation.has_identity() && self.allows(&relation.identity, limits)
        }
    }

    fn allows_full(&self, limits: &Limits) -> bool {
        limits.column_lists.is_empty()
            && (limits.generated.is_empty() || self.version < FIRST_TO_REFUSE_GENERATED)
    }

    fn allows(&self, identity: &[String], limits: &Limits) -> bool {
        let is_published = |column: &String| {
            limits.column_lists.iter().all(|list| list.contains(column))
                && !(limits.generated.contains(column) && self.version >= FIRST_TO_REFUSE_GENERATED)
        };
        identity.iter().all(is_published)
    }

    /// With a generated column an index comes first, since FULL would not survive an upgrade.
    fn identity_statements(&self, relation: &Relation, limits: &Limits) -> Option<String> {
        let name = &relation.name;
        let full = format!("ALTER TABLE {name} REPLICA IDENTITY FULL;");
        if relation.is_partitioned() || (limits.generated.is_empty() && self.allows_full(limits)) {
            return Some(full);
        }
        // It must stay unique, and keep the columns that any row filter may use.
        let unique =
            if relation.identity.is_empty() { &limits.primary_key } else { &relation.identity };
        let mut columns = unique.clone();
        columns.extend(
            self.key_columns.iter().filter(|it| !unique.contains(it)).map(|&it| it.clone()),
        );
        let bytes =
            |column: &String| limits.indexable.iter().find(|it| it.0 == *column).map(|it| it.1);
        let total_bytes: Option<u32> = columns.iter().map(bytes).sum();
        let is_safe =
            !unique.is_empty() && !relation.has_full_identity && self.allows(&columns, limits);
        if !is_safe || total_bytes.is_none_or(|bytes| bytes > MAX_INDEXED_BYTES) {
            return self.allows_full(limits).then_some(full);
        }
        let columns = Vec::from_iter(columns.iter().map(|it| escape_identifier(it))).join(", ");
        let index =
            format!("lookaside_{}_{:08x}", relation.id, crc32fast::hash(columns.as_bytes()));
        Some(format!(
            "CREATE UNIQUE INDEX CONCURRENTLY IF NOT EXISTS {index} ON {name} ({columns}); \
             ALTER TABLE {name} REPLICA IDENTITY USING INDEX {index};"
        ))
    }

    fn limits(
        &self,
        relations: &[&Relation],
        connection: &mut Connection,
    ) -> Result<Vec<Limits>, Trouble> {
        if relations.is_empty() {
            return Ok(Vec::new());
        }
        let listed = if self.version >= 15 { "prattrs::int2[]" } else { "NULL::int2[]" };
        let query = format!(
            "SELECT id::int8,
                ARRAY(SELECT attname FROM pg_attribute WHERE attrelid = id AND attgenerated <> '' AND NOT attisdropped) AS generated,
                ARRAY(SELECT attname FROM pg_index JOIN pg_attribute ON attrelid = id AND attnum = ANY((indkey::int2[])[0:indnkeyatts - 1])
                    WHERE indrelid = id AND indisprimary AND indimmediate) AS primary_key,
                ARRAY(SELECT json_build_array(attname, CASE WHEN attlen > 0 THEN attlen ELSE 4 * atttypmod END)
                    FROM pg_attribute WHERE attrelid = id AND attnum > 0 AND attnotnull
                        AND (attlen > 0 OR (atttypid IN ('varchar'::regtype, 'bpchar'::regtype) AND atttypmod > 0))) AS indexable,
                ARRAY(SELECT (SELECT json_agg(attname) FROM pg_attribute WHERE attrelid = prrelid AND attnum = ANY({listed}))
                    FROM pg_publication_rel WHERE {listed} IS NOT NULL
                        AND (prrelid = id OR prrelid IN (SELECT relid FROM pg_partition_ancestors(id)))) AS column_lists
            FROM unnest({}) id",
            oid_array(relations.iter().map(|relation| &relation.id)),
        );
        records(connection, &query)
    }
}
