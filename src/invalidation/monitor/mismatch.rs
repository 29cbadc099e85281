//! Warns of a template whose deletes never find an item, since its keys are likely not the
//! application's. Django, for one, puts `:1:` before each.

use std::collections::BTreeMap;
use std::ops::ControlFlow;
use std::time::Duration;

use memchr::memmem;

use crate::invalidation::access::Access;
use crate::invalidation::journal::Sink;
use crate::invalidation::keys::{Coverage, Template};
use crate::invalidation::listing::list_keys;
use crate::invalidation::status::PipelineStatus;
use crate::protocol::printable;

const INTERVAL: Duration = Duration::from_secs(1);
/// A cache is searched again only once a template has had this many times as many deletes.
const BACKOFF: u64 = 2;
const MAX_LISTED_KEYS: usize = 100_000;
/// With no similar key to show, fewer deletes prove nothing: the rows may just not be cached.
const MIN_DELETES_WITHOUT_EXAMPLE: u64 = 1000;

enum SearchResult {
    Nothing,
    Similar(Vec<u8>),
    /// The cache has keys of the template.
    Match,
    /// No server has the keys as the application spells them.
    Unknown,
}

/// Runs until the sink stops.
pub fn warn_of_mismatches(
    templates: &[Template],
    sink: &dyn Sink,
    status: &PipelineStatus,
    access: &Access,
) {
    // By template, the count of deletes at which to search.
    let mut next_searches = BTreeMap::<usize, u64>::new();
    while sink.sleep(INTERVAL) {
        for (index, template) in templates.iter().enumerate() {
            let counts = status.template_counts(template);
            let next_search = next_searches.entry(index).or_insert(1);
            if counts.hits > 0 || counts.deletes < *next_search {
                continue;
            }
            let (deletes, deleted) = (counts.deletes, printable(&counts.last_key));
            let evidence = match search(index, &counts.last_key, status, access) {
                SearchResult::Similar(key) => Some(format!("the cache has {}", printable(&key))),
                SearchResult::Nothing if deletes >= MIN_DELETES_WITHOUT_EXAMPLE => {
                    Some("the cache seems to have no such key".into())
                }
                SearchResult::Nothing | SearchResult::Match | SearchResult::Unknown => None,
            };
            *next_search = evidence.map_or(deletes.saturating_mul(BACKOFF), |evidence| {
                tracing::warn!(
                    "none of the {deletes} deletes of {template} has found an item. It deleted \
                     {deleted}, and {evidence}: does the template give the application's keys?"
                );
                u64::MAX
            });
        }
    }
}

/// Looks on a server that would hold the deleted key.
fn search(
    template: usize,
    deleted: &[u8],
    status: &PipelineStatus,
    access: &Access,
) -> SearchResult {
    let (coverage, mut result) = (status.coverage.snapshot(), SearchResult::Nothing);
    let (mut listed, essence) = (0, letters_and_digits(deleted));
    // A server whose keys a route has rewritten would make a good template look wrong.
    let holder = access.holders_of(deleted).into_iter().find(|(_, stored)| stored == deleted);
    let Some((server, _)) = holder else { return SearchResult::Unknown };
    let visit = |key: &[u8]| {
        listed += 1;
        if coverage.is_typical_of(template, key) {
            result = SearchResult::Match;
            return Ok(ControlFlow::Break(()));
        }
        let is_closest = !essence.is_empty() && letters_and_digits(key).ends_with(&essence);
        let is_first = matches!(result, SearchResult::Nothing);
        if coverage.templates_of(key).next().is_none()
            && (is_closest || (is_first && resembles(&coverage, template, key, deleted)))
        {
            result = SearchResult::Similar(key.into());
        }
        Ok(if listed < MAX_LISTED_KEYS {
            ControlFlow::Continue(())
        } else {
            ControlFlow::Break(())
        })
    };
    if let Err(error) =
        (access.connect)(&server).and_then(|connection| list_keys(connection, visit))
    {
        tracing::debug!("cannot look for a similar key on {server}: {error}");
    }
    result
}

/// Whether `key` is one of the template's behind a prefix, or has the same words as `deleted`.
fn resembles(coverage: &Coverage, template: usize, key: &[u8], deleted: &[u8]) -> bool {
    let letters = |key| {
        let mut letters = letters_and_digits(key);
        letters.retain(u8::is_ascii_alphabetic);
        letters
    };
    let (own, wanted) = (letters(key), letters(deleted));
    (1..key.len()).any(|start| coverage.is_typical_of(template, &key[start..]))
        || (!wanted.is_empty()
            && own.len() <= wanted.len() + 2
            && memmem::find(&own, &wanted).is_some())
}

fn letters_and_digits(key: &[u8]) -> Vec<u8> {
    key.iter().filter(|byte| byte.is_ascii_alphanumeric()).map(u8::to_ascii_lowercase).collect()
}
