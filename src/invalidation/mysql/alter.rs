//! Which clauses of ALTER TABLE keep every row and value. Any that is not listed here may not.

use super::column_type::ColumnType;
use super::table::{ColumnDefinition, Table};
use super::tokens::{Token, split_outside_parentheses, take_keywords};

/// The starts of clauses that are about indexes, constraints, defaults or storage.
const HARMLESS: [&[&str]; 26] = [
    &["ALGORITHM"],
    &["ALTER"],
    &["AUTO_INCREMENT"],
    &["COMMENT"],
    &["DEFAULT"],
    &["DISABLE", "KEYS"],
    &["DROP", "CHECK"],
    &["DROP", "CONSTRAINT"],
    &["DROP", "FOREIGN", "KEY"],
    &["DROP", "INDEX"],
    &["DROP", "KEY"],
    &["DROP", "PRIMARY", "KEY"],
    &["ENABLE", "KEYS"],
    &["ENGINE"],
    &["FORCE"],
    &["KEY_BLOCK_SIZE"],
    &["LOCK"],
    &["PARTITION", "BY"],
    &["REMOVE", "PARTITIONING"],
    &["RENAME", "INDEX"],
    &["RENAME", "KEY"],
    &["ROW_FORMAT"],
    &["STATS_AUTO_RECALC"],
    &["STATS_PERSISTENT"],
    &["STATS_SAMPLE_PAGES"],
    &["WITH", "VALIDATION"],
];

/// Whether the clauses keep every row and value. `table` is as an inspection last saw it, which may
/// be after the ALTER, and then that inspection has judged it. `table` is updated, so that a later
/// ALTER is compared with this one.
pub fn keeps_values(clauses: &[Token], table: &mut Table) -> bool {
    let mut clauses = split_outside_parentheses(clauses, |token| *token == Token::Symbol(b','));
    clauses.all(|mut clause| {
        if take_keywords(&mut clause, &["MODIFY"]) {
            skip_column_keywords(&mut clause);
            redefine(clause, table).is_some()
        } else if take_keywords(&mut clause, &["CHANGE"]) {
            skip_column_keywords(&mut clause);
            matches!(clause, [old, new, ..] if old.name() == new.name())
                && redefine(&clause[1..], table).is_some()
        } else if take_keywords(&mut clause, &["ADD"]) {
            take_keywords(&mut clause, &["COLUMN"]);
            add(clause, table);
            true
        } else {
            HARMLESS.iter().any(|start| take_keywords(&mut { clause }, start))
                && stays_in_innodb(clause)
        }
    })
}

/// Whether the clauses add a cascading foreign key. From then on rows can change unlogged, perhaps
/// before an inspection knows.
pub fn adds_cascade(clauses: &[Token]) -> bool {
    clauses.windows(3).any(|words| {
        words[0].is("ON")
            && words[1].is_any(&["DELETE", "UPDATE"])
            && words[2].is_any(&["CASCADE", "SET"])
    })
}

fn skip_column_keywords(clause: &mut &[Token]) {
    take_keywords(clause, &["COLUMN"]);
    take_keywords(clause, &["IF", "EXISTS"]);
}

/// Table options may follow each other with no comma. In the other clauses the word is a name.
fn stays_in_innodb(clause: &[Token]) -> bool {
    let mut after_each = clause.split(|token| token.is("ENGINE")).skip(1);
    clause.first().is_some_and(|first| first.is_any(&["ALTER", "DROP", "RENAME"]))
        || after_each.all(|rest| rest.iter().take(2).any(|token| token.names("InnoDB")))
}

/// A migration may widen a column that it has only just added. An index or a constraint passes for
/// a column here, which does no harm: no later definition keeps the values of its type.
fn add(definition: &[Token], table: &mut Table) {
    if let Some((name, rest)) = definition.split_first()
        && let Some(text) = name.name()
        && !table.columns.iter().any(|column| name.names(&column.name))
        && !rest.iter().any(|token| token.is_any(&["COLLATE", "CHARSET", "SET"]))
    {
        table.columns.push(column(String::from_utf8_lossy(text).into(), String::new(), rest));
    }
}

/// `definition` starts with the column's name. `None` if a value may change.
fn redefine(definition: &[Token], table: &mut Table) -> Option<()> {
    let (name, rest) = definition.split_first()?;
    let old = table.columns.iter_mut().find(|column| name.names(&column.name))?;
    let new = column(old.name.clone(), old.collation.clone(), rest);
    let is_generated = old.is_generated || new.is_generated;
    (new.keeps_values_of(old) && !is_generated && keeps_collation(rest, old)).then(|| *old = new)
}

/// `definition` starts with the type.
fn column(name: String, collation: String, definition: &[Token]) -> ColumnDefinition {
    let has = |words: &[&str]| {
        (0..definition.len()).any(|start| take_keywords(&mut &definition[start..], words))
    };
    ColumnDefinition {
        name,
        type_text: ColumnType::parse(definition).to_string(),
        collation,
        is_nullable: !has(&["NOT", "NULL"]) && !has(&["PRIMARY", "KEY"]),
        is_auto_increment: has(&["AUTO_INCREMENT"]),
        is_generated: has(&["AS"]),
    }
}

fn keeps_collation(definition: &[Token], column: &ColumnDefinition) -> bool {
    let charset = column.collation.split('_').next().unwrap_or_default();
    definition.windows(2).all(|pair| match pair {
        [keyword, name] if keyword.is("COLLATE") => name.names(&column.collation),
        [keyword, name] if keyword.is_any(&["CHARSET", "SET"]) && name.name().is_some() => {
            name.names(charset)
        }
        _ => true,
    })
}
