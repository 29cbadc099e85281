//! The checks of a database before it is followed, at a start or a reload.

use std::io;

use super::config::{Scope, SourceConfig};
use super::dispatch::with_source;
use super::error::FollowError;
use super::journal::InspectionState;
use super::keys::Template;
use super::source::{Inspector, Source};
use crate::base::warnings::Warnings;

/// Fails with all the problems that a first start would.
pub fn check_database(config: &SourceConfig) -> Result<(), FollowError> {
    with_source!(config, S => check_once::<S>(config, &mut Warnings::default()).map(drop))
}

/// Fails with the faults of the chosen templates. A database that is down refuses none.
pub fn check_templates(
    config: &SourceConfig,
    is_chosen: impl Fn(&Template) -> bool,
) -> Result<(), FollowError> {
    if !config.templates.iter().any(&is_chosen) {
        return Ok(());
    }
    let inspection = with_source!(config, S => <S as Source>::Inspector::open(config)
        .and_then(|mut it| it.inspect(&Default::default(), &mut Default::default())));
    inspection.map_or(Ok(()), |inspection| {
        inspection.refuse_for(
            |scope| matches!(scope, Scope::Template(index) if is_chosen(&config.templates[index])),
        )
    })
}

/// Inspects the database once, logs the warnings, and fails with all the problems.
pub fn check_once<S: Source>(
    config: &SourceConfig,
    warnings: &mut Warnings,
) -> Result<InspectionState, FollowError> {
    let mut baseline = Default::default();
    let inspection = S::Inspector::open(config)?.inspect(&Default::default(), &mut baseline)?;
    inspection.warnings.iter().for_each(|warning| warnings.warn(warning.clone()));
    inspection.refuse_for(|_| true)?;
    let baseline = serde_json::to_value(baseline).map_err(io::Error::from)?;
    Ok(InspectionState::default().after(config, inspection.syntaxes, baseline))
}
