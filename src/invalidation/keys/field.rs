//! One `{column}` of a template, and whether its filters suit the column.

use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::filter::Filter;

/// A column, and how its value is spelled in a key.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Field {
    pub column: String,
    pub filters: Vec<Filter>,
    /// The user vouches that the application spells the value as the filters do,
    /// although the database would find the row by other spellings too.
    pub is_exact: bool,
    /// The filters as they were written, each after its colon.
    pub(super) filters_text: String,
}

/// What a column's values look like.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Syntax {
    /// The database has not been asked.
    #[default]
    Unknown,
    Integer,
    /// An integer that a SELECT pads with zeros to this width.
    ZeroFilled(u8),
    Decimal,
    /// A date, a time, or both.
    Time,
    Boolean,
    Uuid,
    Bytes,
    Text,
}

/// A column of a row, as far as the log shows it.
#[derive(Clone, Copy)]
pub enum Value<'a> {
    Unknown,
    Null,
    Text(&'a [u8]),
}

impl Field {
    /// The filter that is given the column's own value.
    pub fn first_filter(&self) -> Option<&Filter> {
        self.filters.iter().find(|filter| !matches!(filter, Filter::Default(_)))
    }

    /// What an application may have in its hands in place of the log's `value`.
    pub(super) fn other_spellings(&self, syntax: Syntax, value: &[u8]) -> Vec<Vec<u8>> {
        let parsed_uuid = || Uuid::try_parse_ascii(value).map(|uuid| uuid.as_bytes().to_vec());
        match (syntax, self.first_filter()) {
            _ if self.is_exact => Vec::new(),
            (Syntax::Boolean, _) if value == b"t" => ["true", "True", "1"].map(Vec::from).into(),
            (Syntax::Boolean, _) => ["false", "False", "0"].map(Vec::from).into(),
            (Syntax::ZeroFilled(width), _) if value.len() < width.into() => {
                vec![[&vec![b'0'; usize::from(width) - value.len()], value].concat()]
            }
            // MySQL's `UUID_TO_BIN(id, 1)` reorders the time's parts, and the schema does not tell.
            (Syntax::Bytes, Some(Filter::Uuid)) if value.len() == size_of::<Uuid>() => {
                vec![[&value[4..8], &value[2..4], &value[..2], &value[8..]].concat()]
            }
            // Django keeps a UUID in char(32), with no hyphens.
            (Syntax::Text, Some(Filter::Uuid)) => parsed_uuid().into_iter().collect(),
            _ => Vec::new(),
        }
    }

    /// Why the filters cannot give what their user means by them.
    pub fn misfit(&self, syntax: Syntax) -> Option<String> {
        let has_bytes = matches!(syntax, Syntax::Uuid | Syntax::Bytes | Syntax::Text);
        let column = &self.column;
        match self.first_filter()? {
            Filter::Hex | Filter::Uuid if !has_bytes && !self.is_exact => {
                Some(format!("{column} is neither bytes nor text, so write {{{column}}}"))
            }
            Filter::Date(_) if syntax != Syntax::Time => {
                Some(format!("{column} is neither a date nor a timestamp, so it cannot take :date"))
            }
            _ => None,
        }
    }

    /// For a column that the database compares without case, or without accents too: why the
    /// application could read a row under a key that is never deleted.
    pub fn collation_problem(&self, ignores_accents: bool, remedy: &str) -> Option<String> {
        let Self { column, filters_text: filters, .. } = self;
        let folds_case = matches!(self.first_filter(), Some(Filter::Lower | Filter::Upper));
        if self.is_exact || (folds_case && !ignores_accents) {
            return None;
        }
        let (ignored, example) = if folds_case { ("accents", "böb") } else { ("case", "Bob") };
        let lower = match (folds_case, ignores_accents) {
            (true, _) => String::new(),
            (false, false) => {
                format!(", or {{{column}:lower{filters}}} if it puts keys in lower case")
            }
            (false, true) => {
                format!(", or {{{column}:lower{filters}:exact}} if it only lowers its case")
            }
        };
        Some(format!(
            "{column} is compared without {ignored}, so the row of bob could be cached under \
             {example}, which no change deletes: write {{{column}{filters}:exact}} if the application \
             spells each value as its row does{lower}; or else {remedy}"
        ))
    }
}
