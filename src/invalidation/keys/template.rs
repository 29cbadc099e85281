//! `TABLE=KEY`: the key that each changed row of a table gives, such as `app.users=user:{id}`.

use std::fmt::{self, Display};
use std::io::Write;
use std::str::FromStr;

use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::protocol::{Invalidation, MAX_KEY_BYTES, is_separator, url_encoded};

/// Each field that has several spellings can double or quadruple the keys of a row.
const MAX_FIELDS_WITH_SPELLINGS: usize = 4;

/// A table, and the key to delete for each of its changed rows: a prefix and then fields.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Template {
    /// The database in MySQL, and the schema in PostgreSQL.
    pub schema: Option<String>,
    pub table: String,
    pub prefix: String,
    pub fields: Vec<Field>,
    /// The template ends in `*`, and names every key with its prefix.
    pub is_wildcard: bool,
    text: String,
}

/// One `{column}` of a template.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Field {
    pub column: String,
    pub filter: Filter,
    /// The user vouches that the application spells the value as the filter does,
    /// although the database would find the row by other spellings too.
    pub is_exact: bool,
    /// The text that follows the field in the key.
    pub suffix: String,
}

/// How a column's value is spelled in a key, as in `{name:lower}`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Filter {
    None,
    Lower,
    Url,
    Hex,
    Uuid,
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

impl Template {
    /// The template's key range: the one invalidation that covers all its keys.
    pub fn key_range(&self) -> Invalidation {
        let bytes = self.prefix.as_bytes().into();
        match (self.fields.is_empty() && !self.is_wildcard, self.prefix.is_empty()) {
            (true, _) => Invalidation::Key { key: bytes, hold_off_seconds: 0 },
            (false, false) => Invalidation::Prefix { prefix: bytes, may_flush: false },
            (false, true) => Invalidation::Flush,
        }
    }

    pub fn routing_bytes(&self) -> usize {
        routing_bytes(&self.prefix)
    }

    /// True of a template such as `/east/a/{id}`. A router could not tell its keys from others, or
    /// delete them by prefix.
    pub fn has_only_routing_prefix(&self) -> bool {
        matches!(self.prefix.splitn(4, '/').collect::<Vec<_>>()[..], ["", _, _, ""])
    }

    /// Appends a row's keys to `keys`, each followed by a space. There is none if a value is NULL,
    /// and several if drivers disagree on how to spell one. Returns whether all values were known.
    /// `syntaxes` and `value` are by field.
    pub fn render<'v>(
        &self,
        syntaxes: &[Syntax],
        value: impl Fn(usize) -> Value<'v>,
        keys: &mut Vec<u8>,
    ) -> bool {
        let (start, mut combinations, mut combination) = (keys.len(), 1, 0);
        while combination < combinations {
            keys.extend_from_slice(self.prefix.as_bytes());
            let (mut stride, mut fields_with_spellings) = (1, 0);
            for (index, field) in self.fields.iter().enumerate() {
                let text = match value(index) {
                    // A longer value makes the key too long, however the value ends.
                    Value::Text(text) => &text[..text.len().min(4 * MAX_KEY_BYTES)],
                    missing => {
                        keys.truncate(start);
                        return matches!(missing, Value::Null);
                    }
                };
                let others = field.other_spellings(syntaxes.get(index).copied(), text);
                fields_with_spellings += usize::from(!others.is_empty());
                if fields_with_spellings > MAX_FIELDS_WITH_SPELLINGS {
                    keys.truncate(start);
                    return false;
                }
                let choice = (combination / stride % (1 + others.len())).checked_sub(1);
                stride *= 1 + others.len();
                field.filter.write(choice.map_or(text, |choice| &others[choice]), keys);
                keys.extend_from_slice(field.suffix.as_bytes());
            }
            keys.push(b' ');
            (combinations, combination) = (stride, combination + 1);
        }
        true
    }
}

