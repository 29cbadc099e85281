//! The key of a template, such as `user:{id}`, and the keys that a row's values make of it.

use md5::{Digest, Md5};
use sha1::Sha1;
use sha2::Sha256;

use super::field::{Field, Syntax, Value};
use super::filter::{Filter, Filtered, write_escaped};
use crate::protocol::{Invalidation, MAX_KEY_BYTES};

/// Each field that has several spellings can double or quadruple the keys of a row.
const MAX_FIELDS_WITH_SPELLINGS: usize = 4;
/// A value that is hashed or measured is needed whole. A longer one counts as unknown.
const MAX_WHOLE_VALUE_BYTES: usize = 1 << 20;
/// Rails ends a key that is too long with a hash, and keeps at least this much of it.
const BYTES_KEPT_BY_RAILS: usize = 128;

/// Literal text, fields and hashes, which together give a key or a prefix.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct KeyFormat {
    /// No two neighbours are both text.
    pub(super) parts: Vec<Part>,
    /// In the order in which they are written, with those inside hashes.
    pub fields: Vec<Field>,
    /// It ends in `*`, and names every key that starts so.
    pub is_prefix: bool,
}

/// One piece of a key, or of the text that is hashed.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Part {
    Text(String),
    /// The index of a field.
    Field(usize),
    /// `{@table}`, for as long as the table is not known.
    Table(Vec<Filter>),
    Hash(Algorithm, Vec<Part>),
}

/// A hash function, as in `{md5(TEXT)}`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Algorithm {
    Md5,
    Sha1,
    Sha256,
}

/// Why a row gives no key.
enum Missing {
    Null,
    Unknown,
}

/// Picks one combination of the spellings of a row's values.
struct Spelling {
    combination: usize,
    /// The number of combinations of the fields so far.
    stride: usize,
    fields_with_spellings: usize,
}

impl KeyFormat {
    pub(super) fn new(parts: &[Part], fields: Vec<Field>, is_prefix: bool) -> Self {
        Self { parts: folded(parts, None, false), fields, is_prefix }
    }

    /// The same with `{@table}` filled in.
    pub(super) fn for_table(&self, table: &str) -> Self {
        Self { parts: folded(&self.parts, Some(table), false), ..self.clone() }
    }

    /// The text with which all its keys start.
    pub fn prefix(&self) -> &str {
        match self.parts.first() {
            Some(Part::Text(text)) => text,
            _ => "",
        }
    }

    /// Whether it is the same for every row.
    pub fn is_constant(&self) -> bool {
        matches!(self.parts[..], [] | [Part::Text(_)])
    }

    /// The one invalidation that covers all its keys.
    pub fn key_range(&self) -> Invalidation {
        let prefix = self.prefix().as_bytes();
        if self.is_constant() && !self.is_prefix && (1..=MAX_KEY_BYTES).contains(&prefix.len()) {
            return Invalidation::Key { key: prefix.into(), hold_off_seconds: 0 };
        }
        range_of(&prefix[..prefix.len().min(MAX_KEY_BYTES)])
    }

    /// Whether, for some values of its own fields, it names each key that `other` can.
    pub(super) fn may_give_keys_of(&self, other: &Self) -> bool {
        let (own, wanted) = (self.outline(&self.parts), other.outline(&other.parts));
        if self.is_prefix { wanted.starts_with(&own) } else { !other.is_prefix && wanted == own }
    }

    /// The parts as text, without the names of their columns.
    fn outline(&self, parts: &[Part]) -> String {
        let of_part = |part: &Part| match part {
            Part::Text(text) => text.clone(),
            Part::Field(index) => {
                let filters = self.fields[*index].filters.iter();
                let filters = filters.filter(|filter| !matches!(filter, Filter::Default(_)));
                format!("{{{:?}}}", Vec::from_iter(filters))
            }
            Part::Table(filters) => format!("{{@{filters:?}}}"),
            Part::Hash(algorithm, inner) => format!("{{{algorithm:?}({})}}", self.outline(inner)),
        };
        parts.iter().map(of_part).collect()
    }

    /// Whether the application shortens a key that is too long, and so still caches under it.
    pub(super) fn is_shortened(&self) -> bool {
        self.fields.iter().any(|field| field.filters.contains(&Filter::Rails))
    }

    /// The prefix delete that stands for something that [`Self::render`] has given, unless that is
    /// a plain key or too long.
    pub fn as_range(&self, rendered: &[u8]) -> Option<Invalidation> {
        if rendered.len() > BYTES_KEPT_BY_RAILS
            && (self.is_prefix || rendered.len() > MAX_KEY_BYTES)
            && self.is_shortened()
        {
            let kept = BYTES_KEPT_BY_RAILS.max(self.prefix().len()).min(MAX_KEY_BYTES);
            return Some(range_of(&rendered[..kept]));
        }
        (self.is_prefix && rendered.len() <= MAX_KEY_BYTES).then(|| range_of(rendered))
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
            let mut spelling = Spelling { combination, stride: 1, fields_with_spellings: 0 };
            let mut write_field = |index: usize, is_hashed: bool, out: &mut Vec<u8>| {
                let syntax = syntaxes.get(index).copied().unwrap_or_default();
                spelling.write((&self.fields[index], syntax), value(index), is_hashed, out)
            };
            if let Err(missing) = write(&self.parts, false, &mut write_field, keys) {
                keys.truncate(start);
                return matches!(missing, Missing::Null);
            }
            keys.push(b' ');
            (combinations, combination) = (spelling.stride, combination + 1);
        }
        true
    }
}

