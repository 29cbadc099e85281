//! Whether a key is one of a template's.

use super::field::{Field, Syntax};
use super::filter::{Filter, Filtered, write_escaped};
use super::format::Part;
use super::template::Template;
use crate::protocol::MAX_KEY_BYTES;

/// Rails, or its client library, shortens a key to at least this length.
const SHORTENED_KEY_BYTES: usize = 240;
/// Applications name a lock or a session after the value that it goes with, as in `name:bob_lock`.
const FOREIGN_WORDS: [&str; 3] = ["lock", "mutex", "sess"];

/// A template, compiled for matching keys without allocating or backtracking.
#[derive(Clone, Debug, PartialEq)]
pub struct Pattern {
    prefix: Box<[u8]>,
    /// The length of any routing prefix at the start of `prefix`, which a key may lack.
    routing_bytes: usize,
    placeholders: Vec<Placeholder>,
    /// No key with one of these after its prefix matches.
    foreign_words: Vec<&'static str>,
    /// A very long key may have lost its end, so its prefix is enough.
    is_shortened: bool,
}

/// Where a value or a hash goes in a key, and the text that follows the value.
#[derive(Clone, Debug, PartialEq)]
struct Placeholder {
    alphabet: Alphabet,
    may_be_empty: bool,
    /// Only a hash has a fixed length.
    length: Option<usize>,
    suffix: Box<[u8]>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
struct Alphabet([bool; 256]);

impl Pattern {
    /// Matches every key that the template can give. `syntaxes` are by field.
    pub fn of_possible_keys(template: &Template, syntaxes: &[Syntax]) -> Self {
        Self::new(template, syntaxes, true, |_, _| Alphabet::ALL)
    }

    /// Leaves out keys that look like another family's, such as `email:bob:lock` for
    /// `email:{email}`, although a text column could give them.
    pub fn of_typical_keys(template: &Template, syntaxes: &[Syntax]) -> Self {
        let key = &template.key;
        let delimiter = key.prefix().bytes().last().filter(u8::is_ascii_punctuation);
        let mut pattern = Self::new(template, syntaxes, false, |field, syntax| {
            let is_id = |field: &Field| {
                field.first_filter().is_none() && field.column.to_lowercase().ends_with("id")
            };
            match field {
                // A router that does not follow has no column's type to go by.
                Some(field) if syntax == Syntax::Unknown && is_id(field) => {
                    Alphabet::of(u8::is_ascii_digit, b"-")
                }
                // Nothing would set this template's keys apart from any others.
                _ if key.parts.len() == 1 => Alphabet::of(|_| false, b""),
                None => Alphabet::of(u8::is_ascii_alphanumeric, b"_"),
                _ => Alphabet::of(|&byte| byte != b':' && Some(byte) != delimiter, b""),
            }
        });
        let is_foreign = |word: &&str| {
            pattern.placeholders.iter().any(|placeholder| placeholder.admits(word.as_bytes()))
                && !pattern
                    .placeholders
                    .iter()
                    .any(|placeholder| contains(&placeholder.suffix, word))
        };
        pattern.foreign_words = FOREIGN_WORDS.into_iter().filter(is_foreign).collect();
        pattern
    }

    /// Also matches keys whose routing prefix has been taken off, as a router's are.
    pub fn routed(self, template: &Template) -> Self {
        Self { routing_bytes: template.routing_bytes(), ..self }
    }

    /// `of_text` gives the alphabet of a field of free text, or with no field, of a table's name.
    fn new(
        template: &Template,
        syntaxes: &[Syntax],
        may_text_be_empty: bool,
        of_text: impl Fn(Option<&Field>, Syntax) -> Alphabet,
    ) -> Self {
        let (key, mut placeholders) = (&template.key, Vec::<Placeholder>::new());
        for part in &key.parts {
            let placeholder = match part {
                Part::Text(text) => {
                    placeholders
                        .last_mut()
                        .into_iter()
                        .for_each(|it| it.suffix = text.as_bytes().into());
                    continue;
                }
                Part::Field(index) => {
                    let syntax = syntaxes.get(*index).copied().unwrap_or_default();
                    let field = &key.fields[*index];
                    let text = Placeholder::new(of_text(Some(field), syntax), may_text_be_empty);
                    Placeholder::of_field(field, syntax, text)
                }
                Part::Table(_) => Placeholder::new(of_text(None, Syntax::Text), may_text_be_empty),
                Part::Hash(algorithm, _) => Placeholder {
                    length: Some(algorithm.hash(b"").len()),
                    ..Placeholder::new(Alphabet::of(u8::is_ascii_digit, b"abcdef"), false)
                },
            };
            placeholders.push(placeholder);
        }
        placeholders.extend(key.is_prefix.then(|| Placeholder::new(Alphabet::ALL, true)));
        Self {
            prefix: key.prefix().as_bytes().into(),
            routing_bytes: 0,
            foreign_words: Vec::new(),
            is_shortened: key.is_shortened(),
            placeholders,
        }
    }