impl Field {
    /// What an application may have in its hands in place of the log's `value`.
    fn other_spellings(&self, syntax: Option<Syntax>, value: &[u8]) -> Vec<Vec<u8>> {
        let parsed_uuid = || Uuid::try_parse_ascii(value).map(|uuid| uuid.as_bytes().to_vec());
        match (syntax.unwrap_or_default(), self.filter) {
            _ if self.is_exact => Vec::new(),
            (Syntax::Boolean, _) if value == b"t" => ["true", "True", "1"].map(Vec::from).into(),
            (Syntax::Boolean, _) => ["false", "False", "0"].map(Vec::from).into(),
            (Syntax::ZeroFilled(width), _) if value.len() < width.into() => {
                vec![[&vec![b'0'; usize::from(width) - value.len()], value].concat()]
            }
            // MySQL's `UUID_TO_BIN(id, 1)` reorders the time's parts, and the schema does not tell.
            (Syntax::Bytes, Filter::Uuid) if value.len() == size_of::<Uuid>() => {
                vec![[&value[4..8], &value[2..4], &value[..2], &value[8..]].concat()]
            }
            // Django keeps a UUID in char(32), with no hyphens.
            (Syntax::Text, Filter::Uuid) => parsed_uuid().into_iter().collect(),
            _ => Vec::new(),
        }
    }

    /// Why this filter cannot give what its user means by it.
    pub fn misfit(&self, syntax: Syntax) -> Option<String> {
        let is_for_bytes = matches!(self.filter, Filter::Hex | Filter::Uuid);
        let has_bytes = matches!(syntax, Syntax::Uuid | Syntax::Bytes | Syntax::Text);
        let column = &self.column;
        (is_for_bytes && !has_bytes && !self.is_exact)
            .then(|| format!("{column} is neither bytes nor text, so write {{{column}}}"))
    }

    /// For a column that the database compares without case, or without accents too: why the
    /// application could read a row under a key that is never deleted.
    pub fn collation_problem(&self, ignores_accents: bool, remedy: &str) -> Option<String> {
        let (column, is_lower) = (&self.column, self.filter == Filter::Lower);
        if self.is_exact || (is_lower && !ignores_accents) {
            return None;
        }
        let (ignored, example) = if is_lower { ("accents", "böb") } else { ("case", "Bob") };
        let filter = match self.filter {
            Filter::None => "",
            Filter::Lower => ":lower",
            Filter::Url => ":url",
            Filter::Hex => ":hex",
            Filter::Uuid => ":uuid",
        };
        let lower = match (is_lower, ignores_accents) {
            (true, _) => String::new(),
            (false, false) => format!(", or {{{column}:lower}} if it puts keys in lower case"),
            (false, true) => format!(", or {{{column}:lower:exact}} if it only lowers its case"),
        };
        Some(format!(
            "{column} is compared without {ignored}, so the row of bob could be cached under \
             {example}, which no change deletes: write {{{column}{filter}:exact}} if the application \
             spells each value as its row does{lower}; or else {remedy}"
        ))
    }
}

impl Filter {
    fn write(self, value: &[u8], key: &mut Vec<u8>) {
        match self {
            Self::Lower => {
                Self::None.write(String::from_utf8_lossy(value).to_lowercase().as_bytes(), key)
            }
            Self::Url => drop(write!(key, "{}", url_encoded(value))),
            Self::Hex => key.extend(hex::encode(value).bytes()),
            Self::Uuid if let Ok(uuid) = Uuid::from_slice(value) => drop(write!(key, "{uuid}")),
            Self::None | Self::Uuid => {
                for &byte in value {
                    if is_separator(byte) {
                        drop(write!(key, "%{byte:02X}"))
                    } else {
                        key.push(byte)
                    }
                }
            }
        }
    }
}

impl FromStr for Template {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let problem = |cause: &str| format!("{text:?} {cause}");
        let (name, key) =
            text.split_once('=').map_or(("", ""), |(name, key)| (name.trim(), key.trim()));
        let (schema, table) =
            name.split_once('.').map_or((None, name), |(schema, table)| (Some(schema), table));
        if table.is_empty()
            || schema == Some("")
            || key.is_empty()
            || name.contains(char::is_control)
        {
            return Err(problem("is not TABLE=KEY, such as app.users=user:{id}"));
        }
        let stem = key.strip_suffix('*').filter(|stem| !stem.contains('{'));
        let mut pieces = stem.unwrap_or(key).split('{');
        let prefix = pieces.next().unwrap_or_default().to_owned();
        let fields =
            pieces.map(|piece| field(piece).map_err(problem)).collect::<Result<Vec<_>, _>>()?;
        let literals: String =
            fields.iter().map(|field| &field.suffix[..]).chain([&prefix[..]]).collect();
        if literals.contains('}') {
            return Err(problem("has a } with no {"));
        }
        let prefix_with_stars = &prefix[..routing_bytes(&prefix)];
        if literals.matches('*').count() > prefix_with_stars.matches('*').count() {
            return Err(problem("has a *, which may only end a key with no columns, as in page:*"));
        }
        if literals.len() > MAX_KEY_BYTES || literals.bytes().any(is_separator) {
            return Err(problem("cannot give a key, which has no space and at most 250 bytes"));
        }
        let (schema, text) = (schema.map(str::to_owned), format!("{name}={key}"));
        Ok(Self { schema, table: table.into(), prefix, fields, is_wildcard: stem.is_some(), text })
    }
}