impl Spelling {
    fn write(
        &mut self,
        (field, syntax): (&Field, Syntax),
        value: Value,
        is_hashed: bool,
        out: &mut Vec<u8>,
    ) -> Result<(), Missing> {
        let is_needed_whole = is_hashed || field.filters.contains(&Filter::Length);
        let text = match value {
            Value::Null => None,
            // A longer value makes the key too long, however the value ends.
            Value::Text(text) if !is_needed_whole => {
                Some(&text[..text.len().min(4 * MAX_KEY_BYTES)])
            }
            Value::Text(text) if text.len() <= MAX_WHOLE_VALUE_BYTES => Some(text),
            Value::Text(_) | Value::Unknown => return Err(Missing::Unknown),
        };
        let others = text.map_or(Vec::new(), |text| field.other_spellings(syntax, text));
        self.fields_with_spellings += usize::from(!others.is_empty());
        if self.fields_with_spellings > MAX_FIELDS_WITH_SPELLINGS {
            return Err(Missing::Unknown);
        }
        let choice = (self.combination / self.stride % (1 + others.len())).checked_sub(1);
        self.stride *= 1 + others.len();
        let chosen = choice.map(|choice| &others[choice][..]).or(text);
        write_filtered(Filter::chain(&field.filters, chosen), is_hashed, out)
    }
}

impl Algorithm {
    pub(super) const NAMED: [(&str, Self); 3] =
        [("md5", Self::Md5), ("sha1", Self::Sha1), ("sha256", Self::Sha256)];

    /// In lower-case hexadecimal.
    pub(super) fn hash(self, text: &[u8]) -> String {
        match self {
            Self::Md5 => hex::encode(Md5::digest(text)),
            Self::Sha1 => hex::encode(Sha1::digest(text)),
            Self::Sha256 => hex::encode(Sha256::digest(text)),
        }
    }
}

fn range_of(prefix: &[u8]) -> Invalidation {
    match prefix {
        [] => Invalidation::Flush,
        _ => Invalidation::Prefix { prefix: prefix.into(), may_flush: false },
    }
}

fn write(
    parts: &[Part],
    is_hashed: bool,
    write_field: &mut impl FnMut(usize, bool, &mut Vec<u8>) -> Result<(), Missing>,
    out: &mut Vec<u8>,
) -> Result<(), Missing> {
    for part in parts {
        match part {
            Part::Text(text) => out.extend_from_slice(text.as_bytes()),
            Part::Field(index) => write_field(*index, is_hashed, out)?,
            Part::Table(_) => return Err(Missing::Unknown),
            Part::Hash(algorithm, inner) => {
                let mut text = Vec::new();
                write(inner, true, write_field, &mut text)?;
                out.extend(algorithm.hash(&text).bytes());
            }
        }
    }
    Ok(())
}

fn write_filtered(value: Filtered, is_hashed: bool, out: &mut Vec<u8>) -> Result<(), Missing> {
    match value {
        Filtered::Text(text) if is_hashed => out.extend_from_slice(&text),
        Filtered::Text(text) => write_escaped(&text, out),
        Filtered::Null => return Err(Missing::Null),
        Filtered::Unknown => return Err(Missing::Unknown),
    }
    Ok(())
}

/// The parts, with all that does not depend on the row turned into text. That makes the prefix as
/// long as it can be.
fn folded(parts: &[Part], table: Option<&str>, is_hashed: bool) -> Vec<Part> {
    let mut result = Vec::new();
    for part in parts {
        let part = match (part, table) {
            (Part::Table(filters), Some(table)) => {
                let (name, mut text) = (Filter::chain(filters, Some(table.as_bytes())), Vec::new());
                write_filtered(name, is_hashed, &mut text).map_or_else(
                    |_| part.clone(),
                    |()| Part::Text(String::from_utf8_lossy(&text).into()),
                )
            }
            (Part::Hash(algorithm, inner), _) => match &folded(inner, table, true)[..] {
                [] => Part::Text(algorithm.hash(b"")),
                [Part::Text(text)] => Part::Text(algorithm.hash(text.as_bytes())),
                inner => Part::Hash(*algorithm, inner.into()),
            },
            _ => part.clone(),
        };
        match (result.last_mut(), part) {
            (Some(Part::Text(last)), Part::Text(text)) => *last += &text,
            (_, part) => result.push(part),
        }
    }
    result
}
