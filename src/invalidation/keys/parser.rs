//! Reads the key of a template. Each error continues a sentence that starts with the template.

use super::field::Field;
use super::filter::Filter;
use super::format::{Algorithm, KeyFormat, Part};

const TABLE: &str = "@table";
const MAX_FILTERS: usize = 4;
const MAX_NESTED_HASHES: usize = 4;

/// Parses a key, which ends at white space outside braces. Returns the text after it too.
pub fn parse_key(text: &str) -> Result<(KeyFormat, &str), String> {
    let mut parser = Parser { rest: text, fields: Vec::new() };
    let mut parts = parser.parts(0)?;
    let is_prefix = parts.pop_if(|part| *part == Part::Text("*".into())).is_some();
    Ok((KeyFormat::new(&parts, parser.fields, is_prefix), parser.rest))
}

struct Parser<'a> {
    rest: &'a str,
    fields: Vec<Field>,
}

impl Parser<'_> {
    /// Reads to the end of the key, or at a `depth` above 0, of a hash. Each character of literal
    /// text becomes a part.
    fn parts(&mut self, depth: usize) -> Result<Vec<Part>, String> {
        let (mut parts, is_hashed) = (Vec::new(), depth > 0);
        loop {
            let part = match self.rest.chars().next() {
                None if is_hashed => return Err("has a hash with no )} at its end".into()),
                None => return Ok(parts),
                Some(next) if !is_hashed && next.is_ascii_whitespace() => return Ok(parts),
                _ if is_hashed && self.take(")}") => return Ok(parts),
                _ if is_hashed && self.take("{{") => Part::Text("{".into()),
                _ if is_hashed && self.take("}}") => Part::Text("}".into()),
                _ if self.take("{") => self.braced(depth)?,
                Some('}') => return Err("has a } with no {".into()),
                Some(next) => {
                    self.rest = &self.rest[next.len_utf8()..];
                    Part::Text(next.into())
                }
            };
            parts.push(part);
        }
    }

    /// Reads what follows an opening brace.
    fn braced(&mut self, depth: usize) -> Result<Part, String> {
        for (name, algorithm) in Algorithm::NAMED {
            if self.take(&format!("{name}(")) {
                if depth == MAX_NESTED_HASHES {
                    return Err(format!(
                        "has more than {MAX_NESTED_HASHES} hashes inside each other"
                    ));
                }
                return Ok(Part::Hash(algorithm, self.parts(depth + 1)?));
            }
        }
        let (inside, rest) = self.rest.split_once('}').ok_or("has a { with no }")?;
        if let Some((before, _)) = inside.split_once('{') {
            return Err(match before.split_once('(') {
                Some((name, _)) => {
                    format!("has the hash {name:?}, which is not md5, sha1 or sha256")
                }
                None => "has a { with no }".into(),
            });
        }
        self.rest = rest;
        let field = parse_field(inside)?;
        if field.column != TABLE {
            self.fields.push(field);
            return Ok(Part::Field(self.fields.len() - 1));
        }
        if field.filters.iter().any(|filter| matches!(filter, Filter::Date(_))) {
            return Err("takes a table's name for a date".into());
        }
        Ok(Part::Table(field.filters))
    }

    fn take(&mut self, start: &str) -> bool {
        self.rest.strip_prefix(start).map(|rest| self.rest = rest).is_some()
    }
}

/// Parses the text between a field's braces.
pub fn parse_field(inside: &str) -> Result<Field, String> {
    let (column, filters) = inside.split_once(':').unwrap_or((inside, ""));
    if column.trim().is_empty() {
        return Err("has braces with no column".into());
    }
    let mut is_in_argument = false;
    let is_between_filters = |character| {
        is_in_argument = character == '(' || (is_in_argument && character != ')');
        character == ':' && !is_in_argument
    };
    let mut words: Vec<_> = filters.split(is_between_filters).map(str::trim).collect();
    let is_exact = words.pop_if(|word| *word == "exact").is_some();
    if words == [""] {
        words.clear();
    }
    if words.len() > MAX_FILTERS {
        return Err(format!("has more than {MAX_FILTERS} filters on one column"));
    }
    Ok(Field {
        column: column.trim().into(),
        filters: words.iter().map(|word| Filter::parse(word)).collect::<Result<_, _>>()?,
        is_exact,
        filters_text: words.iter().flat_map(|word| [":", word]).collect(),
    })
}
