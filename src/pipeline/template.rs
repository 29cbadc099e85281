//! `TABLE=KEY`: the key that each changed row of a table gives, such as `app.users=user:{id}`.

use std::fmt::{self, Display};
use std::io::Write;
use std::str::FromStr;

use crate::debt::Debt;
use crate::protocol::{MAX_KEY_BYTES, is_separator, url_encoded};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Template {
    /// The database in MySQL, and the schema in PostgreSQL.
    pub schema: Option<String>,
    pub table: String,
    prefix: String,
    pub fields: Vec<Field>,
    text: String,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Field {
    pub column: String,
    pub filter: Filter,
    /// The text that follows it.
    suffix: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Filter {
    None,
    Lower,
    Url,
    Hex,
    Uuid,
}

/// A column of a row, as far as the log shows it.
#[derive(Clone, Copy)]
pub enum Value<'a> {
    Unknown,
    Null,
    Text(&'a [u8]),
}

impl Template {
    /// All that it can give.
    pub fn extent(&self) -> Debt {
        let bytes = self.prefix.as_bytes().into();
        match (self.fields.is_empty(), self.prefix.is_empty()) {
            (true, _) => Debt::Key { key: bytes, hold_off_seconds: 0 },
            (false, false) => Debt::Prefix { prefix: bytes, may_flush: false },
            (false, true) => Debt::Flush,
        }
    }

    /// `value` gives that of each field. `key` is left empty if one is NULL.
    /// Returns whether all were known.
    pub fn render<'v>(&self, value: impl Fn(usize) -> Value<'v>, key: &mut Vec<u8>) -> bool {
        key.clear();
        key.extend_from_slice(self.prefix.as_bytes());
        for (index, field) in self.fields.iter().enumerate() {
            match value(index) {
                // A longer one makes the key too long, whatever its end.
                Value::Text(text) => {
                    field.filter.write(&text[..text.len().min(4 * MAX_KEY_BYTES)], key)
                }
                missing => {
                    key.clear();
                    return matches!(missing, Value::Null);
                }
            }
            key.extend_from_slice(field.suffix.as_bytes());
        }
        true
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
            Self::Uuid if let Ok(uuid) = uuid::Uuid::from_slice(value) => {
                drop(write!(key, "{uuid}"))
            }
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
        let mut pieces = key.split('{');
        let prefix = pieces.next().unwrap_or_default().to_owned();
        let fields =
            pieces.map(|piece| field(piece).map_err(problem)).collect::<Result<Vec<_>, _>>()?;
        let literals: String =
            fields.iter().map(|field| &field.suffix[..]).chain([&prefix[..]]).collect();
        if literals.contains('}') {
            return Err(problem("has a } with no {"));
        }
        if literals.len() > MAX_KEY_BYTES || literals.bytes().any(is_separator) {
            return Err(problem("cannot give a key, which has no space and at most 250 bytes"));
        }
        let (schema, text) = (schema.map(str::to_owned), format!("{name}={key}"));
        Ok(Self { schema, table: table.into(), prefix, fields, text })
    }
}

/// `piece` follows an opening brace.
fn field(piece: &str) -> Result<Field, &'static str> {
    let (inside, suffix) = piece.split_once('}').ok_or("has a { with no }")?;
    let (column, filter) = inside.split_once(':').unwrap_or((inside, ""));
    let filter = match filter.trim() {
        "" => Filter::None,
        "lower" => Filter::Lower,
        "url" => Filter::Url,
        "hex" => Filter::Hex,
        "uuid" => Filter::Uuid,
        _ => return Err("has a filter that is not one of lower, url, hex and uuid"),
    };
    match column.trim() {
        "" => Err("has braces with no column"),
        column => Ok(Field { column: column.into(), filter, suffix: suffix.into() }),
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

    #[test]
    fn no_value_becomes_a_second_key() {
        for (key, value, expected) in [
            ("k:{c}:x", "a b\r\nflush_all", "k:a%20b%0D%0Aflush_all:x"),
            ("k:{c}", "100%é", "k:100%é"),
            ("k:{c:lower}", "É B", "k:é%20b"),
            ("k:{c:url}", "a@é %", "k:a%40%C3%A9%20%25"),
            ("{c:hex}", "\0z", "007a"),
            ("{c:uuid}", "0123456789abcdef", "30313233-3435-3637-3839-616263646566"),
        ] {
            let (template, mut rendered) =
                (format!("t={key}").parse::<Template>().unwrap(), Vec::new());
            assert!(template.render(|_| Value::Text(value.as_bytes()), &mut rendered));
            assert_eq!(rendered, expected.as_bytes());
        }
    }

    #[test]
    fn a_malformed_template_is_refused() {
        for text in ["t", "=k", "t=", ".t=k", "t=k{", "t=k}", "t=k{}", "t=a b{c}", "t={c:upper}"] {
            assert!(text.parse::<Template>().is_err(), "{text}");
        }
    }
}
