//! Whether a lookup can miss a dependent row.
//!
//! A lookup runs after its commit, so it does not find a row that the same transaction, or a later
//! one, has deleted or given another parent. But that took a change to a table which the query
//! reads. So nothing is missed if each such table has its own template for the same keys, and that
//! template can miss nothing either.

use super::query::Query;
use super::template::Template;

/// A lookup that reads its own table can depend on itself without end.
const MAX_CHAIN: usize = 8;

/// A template, with what an inspection has found out about its table.
pub struct FollowedTable<'a> {
    /// For this one table, even if it was written with a wildcard.
    pub template: &'a Template,
    pub schema: &'a str,
    /// A query finds the table without its schema.
    pub is_visible: bool,
    pub columns: Vec<&'a str>,
}

/// The lookups that could miss a row, each with its index in `tables` and the fix.
pub fn incomplete_lookups(tables: &[FollowedTable]) -> Vec<(usize, String)> {
    // A lookup counts only once it is known to be complete, so that two cannot vouch for each other.
    let mut are_complete = Vec::from_iter(tables.iter().map(|it| it.template.query.is_none()));
    loop {
        let open = (0..tables.len()).filter(|&index| !are_complete[index]);
        let problems =
            Vec::from_iter(open.map(|index| (index, tables[index].problem(tables, &are_complete))));
        if problems.iter().all(|(_, problem)| problem.is_some()) {
            return problems.into_iter().filter_map(|(index, it)| Some((index, it?))).collect();
        }
        problems.iter().for_each(|(index, problem)| are_complete[*index] = problem.is_none());
    }
}

/// The most lookups in a row of which each may have to make up for a row that the one before missed.
pub fn longest_chain(templates: &[Template]) -> usize {
    let depends_on = |own: &Template, other: &Template| {
        let mut tables = own.query.iter().flat_map(|query| &query.tables);
        tables.any(|(_, table)| other.matches_table(table, true))
            && other.key.may_give_keys_of(&own.key)
    };
    // The lookups with which a chain of more than `length` begins.
    let mut heads = Vec::from_iter(templates.iter().filter(|it| it.query.is_some()));
    for length in 0..MAX_CHAIN {
        if heads.is_empty() {
            return length;
        }
        let tails = heads.clone();
        heads.retain(|head| tails.iter().any(|tail| depends_on(head, tail)));
    }
    MAX_CHAIN
}

impl FollowedTable<'_> {
    fn problem(&self, tables: &[FollowedTable], are_complete: &[bool]) -> Option<String> {
        let query = self.template.query.as_ref()?;
        query.tables.iter().find_map(|name| {
            let complete = tables.iter().zip(are_complete).filter(|(_, is_complete)| **is_complete);
            let others = complete.map(|(other, _)| other).filter(|other| {
                other.is_named(name) && other.template.key.may_give_keys_of(&self.template.key)
            });
            let limits = Vec::from_iter(others.map(|other| other.ignored_column(query)));
            let (table, key) = (&name.1, &self.template.key_text);
            if limits.is_empty() {
                return Some(format!(
                    "the lookup cannot find a row of {table} that has been deleted or moved, so that \
                     table needs another template for the same keys, such as {table}={key}"
                ));
            }
            // A recursive query depends on rows that lie between the changed one and the results.
            let own_limit = self.ignored_column(query).filter(|_| self.is_named(name));
            limits.into_iter().min().flatten().or(own_limit)
        })
    }

    fn is_named(&self, (schema, table): &(Option<String>, String)) -> bool {
        self.template.table.eq_ignore_ascii_case(table)
            && schema.as_ref().map_or(self.is_visible, |it| it.eq_ignore_ascii_case(self.schema))
    }

    /// The fix, if the query reads a column whose updates this template ignores.
    fn ignored_column(&self, query: &Query) -> Option<String> {
        let (template, watched) = (self.template, &self.template.watched);
        let is_ignored = |column: &&&str| {
            !watched.is_empty() && !watched.iter().any(|it| it.eq_ignore_ascii_case(column))
        };
        let column = self.columns.iter().filter(is_ignored).find(|it| query.may_read(it))?;
        Some(format!("the lookup reads {column}, so add that to the columns of {template}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_chain_has_the_lookups_that_make_up_for_each_other() {
        let (posts, authors) = ("posts=p:{id}", "authors=p:{id} FROM SELECT id FROM posts");
        for (texts, expected) in [
            (&[posts][..], 0),
            (&[posts, authors, "tags=p:{id} FROM SELECT id FROM posts"], 1),
            (&[posts, authors, "countries=c:{id} FROM SELECT id FROM authors"], 1),
            (&[posts, authors, "countries=p:{id} FROM SELECT id FROM posts, app.Authors"], 2),
            (&[posts, "posts=p:{id} FROM SELECT id FROM posts"], MAX_CHAIN),
        ] {
            let templates = Vec::from_iter(texts.iter().map(|text| text.parse().unwrap()));
            assert_eq!(longest_chain(&templates), expected, "{texts:?}");
        }
    }

    #[test]
    fn each_table_of_a_lookup_needs_a_template_that_misses_nothing() {
        let lookup = "a=p:{id}:x FROM SELECT id FROM posts WHERE author = {id}";
        let through_a = "posts=p:{id}:x FROM SELECT id FROM a";
        for (others, expected) in [
            (&["posts=p:{post:exact}:x"][..], ""),
            (&["posts(title, author)=p:{id}:x"], ""),
            (&["posts=p:{id}:*"], ""),
            (&["posts=p*"], ""),
            (&["links=p:{id}:x", "posts=p:{id}:x FROM SELECT id FROM app.links"], ""),
            (&[], "such as posts=p:{id}:x"),
            (&["posts=p:{id}", "posts=q:*", "posts=p:{id:hex}:x", "links=p:{id}:x"], "such as"),
            (&[through_a], "such as"),
            (
                &["posts(title)=p:{id}:x"],
                "reads author, so add that to the columns of posts(title)=",
            ),
        ] {
            let texts = [&[lookup], others].concat();
            let templates = Vec::from_iter(texts.iter().map(|text| text.parse().unwrap()));
            let columns = vec!["id", "title", "author"];
            let followed = |template| FollowedTable {
                template,
                schema: "app",
                is_visible: true,
                columns: columns.clone(),
            };
            let problems = incomplete_lookups(&Vec::from_iter(templates.iter().map(followed)));
            let problem = problems.first().map_or("", |(_, problem)| problem);
            assert!(
                problem.contains(expected) && problem.is_empty() == expected.is_empty(),
                "{others:?}"
            );
        }
    }
}
