//! A column's type as SQL writes it, and whether one type holds every value of another.

use std::fmt::{self, Display};

use super::tokens::{Token, take_parenthesized};
use crate::invalidation::keys::Syntax;

const INTEGERS: [&str; 5] = ["tinyint", "smallint", "mediumint", "int", "bigint"];
/// The text types, each with the most bytes that it holds.
const TEXTS: [(&str, u64); 4] = [
    ("tinytext", 255),
    ("text", 65_535),
    ("mediumtext", (1 << 24) - 1),
    ("longtext", u32::MAX as u64),
];
const BLOBS: [&str; 4] = ["tinyblob", "blob", "mediumblob", "longblob"];
const MAX_BYTES_IN_CHARACTER: u64 = 4;

/// A parsed SQL type, such as `int unsigned` or `varchar(40)`.
#[derive(Clone, PartialEq, Eq)]
pub struct ColumnType {
    /// In lower case.
    pub name: String,
    /// Lengths, or labels.
    arguments: Vec<String>,
    is_unsigned: bool,
    is_zero_filled: bool,
}

impl ColumnType {
    /// The tokens may go on past the type.
    pub fn parse(tokens: &[Token]) -> Self {
        let text = |token: &Token| match token {
            Token::Word(text) | Token::Text(text) => {
                Some(String::from_utf8_lossy(text).into_owned())
            }
            _ => None,
        };
        let name = tokens.first().and_then(text).unwrap_or_default().to_lowercase();
        let mut rest = tokens.get(1..).unwrap_or_default();
        let arguments = take_parenthesized(&mut rest).unwrap_or_default().iter().filter_map(text);
        let has = |keyword| rest.iter().take(2).any(|token| token.is(keyword));
        let name = match &name[..] {
            "integer" => "int".into(),
            "bool" | "boolean" => "tinyint".into(),
            "numeric" | "dec" => "decimal".into(),
            _ => name,
        };
        let is_zero_filled = has("ZEROFILL");
        let is_unsigned = is_zero_filled || has("UNSIGNED");
        Self { name, arguments: arguments.collect(), is_unsigned, is_zero_filled }
    }

    /// Whether each value of `old` would read the same in this type. In doubt, it would not.
    pub fn holds(&self, old: &Self) -> bool {
        let ranks = [self, old].map(|it| INTEGERS.iter().position(|&name| name == it.name));
        let capacity = |it: &Self| TEXTS.iter().find(|(name, _)| *name == it.name).map(|it| it.1);
        let is_as_long = self.number(0) >= old.number(0);
        match (&self.name[..], &old.name[..], ranks) {
            _ if self == old => true,
            _ if self.is_zero_filled || old.is_zero_filled => false,
            (_, _, [Some(new_rank), Some(old_rank)]) => match (self.is_unsigned, old.is_unsigned) {
                (false, true) => new_rank > old_rank,
                (true, false) => false,
                _ => new_rank >= old_rank,
            },
            ("varchar", "varchar", _) | ("varbinary", "varbinary", _) => is_as_long,
            ("decimal", "decimal", _) => {
                is_as_long && self.number(1) == old.number(1) && self.is_unsigned == old.is_unsigned
            }
            ("enum", "enum", _) | ("set", "set", _) => self.arguments.starts_with(&old.arguments),
            (_, "varchar", _) if self.arguments.is_empty() => {
                capacity(self).is_some_and(|bytes| bytes / MAX_BYTES_IN_CHARACTER >= old.number(0))
            }
            _ => {
                self.arguments.is_empty()
                    && capacity(old).is_some()
                    && capacity(self) >= capacity(old)
            }
        }
    }

    /// `None` if a key cannot be made from a column of this type.
    pub fn syntax(&self) -> Option<Syntax> {
        let is_text = TEXTS.iter().any(|(name, _)| *name == self.name);
        Some(match &self.name[..] {
            name if INTEGERS.contains(&name) && self.is_zero_filled => {
                Syntax::ZeroFilled(self.number(0).try_into().ok()?)
            }
            _ if self.is_zero_filled => return None,
            name if INTEGERS.contains(&name) => Syntax::Integer,
            "bit" | "year" => Syntax::Integer,
            "decimal" => Syntax::Decimal,
            "date" | "datetime" | "timestamp" | "time" => Syntax::Time,
            "uuid" => Syntax::Uuid,
            "binary" | "varbinary" => Syntax::Bytes,
            name if BLOBS.contains(&name) => Syntax::Bytes,
            "char" | "varchar" | "enum" => Syntax::Text,
            _ => is_text.then_some(Syntax::Text)?,
        })
    }

    fn number(&self, index: usize) -> u64 {
        self.arguments.get(index).and_then(|text| text.parse().ok()).unwrap_or(0)
    }
}

/// The text parses back to an equal type.
impl Display for ColumnType {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let arguments = Vec::from_iter(self.arguments.iter().map(|it| format!("'{it}'"))).join(",");
        let sign = if self.is_unsigned { " unsigned" } else { "" };
        let padding = if self.is_zero_filled { " zerofill" } else { "" };
        write!(out, "{}({arguments}){sign}{padding}", self.name)
    }
}
