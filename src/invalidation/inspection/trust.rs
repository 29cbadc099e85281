//! Which rules the log can be trusted for, decided anew after each inspection.
//!
//! A rule is a template, or the keys that statements name. While a rule has a problem, its keys
//! are suspended: they miss. They are also deleted again and again, because other routers do not
//! know of the problem, and once more when it is gone.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use crate::base::warnings::Warnings;
use crate::invalidation::config::{Rule, Scope, SourceConfig};
use crate::invalidation::journal::{InspectionState, Verdict};
use crate::invalidation::keys::describe;
use crate::invalidation::source::{Finding, Inspection};

const SUSPENDED_DELETE_INTERVAL: Duration = Duration::from_secs(5);

/// Turns each inspection into a [`Verdict`], by comparing it with the last one.
pub struct TrustTracker {
    inspection_state: InspectionState,
    /// The problems that have been logged, and still stand.
    problems: Warnings,
    warnings: Warnings,
    next_deletes_at: Duration,
}

impl TrustTracker {
    pub fn new(inspection_state: InspectionState, warnings: Warnings) -> Self {
        Self {
            inspection_state,
            problems: Warnings::default(),
            warnings,
            next_deletes_at: Duration::ZERO,
        }
    }

    pub fn inspection_state(&self) -> &InspectionState {
        &self.inspection_state
    }

    pub fn judge(
        &mut self,
        config: &SourceConfig,
        rules: &[Rule],
        inspection: Inspection,
        baseline: serde_json::Value,
        now: Duration,
    ) -> Verdict {
        inspection.warnings.into_iter().for_each(|warning| self.warnings.warn(warning));
        let problems = by_cause(&inspection.problems, rules);
        self.problems.retain(|cause| problems.contains_key(cause));
        for (&cause, rules) in problems.iter().filter(|(cause, _)| self.problems.begins(cause)) {
            match &rules[..] {
                [] => tracing::warn!("{cause}"),
                rules => {
                    tracing::error!("answering misses for {}, because {cause}", keys_of(rules))
                }
            }
        }

        let suspended: BTreeSet<_> =
            problems.values().flatten().map(|it| it.name.clone()).collect();
        let is_due = now >= self.next_deletes_at;
        if is_due {
            self.next_deletes_at = now + SUSPENDED_DELETE_INTERVAL;
        }
        let mut deletes = BTreeSet::new();
        for rule in rules {
            match [&self.inspection_state.suspended, &suspended]
                .map(|names| names.contains(&rule.name))
            {
                [false, false] => continue,
                [true, true] if !is_due => continue,
                [true, false] => tracing::info!(
                    "the log shows all changes of {} again, so deleting {} once more, and serving them",
                    rule.name,
                    keys_of(&[rule])
                ),
                [_, true] => {}
            }
            deletes.insert(rule.key_range.clone());
        }
        for (cause, rules) in by_cause(&inspection.changes, rules) {
            // A problem, or its fix, is a change too, and has already been logged.
            let is_explained = |rule: &&Rule| {
                suspended.contains(&rule.name)
                    || self.inspection_state.suspended.contains(&rule.name)
            };
            let changes = inspection.changes.iter().filter(|change| change.cause == cause);
            let narrow: Option<Vec<_>> = changes.map(|change| change.key_range.clone()).collect();
            let key_ranges =
                narrow.unwrap_or_else(|| rules.iter().map(|it| it.key_range.clone()).collect());
            if !rules.iter().all(is_explained) {
                self.warnings.warn(format!("deleting {}, because {cause}", describe(&key_ranges)));
            }
            deletes.extend(key_ranges);
        }

        let is_gap = inspection.changes.iter().any(|change| change.scope == Scope::Server);
        let inspection_state = self.inspection_state.after(config, inspection.syntaxes, baseline);
        Verdict {
            deletes,
            is_gap,
            inspection_state: InspectionState { suspended, ..inspection_state },
        }
    }

    /// Call this once a verdict has been applied. Otherwise the next inspection reaches that
    /// verdict again.
    pub fn accept(&mut self, inspection_state: InspectionState) {
        self.inspection_state = inspection_state;
    }
}

/// Each cause once, with the rules that it concerns.
fn by_cause<'a>(findings: &'a [Finding], rules: &'a [Rule]) -> BTreeMap<&'a str, Vec<&'a Rule>> {
    let mut causes = BTreeMap::<_, Vec<_>>::new();
    for Finding { scope, cause, .. } in findings {
        let concerned = rules.iter().filter(|rule| [Scope::Server, rule.scope].contains(scope));
        causes.entry(&cause[..]).or_default().extend(concerned);
    }
    causes
}

fn keys_of(rules: &[&Rule]) -> String {
    describe(rules.iter().map(|rule| &rule.key_range))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::invalidation::source::samples::sample_config;

    #[test]
    fn a_problem_costs_its_keys_when_it_comes_while_it_stands_and_when_it_goes() {
        let (config, mut trust) =
            (sample_config(), TrustTracker::new(InspectionState::default(), Warnings::default()));
        let mut judge = |seconds, has_problem: bool| {
            let mut inspection = Inspection::default();
            if has_problem {
                inspection.add_problem(Scope::Template(0), "it is broken");
            }
            let (rules, now) = (config.rules(false), Duration::from_secs(seconds));
            let verdict = trust.judge(&config, &rules, inspection, ().into(), now);
            assert_eq!(verdict.inspection_state.suspended.len(), usize::from(has_problem));
            trust.accept(verdict.inspection_state);
            Vec::from_iter(verdict.deletes)
        };
        let steps = [(0, false), (1, true), (2, true), (5, true), (6, false), (10, false)];
        let deleted = steps.map(|(seconds, has_problem)| judge(seconds, has_problem));
        let own = &[config.templates[0].key_range()][..];
        assert_eq!(deleted, [&[], own, &[], own, own, &[]]);
    }
}
