//! Which keys have guarded fills and which must miss, as one core sees it during one turn.

use std::sync::Arc;
use std::time::Duration;

use crate::base::latest::{Latest, LatestCopy};
use crate::base::sabotage::Safeguard;
use crate::invalidation::{Coverage, DatabaseName, Pipeline, PipelineList, PipelineStatus};
use crate::protocol::upstream::ANY_GUARDED_KEY;
use crate::protocol::{Explanation, marker};
use crate::router;
use crate::server::roles::PipelineHost;

/// One core's copy of the rules. It is refreshed once a turn, so that a request takes no lock.
#[derive(Clone)]
pub struct CoreKeyRules {
    prefixes: &'static [Vec<u8>],
    latest: &'static Latest<Coverage>,
    pipeline: Option<&'static PipelineHost>,
    /// The templates that no pipeline of this process follows.
    coverage: LatestCopy<Coverage>,
    /// The list that `databases` was made from.
    pipelines: Option<LatestCopy<PipelineList>>,
    databases: Vec<DatabaseRules>,
    /// These two spare most requests a look at their keys.
    guards_any: bool,
    has_misses: bool,
}

/// One followed database's part of the rules.
#[derive(Clone)]
struct DatabaseRules {
    name: DatabaseName,
    status: Arc<PipelineStatus>,
    coverage: LatestCopy<Coverage>,
    /// Its pipeline is further behind than `--max-lag`.
    is_behind: bool,
}

impl DatabaseRules {
    fn new(Pipeline { name, status, .. }: &Pipeline, max_lag: Option<Duration>) -> Self {
        // The pipeline suspends keys before it says that it has caught up, so they are read after.
        let is_behind = status.is_behind(max_lag);
        let coverage = status.coverage.snapshot();
        Self { name: name.clone(), status: Arc::clone(status), coverage, is_behind }
    }

    #[inline]
    fn is_outdated(&mut self, max_lag: Option<Duration>) -> bool {
        self.status.is_behind(max_lag) != self.is_behind
            || self.coverage.refresh(&self.status.coverage)
    }
}

impl CoreKeyRules {
    pub fn new(
        prefixes: &'static [Vec<u8>],
        latest: &'static Latest<Coverage>,
        pipeline: Option<&'static PipelineHost>,
    ) -> Self {
        let (coverage, pipelines) = (latest.snapshot(), pipeline.map(|host| host.pipelines.all()));
        let (all, max_lag) =
            (pipelines.iter().flat_map(|it| it.iter()), pipeline.and_then(|it| it.max_lag));
        let databases = Vec::from_iter(all.map(|it| DatabaseRules::new(it, max_lag)));
        let has_templates = coverage.template_count() > 0
            || databases.iter().any(|it| it.coverage.template_count() > 0);
        let guards_any = (!prefixes.is_empty() || has_templates) && !Safeguard::Guard.is_off();
        let has_misses = coverage.suspends_any()
            || databases.iter().any(|it| it.is_behind || it.coverage.suspends_any());
        Self { prefixes, latest, pipeline, coverage, pipelines, databases, guards_any, has_misses }
    }

    /// Returns whether they have changed.
    #[inline]
    pub fn refresh(&mut self) -> bool {
        let has_changed = match self.pipeline.zip(self.pipelines.as_mut()) {
            Some((host, pipelines)) => {
                pipelines.refresh(&host.pipelines.list)
                    || self.databases.iter_mut().any(|it| it.is_outdated(host.max_lag))
            }
            None => self.coverage.refresh(self.latest),
        };
        if has_changed {
            *self = Self::new(self.prefixes, self.latest, self.pipeline);
        }
        has_changed
    }

    #[inline]
    pub fn guards(&self, key: &[u8]) -> bool {
        self.guards_any
            && (self.prefixes.iter().any(|prefix| key.starts_with(prefix))
                || self.coverages().any(|coverage| coverage.guards(key))
                || key == ANY_GUARDED_KEY)
    }

    /// Whether the key's value may be stale, because the pipeline lags or distrusts its table.
    /// A marker is exempt, since a miss would send its readers to a replica that lags.
    #[inline]
    pub fn must_miss(&self, key: &[u8]) -> bool {
        self.has_misses
            && (self.coverage.must_miss(key, false)
                || self.databases.iter().any(|it| it.coverage.must_miss(key, it.is_behind)))
            && !marker::is_marker(key)
    }

    #[inline]
    pub fn has_misses(&self) -> bool {
        self.has_misses
    }

    /// The part of `why` that does not depend on what is stored.
    pub fn explain(&self, key: &[u8]) -> Explanation {
        let followed = self.databases.iter().flat_map(|database| {
            database.coverage.naming(key).map(|template| database.name.qualify(template))
        });
        Explanation {
            templates: followed.chain(self.coverage.naming(key).map(ToString::to_string)).collect(),
            must_miss: self.must_miss(key),
            ..Explanation::default()
        }
    }

    pub fn apply_to<T>(&self, router: &mut router::Router<T>) {
        let rules = (self.guards_any || self.has_misses).then(|| Box::new(self.clone()) as _);
        router.set_key_rules(rules, self.has_misses);
    }

    /// Between them, these have all templates.
    #[inline]
    fn coverages(&self) -> impl Iterator<Item = &Coverage> {
        self.databases.iter().map(|database| &*database.coverage).chain([&*self.coverage])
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
