//! Misses against memory.

use std::collections::HashSet;
use std::fs;

use anyhow::{Context, Result};

use super::chart::{self, Curve};
use super::{Arena, Section, pair, verdict};
use crate::replay::{self, Access, Misses, Profile, Shapes};

const REQUESTS: usize = 4_000_000;

pub fn measure(arena: &Arena) -> Result<Section> {
    let mut section = Section::new(
        "Misses",
        "One look-aside client and `-t 2`, from empty, so first reads count. No cache can miss less.\n\
         Profiles run for 4M requests.\n\
         Traces get ETC's sizes, and are listed as far as they overflow memcached.\n\
         The target for ETC and the traces is 15% fewer misses, unless first reads put that out of reach.",
        &["Workload", "`-m`", "Misses (%)", "Fewer misses", "First reads (%)", "Target"],
    );
    let mut curves = Vec::new();
    for (name, profile, sizes) in [
        ("ETC, Zipf 0.99", Profile::Etc, &[24, 32, 64, 128][..]),
        ("Twitter 52", Profile::Twitter52, &[24, 48, 64]),
        ("Twitter 29", Profile::Twitter29, &[24, 48, 96]),
    ] {
        let (shapes, accesses) = profile.accesses(None)?;
        curves.push(curve(
            arena,
            name,
            shapes,
            &accesses.take(REQUESTS).collect::<Vec<_>>(),
            sizes,
        )?);
    }
    for (name, accesses) in traces(arena)? {
        curves.push(curve(arena, &name, Shapes::Etc, &accesses, &[24, 32, 48, 64, 128])?);
    }
    curves.retain(|curve| !curve.points.is_empty());
    for Curve { name, first_reads_percent, points } in &curves {
        for &(memory_mb, percents) in points {
            let fewer = 100.0 * (1.0 - percents[0] / percents[1]);
            let target =
                match name.starts_with("Twitter") || *first_reads_percent > 0.85 * percents[1] {
                    true => verdict("1.05×", fewer >= -5.0),
                    false => verdict("15% fewer", fewer >= 15.0),
                };
            section.row(&[
                name.clone(),
                memory_mb.to_string(),
                pair(percents, 2),
                format!("**{fewer:.1}%**"),
                format!("{first_reads_percent:.2}"),
                target,
            ]);
        }
    }
    section.chart = Some(chart::draw(&curves)?);
    Ok(section)
}

/// Each trace of `--traces`, with its name.
pub fn traces(arena: &Arena) -> Result<Vec<(String, Vec<Access>)>> {
    let Some(directory) = &arena.options.traces else { return Ok(Vec::new()) };
    let entries =
        fs::read_dir(directory).with_context(|| format!("cannot list {}", directory.display()))?;
    let mut paths = entries.map(|entry| Ok(entry?.path())).collect::<Result<Vec<_>>>()?;
    paths.sort();
    let mut traces = Vec::new();
    for path in paths {
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        if let Some((name, "" | ".xz")) = name.split_once(".trace") {
            let accesses = replay::read_trace(&path)?.into_iter().map(Access::Read);
            traces.push((name.to_owned(), accesses.collect()));
        }
    }
    Ok(traces)
}

fn curve(
    arena: &Arena,
    name: &str,
    shapes: Shapes,
    accesses: &[Access],
    sizes: &[usize],
) -> Result<Curve> {
    let mut points = Vec::new();
    for &memory_mb in sizes {
        let figures = arena.both(memory_mb, 2, |_, client| {
            client.shapes = shapes;
            client.run(accesses.iter().copied())?;
            let losses = client.control.stat("evictions")?
                + client.control.stat("store_no_memory").unwrap_or(0.0);
            Ok((client.counts.percent(), losses))
        })?;
        if figures.iter().all(|&(_, losses)| losses == 0.0) {
            break;
        }
        points.push((memory_mb, figures.map(|(percent, _)| percent)));
    }
    Ok(Curve { name: name.into(), first_reads_percent: first_reads_percent(accesses), points })
}

fn first_reads_percent(accesses: &[Access]) -> f64 {
    let (mut seen, mut counts) = (HashSet::new(), Misses::default());
    for &access in accesses {
        let (Access::Read(number) | Access::ReadOnly(number) | Access::Write(number)) = access;
        let (is_first, is_read) = (seen.insert(number), !matches!(access, Access::Write(_)));
        counts.reads += u64::from(is_read);
        counts.misses += u64::from(is_read && is_first);
    }
    counts.percent()
}
