//! The followed tables, as the system catalogs describe them.
//!
//! A few queries serve all templates. They go by index, and open no table, so neither the number of
//! other tables nor a migration's lock slows them. That rules out `pg_publication_tables`.

use std::collections::{BTreeMap, BTreeSet};
use std::io;

use postgres_protocol::escape::escape_literal;
use serde::Deserialize;
use serde::de::DeserializeOwned;

use super::connection::Connection;
use super::tables::{self, Matches};
use crate::invalidation::config::SourceConfig;
use crate::invalidation::error::FollowError;

/// The id of an object in the system catalogs.
pub type Oid = u32;

/// Objects with lower ids are built in.
const FIRST_USER_OID: Oid = 16384;

/// One consistent reading of the catalogs, for all templates.
pub struct Schema {
    pub publication: Option<Publication>,
    /// By template.
    pub matches: Vec<Matches>,
    /// The tables, all below them, and all that they are partitions of.
    pub relations: BTreeMap<Oid, Relation>,
    /// The columns of the templates' tables.
    pub columns: BTreeMap<Oid, Vec<Column>>,
    /// The columns' types that are not built in, and all the types that those are made of.
    pub types: BTreeMap<Oid, Type>,
}

/// The row of `pg_publication` that the URL names.
#[derive(Deserialize)]
pub struct Publication {
    pub id: Oid,
    pub version: String,
    pub has_all_tables: bool,
    pub has_all_operations: bool,
    pub is_via_root: bool,
}

/// A table or a partition, with its replica identity and its place in the publication.
#[derive(Deserialize)]
pub struct Relation {
    pub id: Oid,
    /// Qualified and quoted.
    pub name: String,
    pub schema: String,
    pub table: String,
    /// The search path leads to it.
    pub is_visible: bool,
    pub kind: char,
    pub is_logged: bool,
    pub is_partition: bool,
    pub file: Oid,
    /// Each parent, with the transaction that made it a parent.
    pub parents: Vec<(Oid, String)>,
    children: Vec<Oid>,
    /// A deferrable primary key does not count.
    pub has_primary_key: bool,
    pub has_full_identity: bool,
    /// The columns of its replica identity's index.
    pub identity: Vec<String>,
    /// Its own entry in the publication.
    pub entry: Option<PublicationEntry>,
    /// Its schema's entry in the publication, with the transaction that put the relation in that
    /// schema.
    pub schema_entry: Option<String>,
}

/// A relation's row in `pg_publication_rel`.
#[derive(Deserialize)]
pub struct PublicationEntry {
    pub id: Oid,
    pub has_row_filter: bool,
    /// The published columns, or empty for all.
    pub columns: Vec<String>,
}

/// A column's row in `pg_attribute`.
#[derive(Deserialize)]
pub struct Column {
    relation: Oid,
    pub name: String,
    pub number: u32,
    /// The last transaction that altered it in any way.
    pub version: String,
    pub type_id: Oid,
    pub collation: Oid,
    pub is_compared_bytewise: bool,
    /// A digest of the expression, if it is generated.
    pub expression: Option<String>,
}

/// A type that is not built in.
#[derive(Deserialize)]
pub struct Type {
    id: Oid,
    pub name: String,
    /// The base type of a domain, and otherwise 0.
    base: Oid,
    /// Its base, element, range or attribute types.
    parts: Vec<Oid>,
    /// An enum's labels or a composite's attributes, by their ids.
    pub members: Vec<(i64, String)>,
}

impl Schema {
    pub fn read(
        connection: &mut Connection,
        config: &SourceConfig,
        version: u32,
    ) -> Result<Self, FollowError> {
        let publication = publication(connection, &config.database.publication)?;
        let matches = tables::find(connection, config)?;
        let tables = BTreeSet::from_iter(matches.iter().flat_map(|it| &it.tables).copied());
        let publication_id = publication.as_ref().map_or(0, |publication| publication.id);
        let relations =
            relatives(&tables, |ids| relations(connection, ids, publication_id, version))?;
        let all_columns = columns(connection, &oid_array(&tables))?;
        let types = types(connection, all_columns.iter().map(|column| column.type_id))?;
        let mut columns = BTreeMap::<_, Vec<_>>::new();
        all_columns.into_iter().for_each(|it| columns.entry(it.relation).or_default().push(it));
        Ok(Self { publication, matches, relations, columns, types })
    }

    pub fn columns_of(&self, table: &Relation) -> &[Column] {
        self.columns.get(&table.id).map_or(&[], Vec::as_slice)
    }

    /// The table itself, and then its partitions or the tables that inherit from it.
    pub fn members<'a>(&'a self, table: &'a Relation) -> Vec<&'a Relation> {
        let (mut members, mut seen, mut next) = (vec![table], BTreeSet::new(), 0);
        while let Some(member) = members.get(next) {
            let children = member.children.iter().filter(|&id| seen.insert(id));
            members.extend(children.filter_map(|id| self.relations.get(id)));
            next += 1;
        }
        members
    }

