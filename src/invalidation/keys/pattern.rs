//! Whether a key is one of a template's.

use super::template::{Field, Filter, Syntax, Template};
use crate::protocol::MAX_KEY_BYTES;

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
}

/// Where a column's value goes in a key, and the text that follows the value.
#[derive(Clone, Debug, PartialEq)]
struct Placeholder {
    alphabet: Alphabet,
    may_be_empty: bool,
    suffix: Box<[u8]>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
struct Alphabet([bool; 256]);

impl Pattern {
    /// Matches every key that the template can give. `syntaxes` are by field.
    pub fn of_possible_keys(template: &Template, syntaxes: &[Syntax]) -> Self {
        Self::new(template, syntaxes, |_, _| Alphabet::ALL)
    }

    /// Leaves out keys that look like another family's, such as `email:bob:lock` for
    /// `email:{email}`, although a text column could give them.
    pub fn of_typical_keys(template: &Template, syntaxes: &[Syntax]) -> Self {
        let delimiter = template.prefix.bytes().last().filter(u8::is_ascii_punctuation);
        let mut pattern = Self::new(template, syntaxes, |field, syntax| {
            // A router that does not follow has no column's type to go by.
            match (syntax, field.filter) {
                (Syntax::Unknown, Filter::None) if field.column.to_lowercase().ends_with("id") => {
                    Alphabet::of(u8::is_ascii_digit, b"-")
                }
                // Nothing would set this template's keys apart from any others.
                _ if template.prefix.is_empty()
                    && template.fields.len() == 1
                    && field.suffix.is_empty() =>
                {
                    Alphabet::of(|_| false, b"")
                }
                _ => Alphabet::of(|&byte| byte != b':' && Some(byte) != delimiter, b""),
            }
        });
        pattern
            .placeholders
            .iter_mut()
            .for_each(|placeholder| placeholder.may_be_empty = template.is_wildcard);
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

    fn new(
        template: &Template,
        syntaxes: &[Syntax],
        of_text: impl Fn(&Field, Syntax) -> Alphabet,
    ) -> Self {
        let placeholder = |(index, field): (usize, &Field)| {
            let syntax = syntaxes.get(index).copied().unwrap_or_default();
            let alphabet = match (field.filter, syntax) {
                (Filter::Hex, _) => Alphabet::of(u8::is_ascii_hexdigit, b""),
                (_, Syntax::Integer | Syntax::ZeroFilled(_)) => {
                    Alphabet::of(u8::is_ascii_digit, b"-")
                }
                (_, Syntax::Decimal) => Alphabet::of(u8::is_ascii_digit, b"-.NaInfity"),
                // A time's space, and under `url` its colons, are percent-encoded.
                (_, Syntax::Time) => Alphabet::of(u8::is_ascii_hexdigit, b"-+:.%infty"),
                (_, Syntax::Uuid) => Alphabet::of(u8::is_ascii_hexdigit, b"-"),
                _ => of_text(field, syntax),
            };
            let may_be_empty = matches!(syntax, Syntax::Unknown | Syntax::Bytes | Syntax::Text);
            Placeholder { alphabet, may_be_empty, suffix: field.suffix.as_bytes().into() }
        };
        let anything =
            Placeholder { alphabet: Alphabet::ALL, may_be_empty: true, suffix: Box::default() };
        let placeholders = template.fields.iter().enumerate().map(placeholder);
        Self {
            prefix: template.prefix.as_bytes().into(),
            routing_bytes: 0,
            foreign_words: Vec::new(),
            placeholders: placeholders.chain(template.is_wildcard.then_some(anything)).collect(),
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
            let may_end = is_in_value || (starts[index] && placeholder.may_be_empty);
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
    #[inline]
    fn admits(&self, value: &[u8]) -> bool {
        (self.may_be_empty || !value.is_empty())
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
