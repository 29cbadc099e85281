//! What the text of a statement says: the keys in its leading comment, and the tables that it may
//! change.

use super::alter;
use super::table::{Table, TableName};
use super::tokens::{Token, split_outside_parentheses, take_comment, take_keywords, tokenize};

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
const HOLD_NO_ROWS: [&str; 8] =
    ["EVENT", "FUNCTION", "INDEX", "PROCEDURE", "ROLE", "TRIGGER", "USER", "VIEW"];
const HOLD_ROWS: [&str; 4] = ["TABLE", "TABLES", "DATABASE", "SCHEMA"];
const WRITES: [&str; 7] = ["DELETE", "INSERT", "LOAD", "REPLACE", "SELECT", "UPDATE", "WITH"];
/// With these, an ALTER of one table moves the rows of another.
const MOVE_ROWS: [&str; 3] = ["CONVERT", "EXCHANGE", "RENAME"];

/// The text after `label` in each leading comment. Only comments before the first word count,
/// because users' values come after that.
pub fn lists<'a>(label: &'static str, mut text: &'a [u8]) -> impl Iterator<Item = &'a [u8]> {
    std::iter::from_fn(move || take_comment(&mut text)).filter_map(move |comment| {
        let (start, list) = comment.trim_ascii_start().split_at_checked(label.len())?;
        start.eq_ignore_ascii_case(label.as_bytes()).then_some(list)
    })
}

/// A statement that was logged with no rows. In doubt, it changes any table that it names.
pub struct Statement<'a> {
    tokens: Vec<Token<'a>>,
    default_schema: &'a [u8],
}

impl<'a> Statement<'a> {
    pub fn new(text: &'a [u8], default_schema: &'a [u8]) -> Self {
        Self { tokens: tokenize(text), default_schema }
    }

    /// Whether the statement writes rows, which the log would show if its format were ROW. The
    /// heartbeat that Amazon RDS logs as a statement does not count.
    pub fn is_write(&self) -> bool {
        let heartbeat = TableName { schema: "mysql".into(), table: "rds_heartbeat2".into() };
        self.starts_with(&WRITES) && !self.names_among(self.targets_of_write(), &heartbeat)
    }

    pub fn names(&self, name: &TableName) -> bool {
        self.names_among(&self.tokens, name) || self.drops_schema(&name.schema)
    }

    /// Whether the statement may change the named table's rows. `table` is that table's definition,
    /// if it is known, and is updated by an ALTER that keeps its values.
    pub fn may_change(&self, name: &TableName, table: Option<&mut Table>) -> bool {
        match self.kind() {
            _ if self.starts_with(&NAMES_ONLY) => false,
            _ if self.starts_with(&WRITES) => self.names_among(self.targets_of_write(), name),
            Some(kind) if kind.is_any(&["DATABASE", "SCHEMA"]) => self.drops_schema(&name.schema),
            Some(kind) if kind.is_any(&HOLD_NO_ROWS) => false,
            _ if let Some((target, clauses)) = self.alteration() => {
                if self.names_among(target, name) {
                    alter::adds_cascade(clauses)
                        || !table.is_some_and(|table| alter::keeps_values(clauses, table))
                } else {
                    has_any(clauses, &MOVE_ROWS) && self.names_among(clauses, name)
                }
            }
            // Without REPLACE or SELECT, a CREATE fails if the table is there, or makes an empty
            // one.
            Some(_) if self.starts_with(&["CREATE"]) => {
                let is_end =
                    |it: &Token| *it == Token::Symbol(b'(') || it.is_any(&["AS", "SELECT", "LIKE"]);
                has_any(&self.tokens, &["REPLACE", "SELECT"])
                    && self.tokens.split(is_end).take(1).any(|head| self.names_among(head, name))
            }
            _ => self.names_among(&self.tokens, name),
        }
    }

    /// Whether it may change rows of the tables whose foreign keys lead to this one.
    pub fn may_cascade_from(&self, parent: &TableName) -> bool {
        match self.alteration() {
            Some((target, clauses)) => {
                self.names_among(target, parent) && alter::adds_cascade(clauses)
            }
            None => self.is_write() && self.may_change(parent, None),
        }
    }

    /// The part of a write in which it names the tables that it changes.
    fn targets_of_write(&self) -> &[Token<'a>] {
        let ends: &[_] = match () {
            _ if self.starts_with(&["INSERT", "REPLACE"]) => &["SELECT", "VALUES", "SET"],
            _ if self.starts_with(&["UPDATE"]) => &["SET"],
            _ if self.starts_with(&["DELETE"]) => &["WHERE"],
            _ => &[],
        };
        split_outside_parentheses(&self.tokens, |token| token.is_any(ends))
            .next()
            .unwrap_or_default()
    }