    /// The relation, and then all that it is a partition of. Any of them can have it published.
    pub fn with_ancestors<'a>(
        &'a self,
        relation: &'a Relation,
    ) -> impl Iterator<Item = &'a Relation> {
        let parent = |child: &&Relation| {
            self.relations.get(&child.parents.first().filter(|_| child.is_partition)?.0)
        };
        std::iter::successors(Some(relation), parent).take(self.relations.len())
    }

    /// The relation under whose name the log has this one's changes.
    pub fn publisher<'a>(&'a self, relation: &'a Relation) -> Option<&'a Relation> {
        let publication = self.publication.as_ref()?;
        let is_listed = |it: &&Relation| {
            publication.has_all_tables || it.entry.is_some() || it.schema_entry.is_some()
        };
        let topmost = self.with_ancestors(relation).filter(is_listed).last()?;
        Some(if publication.is_via_root { topmost } else { relation })
    }

    /// The type that is left once all domains are resolved.
    pub fn base_type(&self, id: Oid) -> Oid {
        let base = |id: &Oid| self.types.get(id).map(|it| it.base).filter(|&base| base != 0);
        std::iter::successors(Some(id), base).take(self.types.len() + 1).last().unwrap_or(id)
    }

    /// Those of `types` that a value of this one can contain.
    pub fn types_within(&self, id: Oid) -> Vec<&Type> {
        let (mut found, mut unvisited, mut seen) = (Vec::new(), vec![id], BTreeSet::new());
        while let Some(id) = unvisited.pop() {
            if let Some(part) = self.types.get(&id).filter(|_| seen.insert(id)) {
                unvisited.extend(&part.parts);
                found.push(part);
            }
        }
        found
    }
}

impl Relation {
    pub fn is_partitioned(&self) -> bool {
        self.kind == 'p'
    }

    pub fn has_identity(&self) -> bool {
        self.has_full_identity || !self.identity.is_empty()
    }

    /// Whether the log has the old values of these columns.
    pub fn identifies(&self, columns: &BTreeSet<&String>) -> bool {
        self.has_full_identity
            || (self.has_identity() && columns.iter().all(|&it| self.identity.contains(it)))
    }
}

/// Each row of the query, by its columns' names.
pub fn records<T: DeserializeOwned>(
    connection: &mut Connection,
    query: &str,
) -> Result<Vec<T>, FollowError> {
    let rows = connection.rows(&format!("SELECT row_to_json(found) FROM ({query}) found"))?;
    let parse = |[json]: &[String; 1]| Ok(serde_json::from_str(json).map_err(io::Error::from)?);
    rows.iter().map(parse).collect()
}

pub fn oid_array<'a>(ids: impl IntoIterator<Item = &'a Oid>) -> String {
    format!("'{{{}}}'::oid[]", Vec::from_iter(ids.into_iter().map(Oid::to_string)).join(","))
}

fn publication(
    connection: &mut Connection,
    name: &str,
) -> Result<Option<Publication>, FollowError> {
    let query = format!(
        "SELECT oid::int8 AS id, xmin AS version, puballtables AS has_all_tables, pubviaroot AS is_via_root,
            pubinsert AND pubupdate AND pubdelete AND pubtruncate AS has_all_operations
        FROM pg_publication WHERE pubname = {}",
        escape_literal(name),
    );
    Ok(records(connection, &query)?.pop())
}

/// One query for each level up or down. The server would plan a recursive one for 80,000 rows.
fn relatives(
    tables: &BTreeSet<Oid>,
    mut read: impl FnMut(&str) -> Result<Vec<Relation>, FollowError>,
) -> Result<BTreeMap<Oid, Relation>, FollowError> {
    let mut found = BTreeMap::<Oid, Relation>::new();
    let mut below = tables.clone();
    let mut above = below.clone();
    loop {
        let wanted = Vec::from_iter(below.union(&above).filter(|id| !found.contains_key(id)));
        if !wanted.is_empty() {
            found.extend(read(&oid_array(wanted))?.into_iter().map(|it| (it.id, it)));
        }
        let known = |ids: &BTreeSet<Oid>| Vec::from_iter(ids.iter().filter_map(|id| found.get(id)));
        let earlier = below.len() + above.len();
        below.extend(known(&below).iter().flat_map(|it| &it.children));
        above.extend(known(&above).iter().flat_map(|it| &it.parents).map(|parent| parent.0));
        if below.len() + above.len() == earlier {
            return Ok(found);
        }
    }
}

