//! What the text of a statement says: the keys in its leading comment, and the tables that it may change.

use memchr::memmem;

const NAMES_ONLY: [&str; 12] = [
    "ANALYZE",
    "CHECK",
    "FLUSH",
    "GRANT",
    "OPTIMIZE",
    "RELEASE",
    "REVOKE",
    "ROLLBACK",
    "SAVEPOINT",
    "SHOW",
    "INSTALL",
    "UNINSTALL",
];
/// An `ALTER TABLE` with none of these keeps every row and value.
const ALTERATIONS: [&str; 10] = [
    "CHANGE", "CONVERT", "DISCARD", "DROP", "EXCHANGE", "IGNORE", "IMPORT", "MODIFY", "RENAME",
    "TRUNCATE",
];
const HOLD_NO_ROWS: [&str; 8] =
    ["EVENT", "FUNCTION", "INDEX", "PROCEDURE", "ROLE", "TRIGGER", "USER", "VIEW"];
const WRITES: [&str; 6] = ["DELETE", "INSERT", "LOAD", "REPLACE", "SELECT", "UPDATE"];

/// Only comments before the first word count, because users' values come after that.
pub fn lists<'a>(label: &'static str, mut text: &'a [u8]) -> impl Iterator<Item = &'a [u8]> {
    std::iter::from_fn(move || comment(&mut text)).filter_map(move |comment| {
        let (start, list) = comment.trim_ascii_start().split_at_checked(label.len())?;
        start.eq_ignore_ascii_case(label.as_bytes()).then_some(list)
    })
}

/// Takes any white space, and then a comment. One to the end of the line is given as empty.
fn comment<'a>(text: &mut &'a [u8]) -> Option<&'a [u8]> {
    *text = text.trim_ascii_start();
    match *text {
        // The server runs what is in these.
        [b'/', b'*', b'!', ..] | [b'/', b'*', b'M', b'!', ..] => None,
        [b'/', b'*', rest @ ..] => {
            let end = memmem::find(rest, b"*/")?;
            *text = &rest[end + 2..];
            Some(&rest[..end])
        }
        [b'#', rest @ ..] | [b'-', b'-', 0..=b' ', rest @ ..] => {
            let rest = if text.starts_with(b"--\n") { &text[2..] } else { rest };
            *text = &rest[memchr::memchr(b'\n', rest).unwrap_or(rest.len())..];
            Some(&[])
        }
        _ => None,
    }
}

/// A statement that was logged with no rows. In doubt, it changes any table that it names.
pub struct Statement<'a> {
    /// Names, keywords and dots.
    words: Vec<&'a [u8]>,
    default_schema: &'a [u8],
}

impl<'a> Statement<'a> {
    pub fn new(mut text: &'a [u8], default_schema: &'a [u8]) -> Self {
        let mut words = Vec::new();
        let is_letter =
            |byte: &u8| byte.is_ascii_alphanumeric() || matches!(byte, b'_' | b'$' | 0x80..);
        loop {
            while comment(&mut text).is_some() {}
            let length = match text {
                [] => return Self { words, default_schema },
                [b'/', b'*', rest @ ..] => {
                    2 + rest
                        .iter()
                        .take_while(|byte| matches!(byte, b'M' | b'!' | b'0'..=b'9'))
                        .count()
                }
                &[quote @ (b'\'' | b'"' | b'`'), ref rest @ ..] => {
                    let end = closing(rest, quote);
                    words.extend((quote != b'\'').then_some(&rest[..end]));
                    text.len().min(end + 2)
                }
                [first, ..] => {
                    let length = text.iter().take_while(|byte| is_letter(byte)).count().max(1);
                    words.extend((is_letter(first) || *first == b'.').then_some(&text[..length]));
                    length
                }
            };
            text = &text[length..];
        }
    }

    /// Whether it writes rows, which the log would show if its format were ROW.
    pub fn is_write(&self) -> bool {
        self.starts_with(&WRITES)
    }

