//! One inspection of PostgreSQL. Its log shows no change of schema at all.

use std::collections::{BTreeMap, BTreeSet};

use postgres_protocol::escape::escape_identifier;
use serde::{Deserialize, Serialize};

use super::changes::{Decoding, TemplateDecoding, syntax_of};
use super::connection::Connection;
use super::lookup::PostgresLookups;
use super::publishing::PublicationCheck;
use super::schema::{Column, Relation, Schema};
use super::settings::Settings;
use super::shape::{Shape, keeps_version_1_facts};
use crate::base::latest::Latest;
use crate::invalidation::config::{Scope, SourceConfig};
use crate::invalidation::error::FollowError;
use crate::invalidation::keys::{Field, FollowedTable, Syntax, Template};
use crate::invalidation::source::{
    Inspection, Inspector, LookupChecker, bind, common_syntaxes, note_made_and_dropped, shape_name,
};

/// The inspector's connection.
pub struct PostgresInspector {
    config: SourceConfig,
    connection: Connection,
    lookups: LookupChecker<PostgresLookups>,
}

/// What the last inspection saw of the server and of each template's table.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Baseline {
    recovered_at: Option<String>,
    /// By `shape_name`.
    shapes: BTreeMap<String, Shape>,
    #[serde(skip_serializing)]
    version_1_facts: BTreeMap<String, BTreeSet<String>>,
}

impl Inspector for PostgresInspector {
    type Catalog = Latest<Decoding>;
    type Baseline = Baseline;

    fn open(config: &SourceConfig) -> Result<Self, FollowError> {
        let mut connection = Connection::open(&config.database, false)?;
        // The planner's statistics of the catalogs can be far out, and then it would read them
        // whole.
        connection.query("SET enable_seqscan = off")?;
        Ok(Self { config: config.clone(), connection, lookups: LookupChecker::default() })
    }

    fn inspect(
        &mut self,
        catalog: &Latest<Decoding>,
        baseline: &mut Baseline,
    ) -> Result<Inspection, FollowError> {
        let Self { config, connection, lookups } = self;
        connection.query("BEGIN ISOLATION LEVEL REPEATABLE READ")?;
        let settings = Settings::read(connection)?;
        let schema = Schema::read(connection, config, settings.version)?;
        connection.query("COMMIT")?;

        let mut inspection = Inspection::default();
        settings.check(&mut inspection);
        if schema.publication.is_none() {
            let name = escape_identifier(&config.database.publication);
            let fix =
                format!("CREATE PUBLICATION {name} WITH (publish_via_partition_root = true);");
            inspection.add_problem(Scope::Server, format!("there is no publication: run {fix}"));
        }
        // Readers can see a commit that is not yet on disk, or on the standby that takes over.
        if baseline.recovered_at.is_some() && baseline.recovered_at != settings.recovered_at {
            let cause = "the database has crashed or is another server, and may have lost commits";
            inspection.add_change(Scope::Server, cause);
        }
        let mut decoding = Decoding::new(&schema, &inspection);
        let tables = bound_tables(config, &schema, &mut inspection);
        let (mut shapes, mut syntaxes) =
            (BTreeMap::new(), vec![Vec::new(); config.templates.len()]);
        let mut checker = TableChecker {
            config,
            connection,
            schema: &schema,
            tables: &tables,
            version: settings.version,
        };
        for bound @ &BoundTable { index, ref template, table } in &tables {
            let name = shape_name(&config.templates[index], &table.name, &table.table);
            let target = checker.check(bound, &mut inspection)?;
            let shape = Shape::of(table, &schema, target.has_old_values);
            let change = match (baseline.shapes.get(&name), baseline.version_1_facts.get(&name)) {
                (Some(old), _) => shape.change_since(old, (table, &schema), checker.connection)?,
                (None, Some(facts)) if !keeps_version_1_facts(facts, table, &schema) => {
                    Some(format!("{} has been altered", table.name))
                }
                _ => None,
            };
            change.into_iter().for_each(|it| inspection.add_table_change(index, template, it));
            shapes.insert(name, shape);
            syntaxes[index].push(target.syntaxes.clone());
            let relations =
                schema.members(table).into_iter().chain(schema.with_ancestors(table).skip(1));
            decoding.add(relations.map(|relation| relation.id), target);
        }
        let by_template = config.templates.iter().zip(&syntaxes);
        inspection.syntaxes =
            by_template.map(|(it, all)| common_syntaxes(it, all.iter())).collect();
        note_made_and_dropped(&config.templates, [&baseline.shapes, &shapes], &mut inspection);
        inspection
            .check_dependents(tables.iter().map(|it| (it.index, it.followed(&schema))).collect());
        lookups.check(config, &mut inspection);
        *baseline = Baseline { recovered_at: settings.recovered_at, shapes, ..Baseline::default() };
        catalog.publish(decoding);
        Ok(inspection)
    }
}

/// One table of the template with this index, and the template for that table.
struct BoundTable<'a> {
    index: usize,
    template: Template,
    table: &'a Relation,
}

impl BoundTable<'_> {
    fn followed<'a>(&'a self, schema: &'a Schema) -> FollowedTable<'a> {
        let Self { template, table, .. } = self;
        let columns = schema.columns_of(table).iter().map(|column| &column.name[..]).collect();
        FollowedTable { template, schema: &table.schema, is_visible: table.is_visible, columns }
    }
}