fn relations(
    connection: &mut Connection,
    ids: &str,
    publication: Oid,
    version: u32,
) -> Result<Vec<Relation>, FollowError> {
    let (has_row_filter, listed, schema_entry) = if version >= 15 {
        let entry = format!(
            "(SELECT concat(oid, ' ', (SELECT min(xmin::text) FROM pg_depend WHERE classid = 'pg_class'::regclass
                    AND objid = c.oid AND refclassid = 'pg_namespace'::regclass))
                FROM pg_publication_namespace WHERE pnnspid = relnamespace AND pnpubid = {publication})"
        );
        ("prqual IS NOT NULL", "prattrs IS NOT NULL AND attnum = ANY(prattrs)", entry)
    } else {
        ("false", "false", "NULL".into())
    };
    let query = format!(
        "SELECT c.oid::int8 AS id, format('%s.%I', relnamespace::regnamespace, relname) AS name, relkind AS kind,
            (SELECT nspname FROM pg_namespace WHERE oid = relnamespace) AS schema, relname AS table,
            coalesce(pg_table_is_visible(c.oid), false) AS is_visible,
            relpersistence = 'p' AS is_logged, relispartition AS is_partition, relfilenode::int8 AS file,
            ARRAY(SELECT json_build_array(inhparent::int8, i.xmin) FROM pg_inherits i WHERE inhrelid = c.oid) AS parents,
            ARRAY(SELECT inhrelid::int8 FROM pg_inherits WHERE inhparent = c.oid ORDER BY 1) AS children,
            (SELECT count(*) > 0 FROM pg_index WHERE indrelid = c.oid AND indisprimary AND indimmediate) AS has_primary_key,
            relreplident = 'f' AS has_full_identity,
            ARRAY(SELECT (SELECT attname FROM pg_attribute WHERE attrelid = c.oid AND attnum = number)
                FROM pg_index, unnest((indkey::int2[])[0:indnkeyatts - 1]) number
                WHERE indrelid = c.oid AND indimmediate AND indisvalid
                    AND CASE relreplident WHEN 'd' THEN indisprimary WHEN 'i' THEN indisreplident END) AS identity,
            (SELECT json_build_object('id', r.oid::int8, 'has_row_filter', {has_row_filter},
                    'columns', ARRAY(SELECT attname FROM pg_attribute WHERE attrelid = prrelid AND {listed}))
                FROM pg_publication_rel r WHERE prrelid = c.oid AND prpubid = {publication}) AS entry,
            {schema_entry} AS schema_entry
        FROM pg_class c WHERE c.oid = ANY({ids})"
    );
    records(connection, &query)
}

fn columns(connection: &mut Connection, tables: &str) -> Result<Vec<Column>, FollowError> {
    let query = format!(
        "SELECT attrelid::int8 AS relation, attname AS name, attnum AS number, a.xmin AS version,
            atttypid::int8 AS type_id, attcollation::int8 AS collation,
            attcollation = 0 OR (SELECT collisdeterministic FROM pg_collation WHERE oid = attcollation) AS is_compared_bytewise,
            CASE WHEN attgenerated <> '' THEN (SELECT encode(sha256(convert_to(adbin::text, 'UTF8')), 'hex')
                FROM pg_attrdef WHERE adrelid = attrelid AND adnum = attnum) END AS expression
        FROM pg_attribute a WHERE attrelid = ANY({tables}) AND attnum > 0 AND NOT attisdropped
        ORDER BY attrelid, attnum"
    );
    records(connection, &query)
}

/// One query for each level of nesting, and none if all are built in.
fn types(
    connection: &mut Connection,
    ids: impl Iterator<Item = Oid>,
) -> Result<BTreeMap<Oid, Type>, FollowError> {
    let (mut types, mut wanted) = (BTreeMap::new(), BTreeSet::from_iter(ids));
    loop {
        wanted.retain(|id| *id >= FIRST_USER_OID && !types.contains_key(id));
        if wanted.is_empty() {
            return Ok(types);
        }
        let query = format!(
            "SELECT t.oid::int8 AS id, typname AS name, typbasetype::int8 AS base,
                (ARRAY[typbasetype, typelem]
                    || ARRAY(SELECT rngsubtype FROM pg_range WHERE t.oid IN (rngtypid, rngmultitypid))
                    || ARRAY(SELECT atttypid FROM pg_attribute WHERE attrelid = typrelid AND attnum > 0))::int8[] AS parts,
                ARRAY(SELECT json_build_array(oid::int8, enumlabel) FROM pg_enum WHERE enumtypid = t.oid)
                    || ARRAY(SELECT json_build_array(attnum, attname) FROM pg_attribute
                        WHERE attrelid = typrelid AND attnum > 0 AND NOT attisdropped) AS members
            FROM pg_type t WHERE t.oid = ANY({})",
            oid_array(&wanted),
        );
        let found: Vec<Type> = records(connection, &query)?;
        wanted = found.iter().flat_map(|found| &found.parts).copied().collect();
        types.extend(found.into_iter().map(|found| (found.id, found)));
    }
}
