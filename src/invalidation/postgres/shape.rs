//! Tells from two looks at a table whether its rows may have changed with no trace in the log.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::connection::Connection;
use super::schema::{Oid, Relation, Schema};
use crate::invalidation::error::FollowError;

const MAX_NAMED_PARTS: usize = 5;
const TEXT: Oid = 25;
const VARCHAR: Oid = 1043;

/// The parts of a table's definition whose change can alter rows with no trace in the log. The
/// checkpoint stores these.
#[derive(Serialize, Deserialize)]
pub struct Shape {
    id: Oid,
    /// Each part by name, with what must stay as it is. A new part changes no row.
    parts: BTreeMap<String, String>,
    /// The table's file. Whatever rewrites the rows gives the table a new one.
    file: Oid,
    /// By column, the last transaction that altered it.
    versions: BTreeMap<String, String>,
    /// Its partitions, or the tables that inherit from it.
    members: BTreeSet<Oid>,
}

impl Shape {
    pub fn of(table: &Relation, schema: &Schema, has_old_values: bool) -> Self {
        let (mut parts, mut versions) = (BTreeMap::new(), BTreeMap::new());
        parts.extend(has_old_values.then(|| ("its replica identity".into(), String::new())));
        for column in schema.columns.get(&table.id).into_iter().flatten() {
            // A change of length that keeps every value needs no rewrite, so lengths are left out.
            let type_id = match schema.base_type(column.type_id) {
                VARCHAR => TEXT,
                other => other,
            };
            let state = (column.number, type_id, column.collation, &column.expression);
            parts.insert(format!("the column {}", column.name), format!("{state:?}"));
            versions.insert(column.name.clone(), column.version.clone());
            for inner in schema.types_within(column.type_id) {
                let member = |(id, name): &(i64, String)| {
                    (format!("{name:?} of the type {}", inner.name), id.to_string())
                };
                parts.extend(inner.members.iter().map(member));
            }
        }
        let members = schema.members(table);
        for member in &members {
            let entries = schema
                .with_ancestors(member)
                .map(|it| (it.entry.as_ref().map(|entry| entry.id), &it.schema_entry));
            let publication = schema.publication.as_ref().map(|it| (it.id, &it.version));
            let state = format!("{publication:?} {:?}", Vec::from_iter(entries));
            parts.insert(format!("the publication of {}", member.name), state);
        }
        // The log shows neither the loss of a member nor its truncation.
        for member in &members[1..] {
            let state = format!("{} {} {:?}", member.id, member.file, member.parents);
            parts.insert(format!("its partition or child {}", member.name), state);
        }
        let members = members[1..].iter().map(|member| member.id).collect();
        Self { id: table.id, parts, file: table.file, versions, members }
    }

    /// What may have changed rows since the table had the `old` shape.
    pub fn change_since(
        &self,
        old: &Self,
        (table, schema): (&Relation, &Schema),
        connection: &mut Connection,
    ) -> Result<Option<String>, FollowError> {
        let name = &table.name;
        let is_lost = |(part, state): &(&String, &String)| self.parts.get(*part) != Some(state);
        let lost = Vec::from_iter(
            old.parts.iter().filter(is_lost).map(|it| &it.0[..]).take(MAX_NAMED_PARTS),
        );
        if self.id != old.id {
            return Ok(Some(format!("{name} has been replaced")));
        } else if !lost.is_empty() {
            return Ok(Some(format!("{name} has lost or changed {}", lost.join(", "))));
        }
        // VACUUM FULL rewrites a table too, but alters no column. A table that a publication
        // does not list by name can also have been unlogged for a moment, or as a partition
        // truncated.
        let is_altered =
            old.versions.iter().any(|(it, version)| self.versions.get(it) != Some(version));
        let is_own_publisher =
            table.entry.is_some() && schema.publisher(table).is_some_and(|it| it.id == table.id);
        if self.file != old.file && (is_altered || !is_own_publisher) {
            return Ok(Some(format!("{name} has been rewritten")));
        }
        for member in self.members.difference(&old.members).map(|id| &schema.relations[id]) {
            // Under a name of its own, its first changes meant nothing to the log's reader.
            let was_decoded = schema.publisher(member).is_some_and(|it| !self.is_new(it.id, old));
            let has_old_parent = member.parents.iter().all(|(id, _)| !self.is_new(*id, old));
            if !was_decoded || !is_harmless(member, has_old_parent, connection)? {
                let member = &member.name;
                return Ok(Some(format!(
                    "{name} has gained {member}, whose rows the log may not have shown"
                )));
            }
        }
        Ok(None)
    }

    fn is_new(&self, member: Oid, old: &Self) -> bool {
        self.members.contains(&member) && !old.members.contains(&member)
    }
}

/// Whether a new member has never had a row, or has had its changes logged from its first moment.
/// `ATTACH PARTITION` alters each column, so one that is as old as a system column shows that the
/// table was created as a partition. Any replica identity but the default came later than that.
fn is_harmless(
    member: &Relation,
    has_old_parent: bool,
    connection: &mut Connection,
) -> Result<bool, FollowError> {
    let id = member.id;
    let query = format!(
        "SELECT CASE WHEN {has_old_parent} AND (SELECT relreplident = 'd' FROM pg_class WHERE oid = {id})
                AND EXISTS (SELECT FROM pg_attribute own JOIN pg_attribute system USING (attrelid)
                    WHERE attrelid = {id} AND own.attnum > 0 AND system.attname = 'ctid'
                        AND own.xmin = system.xmin AND own.cmin = system.cmin)
            THEN true ELSE pg_relation_size({id}) = 0 END"
    );
    match connection.row(&query) {
        // It is locked, or gone.
        Err(FollowError::Refused { .. }) => Ok(false),
        row => Ok(row?.is_some_and(|[is_empty]| is_empty == "t")),
    }
}

/// Whether all is still true that a checkpoint of version 1 says of the table.
pub fn keeps_version_1_facts(facts: &BTreeSet<String>, table: &Relation, schema: &Schema) -> bool {
    let columns = schema.columns.get(&table.id).into_iter().flatten();
    let entry = table.entry.as_ref().map(|entry| entry.id.to_string()).unwrap_or_default();
    let publication = schema.publication.iter().map(|it| format!("publication {} {entry}", it.id));
    let partitions: BTreeSet<_> = schema.members(table)[1..]
        .iter()
        .map(|member| format!("partition {} {}", member.id, member.file))
        .collect();
    let present: BTreeSet<_> = columns
        .map(|it| format!("column {} {} {}", it.number, it.version, it.name))
        .chain(publication)
        .chain([format!("table {}", table.id)])
        .chain(partitions.iter().cloned())
        .collect();
    facts.is_subset(&present) && partitions.is_subset(facts)
}
