//! The names by which a process tells its databases apart.

use std::fmt::{self, Display};
use std::str::FromStr;

use super::keys::Template;

const DEFAULT: &str = "default";
const MAX_BYTES: usize = 32;

/// The user's name for a followed database. It goes into a directory's name, a slot's and stats.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct DatabaseName(String);

/// A template, and the database that it belongs to: `[NAME:]TABLE=KEY`.
#[derive(Clone, PartialEq)]
pub struct DatabaseTemplate {
    pub database: DatabaseName,
    pub template: Template,
}

impl DatabaseName {
    /// Takes a name and the separator off the start of the text. With none there, the name is the
    /// default.
    pub fn split(text: &str, separator: char) -> (Self, &str) {
        let named =
            text.split_once(separator).and_then(|(name, rest)| Some((name.parse().ok()?, rest)));
        named.unwrap_or((Self::default(), text))
    }

    /// `None` for the default.
    pub fn given(&self) -> Option<&str> {
        Some(&self.0[..]).filter(|&name| name != DEFAULT)
    }

    /// One of its templates, as the user writes it.
    pub fn qualify(&self, template: &Template) -> String {
        self.given().map_or_else(|| template.to_string(), |name| format!("{name}:{template}"))
    }
}

/// The name of the database that was given none.
impl Default for DatabaseName {
    fn default() -> Self {
        Self(DEFAULT.into())
    }
}

/// The error does not quote the text, which may be a part of a URL with a password.
impl FromStr for DatabaseName {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let is_allowed = |byte: u8| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'_');
        if (1..=MAX_BYTES).contains(&text.len()) && text.bytes().all(is_allowed) {
            Ok(Self(text.into()))
        } else {
            Err(format!("a database's name must have 1 to {MAX_BYTES} of a-z, 0-9 and _"))
        }
    }
}

impl Display for DatabaseName {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(&self.0)
    }
}

impl FromStr for DatabaseTemplate {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (database, template) = DatabaseName::split(text.trim_start(), ':');
        Ok(Self { database, template: template.parse()? })
    }
}
