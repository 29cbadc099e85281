//! Names the origin of each delete, for `why` and `watch` on the server that makes it.
//!
//! The journal has neither tables nor times of commits. So the tables are those whose templates can
//! name the key, and the time is when the follower wrote the delete to the journal.

use crate::invalidation::keys::{Coverage, Template};
use crate::protocol::{Invalidation, OriginKind};

/// What a sender knows of all the deletes in one batch.
pub struct Origins<'a> {
    pub templates: &'a [Template],
    pub coverage: &'a Coverage,
    pub has_statement_keys: bool,
    pub is_repeat: bool,
}

impl Origins<'_> {
    /// The word that ends the delete's line.
    pub fn word(&self, invalidation: &Invalidation, read_at: Option<u32>) -> String {
        let (subject, is_key) = match invalidation {
            Invalidation::Flush => return OriginKind::Pipeline.word(&[], false, read_at),
            Invalidation::Prefix { prefix, .. } => (prefix, false),
            Invalidation::Key { key, .. } => (key, true),
        };
        // A gap or a change of the schema deletes a template's whole range too.
        let whole = self.templates.iter().filter(|template| match template.key_range() {
            Invalidation::Key { key, .. } => is_key && key == *subject,
            Invalidation::Prefix { prefix, .. } => !is_key && prefix == *subject,
            Invalidation::Flush => false,
        });
        let mut tables: Vec<_> = whole.map(table_of).collect();
        let is_whole = !tables.is_empty();
        if is_key || !is_whole {
            tables.extend(self.coverage.naming(subject).map(table_of));
        }
        tables.sort();
        tables.dedup();
        let may_be_statement = is_key && self.has_statement_keys;
        // They do the same to one table's part of a wildcard, and to a template that a reload has
        // removed.
        let is_commit = !is_whole
            && !tables.iter().any(|table| table.contains('*'))
            && (may_be_statement || !tables.is_empty());
        let kind = match (is_commit, self.is_repeat) {
            (false, _) => OriginKind::Pipeline,
            (true, true) => OriginKind::Repeat,
            (true, false) => OriginKind::Commit,
        };
        kind.word(&tables, may_be_statement, read_at)
    }
}

fn table_of(template: &Template) -> String {
    match &template.schema {
        Some(schema) => format!("{schema}.{}", template.table),
        None => template.table.clone(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_delete_names_every_table_that_could_have_caused_it() {
        let templates =
            ["app.users=user:{id}", "posts=page:{id}", "likes=page:{post}", "posts=count"]
                .map(|text| text.parse().unwrap());
        let coverage = Coverage::of_templates(&templates);
        let origins = Origins {
            templates: &templates,
            coverage: &coverage,
            has_statement_keys: false,
            is_repeat: false,
        };
        let key = |key: &str| Invalidation::Key { key: key.as_bytes().into(), hold_off_seconds: 0 };
        assert_eq!(origins.word(&key("user:1"), Some(9)), "by=commit:app.users@9");
        assert_eq!(origins.word(&key("page:1"), None), "by=commit:likes,posts");
        assert_eq!(origins.word(&key("count"), None), "by=pipeline:posts");
        assert_eq!(origins.word(&templates[0].key_range(), None), "by=pipeline:app.users");
        assert_eq!(origins.word(&key("other"), None), "by=pipeline");
        assert_eq!(origins.word(&Invalidation::Flush, None), "by=pipeline");
        let origins = Origins { has_statement_keys: true, is_repeat: true, ..origins };
        assert_eq!(origins.word(&key("user:1"), None), "by=repeat:app.users,(statement)");
    }
}
