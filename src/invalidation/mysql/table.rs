//! A table's definition, as the server shows it to a user who may only SELECT.

use std::fmt::{self, Display};

use serde::{Deserialize, Serialize};

use super::column_type::ColumnType;
use super::connection::Connection;
use super::tokens::{
    Token, quoted, split_outside_parentheses, take_keywords, take_parenthesized, tokenize,
};
use crate::invalidation::config::SourceConfig;
use crate::invalidation::error::FollowError;
use crate::invalidation::keys::Template;

pub const NO_SUCH_TABLE: [&str; 2] = ["1049", "1146"];
pub const NO_PRIVILEGE: [&str; 3] = ["1044", "1142", "1143"];

/// A table's name, with its database.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct TableName {
    pub schema: String,
    pub table: String,
}

/// The parts of a table's definition that decide how its rows can change.
#[derive(Clone, PartialEq)]
pub struct Table {
    pub engine: String,
    pub columns: Vec<ColumnDefinition>,
    /// Only the foreign keys that change this table's rows.
    pub foreign_keys: Vec<ForeignKey>,
}

/// A column, as `SHOW FULL COLUMNS` describes it. The checkpoint stores these.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct ColumnDefinition {
    pub name: String,
    /// Such as `varchar(40)`.
    pub type_text: String,
    /// Empty unless the column is text.
    pub collation: String,
    pub is_nullable: bool,
    pub is_auto_increment: bool,
    pub is_generated: bool,
}

/// A foreign key by which a parent's change alters this table's rows.
#[derive(Clone, Debug, PartialEq)]
pub struct ForeignKey {
    pub columns: Vec<String>,
    pub parent: TableName,
    pub parent_columns: Vec<String>,
    pub on_delete: Action,
    pub on_update: Action,
}

/// What a foreign key does `ON DELETE` or `ON UPDATE`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    Nothing,
    Cascade,
    /// To NULL or to the default.
    Set,
}

/// Why there is no definition.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Absence {
    Missing,
    Forbidden,
    View,
}

impl TableName {
    pub fn of(template: &Template, config: &SourceConfig) -> Self {
        let schema = template.schema.as_ref().unwrap_or(&config.database.name).clone();
        Self { schema, table: template.table.clone() }
    }

    /// Whether case matters depends on the server, so in doubt it does not.
    pub fn is(&self, schema: &[u8], table: &[u8]) -> bool {
        table.eq_ignore_ascii_case(self.table.as_bytes())
            && schema.eq_ignore_ascii_case(self.schema.as_bytes())
    }
}

impl Display for TableName {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "{}.{}", quoted(&self.schema), quoted(&self.table))
    }
}

impl Table {
    pub fn read(
        name: &TableName,
        connection: &mut Connection,
    ) -> Result<Result<Self, Absence>, FollowError> {
        let mut read = || {
            let definition = connection.value(&format!("SHOW CREATE TABLE {name}"), 1)?;
            if !definition.starts_with("CREATE TABLE") {
                return Ok(Err(Absence::View));
            }
            let rows = connection.query(&format!("SHOW FULL COLUMNS FROM {name}"))?;
            let columns = rows.iter().filter_map(|row| ColumnDefinition::of_row(row)).collect();
            Ok::<_, FollowError>(Ok(Self::new(name, &definition, columns)))
        };
        match read() {
            Err(error) if NO_SUCH_TABLE.contains(&error.code()) => Ok(Err(Absence::Missing)),
            Err(error) if NO_PRIVILEGE.contains(&error.code()) => Ok(Err(Absence::Forbidden)),
            outcome => outcome,
        }
    }

    pub fn new(name: &TableName, definition: &str, columns: Vec<ColumnDefinition>) -> Self {
        let tokens = tokenize(definition.as_bytes());
        let mut rest = tokens.get(3..).unwrap_or_default();
        let body = take_parenthesized(&mut rest).unwrap_or_default();
        let engine = match rest {
            [keyword, _, engine, ..] if keyword.is("ENGINE") => text_of(engine),
            _ => None,
        };
        let parts = split_outside_parentheses(body, |it| *it == Token::Symbol(b','));
        let foreign_keys = parts.filter_map(|part| ForeignKey::parse(part, &name.schema));
        Self { engine: engine.unwrap_or_default(), columns, foreign_keys: foreign_keys.collect() }
    }

    pub fn column(&self, name: &[u8]) -> Option<&ColumnDefinition> {
        self.columns.iter().find(|column| column.name.as_bytes().eq_ignore_ascii_case(name))
    }
}

impl ColumnDefinition {
    fn of_row(row: &[String]) -> Option<Self> {
        let [name, type_text, collation, is_nullable, _, _, extra, ..] = row else { return None };
        Some(Self {
            name: name.clone(),
            type_text: type_text.clone(),
            collation: collation.clone(),
            is_nullable: is_nullable == "YES",
            is_auto_increment: extra.contains("auto_increment"),
            is_generated: extra.contains(" GENERATED") && !extra.contains("DEFAULT_GENERATED"),
        })
    }

    #[cfg(test)]
    pub fn named(name: &str, type_text: &str) -> Self {
        let row = [name, type_text, "", "YES", "", "", ""].map(String::from);
        Self::of_row(&row).unwrap()
    }

    pub fn column_type(&self) -> ColumnType {
        ColumnType::parse(&tokenize(self.type_text.as_bytes()))
    }

    /// Whether an ALTER from `old` to this has left every value as it was.
    pub fn keeps_values_of(&self, old: &Self) -> bool {
        (self.type_text == old.type_text || self.column_type().holds(&old.column_type()))
            && self.collation == old.collation
            && self.is_generated == old.is_generated
            // Outside strict mode, these two replace NULL and 0.
            && (self.is_nullable || !old.is_nullable)
            && (old.is_auto_increment || !self.is_auto_increment)
    }
}

impl ForeignKey {
    fn parse(mut tokens: &[Token], own_schema: &str) -> Option<Self> {
        let names = |list: &[Token]| list.iter().filter_map(text_of).collect();
        take_keywords(&mut tokens, &["CONSTRAINT"]).then_some(())?;
        tokens = tokens.get(1..)?;
        take_keywords(&mut tokens, &["FOREIGN", "KEY"]).then_some(())?;
        let columns = names(take_parenthesized(&mut tokens)?);
        let (schema, table, mut rest) = match tokens.get(1..)? {
            [schema, Token::Symbol(b'.'), table, rest @ ..] => (text_of(schema)?, table, rest),
            [table, rest @ ..] => (own_schema.into(), table, rest),
            [] => return None,
        };
        let parent_columns = names(take_parenthesized(&mut rest)?);
        let action = |event| match rest.windows(2).find(|pair| pair[0].is(event)) {
            Some([_, action]) if action.is("CASCADE") => Action::Cascade,
            Some([_, action]) if action.is("SET") => Action::Set,
            _ => Action::Nothing,
        };
        let (on_delete, on_update) = (action("DELETE"), action("UPDATE"));
        let parent = TableName { schema, table: text_of(table)? };
        ([on_delete, on_update] != [Action::Nothing; 2]).then_some(Self {
            columns,
            parent,
            parent_columns,
            on_delete,
            on_update,
        })
    }
}

fn text_of(token: &Token) -> Option<String> {
    token.name().map(|name| String::from_utf8_lossy(name).into())
}
