//! `TABLE=KEY`: the key that each changed row of a table gives, such as `app.users=user:{id}`.

use std::fmt::{self, Display};
use std::str::FromStr;

use super::field::Field;
use super::format::{KeyFormat, Part};
use super::parser::parse_key;
use crate::protocol::{Invalidation, MAX_KEY_BYTES, is_separator};

const MAX_TEMPLATE_BYTES: usize = 8192;

/// A table, and the key to delete for each of its changed rows.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Template {
    /// The database in MySQL, and the schema in PostgreSQL.
    pub schema: Option<String>,
    pub table: String,
    /// An update counts only if it may have changed one of these columns. They are those in
    /// parentheses after the table, and those of the fields. If there are none, every update counts.
    pub watched: Vec<String>,
    pub key: KeyFormat,
    text: String,
}

impl Template {
    /// The fields whose values come from the changed row.
    pub fn fields(&self) -> &[Field] {
        &self.key.fields
    }

    /// The template's key range: the one invalidation that covers all its keys.
    pub fn key_range(&self) -> Invalidation {
        self.key.key_range()
    }

    /// Whether a change can give a key range that is only a part of [`Self::key_range`].
    pub(super) fn has_narrow_ranges(&self) -> bool {
        !self.key.is_constant() && (self.key.is_prefix || self.key.is_shortened())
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
        let (key, rest) = parse_key(key_text)?;
        check_literals(&key)?;
        if !rest.is_empty() {
            return Err("cannot give a key, which has no space and at most 250 bytes".into());
        }
        let mut template = Self {
            schema: schema.map(str::to_owned),
            table: table.into(),
            watched,
            key: key.for_table(table),
            text: format!("{target}={key_text}"),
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
