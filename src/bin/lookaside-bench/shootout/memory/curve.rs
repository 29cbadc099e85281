//! What `stats mrc` estimates, against real runs at those sizes.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;

use anyhow::{Context, Result};

use super::super::servers::{Contender, Server, Sizing};
use super::misses::traces;
use super::{Arena, Section, pair, verdict};
use crate::replay::{Access, LookAside, Profile, Shapes};

const REQUESTS: usize = 4_000_000;
const FACTORS: [f64; 5] = [0.25, 0.5, 1.0, 2.0, 4.0];
const TARGET_POINTS: f64 = 2.0;

/// A run's misses, and its estimates by [`FACTORS`], in percent.
type Run = (f64, [f64; FACTORS.len()]);

pub fn measure(arena: &Arena) -> Result<Section> {
    let mut section = Section::new(
        "The miss-ratio curve",
        "Only lookaside, with one look-aside client and `-t 2`, from empty. Pairs are the misses (%) that\n\
         `stats mrc` estimates for a multiple of `-m`, and those of a real run at that size.",
        &["Workload", "`-m`", "¼", "½", "1", "2", "4", "Largest error", "Target"],
    );
    for (name, profile, sizes) in
        [("ETC, Zipf 0.99", Profile::Etc, [16, 32]), ("Twitter 52", Profile::Twitter52, [8, 16])]
    {
        let (shapes, accesses) = profile.accesses(None)?;
        let accesses = Vec::from_iter(accesses.take(REQUESTS));
        add_rows(arena, name, (shapes, &accesses), &sizes, &mut section)?;
    }
    for (name, accesses) in traces(arena)? {
        add_rows(arena, &name, (Shapes::Etc, &accesses), &[8, 16], &mut section)?;
    }
    Ok(section)
}

fn add_rows(
    arena: &Arena,
    name: &str,
    load: (Shapes, &[Access]),
    sizes: &[usize],
    section: &mut Section,
) -> Result<()> {
    let scaled = |memory_mb: usize| FACTORS.map(|factor| (memory_mb as f64 * factor) as usize);
    let mut runs = BTreeMap::new();
    for memory_mb in sizes.iter().flat_map(|&memory_mb| scaled(memory_mb)) {
        if let Entry::Vacant(entry) = runs.entry(memory_mb) {
            entry.insert(run(arena, memory_mb, load).with_context(|| format!("with {name}"))?);
        }
    }
    for &memory_mb in sizes {
        let pairs = runs[&memory_mb].1.into_iter().zip(scaled(memory_mb).map(|it| runs[&it].0));
        let error =
            pairs.clone().map(|(estimate, real)| (estimate - real).abs()).fold(0.0, f64::max);
        let mut cells = vec![name.to_owned(), memory_mb.to_string()];
        cells.extend(pairs.map(|both| pair(both.into(), 1)));
        cells.extend([format!("**{error:.2}**"), verdict("2 points", error <= TARGET_POINTS)]);
        section.row(&cells);
    }
    Ok(())
}

fn run(arena: &Arena, memory_mb: usize, (shapes, accesses): (Shapes, &[Access])) -> Result<Run> {
    let sizing = Sizing { memory_mb, threads: 2, connections: 1024, udp: false };
    let server = Server::cache(Contender::Lookaside, sizing, &[], arena.options)?;
    let mut client = LookAside::connect(&server.address.to_string(), shapes)?;
    client.run(accesses.iter().copied())?;
    let stats = client.control.stats_of("mrc")?;
    let estimate = |factor| stats.get(&format!("miss_ratio_{factor}x"))?.parse::<f64>().ok();
    let estimates = FACTORS.map(|factor| 100.0 * estimate(factor).unwrap_or(f64::INFINITY));
    Ok((client.counts.percent(), estimates))
}
