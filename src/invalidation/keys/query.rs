//! The query of a lookup, such as `SELECT id FROM posts WHERE author_id = {id}`.
//!
//! The database parses it. Only its fields, and the tables and columns that it names, are found
//! here. Each error continues a sentence that starts with the template.

use super::field::Field;
use super::parser::parse_field;

const MAX_PARAMETERS: usize = 16;
const QUERY_STARTS: [&str; 2] = ["select", "with"];
/// The keywords that end a list of tables.
const AFTER_TABLES: [&str; 9] =
    ["where", "group", "having", "window", "order", "limit", "union", "intersect", "except"];

/// SQL whose parameters are columns of the changed row.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Query {
    /// The text before, between and after the parameters.
    pieces: Vec<String>,
    pub parameters: Vec<Field>,
    /// The tables that it reads, each with any schema.
    pub(super) tables: Vec<(Option<String>, String)>,
    tokens: Vec<Token>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
enum Token {
    /// A keyword, a number, or a name with no quotes.
    Word(String),
    Quoted(String),
    /// A string or a parameter.
    Value,
    Symbol(char),
}

/// Where the scan for tables is, within one pair of parentheses.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Clause {
    /// `FROM` means something else here, as in `EXTRACT(YEAR FROM day)`.
    Expression,
    Select,
    BeforeTable,
    AfterTable,
}

impl Query {
    pub(super) fn parse(mut text: &str) -> Result<Self, String> {
        let (mut pieces, mut piece) = (Vec::new(), String::new());
        let (mut parameters, mut tokens) = (Vec::new(), Vec::new());
        while let Some(first) = text.chars().next() {
            if first.is_ascii_whitespace() {
                piece.push(' ');
                text = text.trim_ascii_start();
            } else if first == '{' {
                let (inside, rest) = text[1..].split_once('}').ok_or("has a { with no }")?;
                parameters.push(parameter(inside)?);
                pieces.push(std::mem::take(&mut piece));
                tokens.push(Token::Value);
                text = rest;
            } else {
                let (token, length) = Token::read(text, first)?;
                piece += &text[..length];
                tokens.push(token);
                text = &text[length..];
            }
        }
        pieces.push(piece);
        if !tokens.first().is_some_and(|first| first.is_any(&QUERY_STARTS)) {
            return Err("has no SELECT after its FROM".into());
        } else if parameters.len() > MAX_PARAMETERS {
            return Err(format!("has more than {MAX_PARAMETERS} fields in its query"));
        }
        Ok(Self { tables: tables(&tokens)?, pieces, parameters, tokens })
    }

    /// The SQL on one line, with what `placeholder` gives in place of each parameter.
    pub fn sql(&self, mut placeholder: impl FnMut(&Field) -> String) -> String {
        let placeholders = self.parameters.iter().map(&mut placeholder).chain([String::new()]);
        self.pieces.iter().zip(placeholders).map(|(piece, next)| format!("{piece}{next}")).collect()
    }

    /// Whether its result may depend on a column of this name.
    pub(super) fn may_read(&self, column: &str) -> bool {
        let names_it =
            |token: &Token| token.name().is_some_and(|it| it.eq_ignore_ascii_case(column));
        self.tokens.iter().any(|token| names_it(token) || token.is_any(&["natural"]))
    }
}

impl Token {
    /// The token at the start of the text, and its length.
    fn read(text: &str, first: char) -> Result<(Self, usize), &'static str> {
        let is_letter = |it: char| it.is_alphanumeric() || matches!(it, '_' | '$');
        match first {
            '\'' | '"' | '`' => {
                let (inside, _) = text[1..].split_once(first).ok_or("has a quote with no end")?;
                // The dialects disagree on where such a string ends.
                if inside.contains(|it: char| it == '\\' || it.is_control()) {
                    return Err("has a backslash or a control character in quotes");
                }
                let is_field = |rest: &str| {
                    let name = rest.split_once('}').map_or("", |(name, _)| name);
                    name.starts_with(char::is_alphabetic) && name.chars().all(is_letter)
                };
                if inside.split('{').skip(1).any(is_field) {
                    return Err("has a field in quotes; its value is bound, so it needs none");
                }
                let token = if first == '\'' { Self::Value } else { Self::Quoted(inside.into()) };
                Ok((token, inside.len() + 2))
            }
            '}' => Err("has a } with no {"),
            ';' => Err("has a ; in its query, which must be one SELECT"),
            '$' => Err("has a $ in its query; write each parameter as {column}"),
            _ if text.starts_with("--") || text.starts_with("/*") || text.starts_with("# ") => {
                Err("has a comment in its query")
            }
            _ if first.is_control() => Err("has a control character in its query"),
            _ if is_letter(first) => {
                let length = text.find(|it| !is_letter(it)).unwrap_or(text.len());
                Ok((Self::Word(text[..length].into()), length))
            }
            _ => Ok((Self::Symbol(first), first.len_utf8())),
        }
    }

    fn is_any(&self, keywords: &[&str]) -> bool {
        matches!(self, Self::Word(word) if keywords.iter().any(|it| word.eq_ignore_ascii_case(it)))
    }

    fn name(&self) -> Option<&String> {
        match self {
            Self::Word(name) | Self::Quoted(name) => Some(name),
            Self::Value | Self::Symbol(_) => None,
        }
    }
}

