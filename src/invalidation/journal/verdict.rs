//! What an inspection leaves in the journal and in the checkpoint.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use crate::invalidation::config::SourceConfig;
use crate::invalidation::keys::{Syntax, Syntaxes};
use crate::protocol::Invalidation;

/// What is to be done after an inspection.
pub struct Verdict {
    pub deletes: BTreeSet<Invalidation>,
    pub is_gap: bool,
    /// The state that holds once the deletes are in the journal.
    pub inspection_state: InspectionState,
}

/// What inspections have found. It is kept in the checkpoint.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct InspectionState {
    /// By name, the rules that had a problem at the last inspection.
    pub suspended: BTreeSet<String>,
    pub syntaxes: Syntaxes,
    /// What the last inspection saw, as the serialized `Inspector::Baseline`.
    pub baseline: serde_json::Value,
}

impl InspectionState {
    /// This state, updated with what an inspection has found. A table that the inspection could not
    /// see keeps its syntaxes.
    pub fn after(
        &self,
        config: &SourceConfig,
        found: Vec<Vec<Syntax>>,
        baseline: serde_json::Value,
    ) -> Self {
        let (mut found, mut syntaxes) = (found.into_iter(), Syntaxes::new());
        for name in config.templates.iter().map(ToString::to_string) {
            let known = found.next().filter(|found| !found.is_empty());
            let known = known.or_else(|| self.syntaxes.get(&name).cloned());
            syntaxes.extend(known.map(|known| (name, known)));
        }
        Self { suspended: self.suspended.clone(), syntaxes, baseline }
    }
}