    /// The name and the clauses of an ALTER TABLE. One with IGNORE drops rows, and has none.
    fn alteration(&self) -> Option<(&[Token<'a>], &[Token<'a>])> {
        let mut rest = &self.tokens[..];
        take_keywords(&mut rest, &["ALTER"]).then_some(())?;
        take_keywords(&mut rest, &["ONLINE"]);
        take_keywords(&mut rest, &["TABLE"]).then_some(())?;
        take_keywords(&mut rest, &["IF", "EXISTS"]);
        let is_qualified = rest.get(1) == Some(&Token::Symbol(b'.'));
        let (name, mut clauses) = rest.split_at_checked(if is_qualified { 3 } else { 1 })?;
        take_keywords(&mut clauses, &["NOWAIT"]);
        Some((name, clauses))
    }

    /// What an ALTER, CREATE or DROP is about.
    fn kind(&self) -> Option<&Token<'a>> {
        let is_kind = |token: &&Token| token.is_any(&HOLD_NO_ROWS) || token.is_any(&HOLD_ROWS);
        self.tokens.iter().find(is_kind).filter(|_| self.starts_with(&["ALTER", "CREATE", "DROP"]))
    }

    fn drops_schema(&self, schema: &str) -> bool {
        self.kind().is_some_and(|kind| kind.is_any(&["DATABASE", "SCHEMA"]))
            && has_any(&self.tokens, &["DROP", "REPLACE"])
            && self.tokens.iter().any(|token| token.names(schema))
    }

    fn names_among(&self, tokens: &[Token], name: &TableName) -> bool {
        (0..tokens.len()).any(|index| match &tokens[..=index] {
            [.., schema, Token::Symbol(b'.'), table] => {
                schema.names(&name.schema) && table.names(&name.table)
            }
            [.., table] => table.name().is_some_and(|table| name.is(self.default_schema, table)),
            [] => false,
        })
    }

    fn starts_with(&self, keywords: &[&str]) -> bool {
        self.tokens.first().is_some_and(|first| first.is_any(keywords))
    }
}

fn has_any(tokens: &[Token], keywords: &[&str]) -> bool {
    tokens.iter().any(|token| token.is_any(keywords))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::invalidation::mysql::table::ColumnDefinition;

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
        let name = TableName { schema: "app".into(), table: "users".into() };
        let changes = |script: &&str| {
            let columns = [("id", "int(11)"), ("name", "varchar(40)"), ("kind", "enum('a','b')")];
            let columns = columns.map(|(name, text)| ColumnDefinition::named(name, text));
            let mut table = Table::new(&name, "", columns.into());
            let mut statements = script.split(';').map(|it| Statement::new(it.as_bytes(), b"app"));
            statements.any(|statement| statement.may_change(&name, Some(&mut table)))
        };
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
            "INSERT INTO users (id) SELECT id FROM x",
            "DELETE u FROM users u WHERE id = 1",
            "ALTER TABLE users REORGANIZE PARTITION p INTO (PARTITION q VALUES IN (1))",
            "ALTER TABLE users DO SOMETHING NEW",
            "ALTER IGNORE TABLE users ADD UNIQUE (name)",
            "ALTER TABLE users DROP INDEX i, DROP name",
            "ALTER TABLE users COMMENT = 'x' ENGINE = BLACKHOLE",
            "ALTER TABLE users ADD FOREIGN KEY (id) REFERENCES x (id) ON DELETE SET NULL",
            "ALTER TABLE users MODIFY name varchar(39)",
            "ALTER TABLE users MODIFY name varchar(99); ALTER TABLE users MODIFY name varchar(50)",
            "ALTER TABLE users MODIFY name varchar(99) CHARACTER SET ascii",
            "ALTER TABLE users MODIFY name char(99)",
            "ALTER TABLE users MODIFY id int unsigned",
            "ALTER TABLE users MODIFY id int NOT NULL",
            "ALTER TABLE users MODIFY kind enum('b','c')",
            "ALTER TABLE users CHANGE name title varchar(40)",
            "ALTER TABLE x RENAME TO users",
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
            "ALTER TABLE `app`.`users` DROP INDEX i, DROP FOREIGN KEY f, ALGORITHM = INPLACE",
            "ALTER TABLE users ALTER COLUMN name DROP DEFAULT",
            "ALTER TABLE users MODIFY `name` varchar(200) NULL, MODIFY id bigint",
            "ALTER TABLE users ADD INDEX (engine)",
            "ALTER TABLE users CHANGE name name text; ALTER TABLE users MODIFY name longtext",
            "ALTER TABLE users MODIFY kind enum('a','b','c') DEFAULT 'a'",
            "ALTER TABLE x DROP y, ADD FOREIGN KEY (id) REFERENCES users (id)",
            "REPLACE INTO checksums (db, count) SELECT 'app', count(*) FROM users",
            "CREATE TABLE copy AS SELECT * FROM users",
        ];
        assert_eq!(harmless.into_iter().find(changes), None);
    }
}