/// The length of a routing prefix, such as `/east/*/`, that some more of the prefix follows.
fn routing_bytes(prefix: &str) -> usize {
    match prefix.splitn(4, '/').collect::<Vec<_>>()[..] {
        ["", _, _, rest] if !rest.is_empty() => prefix.len() - rest.len(),
        _ => 0,
    }
}

/// Parses the text that follows an opening brace.
fn field(piece: &str) -> Result<Field, &'static str> {
    let (inside, suffix) = piece.split_once('}').ok_or("has a { with no }")?;
    let mut words: Vec<_> = inside.split(':').map(str::trim).collect();
    let is_exact = words.len() > 1 && words.pop_if(|word| *word == "exact").is_some();
    let filter = match words[1..] {
        [] | [""] => Filter::None,
        ["lower"] => Filter::Lower,
        ["url"] => Filter::Url,
        ["hex"] => Filter::Hex,
        ["uuid"] => Filter::Uuid,
        _ => {
            return Err("has a filter that is not one of lower, url, hex and uuid, and then exact");
        }
    };
    match words[0] {
        "" => Err("has braces with no column"),
        column => Ok(Field { column: column.into(), filter, is_exact, suffix: suffix.into() }),
    }
}

impl Display for Template {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(&self.text)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn render(key: &str, syntax: Syntax, value: &[u8]) -> String {
        let (template, mut keys) = (format!("t={key}").parse::<Template>().unwrap(), Vec::new());
        assert!(template.render(&[syntax; 2], |_| Value::Text(value), &mut keys));
        String::from_utf8(keys).unwrap().trim_end().into()
    }

    #[test]
    fn no_value_becomes_a_second_key() {
        for (key, value, expected) in [
            ("k:{c}:x", "a b\r\nflush_all", "k:a%20b%0D%0Aflush_all:x"),
            ("k:{c}", "100%é", "k:100%é"),
            ("k:{c:lower:exact}", "É B", "k:é%20b"),
            ("k:{c:url}", "a@é %", "k:a%40%C3%A9%20%25"),
            ("{c:hex}", "\0z", "007a"),
            ("{c:uuid}", "0123456789abcdef", "30313233-3435-3637-3839-616263646566"),
        ] {
            assert_eq!(render(key, Syntax::Text, value.as_bytes()), expected);
        }
    }

    #[test]
    fn a_value_that_drivers_spell_in_several_ways_gives_a_key_for_each() {
        assert_eq!(render("k:{c}", Syntax::Boolean, b"t"), "k:t k:true k:True k:1");
        assert_eq!(render("k:{c:exact}", Syntax::Boolean, b"f"), "k:f");
        assert_eq!(render("{a}-{b}", Syntax::ZeroFilled(2), b"7"), "7-7 07-7 7-07 07-07");
        let (text, digits) =
            ("6ccd780c-baba-1026-9564-5b8c656024db", "6ccd780cbaba102695645b8c656024db");
        let swapped = hex::decode("1026baba6ccd780c95645b8c656024db").unwrap();
        assert!(render("{c:uuid}", Syntax::Bytes, &swapped).ends_with(text));
        assert_eq!(render("{c:uuid}", Syntax::Text, digits.as_bytes()), [digits, text].join(" "));
    }

    #[test]
    fn a_malformed_template_is_refused() {
        let texts =
            "t|=k|t=|.t=k|t=k{|t=k}|t=k{}|t=a b{c}|t={c:upper}|t={c:exact:url}|t=a*b|t={c}:*";
        for text in texts.split('|') {
            assert!(text.parse::<Template>().is_err(), "{text}");
        }
    }
}
