//! The bytes written to the device for each byte stored.

use anyhow::{Result, ensure};
use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};

use super::cache::Cache;
use super::race::Race;
use super::{FILE_MB, MB};
use crate::replay::Access;
use crate::shootout::section::{Pair, Section, pair, verdict};

/// The kernel counts a page that is written twice before a sync only once.
const SYNC_MB: usize = 128;

pub fn section() -> Section {
    Section::new(
        "Bytes written for a byte stored",
        "`write_bytes` of `/proc/PID/io`, over the bytes of the values set times the share of keys that are kept afterwards.\n\
         Values that are still in memory count as stored. The fill sets each key once. The overwrites set keys at random:\n\
         first until the file has been filled once, and then 512 MB that count. Both are paced.",
        &["Value", "Load", "Bytes a byte", "Keys kept (%)", "Target"],
    )
}

pub fn measure(race: &mut Race, section: &mut Section) -> Result<()> {
    ensure!(!race.fill_bytes.contains(&0.0), "the kernel counts no writes; is --flash-dir a disk?");
    let case = race.case;
    let mut row = |load: &str, written: Pair, set_bytes: f64, kept: Pair| {
        let ratios = [0, 1].map(|side| written[side] / (set_bytes * kept[side]));
        section.row(&[
            case.label(),
            load.into(),
            pair(ratios, 3),
            pair(kept.map(|share| 100.0 * share), 1),
            verdict("no more", ratios[0] <= ratios[1]),
        ]);
    };
    let keys = f64::from(case.keys);
    let fill_bytes = keys * case.value_bytes as f64;
    row("fill", race.fill_bytes, fill_bytes, race.fill_items.map(|items| items / keys));

    race.refill()?;
    let figures = race.at_once(|cache| {
        let mut random = SmallRng::seed_from_u64(2);
        overwrite(cache, FILE_MB - (fill_bytes / MB) as usize, &mut random)?;
        let before = cache.server.io_bytes("write_bytes")?;
        let set_bytes = overwrite(cache, FILE_MB / 2, &mut random)?;
        let written = cache.server.io_bytes("write_bytes")? - before;
        Ok((written, set_bytes, cache.readable_share()?))
    })?;
    let (written, kept) = (figures.map(|(bytes, ..)| bytes), figures.map(|(.., kept)| kept));
    row("overwrites", written, figures[0].1, kept);
    Ok(())
}

/// Returns the bytes of the values set.
fn overwrite(cache: &mut Cache, megabytes: usize, random: &mut SmallRng) -> Result<f64> {
    let (keys, value_bytes) = (cache.workload.keys.get(), cache.workload.value_bytes as usize);
    let (slices, sets) = (megabytes.div_ceil(SYNC_MB), (SYNC_MB << 20) / value_bytes);
    for _ in 0..slices {
        cache.paced((0..sets).map(|_| Access::Write(random.random_range(0..keys))))?;
        cache.file.sync()?;
    }
    cache.settle()?;
    Ok((slices * sets * value_bytes) as f64)
}
