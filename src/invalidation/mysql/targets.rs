//! Whether each table of a template can be followed, and what the decoder needs to know of it.

use std::collections::BTreeMap;

use super::cascades::{self, Cascade};
use super::catalog::Target;
use super::key_columns::{check_field, check_table, find_column, is_compared_exactly};
use super::settings::Settings;
use super::table::{Absence, Table, TableName};
use super::tokens::quoted;
use super::wildcards::probe;
use crate::invalidation::config::{Scope, SourceConfig};
use crate::invalidation::keys::{FollowedTable, Template, describe};
use crate::invalidation::source::{Inspection, bind};

/// Checks the templates against the definitions that an inspection has read.
pub struct TableChecker<'a> {
    pub config: &'a SourceConfig,
    pub settings: &'a Settings,
    /// The user, as a GRANT names it.
    pub account: &'a str,
    pub definitions: &'a BTreeMap<TableName, Result<Table, Absence>>,
}

impl<'a> TableChecker<'a> {
    pub fn followed(&self, Target { name, template, .. }: &'a Target) -> FollowedTable<'a> {
        let columns = self.table(name).into_iter().flat_map(|table| &table.columns);
        FollowedTable {
            template,
            schema: &name.schema,
            is_visible: name.schema.eq_ignore_ascii_case(&self.config.database.name),
            columns: columns.map(|column| &column.name[..]).collect(),
        }
    }

    /// Checks the tables that the template with this index names or matches.
    pub fn targets(
        &self,
        index: usize,
        names: &[TableName],
        inspection: &mut Inspection,
    ) -> Vec<Target> {
        let (scope, template) = (Scope::Template(index), &self.config.templates[index]);
        let mut names = Vec::from_iter(names);
        if template.is_wildcard() {
            // A table may have been dropped since it was listed.
            names.retain(|name| self.definitions.get(name) != Some(&Err(Absence::Missing)));
            if let Err(cause) = self.check_wildcard(template) {
                inspection.add_problem(scope, format!("{template}: {cause}"));
            }
        }
        let has_column = |table: usize, column: &str| {
            self.table(names[table]).is_none_or(|it| it.column(column.as_bytes()).is_some())
        };
        let tables = Vec::from_iter(names.iter().map(|name| &name.table[..]));
        let bound = bind((index, template), &tables, has_column, inspection);
        let check = |(name, bound): (&&TableName, Template)| {
            let mut target = Target::new(index, (*name).clone(), bound);
            if let Err(cause) = self.check(&mut target, &mut inspection.warnings) {
                let place =
                    if template.is_wildcard() { format!(", for {name}") } else { "".into() };
                inspection.add_problem(scope, format!("{template}{place}: {cause}"));
            }
            // A parent that is missing has no rows. One that is hidden may have parents of its own.
            let is_hidden =
                |it: &&Cascade| self.definitions.get(&it.table) == Some(&Err(Absence::Forbidden));
            for Cascade { table: parent, .. } in target.cascades.iter().filter(is_hidden) {
                let fix = self.grant(parent);
                let cause = format!("changes of {parent} cascade, and cannot be traced: {fix}");
                inspection.add_problem(scope, cause);
            }
            target
        };
        names.iter().zip(bound).map(check).collect()
    }

    fn check_wildcard(&self, template: &Template) -> Result<(), String> {
        let name = probe(&TableName::of(template, self.config).schema);
        match self.definitions.get(&name) {
            Some(Err(Absence::Forbidden)) => Err(format!(
                "a wildcard needs to see every table: run GRANT SELECT ON {}.* TO {};",
                quoted(&name.schema),
                self.account
            )),
            Some(_) => Ok(()),
            None => self.readable(&name).map(drop),
        }
    }

    /// Fills in the target's syntaxes and cascades.
    fn check(&self, target: &mut Target, warnings: &mut Vec<String>) -> Result<(), String> {
        let (name, template) = (&target.name, &target.template);
        let (table, settings) = (self.readable(name)?, self.settings);
        check_table(name, table)?;
        template.watched.iter().try_for_each(|column| find_column(column, table).map(drop))?;
        let check = |field| check_field((field, template.query.is_some()), (name, table), settings);
        target.syntaxes = template.fields().iter().map(check).collect::<Result<_, _>>()?;
        if settings.logs_cascades() {
            return Ok(());
        }
        let columns = template.fields().iter().map(|field| table.column(field.column.as_bytes()));
        let key_columns =
            columns.map(|it| it.filter(|it| is_compared_exactly(it)).map(|it| it.name.clone()));
        target.cascades = cascades::reaching(name, key_columns.collect(), |name| self.table(name));
        for Cascade { table: parent, key_columns, .. } in &target.cascades {
            warnings.extend(key_columns.is_none().then(|| {
                format!(
                    "the log does not show the rows of {name} that change by a cascade from {parent} \
                     (ON DELETE CASCADE or the like), so each such change deletes {}. To delete single \
                     keys, drop the cascade, and have the application or a trigger change those rows first",
                    describe([&template.key_range()])
                )
            }));
        }
        Ok(())
    }

    fn readable(&self, name: &TableName) -> Result<&Table, String> {
        match self.definitions.get(name) {
            Some(Ok(table)) => Ok(table),
            Some(Err(Absence::Missing)) => Err(format!("there is no table {name}")),
            Some(Err(Absence::View)) => Err(format!("{name} is a view; name the table behind it")),
            Some(Err(Absence::Forbidden)) => {
                Err(format!("if there is such a table, {}", self.grant(name)))
            }
            None => Err("name its database, in the URL or before the table".into()),
        }
    }

    fn grant(&self, name: &TableName) -> String {
        format!("run GRANT SELECT ON {name} TO {};", self.account)
    }

    fn table(&self, name: &TableName) -> Option<&'a Table> {
        self.definitions.get(name)?.as_ref().ok()
    }
}
