//! Which keys have guarded fills and which must miss, as one core sees it during one turn.

use crate::base::latest::{Latest, LatestCopy};
use crate::base::sabotage::Safeguard;
use crate::invalidation::Coverage;
use crate::protocol::{Explanation, marker};
use crate::router;
use crate::server::roles::PipelineHost;

/// One core's copy of the rules. It is refreshed once a turn, so that a request takes no lock.
#[derive(Clone)]
pub struct CoreKeyRules {
    prefixes: &'static [Vec<u8>],
    latest: &'static Latest<Coverage>,
    pipeline: Option<&'static PipelineHost>,
    coverage: LatestCopy<Coverage>,
    /// The pipeline is further behind than `--max-lag`.
    is_behind: bool,
    /// These two spare most requests a look at their keys.
    guards_any: bool,
    has_misses: bool,
}

impl CoreKeyRules {
    pub fn new(
        prefixes: &'static [Vec<u8>],
        latest: &'static Latest<Coverage>,
        pipeline: Option<&'static PipelineHost>,
    ) -> Self {
        // The pipeline suspends keys before it says that it has caught up, so they are read after.
        let is_behind = pipeline.is_some_and(PipelineHost::is_behind);
        let coverage = latest.snapshot();
        let guards_any =
            (!prefixes.is_empty() || coverage.template_count() > 0) && !Safeguard::Guard.is_off();
        let has_misses = is_behind || coverage.suspends_any();
        Self { prefixes, latest, pipeline, coverage, is_behind, guards_any, has_misses }
    }

    /// Returns whether they have changed.
    #[inline]
    pub fn refresh(&mut self) -> bool {
        let has_changed = self.pipeline.is_some_and(PipelineHost::is_behind) != self.is_behind
            || self.coverage.refresh(self.latest);
        if has_changed {
            *self = Self::new(self.prefixes, self.latest, self.pipeline);
        }
        has_changed
    }

    #[inline]
    pub fn guards(&self, key: &[u8]) -> bool {
        self.guards_any
            && (self.prefixes.iter().any(|prefix| key.starts_with(prefix))
                || self.coverage.guards(key))
    }

    /// Whether the key's value may be stale, because the pipeline lags or distrusts its table.
    /// A marker is exempt, since a miss would send its readers to a replica that lags.
    #[inline]
    pub fn must_miss(&self, key: &[u8]) -> bool {
        self.has_misses && self.coverage.must_miss(key, self.is_behind) && !marker::is_marker(key)
    }

    #[inline]
    pub fn has_misses(&self) -> bool {
        self.has_misses
    }

    /// The part of `why` that does not depend on what is stored.
    pub fn explain(&self, key: &[u8]) -> Explanation {
        Explanation {
            templates: self.coverage.naming(key).map(ToString::to_string).collect(),
            must_miss: self.must_miss(key),
            ..Explanation::default()
        }
    }

    pub fn apply_to<T>(&self, router: &mut router::Router<T>) {
        let rules = (self.guards_any || self.has_misses).then(|| Box::new(self.clone()) as _);
        router.set_key_rules(rules, self.has_misses);
    }
}

impl router::KeyRules for CoreKeyRules {
    fn guards(&self, key: &[u8]) -> bool {
        self.guards(key)
    }

    fn must_miss(&self, key: &[u8]) -> bool {
        self.must_miss(key)
    }

    fn explain(&self, key: &[u8]) -> Explanation {
        self.explain(key)
    }
}
