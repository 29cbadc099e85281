//! The memory that an item takes while its value is on flash.

use anyhow::{Context, Result, ensure};

use super::cache::Cache;
use super::race::Race;
use crate::shootout::section::{Section, pair, verdict};

/// A larger chunk holds a value, or a part of one.
const MAX_CHUNK_BYTES: f64 = 256.0;

pub fn section() -> Section {
    Section::new(
        "Memory for an item on flash",
        "The chunk is the used chunks of `stats slabs` of up to 256 B, over `extstore_objects_used`.\n\
         The index is `hash_bytes` over `curr_items`. memcached's index is outside `-m`, and counts all the same.",
        &["Value", "Chunk (B)", "Index (B)", "Both (B)", "Target"],
    )
}

pub fn measure(race: &mut Race, section: &mut Section) -> Result<()> {
    race.refill()?;
    let figures = race.at_once(|cache| {
        Ok((chunk_bytes(cache)?, cache.stat("hash_bytes")? / cache.stat("curr_items")?))
    })?;
    let totals = figures.map(|(chunk, index)| chunk + index);
    section.row(&[
        race.case.label(),
        pair(figures.map(|(chunk, _)| chunk), 1),
        pair(figures.map(|(_, index)| index), 1),
        pair(totals, 1),
        verdict("no more", totals[0] <= totals[1]),
    ]);
    Ok(())
}

fn chunk_bytes(cache: &mut Cache) -> Result<f64> {
    let (slabs, mut bytes) = (cache.client.control.stats_of("slabs")?, 0.0);
    for (name, size) in &slabs {
        let Some(class) = name.strip_suffix(":chunk_size") else { continue };
        let used = slabs.get(&format!("{class}:used_chunks")).context("no used_chunks")?;
        let size: f64 = size.parse()?;
        if size <= MAX_CHUNK_BYTES {
            bytes += size * used.parse::<f64>()?;
        }
    }
    ensure!(bytes > 0.0, "stats slabs shows no chunks for the items on flash");
    Ok(bytes / cache.stat("extstore_objects_used")?)
}
