//! Whether the log gives a column's values as the application puts them in its keys.

use super::columns::encoding_named;
use super::settings::Settings;
use super::table::{ColumnDefinition, Table, TableName};
use crate::invalidation::keys::{Field, Filter, Syntax};

/// The engines that keep their rows themselves, and change them only as the log says.
const ENGINES: [&str; 5] = ["InnoDB", "MyISAM", "Aria", "MEMORY", "ROCKSDB"];

/// Fails with a problem that concerns every template of the table.
pub fn check_table(name: &TableName, table: &Table) -> Result<(), String> {
    if !ENGINES.iter().any(|engine| engine.eq_ignore_ascii_case(&table.engine)) {
        return Err(format!("{name} is in {}, whose rows can change unlogged", table.engine));
    }
    // The log does not say how long such a value is, so the rest of the row would be misread.
    let old_fraction = table.columns.iter().find(|it| it.type_text.contains(") /* mariadb-5.3"));
    old_fraction.map_or(Ok(()), |column| Err(old_format(name, column)))
}

pub fn find_column<'a>(wanted: &str, table: &'a Table) -> Result<&'a ColumnDefinition, String> {
    table.column(wanted.as_bytes()).ok_or_else(|| {
        let names: Vec<_> = table.columns.iter().map(|column| &column.name).collect();
        format!("there is no column {wanted:?}, only {names:?}")
    })
}

/// A lookup's parameter goes back to the database, and so need not be spelled as in a key.
pub fn check_field(
    (field, is_parameter): (&Field, bool),
    (name, table): (&TableName, &Table),
    settings: &Settings,
) -> Result<Syntax, String> {
    let (wanted, filter) = (&field.column, field.first_filter());
    let column = find_column(wanted, table)?;
    let (ColumnDefinition { type_text, collation, .. }, column_type) =
        (column, column.column_type());
    let Some(syntax) = column_type.syntax().filter(|_| !type_text.contains("COMPRESSED")) else {
        return Err(format!(
            "{wanted} is {type_text}; a key can have integers, DECIMAL, text, bytes, ENUM, dates, times and UUID"
        ));
    };
    let charset = collation.split('_').next().unwrap_or_default();
    let problem = match syntax {
        Syntax::Time if type_text.contains("/*") => Some(old_format(name, column)),
        Syntax::Time
            if column_type.name == "timestamp" && !settings.is_in_utc() && !field.is_exact =>
        {
            Some(format!(
                "{wanted} is a TIMESTAMP, which the log has in UTC and this server shows in another \
                 zone: write {{{wanted}:exact}} if the application's sessions are in UTC"
            ))
        }
        Syntax::Uuid if !is_parameter && !matches!(filter, Some(Filter::Uuid | Filter::Hex)) => {
            Some(format!("the log has a UUID as bytes, so write {{{wanted}:uuid}}"))
        }
        Syntax::Text if encoding_named(charset).is_none() => {
            Some(format!("{wanted} is in {charset}, which is not supported"))
        }
        Syntax::Text if filter != Some(&Filter::Uuid) && !is_compared_exactly(column) => {
            let ignores_accents = !collation.contains("_as_") && charset != "ascii";
            field
                .collation_problem(ignores_accents, "give the column a collation that ends in _bin")
        }
        _ => None,
    };
    problem.or_else(|| field.misfit(syntax)).map_or(Ok(syntax), Err)
}

/// Whether values that are equal are spelled alike.
pub fn is_compared_exactly(column: &ColumnDefinition) -> bool {
    let collation = &column.collation;
    collation.is_empty()
        || collation.ends_with("_bin")
        || (collation.contains("_cs") && !collation.contains("_ai_"))
}

fn old_format(name: &TableName, column: &ColumnDefinition) -> String {
    let setting = match column.type_text.contains("mariadb") {
        true => "SET GLOBAL mysql56_temporal_format=ON; ",
        false => "",
    };
    format!("{} has an old format: run {setting}ALTER TABLE {name} FORCE;", column.name)
}
