//! The filters of a field, such as `lower` in `{name:lower}`.

use std::borrow::Cow;
use std::io::Write;

use uuid::Uuid;

use super::date::DateFormat;
use crate::protocol::{is_separator, url_encoded};

/// One step from a column's value to its spelling in a key.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Filter {
    Lower,
    Upper,
    Url,
    Rails,
    Hex,
    Uuid,
    Length,
    Date(DateFormat),
    /// Stands in for NULL.
    Default(String),
}

/// The result of a chain of filters.
pub enum Filtered<'a> {
    Text(Cow<'a, [u8]>),
    Null,
    /// A filter does not know what an application would make of the value.
    Unknown,
}

impl Filter {
    pub fn parse(text: &str) -> Result<Self, String> {
        let call = text.strip_suffix(')').and_then(|call| call.split_once('('));
        Ok(match (text, call) {
            ("lower", _) => Self::Lower,
            ("upper", _) => Self::Upper,
            ("url", _) => Self::Url,
            ("rails", _) => Self::Rails,
            ("hex", _) => Self::Hex,
            ("uuid", _) => Self::Uuid,
            ("length", _) => Self::Length,
            ("date", _) => Self::Date(DateFormat::parse("%Y-%m-%d")?),
            (_, Some(("date", format))) => Self::Date(DateFormat::parse(format)?),
            (_, Some(("default", text))) => Self::Default(text.into()),
            _ => {
                return Err(format!(
                    "has the filter {text:?}, which is not one of lower, upper, url, rails, hex, uuid, \
                     length, date, date(FORMAT) and default(TEXT); exact may come last"
                ));
            }
        })
    }

    /// Applies the filters from left to right. `value` is `None` for NULL.
    pub fn chain<'a>(filters: &'a [Self], value: Option<&'a [u8]>) -> Filtered<'a> {
        let mut value = value.map(Cow::Borrowed);
        for filter in filters {
            value = match (filter, value) {
                (Self::Default(text), None) => Some(text.as_bytes().into()),
                (_, None) => None,
                (_, Some(text)) => match filter.apply(text) {
                    None => return Filtered::Unknown,
                    filtered => filtered,
                },
            };
        }
        value.map_or(Filtered::Null, Filtered::Text)
    }

    fn apply<'a>(&self, value: Cow<'a, [u8]>) -> Option<Cow<'a, [u8]>> {
        let text = match self {
            Self::Lower => String::from_utf8_lossy(&value).to_lowercase(),
            Self::Upper => String::from_utf8_lossy(&value).to_uppercase(),
            Self::Url => url_encoded(&value).to_string(),
            Self::Rails => value.iter().map(|&byte| escaped_as_by_rails(byte)).collect(),
            Self::Hex => hex::encode(&value),
            Self::Uuid if let Ok(uuid) = Uuid::from_slice(&value) => uuid.to_string(),
            Self::Length => value.len().to_string(),
            Self::Date(format) => format.apply(str::from_utf8(&value).ok()?)?,
            Self::Uuid | Self::Default(_) => return Some(value),
        };
        Some(text.into_bytes().into())
    }
}

/// Rails does not pad the number, so a line feed is `%A`.
fn escaped_as_by_rails(byte: u8) -> String {
    match byte {
        ..=b' ' | b'%' | 0x7f.. => format!("%{byte:X}"),
        _ => char::from(byte).into(),
    }
}

/// Appends a value to a key, so that it can neither end the key nor the command.
pub fn write_escaped(value: &[u8], key: &mut Vec<u8>) {
    for &byte in value {
        if is_separator(byte) { drop(write!(key, "%{byte:02X}")) } else { key.push(byte) }
    }
}
