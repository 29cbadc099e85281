//! Items lost in a fill at full speed.

use std::time::Instant;

use anyhow::{Context, Result};

use super::cache::Cache;
use super::{Case, FILE_MB, MB};
use crate::replay::Access;
use crate::shootout::section::{Section, pair, verdict};
use crate::shootout::servers::Contender;

pub fn section() -> Section {
    Section::new(
        "Items dropped in a fill",
        "One connection sets every key once, at full speed and on one server at a time, and then reads them all.",
        &["Value", "Items", "Dropped", "Fill (MB/s)", "Target"],
    )
}

pub fn measure(case: Case, section: &mut Section) -> Result<()> {
    let fill = |contender| fill(contender, case).with_context(|| format!("with {contender:?}"));
    let figures = [fill(Contender::Lookaside)?, fill(Contender::Memcached)?];
    let dropped = figures.map(|(dropped, _)| dropped);
    section.row(&[
        case.label(),
        case.keys.to_string(),
        pair(dropped, 0),
        pair(figures.map(|(_, rate)| rate), 0),
        verdict("no more", dropped[0] <= dropped[1]),
    ]);
    Ok(())
}

/// The items dropped, and the MB set a second.
fn fill(contender: Contender, case: Case) -> Result<(f64, f64)> {
    let mut cache = Cache::start(contender, case, FILE_MB)?;
    let (keys, start) = (f64::from(case.keys), Instant::now());
    cache.client.run((0..case.keys).map(Access::Write))?;
    let rate = keys * case.value_bytes as f64 / MB / start.elapsed().as_secs_f64();
    cache.settle()?;
    Ok((keys * (1.0 - cache.readable_share()?), rate))
}