    pub fn may_change(&self, schema: &str, table: &str) -> bool {
        let is = |word: &[u8], name: &str| word.eq_ignore_ascii_case(name.as_bytes());
        let kinds = [&HOLD_NO_ROWS[..], &["TABLE", "TABLES", "DATABASE", "SCHEMA"]].concat();
        let kind = first_of(&self.words, &kinds)
            .filter(|_| self.starts_with(&["ALTER", "CREATE", "DROP"]));
        match kind {
            _ if self.starts_with(&NAMES_ONLY) => false,
            Some("DATABASE" | "SCHEMA") => {
                first_of(&self.words, &["DROP", "REPLACE"]).is_some()
                    && self.words.iter().any(|word| is(word, schema))
            }
            Some(kind) if HOLD_NO_ROWS.contains(&kind) => false,
            _ if self.starts_with(&["ALTER"]) && first_of(&self.words, &ALTERATIONS).is_none() => {
                false
            }
            // It fails if the table is there, and the rows of any SELECT are logged.
            _ if self.starts_with(&["CREATE"])
                && first_of(&self.words, &["REPLACE", "SELECT"]).is_none() =>
            {
                false
            }
            _ => (0..self.words.len()).any(|index| match self.words[..=index] {
                [.., qualifier, b".", name] => is(name, table) && is(qualifier, schema),
                [.., name] => is(name, table) && is(self.default_schema, schema),
                [] => false,
            }),
        }
    }

    fn starts_with(&self, keywords: &[&str]) -> bool {
        first_of(&self.words[..self.words.len().min(1)], keywords).is_some()
    }
}

/// The keyword that comes first.
fn first_of<'k>(words: &[&[u8]], keywords: &[&'k str]) -> Option<&'k str> {
    words.iter().find_map(|word| {
        keywords.iter().copied().find(|keyword| word.eq_ignore_ascii_case(keyword.as_bytes()))
    })
}

fn closing(text: &[u8], quote: u8) -> usize {
    let mut index = 0;
    while text.get(index).is_some_and(|&byte| byte != quote) {
        index += if text[index] == b'\\' && quote != b'`' { 2 } else { 1 };
    }
    index.min(text.len())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_leading_comment_names_keys() {
        for (text, expected) in [
            ("/* invalidate: a b */ UPDATE t", " a b "),
            (
                "\n -- why\n# and\n--\n/* app:web */ /*INVALIDATE:a*//* invalidate: b*/ DELETE",
                "a b",
            ),
            ("UPDATE t SET c = '/* invalidate: a */' /* invalidate: b */", ""),
            ("/* user: /* invalidate: a */ UPDATE t", ""),
            ("-- /* invalidate: a */\nUPDATE t", ""),
            ("/*! UPDATE t SET c = '*/ /* invalidate: a */' */", ""),
            ("/* invalidate: a", ""),
        ] {
            assert_eq!(
                lists("invalidate:", text.as_bytes()).collect::<Vec<_>>().concat(),
                expected.as_bytes(),
                "{text}"
            );
        }
    }

    #[test]
    fn a_statement_that_can_lose_or_change_rows_of_a_table_is_noticed() {
        let changes =
            |text: &&str| Statement::new(text.as_bytes(), b"app").may_change("app", "users");
        let changing = [
            "truncate Users",
            "/*!50000 TRUNCATE TABLE `app` . \"users\" */",
            "DROP TABLE `x`,`users` /* generated by server */",
            "RENAME TABLE users TO old, new TO users",
            "ALTER TABLE users DROP PARTITION p0",
            "ALTER TABLE x EXCHANGE PARTITION p WITH TABLE users",
            "CREATE OR REPLACE TABLE users (id int)",
            "DROP DATABASE IF EXISTS app",
            "SET STATEMENT lock_wait_timeout=1 FOR TRUNCATE users",
            "UPDATE x JOIN users SET a = 'it\\'s'",
        ];
        assert_eq!(changing.iter().find(|text| !changes(text)), None);
        let harmless = [
            "TRUNCATE other.users",
            "TRUNCATE users_old",
            "ALTER TABLE users ADD COLUMN note text COMMENT 'drop'",
            "CREATE INDEX i ON users (email)",
            "CREATE TABLE copy LIKE users",
            "GRANT DROP ON users TO x",
            "DROP DATABASE other",
            "INSERT INTO log VALUES ('users') -- users",
            "'",
        ];
        assert_eq!(harmless.into_iter().find(changes), None);
    }
}
