//! One inspection of MySQL or MariaDB.
//!
//! Each inspection asks for the settings. The times of the followed tables cost more, and with many
//! tables are asked for less often. A definition costs most, so it is read again only if the log
//! has named its table, if the table has been made anew, or when its turn comes.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::activity::{Activity, LogObservations, Times};
use super::cascades::Cascade;
use super::catalog::{Catalog, Decoding, Target};
use super::connection::Connection;
use super::lookup::MysqlLookups;
use super::settings::{Privileges, Settings};
use super::table::{Absence, ColumnDefinition, Table, TableName};
use super::targets::TableChecker;
use super::tokens::quoted;
use super::wildcards::{list_tables, probe};
use crate::base::time::uptime;
use crate::invalidation::config::{Scope, SourceConfig};
use crate::invalidation::error::FollowError;
use crate::invalidation::source::{
    Inspection, Inspector, LookupChecker, common_syntaxes, note_made_and_dropped, shape_name,
};

/// For each this many tables, their times are asked for one inspection later, up to a limit.
const TABLES_FOR_EACH_INSPECTION: usize = 12;
const MAX_INSPECTIONS_FOR_TIMES: usize = 4;
/// One definition has its turn in this many inspections.
const INSPECTIONS_FOR_TURN: usize = 2;
/// The modes change how definitions are shown. A statistic is otherwise cached for a day.
const SESSION: &str =
    "SET sql_mode = '', sql_quote_show_create = 1, lock_wait_timeout = 2, autocommit = 1";
const MYSQL_SESSION: &str = "SET information_schema_stats_expiry = 0";

/// The inspector's connection, and what it remembers between inspections.
pub struct MysqlInspector {
    config: SourceConfig,
    connection: Connection,
    privileges: Privileges,
    settings: Settings,
    /// By template.
    names: Vec<Vec<TableName>>,
    definitions: BTreeMap<TableName, Result<Table, Absence>>,
    activities: BTreeMap<TableName, Activity>,
    lookups: LookupChecker<MysqlLookups>,
    inspections: usize,
}

/// The [`Shape`] of each table of each template, by its `shape_name`.
pub type Baseline = BTreeMap<String, Shape>;

/// The parts of a table's definition whose change can alter rows with no trace in the log.
#[derive(Serialize, Deserialize)]
pub struct Shape {
    columns: Vec<ColumnDefinition>,
    cascades: BTreeSet<Cascade>,
}

impl Inspector for MysqlInspector {
    type Catalog = Catalog;
    type Baseline = Baseline;

    fn open(config: &SourceConfig) -> Result<Self, FollowError> {
        let mut connection = Connection::open(&config.database)?;
        connection.query(SESSION)?;
        if !connection.is_mariadb {
            connection.query(MYSQL_SESSION)?;
        }
        Ok(Self {
            privileges: Privileges::read(&mut connection, config)?,
            settings: Settings::read(&mut connection)?,
            names: Vec::new(),
            lookups: LookupChecker::default(),
            config: config.clone(),
            connection,
            definitions: BTreeMap::new(),
            activities: BTreeMap::new(),
            inspections: 0,
        })
    }