fn bound_tables<'a>(
    config: &SourceConfig,
    schema: &'a Schema,
    inspection: &mut Inspection,
) -> Vec<BoundTable<'a>> {
    let mut all = Vec::new();
    for (index, (template, matches)) in config.templates.iter().zip(&schema.matches).enumerate() {
        let tables =
            Vec::from_iter(matches.tables.iter().filter_map(|id| schema.relations.get(id)));
        if tables.is_empty() && matches.schemas.is_empty() {
            let schema = template.schema.as_ref().map_or(String::new(), |it| format!("{it}."));
            let cause = format!(
                "{template}: there is no table {schema}{} that this user's search_path leads to",
                template.table
            );
            inspection.add_problem(Scope::Template(index), cause);
            continue;
        }
        let names = Vec::from_iter(tables.iter().map(|it| &it.table[..]));
        let has_column =
            |table: usize, name: &str| find_column(name, schema.columns_of(tables[table])).is_ok();
        let bound =
            bind((index, template), &names, has_column, inspection).into_iter().zip(&tables);
        all.extend(bound.map(|(template, table)| BoundTable { index, template, table }));
    }
    all
}

/// Checks each template against its tables.
struct TableChecker<'a> {
    config: &'a SourceConfig,
    connection: &'a mut Connection,
    schema: &'a Schema,
    tables: &'a [BoundTable<'a>],
    version: u32,
}

impl<'a> TableChecker<'a> {
    fn check(
        &mut self,
        &BoundTable { index, ref template, table }: &'a BoundTable,
        inspection: &mut Inspection,
    ) -> Result<TemplateDecoding, FollowError> {
        let (config, schema, scope) = (self.config, self.schema, Scope::Template(index));
        let columns = schema.columns_of(table);
        let place = match config.templates[index].is_wildcard() {
            true => format!("{template}, for {}", table.name),
            false => template.to_string(),
        };
        let target = |syntaxes, has_old_values| TemplateDecoding {
            index,
            template: template.clone(),
            syntaxes,
            has_old_values,
        };
        let mut syntaxes = Vec::new();
        for field in template.fields() {
            match self.check_field(field, columns) {
                Ok(syntax) => syntaxes.push(syntax),
                Err(cause) => inspection.add_problem(scope, format!("{place}: {cause}")),
            }
        }
        let unknown = template.watched.iter().find_map(|name| find_column(name, columns).err());
        unknown.iter().for_each(|it| inspection.add_problem(scope, format!("{place}: {it}")));
        if syntaxes.len() < template.fields().len() || unknown.is_some() {
            return Ok(target(Vec::new(), false));
        }

        // One fix serves all the table's templates. A fault in one of them must not cost the
        // others.
        let is_usable =
            |name: &&String| columns.iter().any(|it| it.name == **name && it.expression.is_none());
        let siblings = self.tables.iter().filter(|it| it.table.id == table.id);
        let all = siblings.flat_map(|it| key_columns(&it.template)).filter(is_usable);
        let mut publishing = PublicationCheck {
            schema,
            version: self.version,
            publication: escape_identifier(&config.database.publication),
            table,
            key_columns: key_columns(template).collect(),
        };
        let report = publishing.check(self.connection)?;
        if let Some(own_problem) = report.problem {
            publishing.key_columns = all.collect();
            let shared_problem = publishing.check(self.connection)?.problem;
            inspection.add_problem(scope, shared_problem.unwrap_or(own_problem));
        } else if report.lacks_old_values {
            inspection.warnings.push(format!(
                "each update or delete in {} deletes all keys of {template}, because the log lacks \
                 their old values, and with a generated column or a publication's column list, \
                 REPLICA IDENTITY FULL would break updates. REPLICA IDENTITY USING INDEX, on the primary \
                 key and the key's columns, gives single keys, but its unique index can make \
                 concurrent upserts fail",
                table.name
            ));
        } else if table.has_full_identity && columns.iter().any(|it| it.expression.is_some()) {
            inspection.warnings.push(format!(
                "{} has a generated column and REPLICA IDENTITY FULL, so PostgreSQL 18 and later \
                 refuse its updates unless each publication has publish_generated_columns = stored",
                table.name
            ));
        }
        let watched = template.watched.iter().collect();
        let lacks_watched = |member: &&Relation| !member.identifies(&watched);
        if !template.watched.is_empty() && schema.members(table).iter().any(lacks_watched) {
            inspection.warnings.push(format!(
                "every update of {} counts for {template}, because the log has the old values only \
                 of the columns in the table's REPLICA IDENTITY",
                table.name
            ));
        }
        Ok(target(syntaxes, !report.lacks_old_values))
    }

    fn check_field(&self, field: &Field, columns: &[Column]) -> Result<Syntax, String> {
        let name = &field.column;
        let column = find_column(name, columns)?;
        let base_type = self.schema.base_type(column.type_id);
        let is_citext = self.schema.types.get(&base_type).is_some_and(|it| it.name == "citext");
        let syntax = syntax_of(base_type);
        let problem = match column {
            Column { expression: Some(_), .. } => {
                Some(format!("{name} is generated, which the log leaves out"))
            }
            Column { is_compared_bytewise: false, .. } => {
                field.collation_problem(true, "give the column a deterministic collation")
            }
            _ if is_citext => field.collation_problem(false, "make the column text"),
            _ => None,
        };
        problem.or_else(|| field.misfit(syntax)).map_or(Ok(syntax), Err)
    }
}

fn find_column<'a>(name: &str, columns: &'a [Column]) -> Result<&'a Column, String> {
    columns.iter().find(|column| column.name == name).ok_or_else(|| {
        let names: Vec<_> = columns.iter().map(|column| &column.name).collect();
        format!("there is no column {name:?}, only {names:?}")
    })
}

fn key_columns(template: &Template) -> impl Iterator<Item = &String> {
    template.fields().iter().map(|field| &field.column)
}
