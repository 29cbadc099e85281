//! Whether the log has every change of a table, with old values, and what to run if it does not.
//!
//! PostgreSQL refuses the application's UPDATE and DELETE on a published table whose replica
//! identity is missing, or has a column that some publication leaves out. It does not refuse the
//! statement that brings that about. So no statement is advised unless it is known to be safe.
//! A unique index is not: it makes concurrent upserts fail, and goes when a column is dropped.

use std::collections::BTreeSet;

use serde::Deserialize;

use super::connection::Connection;
use super::schema::{Oid, Relation, Schema, oid_array, records};
use crate::invalidation::error::FollowError;

/// From this version on, generated columns count as left out.
const FIRST_TO_REFUSE_GENERATED: u32 = 18;
const FULL_CAUTION: &str =
    " (from PostgreSQL 18 on, undo FULL before the table has a generated column)";

/// Checks one table's publication and replica identity.
pub struct PublicationCheck<'a> {
    pub schema: &'a Schema,
    pub version: u32,
    /// The publication's name, quoted.
    pub publication: String,
    pub table: &'a Relation,
    /// The columns whose old values are needed.
    pub key_columns: BTreeSet<&'a String>,
}

/// The result of a [`PublicationCheck`].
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
    /// The column lists of every publication that has the relation, or a table that it is a
    /// partition of.
    column_lists: Vec<Vec<String>>,
}

impl PublicationCheck<'_> {
    pub fn check(&self, connection: &mut Connection) -> Result<Report, FollowError> {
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
            match relation.is_partitioned() || self.allows_full(&limits) {
                _ if is_safe && relation.identifies(key_columns) => {}
                true => {
                    statements.push(format!("ALTER TABLE {} REPLICA IDENTITY FULL;", relation.name))
                }
                false if is_safe => report.lacks_old_values = true,
                false => {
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
        let caution = if statements.is_empty() { "" } else { FULL_CAUTION };
        statements.extend(publishing);
        report.problem = (!statements.is_empty()).then(|| {
            format!(
                "the log lacks {fault} of {}: run {}{caution}",
                table.name,
                statements.join(" ")
            )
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

    /// The statements that would publish all changes of the leaves, and the leaves that they would
    /// affect.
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
            for Relation { name, .. } in schema.with_ancestors(leaf).filter(is_narrowed) {
                listing.insert(format!(
                    "{alter} DROP TABLE ONLY {name}; {alter} ADD TABLE ONLY {name};"
                ));
            }
            let is_unlisted = schema.publisher(leaf).is_none();
            if is_unlisted {
                // A later partition would be published too, and has an identity only from a primary
                // key.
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

    /// Whether the relation would still take updates and deletes if it were published as it is.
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

    fn limits(
        &self,
        relations: &[&Relation],
        connection: &mut Connection,
    ) -> Result<Vec<Limits>, FollowError> {
        if relations.is_empty() {
            return Ok(Vec::new());
        }
        let listed = if self.version >= 15 { "prattrs::int2[]" } else { "NULL::int2[]" };
        let query = format!(
            "SELECT id::int8,
                ARRAY(SELECT attname FROM pg_attribute WHERE attrelid = id AND attgenerated <> '' AND NOT attisdropped) AS generated,
                ARRAY(SELECT (SELECT json_agg(attname) FROM pg_attribute WHERE attrelid = prrelid AND attnum = ANY({listed}))
                    FROM pg_publication_rel WHERE {listed} IS NOT NULL
                        AND (prrelid = id OR prrelid IN (SELECT relid FROM pg_partition_ancestors(id)))) AS column_lists
            FROM unnest({}) id",
            oid_array(relations.iter().map(|relation| &relation.id)),
        );
        records(connection, &query)
    }
}
