//! `TABLE=KEY`: the key that each changed row of a table gives, such as `app.users=user:{id}`.

use std::fmt::{self, Display};
use std::str::FromStr;

use super::field::Field;
use super::format::{KeyFormat, Part};
use super::parser::parse_key;
use super::query::Query;
use crate::protocol::{Invalidation, MAX_KEY_BYTES, is_separator};

const MAX_TEMPLATE_BYTES: usize = 8192;

/// A table, and the key to delete for each of its changed rows.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Template {
    /// The database in MySQL, and the schema in PostgreSQL.
    pub schema: Option<String>,
    /// In a wildcard, each `*` stands for any text.
    pub table: String,
    /// An update counts only if it may have changed one of these columns. They are those in
    /// parentheses after the table, and those of the fields. If there are none, every update counts.
    pub watched: Vec<String>,
    pub key: KeyFormat,
    /// The lookup. With one, the key's fields are the columns of the query's result.
    pub query: Option<Query>,
    pub(super) key_text: String,
    text: String,
}

impl Template {
    /// The fields whose values come from the changed row.
    pub fn fields(&self) -> &[Field] {
        self.query.as_ref().map_or(&self.key.fields, |query| &query.parameters)
    }

    pub fn is_wildcard(&self) -> bool {
        self.table.contains('*')
    }

    /// Whether its table, or its wildcard, matches this name.
    pub fn matches_table(&self, name: &str, ignores_case: bool) -> bool {
        let fold = |text: &str| if ignores_case { text.to_ascii_lowercase() } else { text.into() };
        let (pattern, name) = (fold(&self.table), fold(name));
        let Some((first, rest)) = pattern.split_once('*') else { return pattern == name };
        let (middle, last) = rest.rsplit_once('*').unwrap_or(("", rest));
        let between = name.strip_prefix(first).and_then(|name| name.strip_suffix(last));
        between.is_some_and(|between| {
            let skip_to = |rest, piece| str::split_once(rest, piece).map(|(_, after)| after);
            middle.split('*').try_fold(between, skip_to).is_some()
        })
    }

    /// A wildcard's template for one of its tables. Its key range has only that table's keys, if
    /// `{@table}` comes before all fields.
    pub fn for_table(&self, table: &str) -> Self {
        Self { table: table.into(), key: self.key.for_table(table), ..self.clone() }
    }

    /// For a table that lacks some of the columns: every change deletes the key range.
    pub fn without_columns(self) -> Self {
        let is_prefix = self.key.is_prefix || !self.key.is_constant();
        let key = KeyFormat::new(&[Part::Text(self.key.prefix().into())], Vec::new(), is_prefix);
        Self { key, watched: Vec::new(), ..self }
    }

    /// The template's key range: the one invalidation that covers all its keys.
    pub fn key_range(&self) -> Invalidation {
        self.key.key_range()
    }

    /// Whether a change can give a key range that is only a part of [`Self::key_range`].
    pub(super) fn has_narrow_ranges(&self) -> bool {
        !self.key.is_constant()
            && (self.key.is_prefix || self.key.is_shortened() || self.is_wildcard())
    }

    pub fn routing_bytes(&self) -> usize {
        routing_bytes(self.key.prefix())
    }

    /// True of a template such as `/east/a/{id}`. A router could not tell its keys from others, or
    /// delete them by prefix.
    pub fn has_only_routing_prefix(&self) -> bool {
        matches!(self.key.prefix().splitn(4, '/').collect::<Vec<_>>()[..], ["", _, _, ""])
    }

    fn parse(text: &str) -> Result<Self, String> {
        let (target, key_text) =
            text.split_once('=').map_or(("", ""), |(target, key)| (target.trim(), key.trim()));
        let (name, watched) = split_columns(target)?;
        let (schema, table) =
            name.split_once('.').map_or((None, name), |(schema, table)| (Some(schema), table));
        if table.is_empty()
            || schema == Some("")
            || key_text.is_empty()
            || target.contains(char::is_control)
        {
            return Err("is not TABLE=KEY, such as app.users=user:{id}".into());
        }
        if schema.is_some_and(|schema| schema.contains('*')) {
            return Err(
                "has a * in the name of a database or schema; only a table's may have one".into()
            );
        }
        let (key, rest) = parse_key(key_text)?;
        let key = if table.contains('*') { key } else { key.for_table(table) };
        check_literals(&key)?;
        let (key_text, query) = (&key_text[..key_text.len() - rest.len()], parse_lookup(rest)?);
        if query.is_some() && table.contains('*') {
            return Err("has both a wildcard and a lookup; name the table".into());
        } else if query.is_some() && key.fields.is_empty() {
            return Err("has a lookup, but its key has no {column} of the result".into());
        }
        let sql = query.as_ref().map(|query| query.sql(|field| format!("{{{}}}", field.column)));
        let lookup = sql.map_or(String::new(), |sql| format!(" FROM {sql}"));
        let mut template = Self {
            schema: schema.map(str::to_owned),
            table: table.into(),
            watched,
            key,
            query,
            key_text: key_text.into(),
            text: format!("{target}={key_text}{lookup}"),
        };
        if !template.watched.is_empty() {
            let own = Vec::from_iter(template.fields().iter().map(|field| field.column.clone()));
            template.watched.extend(own);
        }
        Ok(template)
    }
}

impl FromStr for Template {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if text.len() > MAX_TEMPLATE_BYTES {
            return Err(format!("a template has more than {MAX_TEMPLATE_BYTES} bytes"));
        }
        Self::parse(text).map_err(|cause| format!("{text:?} {cause}"))
    }
}

impl Display for Template {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(&self.text)
    }
}

/// Splits `posts(title,author_id)` into the table and the columns.
fn split_columns(target: &str) -> Result<(&str, Vec<String>), String> {
    let Some((name, list)) = target.strip_suffix(')').and_then(|it| it.split_once('(')) else {
        return Ok((target, Vec::new()));
    };
    let columns = Vec::from_iter(list.split(',').map(|column| column.trim().to_owned()));
    if columns.iter().any(String::is_empty) {
        return Err("has parentheses that lack a column; write them as in posts(title,body)".into());
    }
    Ok((name.trim_end(), columns))
}

/// Parses what follows the key.
fn parse_lookup(text: &str) -> Result<Option<Query>, String> {
    match text.trim_ascii_start().split_once(|it: char| it.is_ascii_whitespace()) {
        _ if text.is_empty() => Ok(None),
        Some((keyword, query)) if keyword.eq_ignore_ascii_case("FROM") => {
            Query::parse(query.trim_ascii_start()).map(Some)
        }
        _ => {
            Err("cannot give a key, which has no space; only FROM and a SELECT may follow one"
                .into())
        }
    }
}

fn check_literals(key: &KeyFormat) -> Result<(), &'static str> {
    let texts = key.parts.iter().filter_map(|part| match part {
        Part::Text(text) => Some(&text[..]),
        _ => None,
    });
    let literals: String = texts.collect();
    if literals[routing_bytes(key.prefix())..].contains('*') {
        return Err("has a *, which may only end a key, as in page:* or search:{id}:*");
    }
    if literals.len() > MAX_KEY_BYTES || literals.bytes().any(is_separator) {
        return Err("cannot give a key, which has no space and at most 250 bytes");
    }
    Ok(())
}

/// The length of a routing prefix, such as `/east/*/`, that some more of the prefix follows.
fn routing_bytes(prefix: &str) -> usize {
    match prefix.splitn(4, '/').collect::<Vec<_>>()[..] {
        ["", _, _, rest] if !rest.is_empty() => prefix.len() - rest.len(),
        _ => 0,
    }
}