fn parameter(inside: &str) -> Result<Field, String> {
    let field = parse_field(inside)?;
    if !field.filters.is_empty() || field.column.starts_with('@') {
        return Err(format!("has {{{inside}}} in its query, which takes only plain columns"));
    }
    // The database compares the value, so how the application spells it does not matter.
    Ok(Field { is_exact: true, ..field })
}

fn tables(tokens: &[Token]) -> Result<Vec<(Option<String>, String)>, &'static str> {
    use Clause::{AfterTable, BeforeTable, Expression, Select};
    const UNBALANCED: &str = "has parentheses in its query that do not match";
    let (mut found, mut outer, mut clause) = (Vec::new(), Vec::new(), Expression);
    for (index, token) in tokens.iter().enumerate() {
        let follows = |keyword| tokens[..index].last().is_some_and(|it| it.is_any(&[keyword]));
        clause = match (token, clause) {
            (Token::Symbol('('), _) => {
                outer.push(if clause == BeforeTable { AfterTable } else { clause });
                if clause == BeforeTable { BeforeTable } else { Expression }
            }
            (Token::Symbol(')'), _) => outer.pop().ok_or(UNBALANCED)?,
            _ if token.is_any(&["select", "values"]) => Select,
            (_, BeforeTable) if token.is_any(&["with"]) => Select,
            _ if token.is_any(&["table"]) => BeforeTable,
            (_, Select) if token.is_any(&["from"]) && !follows("distinct") => BeforeTable,
            (Token::Symbol(','), AfterTable) => BeforeTable,
            (_, AfterTable) if token.is_any(&["join", "straight_join"]) => BeforeTable,
            // An index hint may say `FOR ORDER BY`, and a column may follow a dot.
            (_, AfterTable) if follows("for") => AfterTable,
            (_, AfterTable) if tokens[..index].ends_with(&[Token::Symbol('.')]) => AfterTable,
            (_, AfterTable) if token.is_any(&AFTER_TABLES) => Select,
            (_, BeforeTable) if token.is_any(&["only", "lateral"]) => BeforeTable,
            (_, BeforeTable) => {
                found.extend(table_at(&tokens[index..]));
                AfterTable
            }
            _ => clause,
        };
    }
    found.retain(|(schema, name)| schema.is_some() || !is_defined(name, tokens));
    if outer.is_empty() { Ok(found) } else { Err(UNBALANCED) }
}

/// `None` for a function, such as `unnest(tags)`.
fn table_at(tokens: &[Token]) -> Option<(Option<String>, String)> {
    let (schema, table, rest) = match tokens {
        [schema, Token::Symbol('.'), table, rest @ ..] => (schema.name(), table, rest),
        [table, rest @ ..] => (None, table, rest),
        [] => return None,
    };
    (rest.first() != Some(&Token::Symbol('('))).then_some((schema.cloned(), table.name()?.clone()))
}

/// Whether the query defines the name itself, as in `WITH tree (id) AS (...)`.
fn is_defined(name: &str, tokens: &[Token]) -> bool {
    (1..tokens.len()).any(|index| {
        let before = &tokens[index - 1];
        let mut rest = &tokens[index + 1..];
        if rest.first() == Some(&Token::Symbol('(')) {
            let end = rest.iter().position(|token| *token == Token::Symbol(')'));
            rest = &rest[end.map_or(rest.len(), |end| end + 1)..];
        }
        tokens[index].name().is_some_and(|own| own.eq_ignore_ascii_case(name))
            && (before.is_any(&["with", "recursive"]) || *before == Token::Symbol(','))
            && matches!(rest, [first, second, ..] if first.is_any(&["as"])
                && (*second == Token::Symbol('(') || second.is_any(&["materialized", "not"])))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_table_that_a_query_reads_is_found() {
        for (text, expected) in [
            ("SELECT id FROM a WHERE x = {id} ORDER BY y, z", "a"),
            ("select p.id from s.a p, \"b\" left join `c` on f(p.x, y) = p.order, d", "s.a b c d"),
            (
                "SELECT (SELECT 1 FROM a) FROM (b JOIN c USING (x, y)), (SELECT 1 FROM d) e",
                "a b c d",
            ),
            ("SELECT extract(year FROM d), 'FROM x' FROM a WHERE x IS DISTINCT FROM y", "a"),
            ("SELECT 1 FROM ONLY a, LATERAL unnest(x) UNION SELECT y, z FROM b", "a b"),
            ("SELECT 1 FROM a USE INDEX FOR ORDER BY (i), b WHERE x IN (TABLE c)", "a b c"),
            ("WITH RECURSIVE t (id) AS (SELECT 1 FROM a, t) SELECT id FROM t", "a"),
        ] {
            let name = |(schema, table): (Option<String>, String)| {
                schema.map_or(table.clone(), |schema| format!("{schema}.{table}"))
            };
            let tables = Query::parse(text).unwrap().tables.into_iter().map(name);
            assert_eq!(Vec::from_iter(tables).join(" "), expected, "{text}");
        }
    }

    #[test]
    fn a_field_becomes_a_placeholder_and_a_string_stays_as_it_is() {
        let query =
            Query::parse("SELECT '{1,2}  it''s'\n  FROM a WHERE x={ id }AND y={b}").unwrap();
        let sql = query.sql(|field| format!("<{}>", field.column));
        assert_eq!(sql, "SELECT '{1,2}  it''s' FROM a WHERE x=<id>AND y=<b>");
    }
}
