//! Names key ranges in log messages. A key range is one invalidation that covers all the keys of
//! a rule: a prefix delete, a flush, or the one key of a template that has no columns.

use std::collections::BTreeSet;

use crate::protocol::{Invalidation, printable};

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
