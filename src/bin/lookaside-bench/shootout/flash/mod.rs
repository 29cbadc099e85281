//! The shootout's part for values on flash, against memcached's extstore.

mod cache;
mod cpu;
mod drops;
mod file;
mod latency;
mod memory;
mod misses;
mod race;
mod writes;

use anyhow::{Context, Result};

use super::Options;
use super::section::Section;
use super::servers::Cpus;
use super::setting::Setting;
use crate::progress;
use race::Race;

const MEMORY_MB: usize = 64;
const WORKING_SET_MB: usize = 10 * MEMORY_MB;
const FILE_MB: usize = 1024;
const MB: f64 = (1 << 20) as f64;
const VALUE_KB: [usize; 3] = [1, 4, 100];
/// memcached keeps 96 bytes in memory for each item on flash. So many take half of `-m`.
const MAX_HELD_KEYS: usize = (MEMORY_MB << 20) / 2 / 96;

/// One size of value, and where it is raced.
#[derive(Clone, Copy)]
struct Case<'a> {
    options: &'a Options,
    cpus: Cpus,
    value_bytes: usize,
    keys: u32,
}

impl Case<'_> {
    fn label(&self) -> String {
        format!("{} KB", self.value_bytes >> 10)
    }

    fn chooses(&self, measure: &str) -> bool {
        self.options.chooses(&format!("flash {measure} {}", self.label()))
    }
}

/// The tables that have rows, in the order in which they got their first.
#[derive(Default)]
struct Tables(Vec<(&'static str, Section)>);

impl Tables {
    fn get(&mut self, measure: &'static str, new: NewSection) -> &mut Section {
        let index = self.0.iter().position(|(name, _)| *name == measure).unwrap_or_else(|| {
            self.0.push((measure, new()));
            self.0.len() - 1
        });
        &mut self.0[index].1
    }
}

type NewSection = fn() -> Section;
type Measure = fn(&mut Race, &mut Section) -> Result<()>;

/// These share one fill, in this order: each leaves the caches fit for the next.
const ON_HELD_KEYS: [(&str, NewSection, Measure); 4] = [
    ("memory", memory::section, memory::measure),
    ("cpu", cpu::section, cpu::measure),
    ("latency", latency::section, latency::measure),
    ("writes", writes::section, writes::measure),
];

/// Returns the report, unless nothing was chosen.
pub fn run(options: &Options, setting: &Setting, cpus: Cpus) -> Result<Option<String>> {
    let (mut tables, bar) = (Tables::default(), progress::bar("", VALUE_KB.len() as u64));
    for value_bytes in bar.wrap_iter(VALUE_KB.into_iter()).map(|kilobytes| kilobytes << 10) {
        let keys = ((WORKING_SET_MB << 20) / value_bytes) as u32;
        let case = Case { options, cpus, value_bytes, keys };
        bar.set_message(case.label());
        measure(case, &mut tables).with_context(|| format!("with values of {}", case.label()))?;
    }
    let Setting { lookaside, memcached, machine, .. } = setting;
    let mut text = format!(
        "# Flash: {lookaside} against {memcached}\n\n\
         Written by `scripts/shootout` on {machine}, over loopback. Pairs are lookaside / memcached.\n\
         Both get `-t 1 -m {MEMORY_MB} -o ext_path=FILE:{FILE_MB}M`. All of a server's threads share one CPU, and the client has the other.\n\
         Keys are 20 B, values are random bytes, and every value read is checked.\n\
         The working set is {WORKING_SET_MB} MB. memcached's `-m` cannot hold the keys of so many 1 KB values, so only \
         the drops and misses use them all;\nthe other measures use {MAX_HELD_KEYS}.\n\
         A paced load sets at most {} MB a second, and runs on both servers at once.\n",
        cache::PACE_MB
    );
    text.extend(tables.0.iter().map(|(_, section)| section.text.as_str()));
    Ok((!tables.0.is_empty()).then_some(text))
}

fn measure(case: Case, tables: &mut Tables) -> Result<()> {
    if case.chooses("drops") {
        drops::measure(case, tables.get("drops", drops::section)).context("in measuring drops")?;
    }
    let held = Case { keys: case.keys.min(MAX_HELD_KEYS as u32), ..case };
    let mut shared = None;
    if case.chooses("misses") {
        let section = tables.get("misses", misses::section);
        for file_mb in [WORKING_SET_MB / 2, FILE_MB] {
            let mut race = Race::filled(case, file_mb)?;
            misses::measure(&mut race, section).context("in measuring misses")?;
            shared = (file_mb == FILE_MB && held.keys == case.keys).then_some(race);
        }
    }
    for (name, section, measure) in ON_HELD_KEYS {
        if case.chooses(name) {
            let race = match &mut shared {
                Some(race) => race,
                None => shared.insert(Race::filled(held, FILE_MB)?),
            };
            measure(race, tables.get(name, section))
                .with_context(|| format!("in measuring {name}"))?;
        }
    }
    Ok(())
}
