//! Which keys have guarded fills and which must miss, as one core sees it during one turn.

use super::shared::Shared;
use crate::base::latest::Snapshot;
use crate::base::sabotage::Safeguard;
use crate::invalidation::Coverage;
use crate::protocol::marker;
use crate::router;

#[derive(Clone)]
pub struct KeyRules {
    prefixes: &'static [Vec<u8>],
    coverage: Snapshot<Coverage>,
    /// By more than `--max-lag`.
    is_behind: bool,
    /// These two spare most requests a look at their keys.
    guards_any: bool,
    has_misses: bool,
}

impl KeyRules {
    pub fn new(shared: &'static Shared) -> Self {
        // The pipeline suspends keys before it says that it has caught up, so they are read after.
        let is_behind = shared.is_behind();
        let (prefixes, coverage) = (&shared.settings.guarded_prefixes, shared.coverage.snapshot());
        let guards_any =
            (!prefixes.is_empty() || coverage.template_count() > 0) && !Safeguard::Guard.is_off();
        let has_misses = is_behind || coverage.suspends_any();
        Self { prefixes, coverage, is_behind, guards_any, has_misses }
    }

    /// Returns whether they have changed.
    #[inline]
    pub fn refresh(&mut self, shared: &'static Shared) -> bool {
        let has_changed =
            shared.is_behind() != self.is_behind || self.coverage.refresh(&shared.coverage);
        if has_changed {
            *self = Self::new(shared);
        }
        has_changed
    }

    #[inline]
    pub fn guards(&self, key: &[u8]) -> bool {
        self.guards_any
            && (self.prefixes.iter().any(|prefix| key.starts_with(prefix))
                || self.coverage.guards(key))
    }

    /// A marker that missed would send its readers to a replica that lags.
    #[inline]
    pub fn must_miss(&self, key: &[u8]) -> bool {
        self.has_misses && self.coverage.must_miss(key, self.is_behind) && !marker::is_marker(key)
    }

    pub fn tell<T>(&self, router: &mut router::Router<T>) {
        let rules = (self.guards_any || self.has_misses).then(|| Box::new(self.clone()) as _);
        router.set_key_rules(rules, self.has_misses);
    }
}

impl router::KeyRules for KeyRules {
    fn guards(&self, key: &[u8]) -> bool {
        self.guards(key)
    }

    fn must_miss(&self, key: &[u8]) -> bool {
        self.must_miss(key)
    }
}
