//! What the cores need to know of the keys that a database's changes can invalidate.

use std::collections::{BTreeMap, BTreeSet};

use super::field::Syntax;
use super::pattern::Pattern;
use super::ranges::covers;
use super::template::Template;
use crate::protocol::Invalidation;

/// The syntax of each field, by the text of its template.
pub type Syntaxes = BTreeMap<String, Vec<Syntax>>;

/// Tells a core whether a database change can invalidate a key, and whether that key must miss.
#[derive(Default, PartialEq)]
pub struct Coverage {
    templates: Vec<Covered>,
    /// Statements name keys, so a change can invalidate any key.
    has_statement_keys: bool,
    /// A flush is due, and statements name keys.
    suspends_all: bool,
    /// The prefixes of single rows or tables whose keys must miss. They are in order, and none
    /// starts with another.
    suspended_prefixes: Vec<Box<[u8]>>,
}

#[derive(PartialEq)]
struct Covered {
    template: Template,
    typical: Pattern,
    possible: Pattern,
    is_suspended: bool,
}

impl Coverage {
    /// As in a router, with no keys that must miss.
    #[cfg(any(test, feature = "testing"))]
    pub fn of_templates(templates: &[Template]) -> Self {
        Self::new(templates, true, &Syntaxes::new(), false, &BTreeSet::new())
    }

    /// `suspended` has the key ranges that must miss.
    pub fn new(
        templates: &[Template],
        is_in_router: bool,
        syntaxes: &Syntaxes,
        has_statement_keys: bool,
        suspended: &BTreeSet<Invalidation>,
    ) -> Self {
        let cover = |template: &Template| {
            let syntaxes = syntaxes.get(&template.to_string()).map_or(&[][..], Vec::as_slice);
            let [typical, possible] = [Pattern::of_typical_keys, Pattern::of_possible_keys]
                .map(|new| new(template, syntaxes))
                .map(|pattern| if is_in_router { pattern.routed(template) } else { pattern });
            Covered {
                template: template.clone(),
                typical,
                possible,
                is_suspended: suspended.contains(&template.key_range())
                    || suspended.contains(&Invalidation::Flush),
            }
        };
        Self {
            templates: templates.iter().map(cover).collect(),
            has_statement_keys,
            suspends_all: has_statement_keys && suspended.contains(&Invalidation::Flush),
            suspended_prefixes: narrow_prefixes(templates, is_in_router, suspended),
        }
    }

    pub fn template_count(&self) -> usize {
        self.templates.len()
    }

    pub fn has_statement_keys(&self) -> bool {
        self.has_statement_keys
    }

    /// The templates whose keys all must miss.
    pub fn suspended_templates(&self) -> impl Iterator<Item = &Template> {
        self.templates.iter().filter(|it| it.is_suspended).map(|it| &it.template)
    }

    /// Whether the key's fills are guarded. A wrong yes could drop a write that is no fill,
    /// and a wrong no only leaves a late fill to the repeated delete.
    #[inline]
    pub fn guards(&self, key: &[u8]) -> bool {
        self.templates.iter().any(|template| template.typical.matches(key))
    }

    /// Whether some keys must miss although the pipeline is not behind.
    pub fn suspends_any(&self) -> bool {
        self.suspends_all
            || !self.suspended_prefixes.is_empty()
            || self.templates.iter().any(|template| template.is_suspended)
    }

    /// Whether the cached value may be stale.
    pub fn must_miss(&self, key: &[u8], is_behind: bool) -> bool {
        self.suspends_all
            || (is_behind && self.has_statement_keys)
            || self.has_suspended_prefix(key)
            || self
                .templates
                .iter()
                .any(|it| (is_behind || it.is_suspended) && it.possible.matches(key))
    }

    /// The indices of the templates that can give this key.
    pub fn templates_of(&self, key: &[u8]) -> impl Iterator<Item = usize> {
        (0..self.templates.len()).filter(move |&index| self.templates[index].possible.matches(key))
    }

    /// Those templates themselves.
    pub fn naming(&self, key: &[u8]) -> impl Iterator<Item = &Template> {
        self.templates_of(key).map(|index| &self.templates[index].template)
    }

    pub fn is_typical_of(&self, template: usize, key: &[u8]) -> bool {
        self.templates.get(template).is_some_and(|template| template.typical.matches(key))
    }

    fn has_suspended_prefix(&self, key: &[u8]) -> bool {
        let count = self.suspended_prefixes.partition_point(|prefix| **prefix <= *key);
        self.suspended_prefixes[..count].last().is_some_and(|prefix| key.starts_with(prefix))
    }
}

/// The ranges that are only a part of a template's keys. A router's keys may lack the template's
/// routing prefix, so it gets each range in both forms.
fn narrow_prefixes(
    templates: &[Template],
    is_in_router: bool,
    suspended: &BTreeSet<Invalidation>,
) -> Vec<Box<[u8]>> {
    let (wide, mut prefixes) =
        (Vec::from_iter(templates.iter().map(Template::key_range)), Vec::new());
    for narrow in suspended {
        let (Invalidation::Prefix { prefix, .. } | Invalidation::Key { key: prefix, .. }) = narrow
        else {
            continue;
        };
        for (template, wide) in templates.iter().zip(&wide) {
            if wide != narrow && covers(wide, narrow) && template.has_narrow_ranges() {
                let routing_bytes = if is_in_router { template.routing_bytes() } else { 0 };
                prefixes.extend([prefix.clone(), prefix[routing_bytes..].into()]);
            }
        }
    }
    prefixes.sort();
    prefixes.dedup_by(|later, earlier| later.starts_with(earlier));
    prefixes
}