    #[inline]
    pub fn matches(&self, key: &[u8]) -> bool {
        let without_routing = || key.strip_prefix(&self.prefix[self.routing_bytes..]);
        let rest = key.strip_prefix(&*self.prefix);
        let Some(rest) = rest.or_else(|| (self.routing_bytes > 0).then(without_routing)?) else {
            return false;
        };
        let fits = match &self.placeholders[..] {
            _ if self.is_shortened && key.len() >= SHORTENED_KEY_BYTES => true,
            [] => rest.is_empty(),
            [placeholder] => rest
                .strip_suffix(&*placeholder.suffix)
                .is_some_and(|value| placeholder.admits(value)),
            placeholders => match_several(placeholders, rest),
        };
        fits && !self.foreign_words.iter().any(|word| contains(rest, word))
    }
}

fn contains(text: &[u8], word: &str) -> bool {
    text.windows(word.len()).any(|part| part.eq_ignore_ascii_case(word.as_bytes()))
}

/// Tracks every index at which the next placeholder may start, so that no key makes it backtrack.
fn match_several(placeholders: &[Placeholder], text: &[u8]) -> bool {
    if text.len() > MAX_KEY_BYTES {
        return false;
    }
    let mut starts = [false; MAX_KEY_BYTES + 1];
    starts[0] = true;
    for placeholder in placeholders {
        let (mut next_starts, mut is_in_value) = ([false; MAX_KEY_BYTES + 1], false);
        for index in 0..=text.len() {
            let may_end = match placeholder.length {
                Some(length) => index
                    .checked_sub(length)
                    .is_some_and(|start| starts[start] && placeholder.admits(&text[start..index])),
                None => is_in_value || (starts[index] && placeholder.may_be_empty),
            };
            if may_end && text[index..].starts_with(&placeholder.suffix) {
                next_starts[index + placeholder.suffix.len()] = true;
            }
            is_in_value = (is_in_value || starts[index])
                && text.get(index).is_some_and(|&byte| placeholder.alphabet.has(byte));
        }
        starts = next_starts;
    }
    starts[text.len()]
}

impl Placeholder {
    fn new(alphabet: Alphabet, may_be_empty: bool) -> Self {
        Self { alphabet, may_be_empty, length: None, suffix: Box::default() }
    }

    /// `text` is the placeholder for free text.
    fn of_field(field: &Field, syntax: Syntax, text: Self) -> Self {
        let digits = |others| Self::new(Alphabet::of(u8::is_ascii_digit, others), false);
        let hex = |others| Self::new(Alphabet::of(u8::is_ascii_hexdigit, others), false);
        let mut placeholder = match syntax {
            Syntax::Integer | Syntax::ZeroFilled(_) => digits(b"-"),
            Syntax::Decimal => digits(b"-.NaInfity"),
            // A time's space is percent-encoded.
            Syntax::Time => hex(b"-+:.%infty"),
            Syntax::Uuid => hex(b"-"),
            Syntax::Unknown | Syntax::Boolean | Syntax::Bytes | Syntax::Text => text,
        };
        let is_time = syntax == Syntax::Time
            || field.filters.iter().any(|filter| matches!(filter, Filter::Date(_)));
        for filter in &field.filters {
            let Self { alphabet, may_be_empty, .. } = placeholder;
            placeholder = match filter {
                Filter::Hex => Self { may_be_empty, ..hex(b"") },
                Filter::Length => digits(b""),
                Filter::Date(format) => {
                    let example = format.apply("2000-01-01").unwrap_or_default();
                    digits(b"").or(example.as_bytes())
                }
                Filter::Lower | Filter::Upper => {
                    let in_any_case = |byte: &u8| {
                        alphabet.has(byte.to_ascii_lowercase())
                            || alphabet.has(byte.to_ascii_uppercase())
                    };
                    Self::new(Alphabet::of(in_any_case, b""), may_be_empty)
                }
                Filter::Url | Filter::Rails if is_time => placeholder.or(b"%0123456789ABCDEF"),
                _ => placeholder,
            };
        }
        match Filter::chain(&field.filters, None) {
            Filtered::Text(default) => placeholder.or(&default),
            Filtered::Null | Filtered::Unknown => placeholder,
        }
    }