    fn inspect(
        &mut self,
        catalog: &Catalog,
        baseline: &mut Baseline,
    ) -> Result<Inspection, FollowError> {
        let is_forbidden = self.definitions.values().any(|it| *it == Err(Absence::Forbidden));
        if self.inspections > 0 && (is_forbidden || self.privileges.need_new_connection()) {
            let activities = std::mem::take(&mut self.activities);
            *self = Self { activities, ..Self::open(&self.config)? };
        }
        self.inspections += 1;
        self.settings.refresh(&mut self.connection)?;
        let mut inspection = Inspection::default();
        self.settings.check(&self.config, &mut inspection);
        self.privileges.check(&mut inspection);
        let of_server = inspection.problems.iter().filter(|it| it.scope == Scope::Server);
        let server_problems = of_server.map(|problem| problem.cause.clone()).collect();

        self.names = list_tables(&self.config, &mut self.connection)?;
        self.read_definitions(std::mem::take(&mut *catalog.altered.lock()))?;
        let table_count = self.names.iter().flatten().count();
        let inspections_for_times = table_count.div_ceil(TABLES_FOR_EACH_INSPECTION);
        if (self.inspections - 1)
            .is_multiple_of(inspections_for_times.clamp(1, MAX_INSPECTIONS_FOR_TIMES))
        {
            self.note_times(catalog)?;
        }
        let Self { config, settings, definitions, privileges, .. } = &*self;
        let checker = TableChecker { config, settings, account: &privileges.account, definitions };
        let mut targets = Vec::new();
        for (index, template) in self.config.templates.iter().enumerate() {
            let own = checker.targets(index, &self.names[index], &mut inspection);
            inspection.syntaxes.push(common_syntaxes(template, own.iter().map(|it| &it.syntaxes)));
            targets.extend(own.into_iter().map(Arc::new));
        }
        let followed = targets.iter().map(|target| (target.index, checker.followed(target)));
        inspection.check_dependents(followed.collect());
        self.look_for_unlogged_changes(&targets, &catalog.observations.lock(), &mut inspection);
        *baseline = self.compare_shapes(&targets, baseline, &mut inspection);
        self.lookups.check(&self.config, &mut inspection);
        let tables = self.definitions.iter();
        let tables =
            tables.filter_map(|(name, table)| Some((name.clone(), table.clone().ok()?))).collect();
        let is_durable = self.settings.is_durable();
        catalog.decoding.publish(Decoding { server_problems, is_durable, tables, targets });
        Ok(inspection)
    }
}

impl MysqlInspector {
    fn table(&self, name: &TableName) -> Option<&Table> {
        self.definitions.get(name)?.as_ref().ok()
    }

    /// Reads the definitions of the followed tables, and of all from which changes cascade to them
    /// unlogged.
    fn read_definitions(&mut self, altered: BTreeSet<TableName>) -> Result<(), FollowError> {
        let mut old = std::mem::take(&mut self.definitions);
        let turn = (self.inspections / INSPECTIONS_FOR_TURN).checked_rem(old.len());
        let turn = turn.filter(|_| self.inspections.is_multiple_of(INSPECTIONS_FOR_TURN));
        let due = turn.and_then(|turn| old.keys().nth(turn).cloned());
        // A foreign key follows its parent to a new name.
        let has_altered_parent =
            |table: &Table| table.foreign_keys.iter().any(|it| altered.contains(&it.parent));
        old.retain(|name, table| {
            !altered.contains(name)
                && due.as_ref() != Some(name)
                && !table.as_ref().is_ok_and(has_altered_parent)
        });

        let wildcards = self.config.templates.iter().filter(|it| it.is_wildcard());
        let probes = wildcards.map(|it| probe(&TableName::of(it, &self.config).schema));
        let names = self.names.iter().flatten().cloned().chain(probes);
        let mut unvisited = Vec::from_iter(names.filter(|it| !it.schema.is_empty()));
        while let Some(name) = unvisited.pop() {
            if self.definitions.contains_key(&name) {
                continue;
            }
            let definition = match old.remove(&name) {
                Some(Ok(table)) => Ok(table),
                _ => Table::read(&name, &mut self.connection)?,
            };
            if let Some(table) = definition.as_ref().ok().filter(|_| !self.settings.logs_cascades())
            {
                unvisited.extend(table.foreign_keys.iter().map(|key| key.parent.clone()));
            }
            self.definitions.insert(name, definition);
        }
        Ok(())
    }

    fn note_times(&mut self, catalog: &Catalog) -> Result<(), FollowError> {
        let is_innodb =
            |name: &&TableName| self.table(name).is_some_and(|it| it.engine == "InnoDB");
        let all = BTreeSet::from_iter(self.names.iter().flatten());
        let (names, asked_at) = (all.iter().copied().filter(is_innodb).collect(), uptime());
        let found = read_times(&names, &mut self.connection)?;
        self.activities.retain(|name, _| all.contains(name));
        for name in all {
            let is_own =
                |(own, _): &&(TableName, _)| name.is(own.schema.as_bytes(), own.table.as_bytes());
            let times = found.iter().find(|it| it.0 == *name).or_else(|| found.iter().find(is_own));
            let times = times.map(|(_, times)| times.clone()).unwrap_or_default();
            let activity = self
                .activities
                .entry(name.clone())
                .or_insert_with(|| Activity::new(times.clone(), asked_at));
            if activity.note(times, [asked_at, uptime()]) {
                catalog.altered.lock().insert(name.clone());
            }
        }
        Ok(())
    }

