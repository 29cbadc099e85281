//! Key ranges. A key range is one invalidation that covers all the keys of a rule, or of one row
//! or table of it: a prefix delete, a flush, or the one key of a template that has no columns.

use std::collections::BTreeSet;

use super::template::Template;
use crate::protocol::{Invalidation, printable};

/// Whether `wide` deletes every key that `narrow` does.
pub fn covers(wide: &Invalidation, narrow: &Invalidation) -> bool {
    match (wide, narrow) {
        (Invalidation::Flush, _) => true,
        (
            Invalidation::Prefix { prefix, .. },
            Invalidation::Prefix { prefix: start, .. } | Invalidation::Key { key: start, .. },
        ) => start.starts_with(prefix),
        _ => wide == narrow,
    }
}

/// The narrowest of the templates' key ranges that covers this one, or else this one.
pub fn widened(key_range: Invalidation, templates: &[Template]) -> Invalidation {
    let wider = templates.iter().map(Template::key_range).filter(|it| covers(it, &key_range));
    wider.reduce(|best, next| if covers(&best, &next) { next } else { best }).unwrap_or(key_range)
}

/// The key ranges as a phrase, such as "the keys user:*".
pub fn describe<'a>(key_ranges: impl IntoIterator<Item = &'a Invalidation>) -> String {
    let mut names = BTreeSet::new();
    for key_range in key_ranges {
        names.insert(match key_range {
            Invalidation::Flush => return "every key".into(),
            Invalidation::Prefix { prefix, .. } => format!("{}*", printable(prefix)),
            Invalidation::Key { key, .. } => printable(key).into(),
        });
    }
    format!("the keys {}", Vec::from_iter(names).join(" "))
}