    /// Also admits this value, as it is written in a key.
    fn or(self, value: &[u8]) -> Self {
        let mut escaped = Vec::new();
        write_escaped(value, &mut escaped);
        let alphabet = Alphabet::of(|&byte| self.alphabet.has(byte), &escaped);
        Self::new(alphabet, self.may_be_empty || value.is_empty())
    }

    #[inline]
    fn admits(&self, value: &[u8]) -> bool {
        self.length.map_or(self.may_be_empty || !value.is_empty(), |it| it == value.len())
            && value.iter().all(|&byte| self.alphabet.has(byte))
    }
}

impl Alphabet {
    const ALL: Self = Self([true; 256]);

    fn of(is_member: impl Fn(&u8) -> bool, others: &[u8]) -> Self {
        Self(std::array::from_fn(|byte| is_member(&(byte as u8)) || others.contains(&(byte as u8))))
    }

    #[inline]
    fn has(&self, byte: u8) -> bool {
        self.0[usize::from(byte)]
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use Syntax::{Integer, Text, Time, Unknown};

    #[test]
    fn a_key_of_another_family_with_the_same_prefix_is_not_typical() {
        for (key, syntaxes, typical, only_possible, neither) in [
            ("user:{id}", &[Integer][..], "user:1 user:-5", "", "user: user:1:lock user:lock use"),
            ("user:{id}", &[Unknown], "user:1", "user:0a-f user:lock user:1:lock", "users:1"),
            ("e/{email}", &[Text], "e/a@b.c", "e/ e/a/x e/a:x e/a_lock e/Session9", "e"),
            ("{a}:{b}.x", &[Text, Integer], "a:1.x a.x:2.x", "a:b:1.x :1.x", "a:1 a:b.x a:.x"),
            ("at:{a}:{b}", &[Time, Integer], "at:2026-01-02%2010:00:00:7", "", "at:lock:7"),
            ("u:{id}:blocked", &[Integer], "u:1:blocked", "", "u:1:lock"),
            ("u:{name}:sessions", &[Text], "u:a:sessions", "u:a_lock:sessions", "u:a"),
            ("/api/v1/u/{id}", &[Integer], "/api/v1/u/1", "", "u/1"),
            ("{name}", &[Text], "", "bob", ""),
            ("all", &[], "all", "", "all:lock"),
            ("page:*", &[], "page: page:a:b", "", "pages"),
            ("s:{id}:*", &[Integer], "s:1: s:1:a:b", "s:1:lock", "s:1 s:a:b s::a"),
            ("{md5({a})}", &[Text], "0cc175b9c0f1b6a831c399e269772661", "", "0cc175b9 bob"),
            (
                "f.{md5({a})}.{b}",
                &[Text, Integer],
                "f.0cc175b9c0f1b6a831c399e269772661.1",
                "",
                "f.0c.1",
            ),
            ("c:{id:default(None)}", &[Integer], "c:1 c:None", "", "c: c:lock"),
            ("c:{id:default()}", &[Integer], "c:1 c:", "", "c:x"),
            ("d:{at:date(%Y/%m %H:h)}", &[Time], "d:2026/01%2010:h", "", "d:lock"),
        ] {
            let template = format!("t={key}").parse().unwrap();
            let patterns = [Pattern::of_typical_keys, Pattern::of_possible_keys]
                .map(|new| new(&template, syntaxes));
            for (keys, expected) in
                [(typical, [true, true]), (only_possible, [false, true]), (neither, [false, false])]
            {
                for key in keys.split_whitespace() {
                    let matches = patterns.each_ref().map(|it| it.matches(key.as_bytes()));
                    assert_eq!(matches, expected, "{key}");
                }
            }
        }
    }

    #[test]
    fn a_routers_key_may_lack_the_routing_prefix() {
        let template = "t=/*/*/u:{id}".parse().unwrap();
        let pattern = Pattern::of_typical_keys(&template, &[Integer]).routed(&template);
        let matches = ["u:1", "/*/*/u:1", "u:a"].map(|key| pattern.matches(key.as_bytes()));
        assert_eq!(matches, [true, true, false]);
    }
}