    fn look_for_unlogged_changes(
        &mut self,
        targets: &[Arc<Target>],
        observations: &LogObservations,
        inspection: &mut Inspection,
    ) {
        // MySQL also moves the time for a row that it has tried to insert, and found a duplicate.
        let doubts_writes = self.connection.is_mariadb || self.privileges.may_have_filters();
        for (name, activity) in &mut self.activities {
            if activity.has_unlogged_change(name, observations, doubts_writes) {
                let cause = format!(
                    "{name} has changed, and the log does not show how. That comes of sql_log_bin=0, \
                     binlog_do_db, binlog_ignore_db, or a session whose binlog_format is not ROW"
                );
                for target in targets.iter().filter(|target| target.name == *name) {
                    inspection.add_table_change(target.index, &target.template, cause.clone());
                }
            }
        }
    }

    /// Adds the changes since the baseline, and returns the next baseline.
    fn compare_shapes(
        &self,
        targets: &[Arc<Target>],
        baseline: &Baseline,
        inspection: &mut Inspection,
    ) -> Baseline {
        let mut shapes = Baseline::new();
        for Target { index, name, template, cascades, .. } in targets.iter().map(Arc::as_ref) {
            let Some(table) = self.table(name) else { continue };
            let shape = Shape { columns: table.columns.clone(), cascades: cascades.clone() };
            let key = shape_name(&self.config.templates[*index], &name.to_string(), &name.table);
            if let Some(change) = baseline.get(&key).and_then(|old| shape.change_since(old)) {
                inspection.add_table_change(*index, template, format!("{name} {change}"));
            }
            shapes.insert(key, shape);
        }
        note_made_and_dropped(&self.config.templates, [baseline, &shapes], inspection);
        shapes
    }
}

impl Shape {
    /// The reader of the log judges an ALTER by the last inspection, which may have come after it.
    fn change_since(&self, old: &Self) -> Option<String> {
        let is_kept = |old: &&ColumnDefinition| {
            self.columns.iter().any(|new| new.name == old.name && new.keeps_values_of(old))
        };
        let lost = old.columns.iter().find(|old| !is_kept(old));
        lost.map(|column| format!("has lost or changed the column {}", quoted(&column.name)))
            .or((self.cascades != old.cascades)
                .then(|| "has gained or lost a foreign key that cascades to it".into()))
    }
}

/// MariaDB lists a whole database unless it is asked for one table at a time, which MySQL is slow
/// to plan.
fn read_times(
    names: &BTreeSet<&TableName>,
    connection: &mut Connection,
) -> Result<Vec<(TableName, Times)>, FollowError> {
    let literal = |text: &str| format!("'{}'", text.replace('\\', "\\\\").replace('\'', "''"));
    let (names, is_mariadb) = (Vec::from_iter(names), connection.is_mariadb);
    let select = |group: &[&&TableName]| {
        let tables = Vec::from_iter(group.iter().map(|name| literal(&name.table))).join(", ");
        format!(
            "SELECT table_schema, table_name, create_time, update_time FROM information_schema.tables \
             WHERE table_schema = {} AND table_name {} ({tables})",
            literal(&group[0].schema),
            if is_mariadb { "=" } else { "IN" },
        )
    };
    let groups = names.chunk_by(|first, second| !is_mariadb && first.schema == second.schema);
    let rows = match Vec::from_iter(groups.map(select)).join(" UNION ALL ") {
        query if query.is_empty() => Vec::new(),
        query => connection.query(&query)?,
    };
    let rows = rows.into_iter().filter_map(|row| <[String; 4]>::try_from(row).ok());
    Ok(rows.map(|[schema, table, times @ ..]| (TableName { schema, table }, times)).collect())
}
